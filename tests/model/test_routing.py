"""Each way of routing, and of placing experts around the routed ones, gives transformers' logits on
one rank and on several. Every layer here mixes its tokens by ordinary attention."""

import json

import pytest
from support import millrace, oracle, ranks, refusal, routing
from support.families import make_checkpoint

NEMOTRON = dict(family="nemotron_h", hybrid_override_pattern="*E-E")
GRANITE = dict(family="granitemoehybrid", layer_types=["attention"] * 2)
GROUPS = dict(n_routed_experts=12, n_group=4, topk_group=2, num_experts_per_tok=3)

# The settings, and the operators that the shared expert or the latent space adds to a layer.
CASES = {
    "groups-bias-two-shared": (dict(family="glm4_moe", n_shared_experts=2, **GROUPS), set()),
    "ungated": (NEMOTRON, set()),
    "ungated-latent": (
        NEMOTRON | dict(moe_latent_size=40),
        {"latent_in", "latent_out", "shared_up", "shared_down"},
    ),
    "fused-shared-twice-as-wide": (GRANITE | dict(shared_intermediate_size=176), set()),
    "fused-shared-of-another-width": (GRANITE, {"shared_up", "shared_down"}),
    "weighted-inputs": (dict(family="llama4_text", num_experts_per_tok=2), set()),
}
LAYOUTS = [{}, dict(tp=2), dict(tp=3, ep=True)]


def added_operators(folder, *options):
    options += ("--device", "cpu", "--prompt", 4, "--generate", 1, "--profile", "--json")
    report = millrace("bench", folder, *options)
    names = ("latent_in", "latent_out", "shared_up", "shared_down", "shared_expert")
    return {name for name in names if f'"{name}"' in report}


@pytest.mark.parametrize("case", CASES)
def test_logits_on_any_ranks_in_the_fewest_operators(case, tmp_path):
    settings, added = CASES[case]
    folder = make_checkpoint(tmp_path, **settings)
    ranks.check_logits(folder, routing.reference(folder, 30, "cpu"), LAYOUTS, "cpu")
    assert added_operators(folder) == added


@pytest.mark.parametrize(
    "settings",
    [
        dict(family="qwen3_vl_moe"),
        # The matrices of gate and up are square, so that their shape does not tell their order.
        dict(family="qwen3_vl_moe", moe_intermediate_size=84),
        dict(family="llama4_text", intermediate_size=84),
        dict(family="lfm2_moe", layer_types=["full_attention"] * 2),
    ],
    ids=["input-major", "square-qwen", "square-llama", "bias-beside-the-router"],
)
def test_stored_forms_are_read_as_transformers_reads_them(settings, tmp_path):
    folder = make_checkpoint(tmp_path, **settings)
    ranks.check_logits(folder, routing.reference(folder, 30, "cpu"), [{}], "cpu")


def test_a_shared_expert_is_cut_before_it_is_quantised(tmp_path):
    """So it still runs as two routed ones, though its halves are no whole scale groups."""
    folder, ids, int4 = make_checkpoint(tmp_path, **NEMOTRON), [5, 6, 7], ("--quantize", "int4")
    assert not added_operators(folder, *int4)
    one, two = (oracle.our_logits(folder, ids, *int4, *ranks.options("cpu", tp)) for tp in (1, 2))
    assert oracle.relative_error(two, one) < 1e-5


def test_a_choice_bias_that_the_config_disowns_is_refused(tmp_path):
    folder = make_checkpoint(tmp_path, "lfm2_moe", layer_types=["full_attention"] * 2)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"use_expert_bias": False}))
    assert "a bias for the choice of experts in layer 1" in refusal(
        "bench", folder, "--device", "cpu"
    )
