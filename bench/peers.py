"""peers.py CASE [ARGUMENT...]: one measurement of what Millrace is compared with.

    ceiling                 the GPU's read bandwidth
    attention LENGTH...     FlashAttention-2 and cuDNN decoding 16 query and 8 KV heads of 256
    causal TOKENS           the same two prefilling 32 query and 8 KV heads of 128
    decode MODEL CONTEXT BATCH      tuned PyTorch, on random weights shaped as in MODEL/config.json
    prefill MODEL TOKENS    likewise
    transformers MODEL PROMPT STEPS THREADS     plain transformers decoding on the CPU

It compiles, prints "ready", waits for a line or the end of its input, and then measures and prints
a JSON object. So many can compile side by side, and then be timed one at a time.
"""

import json
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

Figures = dict[str, Any]
Weights = dict[str, torch.Tensor]

DEVICE = "cuda"
ROTATED_BYTES = 400_000_000  # several times the L2 cache
ATTENTION_BACKENDS = {"flash": SDPBackend.FLASH_ATTENTION, "cudnn": SDPBackend.CUDNN_ATTENTION}


def await_turn() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    print("ready", flush=True)
    sys.stdin.readline()


def random(*shape: int, scale: float = 1.0) -> torch.Tensor:
    return torch.empty(shape, device=DEVICE, dtype=torch.bfloat16).normal_(std=scale)


def replay_seconds(work: Callable[[], object]) -> float:
    """The median time of a CUDA graph of the work, as mr_context_time() takes it."""
    work()
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        work()
    times: list[float] = []
    for _ in range(5):
        start, stop = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        graph.replay()
        start.record()
        graph.replay()
        stop.record()
        stop.synchronize()
        times.append(start.elapsed_time(stop) / 1e3)
    return statistics.median(times)


def with_each_attention(measure: Callable[[], Any]) -> Figures:
    """Leaves out a backend that refuses the shape on this card."""
    results, refusals = {}, []
    for name, backend in ATTENTION_BACKENDS.items():
        try:
            with sdpa_kernel(backend):
                results[name] = measure()
        except RuntimeError as error:
            refusals.append(f"{name}: {error}")
    if not results:
        raise RuntimeError("; ".join(refusals))
    return results


def ceiling() -> Figures:
    from read_kernel import BLOCK, block_sums

    source = torch.randn(2**31, device=DEVICE)
    sums = torch.empty(source.numel() // BLOCK, device=DEVICE)

    def read() -> None:
        block_sums[(sums.numel(),)](source, sums, BLOCK, num_warps=16)

    read()
    await_turn()
    return {"read_gb_s": source.nbytes / replay_seconds(read) / 1e9}


def attention(*lengths: str) -> Figures:
    """Microseconds by length and backend. The KV is contiguous, which is easier than pages."""
    query = random(1, 16, 1, 256)

    def attend(copies: torch.Tensor) -> None:
        for keys, values in copies:
            F.scaled_dot_product_attention(query, keys, values, enable_gqa=True)

    def microseconds(length: int) -> Figures:
        count = -(-ROTATED_BYTES // (4 * 8 * length * 256))
        copies = random(count, 2, 1, 8, length, 256)
        return with_each_attention(lambda: 1e6 * replay_seconds(lambda: attend(copies)) / count)

    def warm(length: int) -> None:
        with_each_attention(lambda: attend(random(1, 2, 1, 8, length, 256)))

    for length in lengths:
        warm(int(length))
    await_turn()
    return {length: microseconds(int(length)) for length in lengths}


def causal(tokens: str) -> Figures:
    """Microseconds by backend, on contiguous KV."""
    query, keys, values = (random(1, heads, int(tokens), 128) for heads in (32, 8, 8))

    def attend() -> None:
        for _ in range(8):
            F.scaled_dot_product_attention(query, keys, values, is_causal=True, enable_gqa=True)

    with_each_attention(attend)
    await_turn()
    return with_each_attention(lambda: 1e6 * replay_seconds(attend) / 8)


@torch.compile(dynamic=False)  # type: ignore[untyped-decorator]
def before_attention(
    x: torch.Tensor, w: Weights, cos: torch.Tensor, sin: torch.Tensor, heads: int, kv_heads: int
) -> tuple[torch.Tensor, torch.Tensor]:
    batch, tokens, hidden = x.shape
    size = cos.shape[-1]
    qkv = (F.rms_norm(x, (hidden,), w["norm1"]) @ w["qkv"].T).view(batch, tokens, -1, size)
    qk, v = qkv[:, :, :-kv_heads], qkv[:, :, -kv_heads:]
    qk = qk * cos + torch.cat([-qk[..., size // 2 :], qk[..., : size // 2]], -1) * sin
    return qk[:, :, :heads].transpose(1, 2), torch.stack([qk[:, :, heads:], v])


@torch.compile(dynamic=False)  # type: ignore[untyped-decorator]
def after_attention(x: torch.Tensor, mixed: torch.Tensor, w: Weights) -> torch.Tensor:
    x = x + mixed.transpose(1, 2).flatten(2) @ w["out"].T
    gate, up = (F.rms_norm(x, x.shape[-1:], w["norm2"]) @ w["gate_up"].T).chunk(2, -1)
    return x + (F.silu(gate) * up) @ w["down"].T


def make_step(
    config: Figures, n_layers: int, batch: int, tokens: int, context: int
) -> Callable[[], object]:
    """The usual serving recipe: merged cuBLAS GEMMs, compiled glue and fused attention. It has
    no q/k norms, no pages and no work on the host, all of which is in its favour."""
    hidden, ffn, size = config["hidden_size"], config["intermediate_size"], config["head_dim"]
    heads, kv_heads = config["num_attention_heads"], config["num_key_value_heads"]
    shapes = {
        "qkv": ((heads + 2 * kv_heads) * size, hidden),
        "out": (hidden, heads * size),
        "gate_up": (2 * ffn, hidden),
        "down": (hidden, ffn),
    }
    layers = [
        {name: random(*shape, scale=0.02) for name, shape in shapes.items()}
        | {"norm1": random(hidden), "norm2": random(hidden)}
        for _ in range(n_layers)
    ]
    caches = [random(2, batch, context, kv_heads, size) for _ in layers]
    head = random(config["vocab_size"], hidden, scale=0.02)
    ids = torch.randint(config["vocab_size"], (batch, tokens), device=DEVICE)
    cos, sin = random(1, tokens, 1, size, scale=0.5), random(1, tokens, 1, size, scale=0.5)

    def step() -> torch.Tensor:
        x = head[ids]
        for w, cache in zip(layers, caches, strict=True):
            q, kv = before_attention(x, w, cos, sin, heads, kv_heads)
            cache[:, :, -tokens:] = kv
            k, v = cache.transpose(2, 3)
            mixed = F.scaled_dot_product_attention(q, k, v, is_causal=tokens > 1, enable_gqa=True)
            x = after_attention(x, mixed, w)
        return (F.rms_norm(x[:, -1], (hidden,)) @ head.T).argmax(-1)

    return step


def tuned_torch(model: str, batch: int, tokens: int, context: int) -> Figures:
    config = json.loads((Path(model) / "config.json").read_text())
    with_each_attention(make_step(config, 2, batch, tokens, context))
    await_turn()
    step = make_step(config, config["num_hidden_layers"], batch, tokens, context)
    seconds = with_each_attention(lambda: replay_seconds(step))
    return {"tok_s": batch * tokens / min(seconds.values()), "seconds": seconds}


def decode(model: str, context: str, batch: str) -> Figures:
    return tuned_torch(model, int(batch), 1, int(context))


def prefill(model: str, tokens: str) -> Figures:
    return tuned_torch(model, 1, int(tokens), int(tokens))


def transformers(model: str, prompt: str, steps: str, threads: str) -> Figures:
    """The faster of f32 and bf16, in a bare loop without the overhead of generate()."""
    from transformers import AutoModelForCausalLM

    def rate(network: Any) -> float:
        ids = torch.randint(network.config.vocab_size, (1, int(prompt)))
        result = network(ids, use_cache=True, logits_to_keep=1)
        start = time.perf_counter()
        for _ in range(int(steps)):
            result = network(result.logits.argmax(-1), past_key_values=result.past_key_values)
        return int(steps) / (time.perf_counter() - start)

    torch.set_num_threads(int(threads))
    types = ("float32", "bfloat16")
    networks = {name: AutoModelForCausalLM.from_pretrained(model, dtype=name) for name in types}
    await_turn()
    rates = {name: rate(network) for name, network in networks.items()}
    return {"tok_s": max(rates.values()), "by_dtype": rates}


CASES: dict[str, Callable[..., Figures]] = {
    case.__name__: case for case in (ceiling, attention, causal, decode, prefill, transformers)
}

if __name__ == "__main__":
    if len(sys.argv) < 2 or sys.argv[1] not in CASES:
        sys.exit(__doc__)
    with torch.no_grad():
        print(json.dumps(CASES[sys.argv[1]](*sys.argv[2:])))
