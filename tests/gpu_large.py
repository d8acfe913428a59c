"""Checks that are too large for the suite, for a GPU machine that may have no network.

cut OUT         packs SmolLM2-135M-Instruct into 45 MB; needs the network, but no GPU
trained CUT     compares our logits on that cut with transformers', and prints a reply
full-size DIR   writes a random model of Qwen3-4B's size, unless it is there, and compares likewise
experts DIR     writes a random Gemma-4-26B-A4B in NVFP4 (17 GB), unless it is there, and times it
                under each attention policy
"""

import argparse
import json
import random
import tempfile
import time
from pathlib import Path

import torch
from support import ROOT, fetch_smollm2, millrace, model_cut, nvfp4_gemma, oracle
from tokenizers.pre_tokenizers import ByteLevel
from transformers import AutoTokenizer

QUESTION = "Explain in a few sentences why the sky is blue."
QWEN3_4B = {
    "architectures": ["Qwen3ForCausalLM"],
    "model_type": "qwen3",
    "torch_dtype": "bfloat16",
    "vocab_size": 151936,
    "hidden_size": 2560,
    "intermediate_size": 9728,
    "num_hidden_layers": 36,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": 40960,
    "rms_norm_eps": 1e-6,
    "rope_theta": 1000000,
    "tie_word_embeddings": True,
    "eos_token_id": 151645,
}
NARROW = {
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_attention_heads": 4,
    "num_key_value_heads": 1,
}
NARROW_EXPERTS = {
    "hidden_size": 64,
    "intermediate_size": 64,
    "moe_intermediate_size": 32,
    "num_attention_heads": 8,
    "head_dim": 16,
    "global_head_dim": 32,
    "vocab_size": 4096,
}
POLICIES = ["auto", "direct", "split:256"]
N_ORDINARY_TOKENS = 151643
SPECIAL_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s+"
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def write_tokenizer(folder):
    """Random merges, as many as Qwen has, so that the file takes as long to load."""
    chance = random.Random(0)
    vocabulary = {token: id for id, token in enumerate(sorted(ByteLevel.alphabet()))}
    stems, merges = list("Ġabcdefghijklmnopqrstuvwxyz"), []
    while len(vocabulary) < N_ORDINARY_TOKENS:
        left, right = chance.choice(stems), chance.choice(stems[1:200])
        if left + right not in vocabulary and len(left + right) <= 12:
            vocabulary[left + right] = len(vocabulary)
            merges.append([left, right])
            stems.append(left + right)

    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    byte_level = {"type": "ByteLevel"}
    byte_level |= dict.fromkeys(["add_prefix_space", "trim_offsets", "use_regex"], False)
    split = {"type": "Split", "pattern": {"Regex": WORDS}, "behavior": "Isolated", "invert": False}
    tokenizer = {
        "version": "1.0",
        "added_tokens": [
            {"id": id, "content": token, "special": True} | flags
            for id, token in enumerate(SPECIAL_TOKENS, N_ORDINARY_TOKENS)
        ],
        "normalizer": {"type": "NFC"},
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [split, byte_level]},
        "post_processor": byte_level,
        "decoder": byte_level,
        "model": {"type": "BPE", "vocab": vocabulary, "merges": merges},
    }
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer, indent=2, ensure_ascii=False))
    settings = {"eos_token": "<|im_end|>", "chat_template": TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def compare(folder, ids, device, options):
    """Prints every figure before it fails on any."""
    reference = oracle.Reference(folder, ids)
    tolerance = reference.tolerance(device)
    torch.cuda.empty_cache()
    paths = {
        "prefill": (None, ()),
        "chunks, then decode": (len(ids) - 48, ("--prefill-chunk", len(ids) // 5)),
    }
    errors = []
    for name, (prefill, more) in paths.items():
        ours = oracle.our_logits(folder, ids, *options, *more, prefill=prefill)
        errors.append(oracle.relative_error(ours, reference.logits))
        tail = oracle.relative_error(ours[-48:], reference.logits[-48:])
        print(f"{name}: error {errors[-1]:.3g} (last 48 rows {tail:.3g}), limit {tolerance:.3g}")
    assert all(error <= tolerance for error in errors)
    assert tolerance < 0.25, "the reference is too unsteady to show a fault"


def check_trained(packed, device, options):
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        model_cut.expand(packed, folder)
        greedy = ("--temperature", 0, "--max-tokens", 96)
        reply = millrace("run", folder, QUESTION, *greedy, *options).strip()
        print(f"> {QUESTION}\n{reply}\n")
        chat = [{"role": "user", "content": QUESTION}, {"role": "assistant", "content": reply}]
        ids = AutoTokenizer.from_pretrained(folder).apply_chat_template(chat, return_dict=False)
        compare(folder, ids, device, options)


def check_full_size(folder, config, n_tokens, device, options):
    if not (folder / "tokenizer_config.json").exists():  # which is written last
        # Attention as sharp as the tiny models' would make 36 layers chaotic.
        maker = "cuda" if torch.cuda.is_available() else "cpu"
        tensors = oracle.random_tensors(config, device=maker, sharpness=1.25)
        oracle.write_checkpoint(folder, config, tensors, shards=3)
        write_tokenizer(folder)
    compare(folder, oracle.random_ids(n_tokens, config["vocab_size"]), device, options)
    print(millrace("run", folder, QUESTION, "--max-tokens", 16, "--json", *options))


def time_experts(folder, config, options):
    start = time.perf_counter()
    if not (folder / "model.safetensors.index.json").exists():
        nvfp4_gemma.write(folder, config)
        print(f"written in {time.perf_counter() - start:.1f} s")
    report = json.loads(millrace("inspect", folder, "--json"))
    assert report["supported"], report["reason"]
    print(f"{report['parameters']:,} parameters; bytes by format: {report['formats']}")

    workload = ("--prompt", 512, "--prefill-chunk", 128, "--generate", 64, "--json")
    for policy in POLICIES:
        start = time.perf_counter()
        figures = json.loads(millrace("bench", folder, *workload, "--attention", policy, *options))
        print(
            f"--attention {policy}: {figures['ms_per_step']:.3f} ms a decoded token, "
            f"{figures['prefill_ms'] / 512:.3f} ms a prompt token, busiest expert "
            f"{figures['busiest_expert']:.2f} times the mean, on {figures['device']}; "
            f"{time.perf_counter() - start:.1f} s in all",
            flush=True,
        )


def main():
    parser = argparse.ArgumentParser(
        description=__doc__,
        epilog="Other options go to millrace.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument("action", choices=["cut", "trained", "full-size", "experts"])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--tokens", type=int, default=600, help="to compare in full-size")
    parser.add_argument("--narrow", action="store_true", help="shrink the model, to try on a CPU")
    own_config = ROOT / "bench/models/Gemma-4-26B-A4B-NVFP4/config.json"
    parser.add_argument(
        "--config", type=Path, default=own_config, help="or its folder; for experts"
    )
    given, options = parser.parse_known_args()
    options += ["--device", given.device]

    if given.action == "cut":
        print(f"{model_cut.cut(fetch_smollm2(), given.folder):,} bytes")
    elif given.action == "trained":
        check_trained(given.folder, given.device, options)
    elif given.action == "experts":
        file = given.config / "config.json" if given.config.is_dir() else given.config
        config = json.loads(file.read_text())
        config["text_config"] |= NARROW_EXPERTS if given.narrow else {}
        time_experts(given.folder, config, options)
    else:
        config = QWEN3_4B | (NARROW if given.narrow else {})
        check_full_size(given.folder, config, given.tokens, given.device, options)


if __name__ == "__main__":
    main()
