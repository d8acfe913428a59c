"""Mamba-2 and the short convolution give transformers' logits on every path and however ranks cut
them, and neither speculation nor the prefix cache changes a reply."""

import numpy as np
import pytest
from millrace import Engine
from support import ranks
from support.families import make_checkpoint
from support.oracle import Reference, our_logits, random_ids

NEMOTRON = dict(family="nemotron_h", num_hidden_layers=3, hybrid_override_pattern="M*M")
GRANITE = dict(family="granitemoehybrid", num_local_experts=0, mamba_n_groups=1)

# Two ranks have a group of Nemotron's heads each, and three cut one. Granite's norm spans them all.
CASES = {
    "nemotron": NEMOTRON,
    "granite-biases-limits": GRANITE | dict(mamba_proj_bias=True, time_step_limit=[0.3, 1.2]),
    "lfm2": dict(family="lfm2"),
}

# Only the CPU takes these sizes.
VARIANTS = {
    "nemotron-odd-sizes": NEMOTRON
    | dict(mamba_head_dim=10, ssm_state_size=7, conv_kernel=3, use_conv_bias=False),
    "granite-three-groups": GRANITE | dict(mamba_n_groups=3, mamba_d_state=9),
    "lfm2-biases-6-taps": dict(family="lfm2", conv_bias=True, conv_L_cache=6),
}


def check_paths(reference, device, *options):
    for prefill, more in [(None, ()), (50, ("--prefill-chunk", 19)), (1, ())]:
        given = ("--device", device, *options, *more)
        reference.check(
            our_logits(reference.folder, reference.ids, *given, prefill=prefill), device
        )


@pytest.mark.parametrize("case", CASES)
def test_every_path_gives_the_reference(case, device, kernel_cache, tmp_path):
    reference = Reference(make_checkpoint(tmp_path, **CASES[case]), random_ids(77))
    check_paths(reference, device, "--cache-dir", kernel_cache, "--tuning", "off")
    if device == "cpu":
        ranks.check_logits(tmp_path, reference, [dict(tp=2), dict(tp=3), dict(tp=6)], device)


@pytest.mark.ranks
def test_a_norm_spans_two_ranks(device, kernel_cache, tmp_path):
    reference = Reference(make_checkpoint(tmp_path, **GRANITE), random_ids(40))
    options = ("--cache-dir", kernel_cache, "--tuning", "off")
    ranks.check_logits(tmp_path, reference, [dict(tp=2)], device, *options)


@pytest.mark.parametrize("case", VARIANTS)
def test_the_cpu_takes_any_size(case, tmp_path):
    reference = Reference(make_checkpoint(tmp_path, **VARIANTS[case]), random_ids(60))
    check_paths(reference, "cpu")
    ranks.check_logits(tmp_path, reference, [dict(tp=2), dict(tp=5), dict(pp=2)], "cpu")


@pytest.mark.parametrize("case", CASES)
def test_ranks_cut_quantised_projections_without_loss(case, tmp_path):
    folder, ids = make_checkpoint(tmp_path, **CASES[case]), random_ids(20)
    whole, cut = (
        our_logits(folder, ids, *ranks.options("cpu", tp), "--quantize", "int4") for tp in (1, 3)
    )
    assert np.linalg.norm(cut - whole) < 1e-4 * np.linalg.norm(whole)


@pytest.mark.parametrize("case", CASES)
def test_rejected_drafts_and_prefix_hits_change_no_reply(case, tmp_path):
    """The bias leaves two tokens to choose from, so that n-grams recur and often mislead."""
    folder, prompt = make_checkpoint(tmp_path, **CASES[case]), random_ids(70)
    request = dict(max_tokens=100, seed=1, temperature=8, logit_bias=dict.fromkeys([7, 8], 99))
    request |= dict(ids_only=True, ignore_eos=True, logprobs=2)
    with Engine(folder, device="cpu", threads=1, speculate="off") as engine:
        expected = engine.generate(prompt, **request)
    drafts = dict(speculate="ngram", draft_tokens=4, fixed_drafts=True)
    with Engine(folder, device="cpu", threads=1, prefill_chunk=24, **drafts) as engine:
        for reply in [engine.generate(prompt, **request) for _ in range(3)]:
            assert (reply.token_ids, reply.logprobs) == (expected.token_ids, expected.logprobs)
        stats = engine.stats()
    assert stats["cached_tokens"] > 0
    assert 0 < stats["accepted_tokens"] < stats["drafted_tokens"]
