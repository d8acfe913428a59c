"""Latent attention gives transformers' logits, however it is stored, cut or stepped through."""

import pytest
from support import families, has_gpu, oracle, ranks, refusal
from support.dialects import fixtures
from support.dialects.cases import CASES as DIALECTS
from support.oracle import Reference, our_logits, random_ids

DENSE = {"first_k_dense_replace": 2}  # other tests have the experts
UP_PROJECTION = "model.layers.{}.self_attn.kv_b_proj.weight"

CASES = {
    "no-query-latent-biases": dict(family="deepseek_v2", attention_bias=True),
    "rotate-half-biases": dict(family="deepseek_v3", attention_bias=True, rope_interleave=False),
    "f16-wide-values": dict(
        family="glm4_moe_lite", dtype="float16", v_head_dim=112, mlp_layer_types=["dense"] * 2
    ),
    "query-scaling": dict(family="mistral3", inner="mistral4"),
}


def config_of(family="deepseek_v3", **overrides):
    return families.config_of(family, **DENSE | overrides)


def sharp_tensors(config):
    """Scores are as peaked as those of ordinary attention, whose q_proj and k_proj are scaled."""
    tensors = oracle.random_tensors(config)
    for name, tensor in tensors.items():
        if name.endswith("q_b_proj.weight"):
            tensor *= 2
    return tensors


def make_reference(folder, config, tensors=None, n_tokens=77):
    tensors = families.published(config, tensors or sharp_tensors(config))
    oracle.write_checkpoint(folder, config, tensors)
    return Reference(folder, random_ids(n_tokens))


@pytest.fixture(scope="module")
def shared(kernel_cache):
    return "--cache-dir", kernel_cache, "--tuning", "off"


@pytest.mark.parametrize("case", CASES)
def test_every_path_gives_the_reference(case, device, shared, tmp_path):
    reference = make_reference(tmp_path, config_of(**CASES[case]))
    for prefill, options in (None, ()), (50, ("--prefill-chunk", 19, "--block-size", 5)), (1, ()):
        given = ("--device", device, *shared, *options)
        reference.check(our_logits(tmp_path, reference.ids, *given, prefill=prefill), device)


@pytest.mark.gpu
@pytest.mark.skipif(not has_gpu(), reason="no GPU")
@pytest.mark.parametrize("options", [(), ("--cuda-arch", 80), ("--deterministic",)], ids=str)
def test_long_chunks_give_the_reference(options, shared, tmp_path):
    """Two chunks take the expanded form, and the rest of the prompt the absorbed."""
    reference = make_reference(tmp_path, config_of(max_position_embeddings=768), n_tokens=700)
    given = ("--device", "cuda", *shared, "--prefill-chunk", 300, *options)
    reference.check(our_logits(tmp_path, reference.ids, *given, prefill=690), "cuda")


@pytest.mark.parametrize("case", ["no-query-latent-biases", "rotate-half-biases"])
def test_ranks_divide_the_heads(case, tmp_path):
    heads = {"num_attention_heads": 7, "num_key_value_heads": 7}
    reference = make_reference(tmp_path, config_of(**CASES[case] | heads))
    ranks.check_logits(tmp_path, reference, [{"tp": 2}, {"tp": 3}, {"pp": 2}], "cpu")


@pytest.mark.parametrize("dialect", ["fp8-block", "ct-w4a16-act-order"])
def test_a_quantised_up_projection_is_dequantised(dialect, tmp_path):
    case = DIALECTS[dialect]
    sizes = {"hidden_size": 256, "intermediate_size": 256, "q_lora_rank": 128, "kv_lora_rank": 256}
    config = config_of(qk_rope_head_dim=128, v_head_dim=64, **sizes)
    stored, decoded = {}, {}
    for name, tensor in sharp_tensors(config).items():
        if "_proj" not in name:
            stored[name] = decoded[name] = tensor
            continue
        module = name.removesuffix(".weight")
        tensors, decoded[name] = fixtures.write_module(case, case.write, module, tensor)
        stored |= tensors
    reference = make_reference(tmp_path / "decoded", config, decoded)
    folder = fixtures.save(tmp_path / "stored", case, config, stored)
    ranks.check_logits(folder, reference, [{"tp": 1}, {"tp": 2}], "cpu")

    if dialect == "fp8-block":
        message = refusal("run", folder, "--activations", "checkpoint", "--device", "cpu", "hi")
        assert "kv_b_proj" in message and "--activations" in message


def test_an_up_projection_in_two_parts_is_joined(tmp_path):
    config = config_of()
    tensors = sharp_tensors(config)
    reference = make_reference(tmp_path / "whole", config, tensors)
    for name in map(UP_PROJECTION.format, range(config["num_hidden_layers"])):
        heads = tensors.pop(name).unflatten(0, (config["num_attention_heads"], -1))
        keys, values = heads.split([config["qk_nope_head_dim"], config["v_head_dim"]], 1)
        tensors[name.replace("kv_b", "k_b")] = keys.mT.flatten(0, 1).contiguous()
        tensors[name.replace("kv_b", "v_b")] = values.flatten(0, 1).contiguous()
    folder = oracle.write_checkpoint(tmp_path / "parts", config, tensors)
    ranks.check_logits(folder, reference, [{"tp": 1}, {"tp": 2}], "cpu")


def test_an_fp8_cache_is_refused(tmp_path):
    config = config_of()
    oracle.write_checkpoint(tmp_path, config, sharp_tensors(config))
    message = refusal("bench", tmp_path, "--device", "cpu", "--kv-dtype", "fp8")
    assert "latent attention" in message and "--kv-dtype fp8" in message
