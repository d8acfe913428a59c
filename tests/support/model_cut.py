"""Packs SmolLM2-135M-Instruct into 45 MB that still write English, for machines without a network.

The vocabulary keeps its earliest merges. Each matrix is rounded to an unbounded uniform grid, one
input at a time, with every rounding error made up for by the inputs still to come; the codes are
then Huffman coded. The statistics of the inputs come from text that the model writes itself.
"""

import json
import shutil
import zlib
from pathlib import Path

import numpy as np
import torch
from transformers import AutoTokenizer

from support import oracle

BUDGET_BYTES = 45_000_000
VOCABULARY = 12288
EMBEDDING_BITS = 5.5
EMBEDDING = "model.embed_tokens.weight"
TOPICS = [
    "rivers",
    "baking bread",
    "the moon",
    "a lost dog",
    "learning Python",
    "ancient Rome",
    "sleep",
    "money",
]
REQUESTS = ["Tell me about {}.", "Write a short story about {}.", "Give me three facts about {}."]


def write_text_files(source, out):
    """BPE numbers its tokens in the order of their merges, so the first N are a tokenizer too."""
    tokenizer = json.loads((source / "tokenizer.json").read_text())
    bpe = tokenizer["model"]
    bpe["vocab"] = {token: id for token, id in bpe["vocab"].items() if id < VOCABULARY}
    pairs = [merge.split(" ") if isinstance(merge, str) else merge for merge in bpe["merges"]]
    bpe["merges"] = [[a, b] for a, b in pairs if {a, b, a + b} <= bpe["vocab"].keys()]
    (out / "tokenizer.json").write_text(json.dumps(tokenizer))
    config = json.loads((source / "config.json").read_text()) | {"vocab_size": VOCABULARY}
    (out / "config.json").write_text(json.dumps(config))
    for file in ["tokenizer_config.json", "generation_config.json"]:
        shutil.copyfile(source / file, out / file)


def write_conversations(model, tokenizer):
    chats = [[{"role": "user", "content": r.format(t)}] for r in REQUESTS for t in TOPICS]
    tokenizer.padding_side = "left"
    batch = tokenizer.apply_chat_template(
        chats, add_generation_prompt=True, padding=True, return_tensors="pt"
    ).to(model.device)
    torch.manual_seed(0)
    ids = model.generate(**batch, do_sample=True, min_new_tokens=96, max_new_tokens=96)
    return ids, torch.cat([batch["attention_mask"], torch.ones_like(ids[:, -96:])], dim=1)


def pack(weight, moments, bits):
    """Minimises the error of weight @ x, where `moments` is the mean of x x^T."""
    order = moments.diagonal().argsort(descending=True)
    moments = moments[order][:, order].double()
    moments.diagonal().add_(0.1 * moments.diagonal().median())
    upper = torch.linalg.cholesky(moments.flip(0, 1)).flip(0, 1).float()  # upper @ upper.T
    row_scales = weight.square().mean(dim=1).sqrt().half()
    inputs = (weight / row_scales[:, None]).T[order]

    # An input's step is inverse to the harm that its error does. A normal variable on a grid of
    # step s has an entropy of log2(4.13 sigma / s) bits.
    steps = 1 / upper.diagonal()
    steps *= 4.13 * (inputs.std(dim=1) / steps).log().mean().exp() / 2**bits
    steps = torch.maximum(steps, inputs.abs().amax(dim=1) / 100)

    feedback = (upper / upper.diagonal()).T.contiguous()
    codes, errors = torch.empty_like(inputs), torch.empty_like(inputs)
    for j, (values, step) in enumerate(zip(inputs, steps.tolist(), strict=True)):
        codes[j] = ((values + feedback[j, :j] @ errors[:j]) / step).round().clamp(-127, 127)
        errors[j] = values - codes[j] * step
    coder = zlib.compressobj(memLevel=6, strategy=zlib.Z_HUFFMAN_ONLY)
    coded = coder.compress(codes.to(torch.int8).numpy().tobytes()) + coder.flush()
    return {
        "codes": np.frombuffer(coded, np.uint8),
        "steps": steps.numpy(),
        "row_scales": row_scales.numpy(),
        "order": order.short().numpy(),
    }


def unpack(codes, steps, row_scales, order):
    inputs = np.frombuffer(zlib.decompress(codes), np.int8).reshape(len(steps), -1) * steps[:, None]
    return torch.from_numpy(np.ascontiguousarray(inputs[order.argsort()].T * row_scales[:, None]))


def size_of(arrays):
    return sum(array.nbytes + 300 for array in arrays.values())  # each has headers in the archive


@torch.no_grad()
def cut(source, out):
    source, out = Path(source), Path(out)
    out.mkdir(parents=True, exist_ok=True)
    write_text_files(source, out)
    model = oracle.load_model(source).cpu()
    model.resize_token_embeddings(VOCABULARY)
    ids, mask = write_conversations(model, AutoTokenizer.from_pretrained(out))

    arrays = {name: v.half().numpy() for name, v in model.named_parameters() if v.dim() == 1}
    linears = {m: name for name, m in model.named_modules() if name.endswith("_proj")}
    room = BUDGET_BYTES - sum(file.stat().st_size for file in out.glob("*.json")) - 100_000

    def replace(name, weight, moments, bits):
        packed = pack(weight, moments, bits)
        arrays.update({f"{name}:{key}": array for key, array in packed.items()})
        weight.copy_(unpack(**packed))

    def before_linear(module, arguments):
        """Packing a matrix just before its use lets the later ones see the damage."""
        x = arguments[0][mask.bool()]
        share = 8 * (room - size_of(arrays)) / sum(m.weight.numel() for m in linears)
        bits = share - 0.2  # feedback and scales cost about that much
        replace(f"{linears.pop(module)}.weight", module.weight, x.T @ x / len(x), bits)

    table = model.get_input_embeddings().weight
    replace(EMBEDDING, table, torch.eye(table.shape[1]), EMBEDDING_BITS)
    for module in linears:
        module.register_forward_pre_hook(before_linear)
    model.model(ids, attention_mask=mask, use_cache=False)
    np.savez(out / "weights.npz", **arrays)
    return sum(file.stat().st_size for file in out.iterdir())


def expand(packed, out):
    """Writes an ordinary bf16 checkpoint."""
    packed = Path(packed)
    tensors = {}
    with np.load(packed / "weights.npz") as arrays:
        for key in arrays:
            name, _, part = key.partition(":")
            if not part:
                tensors[name] = torch.from_numpy(arrays[key])
            elif part == "codes":
                parts = ["codes", "steps", "row_scales", "order"]
                tensors[name] = unpack(*(arrays[f"{name}:{part}"] for part in parts))
    config = json.loads((packed / "config.json").read_text())
    oracle.write_checkpoint(out, config, {name: t.bfloat16() for name, t in tensors.items()})
    for file in packed.glob("*.json"):
        shutil.copyfile(file, Path(out) / file.name)
