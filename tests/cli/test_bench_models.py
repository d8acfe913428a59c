"""The shapes in bench/models run as the published configs do, and a skew changes no kernel."""

import json

import numpy as np
import pytest
from millrace import Engine
from support import ROOT, millrace
from support.mocked_gpu import cached_kernels, environment, write_real_shape

NARROW = dict(hidden_size=128, intermediate_size=32, moe_intermediate_size=32, vocab_size=256)
NARROW |= dict(num_attention_heads=2, num_key_value_heads=2, head_dim=16, num_experts=8)
NARROW |= dict(linear_num_key_heads=1, linear_num_value_heads=1, linear_key_head_dim=16)
NARROW |= dict(shared_expert_intermediate_size=32, eos_token_id=0, bos_token_id=0)


def narrow_logits(source, folder):
    config = json.loads((source / "config.json").read_text())
    config.get("text_config", config).update(NARROW)
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    with Engine(folder, device="cpu", random_weights=True, activations="checkpoint") as engine:
        return np.array(engine.logits([5, 80, 200]))


@pytest.mark.parametrize(
    "published",
    ["Qwen--Qwen3-30B-A3B-FP8", "Qwen--Qwen3.6-27B-FP8", "nvidia--Qwen3.6-35B-A3B-NVFP4"],
)
def test_every_weight_and_activation_has_the_published_format(published, shared_data, tmp_path):
    """Random values come from a weight's name and format, so any difference changes the logits."""
    ours = narrow_logits(ROOT / "bench/models" / published.partition("--")[2], tmp_path / "ours")
    theirs = narrow_logits(shared_data / "configs" / published, tmp_path / "theirs")
    assert ours.std() > 0.01 and np.array_equal(ours, theirs)


def test_a_skew_leaves_the_gpus_kernels_as_they_are(tmp_path):
    write_real_shape(tmp_path, "Qwen3.6-35B-A3B-NVFP4", vocab_size=1024, num_experts=64)
    config = json.loads((tmp_path / "config.json").read_text())

    def kernels(skew):
        (tmp_path / "config.json").write_text(json.dumps(config | {"random_router_skew": skew}))
        cache = tmp_path / f"cache{skew}"
        options = ("--random-weights", "--device", "cuda", "--tuning", "off", "--cache-dir", cache)
        millrace("bench", tmp_path, "--prefills", 40, *options, env=environment())
        return [kernel.path.name for kernel in cached_kernels(cache)]

    assert kernels(1) == kernels(3) != []
