"""What Millrace must reach, section by section, and how each figure is worked out.

Unless a line says otherwise: bf16, random weights, batch 1, greedy, a mean context of 512, and
time by the caller's clock. A share of the ceiling is the bytes of weights and cache that a step
needs, over its time, over the higher of our measure of the read bandwidth and the peer's.
"""

import contextlib
import json
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import random_gguf
from measure import CHAT, HERE, Figures, Lab, Peer, Unmeasured

SMALL, MEDIUM, LARGE = (HERE / "models" / n for n in ("Llama-3.2-1B", "Qwen3-4B", "Llama-3.1-8B"))
CONTEXT, STEPS, PROMPT, CHUNK = 512, 128, 2048, 2048
LENGTHS = (128, 256, 512, 576, 1024, 2048, 4096, 8192, 16384, 32768)
CEILING: Peer = ("ceiling",)

Reading = tuple[float, str]  # the figure that is judged, and those behind it


@dataclass(frozen=True)
class Target:
    name: str
    read: Callable[[], Reading]
    unit: str
    at_least: float | None = None
    at_most: float | None = None


@dataclass(frozen=True)
class Section:
    title: str
    targets: list[Target]
    peers: list[Peer] = field(default_factory=list)


def gguf_file(lab: Lab, model: Path, recipe: str) -> Path:
    file = lab.folder / f"{model.name}-{recipe}.gguf"
    if not file.exists():
        random_gguf.write(file, json.loads((model / "config.json").read_text()), recipe)
    return file


def stored_as(lab: Lab, model: Path, form: str) -> list[object]:
    """The arguments for a shape in a format. Only a config can ask for MXFP4."""
    if form != "mxfp4":
        return [model] if form == "bf16" else [model, "--quantize", form]
    folder = lab.folder / f"{model.name}-mxfp4"
    folder.mkdir(exist_ok=True)
    config = json.loads((model / "config.json").read_text())
    config["quantization_config"] = {"quant_method": "mxfp4"}
    (folder / "config.json").write_text(json.dumps(config))
    return [folder]


def bench(lab: Lab, model: Path, form: str, *options: object) -> Figures:
    if form in random_gguf.RECIPES:
        return lab.millrace("bench", gguf_file(lab, model, form), *options)
    return lab.millrace("bench", *stored_as(lab, model, form), "--random-weights", *options)


def decode(
    lab: Lab,
    model: Path,
    *options: object,
    form: str = "bf16",
    batch: int = 1,
    context: int = CONTEXT,
) -> Figures:
    """The first sequences of a batch decode while the last prefill, which adds to their context."""
    head_start = batch * context // CHUNK // 2
    workload = [
        "--prompt",
        context - STEPS // 2 - head_start,
        "--generate",
        STEPS,
        "--batch",
        batch,
    ]
    repeats = ["--repeats", 1] if batch * context > 8 * CONTEXT else []  # prompts take the time
    return bench(lab, model, form, *workload, *repeats, *options)


def prefill(lab: Lab, model: Path, *options: object, form: str = "bf16") -> float:
    workload = ["--prompt", PROMPT, "--generate", 2, *options]
    return float(bench(lab, model, form, *workload)["prefill_tok_s"])


def prefill_against_bf16(lab: Lab, form: str) -> Reading:
    return ratio(prefill(lab, LARGE, form=form), prefill(lab, LARGE), "tok/s")


def torch_decode(model: Path, context: int = CONTEXT, batch: int = 1) -> Peer:
    return ("decode", str(model), str(context), str(batch))


def torch_prefill(model: Path) -> Peer:
    return ("prefill", str(model), str(PROMPT))


def ratio(ours: float, other: float, unit: str) -> Reading:
    digits = 0 if min(ours, other) >= 1000 else 1 if min(ours, other) >= 100 else 2
    return ours / other, f"{ours:,.{digits}f} against {other:,.{digits}f} {unit}"


def share(
    lab: Lab, model: Path, form: str = "bf16", context: int = CONTEXT, ranks: int = 1
) -> Reading:
    alone = ["--one-rank", "-tp", ranks] if ranks > 1 else []
    ours = decode(lab, model, *alone, form=form, context=context)
    ceiling, source = ours["read_ceiling_gb_s"], ", by our measure alone"
    with contextlib.suppress(Unmeasured):
        ceiling, source = max(ceiling, lab.peer(CEILING)["read_gb_s"]), ""
    rate = ours["bytes_per_step"] * ours["decode_tok_s"] / 1e9
    detail = f"{ours['decode_tok_s']:,.1f} tok/s; {rate:,.0f} of {ceiling:,.0f} GB/s{source}"
    return 100 * rate / ceiling, detail


def step_ratio(lab: Lab, ours: tuple[str, int], other: tuple[str, int]) -> Reading:
    """Each is a format and a batch size."""
    milliseconds = [decode(lab, LARGE, form=f, batch=b)["ms_per_step"] for f, b in (ours, other)]
    return ratio(milliseconds[0], milliseconds[1], "ms")


def decode_section(lab: Lab) -> Section:
    def against_torch(model: Path, context: int = CONTEXT, batch: int = 1) -> Reading:
        theirs = lab.peer(torch_decode(model, context, batch))["tok_s"]
        return ratio(
            decode(lab, model, batch=batch, context=context)["decode_tok_s"], theirs, "tok/s"
        )

    shares, batched = {SMALL: 75, MEDIUM: 80, LARGE: 88}, (MEDIUM, LARGE)
    long_context = partial(share, lab, LARGE, context=32768)
    batch_8 = partial(step_ratio, lab, ("bf16", 8), ("bf16", 1))
    targets = [
        *(
            Target(f"{m.name}, share of the ceiling", partial(share, lab, m), "%", least)
            for m, least in shares.items()
        ),
        Target(f"{LARGE.name} at 32,768 tokens, share", long_context, "%", 85),
        *(
            Target(f"{m.name}, against tuned PyTorch", partial(against_torch, m), "x", 1)
            for m in shares
        ),
        *(
            Target(
                f"{m.name}, the same at batch 64, context 1,024",
                partial(against_torch, m, 1024, 64),
                "x",
                1.1,
            )
            for m in batched
        ),
        Target(f"{LARGE.name}, a step at batch 8 against 1", batch_8, "x", at_most=1.2),
    ]
    peers = [CEILING, *map(torch_decode, shares), *(torch_decode(m, 1024, 64) for m in batched)]
    return Section("Decode, bf16", targets, peers)


def modes_section(lab: Lab) -> Section:
    def speculative() -> Reading:
        figures = decode(lab, LARGE, "--speculate", "ngram")
        return ratio(figures["speculative_step_ms"], figures["ms_per_step"], "ms")

    def fixed_decode(batch: int, context: int) -> Reading:
        rates = [
            decode(lab, LARGE, *options, batch=batch, context=context)["decode_tok_s"]
            for options in both
        ]
        return ratio(rates[0], rates[1], "tok/s")

    def fixed_prefill() -> Reading:
        rates = [prefill(lab, LARGE, *options) for options in both]
        return ratio(rates[0], rates[1], "tok/s")

    both: list[list[str]] = [["--deterministic"], []]
    targets = [
        Target("a step that checks 4 drafts", speculative, "x", at_most=1.2),
        Target("deterministic decode", partial(fixed_decode, 1, CONTEXT), "x", 0.85),
        Target("the same at batch 64, context 1,024", partial(fixed_decode, 64, 1024), "x", 0.85),
        Target(f"deterministic prefill of {PROMPT:,}", fixed_prefill, "x", 0.6),
    ]
    return Section(f"Speculation and determinism, against the default on {LARGE.name}", targets)


def prefill_section(lab: Lab) -> Section:
    def read(model: Path) -> Reading:
        return ratio(prefill(lab, model), lab.peer(torch_prefill(model))["tok_s"], "tok/s")

    models = (MEDIUM, LARGE)
    targets = [Target(model.name, partial(read, model), "x", 1) for model in models]
    title = f"Prefill of {PROMPT:,} tokens, bf16, against tuned PyTorch"
    return Section(title, targets, list(map(torch_prefill, models)))


def attention_section(lab: Lab) -> Section:
    peer = ("attention", *map(str, LENGTHS))

    def read(length: int) -> Reading:
        ours = {row["tokens"]: row for row in lab.millrace("bench", "--op", "attention")["rows"]}
        theirs = lab.peer(peer)[str(length)]
        faster = min(theirs, key=theirs.get)
        return ratio(ours[length]["auto_us"], theirs[faster], f"us ({faster})")

    targets = [Target(f"{n:,} tokens", partial(read, n), "x", at_most=1) for n in LENGTHS]
    title = "Paged decode attention, heads of 256: time against FlashAttention-2 or cuDNN"
    return Section(title, targets, [peer])


def causal_section(lab: Lab) -> Section:
    length = 8192
    peer = ("causal", str(length))

    def read() -> Reading:
        """Ours includes RoPE and the cache write."""
        workload = ["--prompt", length, "--prefill-chunk", length, "--generate", 1, "--repeats", 1]
        rows = lab.millrace("bench", LARGE, "--random-weights", *workload, "--profile")["profile"]
        ours = next(row for row in rows["prefill"] if row["operator"] == "attention")
        return ratio(lab.peer(peer)["cudnn"], 1e6 * ours["seconds"] / ours["count"], "us")

    target = Target(f"{length:,} tokens, cuDNN's time against ours", read, "x", 0.85)
    return Section("Causal attention over pages, 32 heads of 128", [target], [peer])


def gpu_bytes(figures: Figures, key: str) -> int:
    if not figures[key]:
        raise Unmeasured("NVML reported no memory in use")
    return int(figures[key])


def start_section(lab: Lab, checkpoint: Path | None) -> Section:
    def given() -> Path:
        if not checkpoint:
            raise Unmeasured(f"needs --checkpoint, with weights of the shape of {MEDIUM.name}")
        return checkpoint

    def seconds(key: str) -> Reading:
        return lab.start_up(given())[key], given().name

    def memory() -> Reading:
        peak = gpu_bytes(lab.millrace("run", given(), *CHAT, "--max-tokens", 256), "peak_gpu_bytes")
        weights = lab.millrace("inspect", given(), "--speculate=off")["weight_bytes"]
        return (
            peak - weights
        ) / 1e9, f"{peak / 1e9:.2f} GB at most, {weights / 1e9:.2f} of weights"

    targets = [
        Target("first token, warm caches", partial(seconds, "warm_s"), "s", at_most=1.6),
        Target("first token, empty caches", partial(seconds, "empty_s"), "s", at_most=15),
        Target("GPU memory beyond the weights", memory, "GB", at_most=1.5),
    ]
    return Section("Starting a short chat", targets)


def cpu_section(lab: Lab, model: str, threads: int) -> Section:
    prompt, steps = CONTEXT - 32, 64
    peer = ("transformers", model, str(prompt), str(steps), str(threads))

    def read() -> Reading:
        workload = ["--prompt", prompt, "--generate", steps, "--threads", threads]
        ours = lab.millrace("bench", model, "--device", "cpu", *workload)
        return ratio(ours["decode_tok_s"], lab.peer(peer)["tok_s"], "tok/s")

    target = Target(f"{Path(model).name}, {threads} threads", read, "x", 2)
    return Section("Decode on the CPU, against transformers", [target], [peer])


def quantized_section(lab: Lab) -> Section:
    def against_int4(form: str) -> Reading:
        rates = [decode(lab, LARGE, form=name)["decode_tok_s"] for name in (form, "int4")]
        return ratio(rates[0], rates[1], "tok/s")

    def stored_bytes(form: str) -> int:
        facts = lab.millrace("inspect", *stored_as(lab, LARGE, form), "--speculate=off")
        return int(facts["weight_bytes"])

    def memory(form: str) -> Reading:
        """All that a run takes beyond what the bf16 run needs besides its weights."""
        held = [
            gpu_bytes(decode(lab, LARGE, form=name), "steady_gpu_bytes") for name in (form, "bf16")
        ]
        weights = held[0] - (held[1] - stored_bytes("bf16"))
        return ratio(weights / 1e9, stored_bytes(form) / 1e9, "GB")

    others = ("nvfp4", "mxfp4", "nf4")
    batch_8 = partial(step_ratio, lab, ("int4", 8), ("int4", 1))
    batch_64 = partial(step_ratio, lab, ("int4", 64), ("bf16", 64))
    targets = [
        Target(
            f"{LARGE.name} in FP8, share of the ceiling", partial(share, lab, LARGE, "fp8"), "%", 80
        ),
        Target(
            f"{LARGE.name} in int4, share of the ceiling",
            partial(share, lab, LARGE, "int4"),
            "%",
            63,
        ),
        *(Target(f"decode, {f} against int4", partial(against_int4, f), "x", 0.8) for f in others),
        Target("an int4 step at batch 8 against 1", batch_8, "x", at_most=1.3),
        Target("an int4 step at batch 64 against bf16", batch_64, "x", at_most=1),
        Target("prefill, fp8 against bf16", partial(prefill_against_bf16, lab, "fp8"), "x", 1.35),
        Target("prefill, int4 against bf16", partial(prefill_against_bf16, lab, "int4"), "x", 0.8),
        *(
            Target(f"memory for {f} weights against their size", partial(memory, f), "x", None, 1.1)
            for f in ("fp8", "int4", *others)
        ),
    ]
    return Section(f"Quantised {LARGE.name}", targets, [CEILING])


def gguf_section(lab: Lab) -> Section:
    experts = HERE / "models" / "Qwen3-30B-A3B"

    def against_int4(batch: int) -> Reading:
        ours, other = (decode(lab, experts, form=f, batch=batch) for f in ("Q4_K_M", "int4"))
        return ratio(ours["decode_tok_s"], other["decode_tok_s"], "tok/s")

    def first_token() -> Reading:
        file = gguf_file(lab, LARGE, "Q4_K_M")
        return lab.start_up(file)["warm_s"], f"a file of {file.stat().st_size / 1e9:.1f} GB"

    targets = []
    for form, least in {"Q8_0": 78, "Q4_0": 60, "Q4_K_M": 55}.items():
        name = f"{LARGE.name} in {form}"
        targets += [
            Target(f"{name}, share of the ceiling", partial(share, lab, LARGE, form), "%", least),
            Target(f"{name}, prefill / bf16", partial(prefill_against_bf16, lab, form), "x", 0.85),
        ]
    targets += [
        Target(f"{experts.name}, Q4_K_M / int4 at batch {n}", partial(against_int4, n), "x", 0.85)
        for n in (1, 8)
    ]
    targets.append(Target("first token in Q4_K_M, warm caches", first_token, "s", at_most=1.5))
    return Section("GGUF files", targets, [CEILING])


def fusion_section(lab: Lab) -> Section:
    def read(step: str, quantizer: str) -> Reading:
        rows = lab.millrace("bench", "--op", "fusion")["rows"]
        chosen = [row for row in rows if (row["step"], row["quantizer"]) == (step, quantizer)]
        worst = min(chosen, key=lambda row: row["speedup"])
        place = f"us, at {worst['rows']} x {worst['columns']}"
        return ratio(worst["separate_us"], worst["fused_us"], place)

    targets = [
        Target(f"{step} to {quantizer}", partial(read, step, quantizer), "x", 1.3)
        for quantizer in ("nvfp4", "fp8")
        for step in ("norm", "silu", "gelu")
    ]
    return Section("Separate against fused: the worst of 1 and 2 rows of 2,816 and 4,096", targets)


def experts_section(lab: Lab) -> Section:
    shares = {
        "Qwen3-30B-A3B": 62,
        "gpt-oss-20b": 52,
        "Gemma-4-26B-A4B-NVFP4": 45,
        "Qwen3.5-35B-A3B": 45,
    }
    length = 4096

    def long_prompt(model: Path) -> Figures:
        return lab.millrace("bench", model, "--random-weights", "--prompt", length, "--generate", 2)

    def rate(model: Path) -> Reading:
        figures = long_prompt(model)
        return figures["prefill_tok_s"] / 1000, f"{figures['prefill_ms']:.1f} ms"

    def load(model: Path) -> Reading:
        return long_prompt(model)["busiest_expert"], "the worst layer, in a chunk of that prompt"

    targets = []
    for name, least in shares.items():
        model = HERE / "models" / name
        targets += [
            Target(f"{name}, decode against the ceiling", partial(share, lab, model), "%", least),
            Target(f"{name}, prefill of {length:,}", partial(rate, model), "k tok/s", 35),
            Target(f"{name}, busiest expert / mean", partial(load, model), "x", at_most=4),
        ]
    return Section("Mixtures of experts, each in the format of its config", targets, [CEILING])


def ranks_section(lab: Lab) -> Section:
    model = HERE / "models" / "Llama-3.1-70B-FP8"
    targets = [
        Target(f"one of {n} ranks, share", partial(share, lab, model, ranks=n), "%", least)
        for n, least in {2: 82, 4: 76, 8: 66}.items()
    ]
    return Section(f"One rank's part of {model.name}, without collectives", targets, [CEILING])
