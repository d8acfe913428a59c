"""millrace.ops gives PyTorch's results, in place and on the caller's stream."""

import gc

import millrace
import numpy as np
import pytest
import torch
from millrace import ops
from support import has_gpu
from support.oracle import relative_error
from torch.nn import functional

COLUMNS, ROWS, TOKENS = 192, 80, 5
HEADS, KV_HEADS, HEAD, BLOCK, PAGES = 6, 2, 64, 16, 9
ROUNDING = 2**-8  # the most that one rounding to bf16 changes a value by


@pytest.fixture(scope="module")
def context(device, kernel_cache):
    return ops.Context(device=device, cache_dir=kernel_cache, tuning="off")


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def normal(*shape, device="cpu"):
    return torch.randn(shape).bfloat16().to(device)


def poisoned(*shape, device, dtype=torch.bfloat16):
    return torch.full(shape, torch.nan, dtype=dtype, device=device)


def check(ours, reference, roundings=1):
    error = relative_error(ours.float().cpu().numpy(), reference.float().cpu().numpy())
    assert error < roundings * ROUNDING


def rms_norm(x, weight):
    return functional.rms_norm(x.float().cpu(), weight.shape, weight.float(), 1e-2)


def test_linear_with_rmsnorm_bias_and_glu(context, device):
    gate, up = [{"weight": normal(ROWS, COLUMNS) / 16, "bias": normal(ROWS)} for _ in range(2)]
    norm, x = normal(COLUMNS), normal(TOKENS, COLUMNS, device=device)
    parts = [ops.Matrix(context, tensors) for tensors in (gate, up)]
    linear = ops.Linear(*parts, max_tokens=8, norm=ops.Norm(norm, 1e-2), gating="silu")
    del parts
    gc.collect()

    whole = poisoned(TOKENS + 2, ROWS, device=device)
    output = whole[1:-1]
    assert linear(x, output) is output
    a, b = [rms_norm(x, norm) @ t["weight"].float().T + t["bias"].float() for t in (gate, up)]
    check(whole[1:-1], functional.silu(a) * b, roundings=2)
    assert whole[[0, -1]].isnan().all()


def test_numpy_arrays_serve_too():
    weight, x, before = np.random.default_rng(0).normal(size=(3, 64, 64)).astype(np.float32)
    matrix = ops.Matrix(ops.Context(device="cpu"), {"weight": weight})
    after = ops.Linear(matrix, max_tokens=64, dtype="f32", accumulate=True)(x, before.copy())
    assert relative_error(after, before + x @ weight.T) < 1e-6


def test_fp8_rows_feed_an_fp8_matrix(context, device):
    codes, row_scales = normal(ROWS, COLUMNS).to(torch.float8_e4m3fn), torch.rand(ROWS, 1) + 0.5
    tensors = {"weight": codes, "weight_scale": row_scales}
    matrix = ops.Matrix(context, tensors, quantization_config={"quant_method": "fbgemm_fp8"})
    assert matrix.quantizer == "fp8_token"
    rows = ops.Rows(context, COLUMNS, max_tokens=TOKENS, consumer=matrix)
    linear = ops.Linear(matrix, max_tokens=TOKENS, prequantized=True)

    x, scales = normal(TOKENS, COLUMNS, device=device), torch.zeros(TOKENS, 1, device=device)
    quantized = rows(x, torch.empty_like(x, dtype=torch.float8_e4m3fn), scales=scales)
    torch.testing.assert_close(scales, x.float().abs().amax(1, keepdim=True) / 448)
    restored = (quantized.float() * scales).cpu()
    check(restored, x, roundings=16)  # E4M3 has four bits fewer
    output = linear(quantized, poisoned(TOKENS, ROWS, device=device), scales=scales)
    check(output, restored @ (codes.float() * row_scales).T)


def test_glu_rows_read_halves_of_one_tensor(context, device):
    rows = ops.Rows(context, COLUMNS, max_tokens=TOKENS, input_stride=2 * COLUMNS, gating="silu")
    gate, up = normal(TOKENS, 2 * COLUMNS, device=device).chunk(2, dim=1)
    output = rows(gate, poisoned(TOKENS, COLUMNS, device=device), up=up)
    check(output, functional.silu(gate.float()) * up.float())


def attend(qkv, frequencies):
    """For one whole sequence, with RoPE."""
    q, k, v = qkv.float().cpu().split([HEADS, KV_HEADS, KV_HEADS], dim=1)
    angles = (torch.arange(len(qkv))[:, None] * frequencies).repeat(1, 2)[:, None]

    def turn(x):
        low, high = x.chunk(2, dim=-1)
        return x * angles.cos() + torch.cat([-high, low], dim=-1) * angles.sin()

    heads_first = [x.transpose(0, 1)[None] for x in (turn(q), turn(k), v)]
    output = functional.scaled_dot_product_attention(*heads_first, is_causal=True, enable_gqa=True)
    return output[0].transpose(0, 1)


@pytest.mark.parametrize("fused", [True, False])
def test_paged_attention(context, device, fused):
    width, frequencies = HEADS + 2 * KV_HEADS, 100 ** -torch.linspace(0, 1, HEAD // 2)
    layer = {"max_tokens": 64, "rope_frequencies": frequencies, "input_stride": width * HEAD}
    attention = ops.Attention(context, HEADS, KV_HEADS, HEAD, fused=fused, **layer)
    write = None if fused else ops.CacheWrite(context, KV_HEADS, HEAD, **layer)
    plan = ops.Plan(context, PAGES)
    cache = poisoned(PAGES, 2, KV_HEADS, BLOCK, HEAD, device=device)
    assert attention.page_bytes == cache[0].nbytes

    def step(qkv, *sequences):
        plan.set(sequences)
        if write:
            qkv, keys, values = qkv.split([HEADS, KV_HEADS, KV_HEADS], dim=1)
            write(plan, cache, keys, values)
        return attention(plan, cache, qkv, poisoned(len(qkv), HEADS, HEAD, device=device))

    a, b = normal(38, width, HEAD, device=device), normal(20, width, HEAD, device=device)
    first = step(a[:37], ops.PlanSequence(0, 37, [7, 2, 5]))
    second = step(torch.cat([a[37:], b]), (37, 1, [7, 2, 5]), (0, 20, [8, 0]))
    # Queries, keys, probabilities and the output are each rounded.
    check(torch.cat([first, second]), torch.cat([attend(x, frequencies) for x in (a, b)]), 4)


def test_wrong_tensors_are_refused():
    context = ops.Context(device="cpu")
    linear = ops.Linear(ops.Matrix(context, {"weight": normal(ROWS, COLUMNS)}), max_tokens=4)
    x, y = normal(4, COLUMNS), normal(4, ROWS)
    quantize = ops.Rows(context, COLUMNS, max_tokens=4, quantizer="fp8_token")
    codes = torch.empty(4, COLUMNS, dtype=torch.uint8)
    attention, plan = ops.Attention(context, 1, 1, HEAD), ops.Plan(context, PAGES)
    plan.set([(0, 1, [0])])
    for call, words in [
        (lambda: linear(x.float(), y), "input must be BF16, not F32"),
        (lambda: linear(x[:, :64], y), r"input must have the shape \[tokens, 192\], not \[4, 64\]"),
        (lambda: linear(x, y[:3]), r"output must have the shape \[4, 80\]"),
        (lambda: linear(normal(COLUMNS, 4).T, y), "input must have strides"),
        (lambda: linear(x, y[:1].expand(4, ROWS)), "output must have strides"),
        (lambda: linear(x.tolist(), y), "input must be a tensor, not list"),
        (lambda: linear(x.flatten()[1 : COLUMNS + 1][None], y[:1]), "not aligned"),
        (lambda: linear(normal(5, COLUMNS), normal(5, ROWS)), "prepared for 1 to 4"),
        (lambda: quantize(x, codes), "scales is missing"),
        (lambda: quantize(x, codes, scales=torch.zeros(3)), "scales must hold 16 bytes"),
        (lambda: attention(plan, x, normal(1, HEAD), normal(1, HEAD)), "cache must hold 36864"),
        (lambda: plan.set([(0, 1, [PAGES])]), "page 9"),
        (lambda: ops.Rows(context, 8, norm=ops.Norm([1.0], 0)), "must hold 8 numbers, not 1"),
        (lambda: ops.Matrix(context, {"qweight": x}), "needs a shape"),
    ]:
        with pytest.raises((TypeError, ValueError, millrace.Error), match=words):
            call()


@pytest.mark.gpu
@pytest.mark.skipif(not has_gpu(), reason="no GPU")
def test_work_keeps_its_place_on_the_callers_stream(kernel_cache):
    device = "cuda"
    context = ops.Context(device=device, cache_dir=kernel_cache)  # tunes, unlike the others
    weight = normal(ROWS, COLUMNS)
    linear = ops.Linear(ops.Matrix(context, {"weight": weight}), max_tokens=TOKENS)
    x, y = poisoned(TOKENS, COLUMNS, device=device), poisoned(TOKENS, ROWS, device=device)
    with pytest.raises(ValueError, match="input must be on cuda:0, but is on cpu"):
        linear(x.cpu(), y)

    side = torch.cuda.Stream()
    for stream in torch.cuda.default_stream(), side:
        late = normal(TOKENS, COLUMNS, device=device)
        with torch.cuda.stream(stream):
            linear(x, y)
            torch.cuda.synchronize()
            torch.cuda._sleep(200_000_000)  # on any other stream, the GEMM would not wait
            result = linear(x.copy_(late), y).clone()
        torch.cuda.synchronize()
        check(result, late.float().cpu() @ weight.float().T)

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=side):
        linear(x, y)
    x.copy_(normal(TOKENS, COLUMNS))
    graph.replay()
    check(y, x.float().cpu() @ weight.float().T)
