"""SmolLM2-135M-Instruct, a trained model, behaves as it does in transformers."""

import json

import numpy as np
import pytest
from support import millrace, oracle

QUESTION = "Why does a river run faster in a narrow channel?"
TEXT = (
    "The mill stood a little below the village, where the river had been dammed and led aside "
    "into a narrow channel. Every morning the miller opened the sluice, and the water ran down "
    "to the wheel, which turned the stones until the light failed. In 1887 a flood carried the "
    "wheel away; it was never rebuilt, and the café that stands there now sells 12 kinds of bread."
)
N_GENERATED = 24


@pytest.fixture(scope="module")
def tokenizer(smollm2):
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(smollm2)


@pytest.fixture(scope="module")
def options(device, kernel_cache):
    return ("--device", device, "--cache-dir", kernel_cache, "--tuning", "off")


def test_greedy_tokens(smollm2, tokenizer, device, options):
    limit = ("--max-tokens", N_GENERATED, "--temperature", 0)
    reply = json.loads(millrace("run", smollm2, QUESTION, "--json", *limit, *options))
    prompt = tokenizer.apply_chat_template(
        [{"role": "user", "content": QUESTION}], add_generation_prompt=True, return_dict=False
    )
    ours = reply["token_ids"]
    assert (reply["prompt_tokens"], len(ours)) == (len(prompt), N_GENERATED)
    assert reply["text"] == tokenizer.decode(ours)

    # If each token is the reference's choice after those before it, they are its greedy reply.
    ids = prompt + ours[:-1]
    logits = oracle.model_logits(oracle.load_model(smollm2), ids)[-N_GENERATED:]
    if device == "cpu":
        assert ours == logits.argmax(axis=1).tolist()
        return
    # 16-bit arithmetic may settle a near tie either way, as it does for transformers.
    rounded = oracle.model_logits(oracle.load_model(smollm2, "bfloat16"), ids)[-N_GENERATED:]
    shortfall = logits.max(axis=1) - logits[np.arange(N_GENERATED), ours]
    assert (shortfall <= 2 * np.abs(rounded - logits).max(axis=1)).all()


def log_probabilities(logits, ids):
    shifted = logits[:-1].astype(np.float64) - logits[:-1].max(axis=1, keepdims=True)
    return shifted[np.arange(len(ids) - 1), ids[1:]] - np.log(np.exp(shifted).sum(axis=1))


def test_logits_and_perplexity(smollm2, tokenizer, device, options, tmp_path):
    reference = oracle.Reference(smollm2, tokenizer.encode(TEXT))
    (tmp_path / "text").write_text(TEXT)
    files = ("--text", tmp_path / "text", "--logits", tmp_path / "logits.npy")
    result = json.loads(millrace("score", smollm2, *files, "--prefill", 64, "--json", *options))
    reference.check(np.load(tmp_path / "logits.npy"), device)

    expected = log_probabilities(reference.logits, reference.ids)
    tolerance = 1e-4
    if device != "cpu":
        rounded = oracle.model_logits(oracle.load_model(smollm2, "bfloat16"), reference.ids)
        tolerance = 2 * np.abs(log_probabilities(rounded, reference.ids) - expected).mean()
    assert np.log(result["perplexity"]) == pytest.approx(-expected.mean(), abs=tolerance)
