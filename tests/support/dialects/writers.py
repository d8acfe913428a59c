"""One matrix through each format's own library: the tensors it stores, and what it reads back.

A writer takes a 16-bit matrix and returns (tensors by suffix, f32 values). Decoders are handed
their scales in f32, so that the values are exact and not rounded to 16 bits once more.
"""

import importlib
import importlib.util
import sys
import types
from pathlib import Path

import pytest
import torch

E4M3 = torch.float8_e4m3fn

# These packages import far more than the modules that we use, and much of it needs a GPU. Their
# __init__ files are passed over, and what those would have defined is given here.
HOLLOW = {
    "awq": {},
    "awq.modules.linear": {},
    "auto_gptq": {},
    "gptqmodel": {"DEBUG_ON": False, "DEVICE_THREAD_POOL": None},
    "gptqmodel.models": {},
    "modelopt": {"__version__": "0"},
    "modelopt.torch": {},
    "modelopt.torch.opt": {},
    "modelopt.torch.quantization": {},
    "modelopt.torch.quantization.backends": {},
    "modelopt.torch.quantization.qtensor": {},
}


def library(name):
    top = name.split(".")[0]
    if top not in sys.modules:
        spec = importlib.util.find_spec(top)
        if spec is None:
            pytest.skip(f"{top} is not installed; see tests/requirements-nodeps.txt")
        for package, names in HOLLOW.items():
            first, *rest = package.split(".")
            if first == top:
                module = sys.modules[package] = types.ModuleType(package)
                module.__path__ = [str(Path(spec.submodule_search_locations[0], *rest))]
                module.__spec__ = importlib.util.spec_from_loader(package, None, is_package=True)
                vars(module).update(names)
    return importlib.import_module(name)


def as_linear(matrix):
    linear = torch.nn.Linear(matrix.shape[1], matrix.shape[0], bias=False, device="meta")
    linear.weight = torch.nn.Parameter(matrix, requires_grad=False)
    return linear


def group_of_each_input(matrix, size, order=None):
    """`order` is None, "shared" by matrices of one width as in real files, or each one's "own"."""
    columns = matrix.shape[1]
    groups = torch.arange(columns, dtype=torch.int32) // (size if size > 0 else columns)
    if order is None:
        return groups
    seed = columns if order == "shared" else int(matrix.float().abs().sum() * 1000)
    return groups[torch.randperm(columns, generator=torch.Generator().manual_seed(seed))]


def ranges(matrix, groups):
    """The least and the greatest of zero and each row's values in each group."""
    empty = torch.zeros(matrix.shape[0], int(groups.max()) + 1)
    index = groups.long().expand(matrix.shape)
    return [empty.scatter_reduce(1, index, matrix.float(), end) for end in ("amin", "amax")]


# ---- FP8 -----------------------------------------------------------------------------------------


def transformers_fp8(matrix, block=None, scale_fmt="float"):
    code = library("transformers.integrations.finegrained_fp8")
    config = types.SimpleNamespace(weight_block_size=block, scale_fmt=scale_fmt)
    owner = types.SimpleNamespace(quantization_config=config)
    stored = code.Fp8Quantize(owner)._quantize_one("x.weight", matrix)
    codes, scales = stored["x.weight"], stored["x.weight_scale_inv"]
    values = code.Fp8Dequantize(owner)._dequantize_one(codes, scales, torch.float32)
    return {"weight": codes, "weight_scale_inv": scales if block else scales.reshape(())}, values


def partial_block_fp8(matrix):
    """transformers refuses partial blocks, so ModelOpt writes them and compressed-tensors reads."""
    stored, _ = modelopt_fp8(matrix, "block")
    codes, scales = stored["weight"], stored["weight_scale"][:, 0, :, 0].to(torch.bfloat16)
    code = library("compressed_tensors.entrypoints.convert.converters.fp8block_dequantizer")
    values = code.FP8BlockDequantizer(dtype=torch.float32)._create_dequantized_weight(codes, scales)
    return {"weight": codes, "weight_scale_inv": scales}, values


def torch_fp8(matrix, per_row, scale_type="float32"):
    """For FBGEMM and AutoFP8, whose own code does not run here: torch's cast."""
    largest = matrix.abs().amax(1, keepdim=True) if per_row else matrix.abs().amax()
    scale = (largest.float() / 448).to(getattr(torch, scale_type))
    codes = (matrix.float() / scale.float()).clamp(-448, 448).to(E4M3)
    return {"weight": codes, "weight_scale": scale}, codes.float() * scale.float()


def torch_cast(matrix, dtype):
    codes = matrix.to(getattr(torch, dtype))
    return {"weight": codes}, codes.float()


def gptqmodel_fp8(matrix, **settings):
    rows, columns = matrix.shape
    code = library("gptqmodel.nn_modules.qlinear.fp8")
    layer = code.TorchFP8Linear(8, -1, True, False, columns, rows, **settings)
    layer.pack_original(as_linear(matrix), None, None)
    stored = {"weight": layer.weight, "weight_scale_inv": layer.weight_scale_inv}
    return stored, layer.dequantize_weight(dtype=torch.float32).T


def modelopt_fp8(matrix, scales):
    code = library("modelopt.torch.quantization.qtensor.fp8_tensor")
    blocks = {-1: 128, -2: 128} if scales == "block" else None
    axis = 0 if scales == "row" else None
    packed, scale = code.FP8QTensor.quantize(matrix.float(), axis=axis, block_sizes=blocks)
    values = packed.dequantize(torch.float32, scale=scale, block_sizes=blocks)
    scale = scale[:, None, :, None] if blocks else scale.squeeze()
    return {"weight": packed._quantized_data, "weight_scale": scale}, values


# ---- Four-bit floats -----------------------------------------------------------------------------


def modelopt_nvfp4(matrix):
    code = library("modelopt.torch.quantization.qtensor.nvfp4_tensor")
    packed, scale, overall = code.NVFP4QTensor.quantize(matrix.float(), 16)
    values = packed.dequantize(
        torch.float32, scale=scale, double_scale=overall, block_sizes={-1: 16}
    )
    stored = {"weight": packed._quantized_data, "weight_scale": scale, "weight_scale_2": overall}
    return stored, values


def gpt_oss_mxfp4(matrix):
    """compressed-tensors writes the bytes, and transformers reads them as one expert."""
    stored, _ = compressed(matrix, num_bits=4, type="float", strategy="group", group_size=32)
    blocks, scales = stored["weight_packed"].unflatten(1, (-1, 16)), stored["weight_scale"]
    code = library("transformers.integrations.mxfp4")
    values = code.convert_moe_packed_tensors(blocks[None], scales[None], dtype=torch.float32)
    return {"weight_blocks": blocks, "weight_scales": scales}, values[0].T


def bitsandbytes_4bit(matrix, kind, nested=False, block=64, container="uint8"):
    code = library("bitsandbytes.functional")
    codes, state = code.quantize_4bit(
        matrix,
        blocksize=block,
        compress_statistics=nested,
        quant_type=kind,
        quant_storage=getattr(torch, container),
    )
    stored = state.as_dict(packed=True)
    state = code.QuantState.from_dict(dict(stored), "cpu")
    # Its AVX-512 decoder misplaces blocks that cross rows. An odd width selects the portable one.
    state.dtype, state.shape = torch.float32, torch.Size([matrix.numel(), 1])
    values = code.dequantize_4bit(codes, state).reshape(matrix.shape)
    return {"weight": codes} | {f"weight.{key}": value for key, value in stored.items()}, values


# ---- Integers ------------------------------------------------------------------------------------


def bitsandbytes_int8(matrix):
    code = library("bitsandbytes.functional")
    codes, largest, _ = code.int8_vectorwise_quant(matrix.half())
    stored = {"weight": codes, "SCB": largest, "weight_format": torch.tensor(0, dtype=torch.uint8)}
    return stored, code.int8_vectorwise_dequant(codes, largest)


def affine_grid(matrix, groups, bits, symmetric=False, zeros_of_0=False):
    """Scales, zero points, and the matrix moved onto their grid: packers leave that to callers."""
    top = 2**bits - 1
    low, high = ranges(matrix, groups)
    if symmetric:
        high = torch.maximum(high, -low)
        low = -high
    scales = ((high - low) / top).half().float()
    zeros = torch.full_like(scales, 2 ** (bits - 1)) if symmetric else (-low / scales).round()
    zeros = zeros.clamp(1, top)
    if zeros_of_0:
        zeros[::3, ::2] = 0
    scale, zero = scales[:, groups.long()], zeros[:, groups.long()]
    return scales, zeros, (((matrix / scale).round() + zero).clamp(0, top) - zero) * scale


def autoawq(matrix, group):
    group = group if group > 0 else matrix.shape[1]
    scales, zeros, rounded = affine_grid(matrix, group_of_each_input(matrix, group), 4)
    layer = library("awq.modules.linear.gemm").WQLinear_GEMM.from_linear(
        as_linear(rounded), 4, group, scales=scales.T, zeros=zeros.T
    )
    decode = library("awq.utils.packing_utils").dequantize_gemm
    values = decode(layer.qweight, layer.qzeros, layer.scales.float(), 4, group)
    return {"qweight": layer.qweight, "qzeros": layer.qzeros, "scales": layer.scales}, values.T


def gptqmodel(matrix, bits, group, version, symmetric=False, order=None, groups=None):
    rows, columns = matrix.shape
    groups = group_of_each_input(matrix, group, order) if groups is None else groups
    scales, zeros, rounded = affine_grid(matrix, groups, bits, symmetric, zeros_of_0=not symmetric)
    code = library("gptqmodel.nn_modules.qlinear.torch")
    layer = code.TorchLinear(bits, group, symmetric, order is not None, columns, rows)
    layer.pack_original(as_linear(rounded), scales, zeros, groups)
    stored_scales, layer.scales = layer.scales, layer.scales.float()
    layer._triton_dequant_enabled = False
    layer._init_wf_unsqueeze_buffers()
    values = layer.dequantize_weight().T
    if version == 1:
        library("gptqmodel.utils.model").convert_gptq_v2_to_v1_format_module(layer, layer)
    stored = {"qweight": layer.qweight, "qzeros": layer.qzeros, "g_idx": layer.g_idx}
    return stored | {"scales": stored_scales}, values


def auto_gptq(matrix, bits, group, order=None):
    """Its layers have no decoder but their forward pass, and always a bias."""
    rows, columns = matrix.shape
    groups = group_of_each_input(matrix, group, order)
    scales, zeros, rounded = affine_grid(matrix, groups, bits, symmetric=True)
    code = library("auto_gptq.nn_modules.qlinear.qlinear_cuda")
    layer = code.QuantLinear(bits, group, columns, rows, bias=True)
    layer.pack(as_linear(rounded), scales, zeros, groups)
    stored = dict(layer.state_dict()) | {"scales": layer.scales.half()}  # as its models save them
    layer.scales = layer.scales.float()
    return stored, layer(torch.eye(columns)).T


def mlx(matrix, bits, group):
    mx = library("mlx.core")
    dtype = mx.float16 if matrix.dtype == torch.float16 else mx.bfloat16
    words, *grids = mx.quantize(mx.array(matrix.float().numpy()).astype(dtype), group, bits)
    grids = [grid.astype(mx.float32) for grid in grids]
    values = mx.dequantize(words, *grids, group, bits)
    scales, biases = (torch.tensor(grid.tolist()).to(matrix.dtype) for grid in grids)
    words = torch.frombuffer(bytearray(words), dtype=torch.uint32).reshape(words.shape)
    values = torch.frombuffer(bytearray(values), dtype=torch.float32).reshape(values.shape)
    return {"weight": words, "scales": scales, "biases": biases}, values


# ---- compressed-tensors --------------------------------------------------------------------------


def compressed_format(weights, inputs=None):
    if weights["type"] == "int":
        return "int-quantized" if inputs else "pack-quantized"
    if weights["num_bits"] == 8:
        return "float-quantized"
    return "nvfp4-pack-quantized" if weights["group_size"] == 16 else "mxfp4-pack-quantized"


def calibrate(matrix, arguments, order):
    """What llm-compressor's min-max observer leaves in a module."""
    helpers = library("compressed_tensors.quantization.utils")
    state = {"weight": matrix}
    if arguments.strategy == "block":
        rows, columns = arguments.block_structure
        pooled = torch.max_pool2d(matrix.abs()[None].float(), (rows, columns), ceil_mode=True)[0]
        low, high = -pooled, pooled
    else:
        groups = group_of_each_input(matrix, arguments.group_size or -1, order)
        low, high = ranges(matrix, groups)
        state |= {"weight_g_idx": groups} if order else {}
    if arguments.strategy == "tensor":
        low, high = low.min(), high.max()
    if arguments.strategy == "tensor_group":
        state["weight_global_scale"] = helpers.generate_gparam(low.min(), high.max())
    state["weight_scale"], state["weight_zero_point"] = helpers.calculate_qparams(
        low.to(matrix.dtype), high.to(matrix.dtype), arguments, state.get("weight_global_scale")
    )
    return state


def compressed(matrix, inputs=None, order=None, **weights):
    schemes = library("compressed_tensors.quantization")
    name = compressed_format(weights, inputs)
    scale_type = {"nvfp4-pack-quantized": E4M3, "mxfp4-pack-quantized": torch.uint8}.get(name)
    arguments = schemes.QuantizationArgs(**weights, scale_dtype=scale_type)
    scheme = schemes.QuantizationScheme(targets=["Linear"], weights=arguments)
    compressor = library("compressed_tensors").BaseCompressor.get_value_from_registry(name)
    stored = compressor.compress(calibrate(matrix, arguments, order), scheme)

    forward = library("compressed_tensors.quantization.lifecycle.forward")
    scale = stored["weight_scale"].float()
    if name == "nvfp4-pack-quantized":  # its decompress() is these two steps, but in bf16
        unpack = library("compressed_tensors.compressors.nvfp4.helpers").unpack_fp4_from_uint8
        codes = unpack(stored["weight_packed"], *matrix.shape, dtype=torch.float32)
        return stored, forward.dequantize(codes, scale, global_scale=stored["weight_global_scale"])
    if arguments.strategy in ("block", "group") and "weight" in stored:  # it would guess the sizes
        zero = stored.get("weight_zero_point")
        return stored, forward.dequantize(stored["weight"], scale, zero, args=arguments)
    widened = stored if scale_type else stored | {"weight_scale": scale}
    return stored, compressor.decompress(widened, scheme)["weight"].float()
