"""The one list of dialects under test. Importing it loads neither torch nor their libraries."""

import dataclasses
import importlib
from collections.abc import Callable

# No size is a multiple of 128, and one is not even a multiple of 32.
AWKWARD = {"hidden_size": 96, "intermediate_size": 208}

# Small enough that the largest inputs saturate, so that a scale which is misread shows.
INPUT_SCALE = 5 / 448
NVFP4_INPUT_SCALE = 5 / (448 * 6)


def call(module, function, *fixed, **options):
    def run(first):
        import torch

        found = getattr(importlib.import_module(f"support.dialects.{module}"), function)
        with torch.compiler.set_stance("force_eager"):  # some libraries would compile for minutes
            return found(first, *fixed, **options)

    return run


def writer(function, *fixed, **options):
    return call("writers", function, *fixed, **options)


def rounds(function, *fixed, **options):
    return call("rounding", function, *fixed, **options)


@dataclasses.dataclass(frozen=True)
class Case:
    name: str
    settings: dict | None  # the quantization_config
    write: Callable
    format: str  # what a matrix of 256 inputs must become, and the type of its scale grid
    in_place: bool = True  # the elements are used where they lie in the file
    sizes: tuple = ((328, 640),)  # of single matrices: more than one task, and awkward
    model: dict = dataclasses.field(default_factory=dict)  # keys of config.json
    # How a linear's inputs are rounded, and the scalars that are stored beside it for that.
    round_inputs: Callable | None = None
    input_tensors: dict = dataclasses.field(default_factory=dict)
    kv_scales: dict = dataclasses.field(default_factory=dict)  # under self_attn: keys, then values
    writers: dict = dataclasses.field(default_factory=dict)  # exceptions by module; None: plain
    side_file: str | None = None  # holds the settings in place of config.json
    on_gpu: bool = False  # dialects end at the loader, so a GPU sees each kind of weight once


def fp8(**settings):
    return {"quant_method": "fp8"} | settings


def gptqmodel_fp8(name, format, element, method, block=None, **others):
    settings = {"format": element, "weight_scale_method": method, "weight_block_size": block}
    config = fp8(weight_scale_semantics="inverse", **settings)
    return Case(name, config, writer("gptqmodel_fp8", **settings), format, **others)


def modelopt(algorithm, **settings):
    return {"quant_method": "modelopt", "quant_algo": algorithm, "ignore": ["lm_head"]} | settings


def bitsandbytes(name, format, kind, skipped=None, options=None, **others):
    settings = {
        "quant_method": "bitsandbytes",
        "load_in_4bit": True,
        "bnb_4bit_quant_type": kind,
        "llm_int8_skip_modules": skipped,
    }
    write = writer("bitsandbytes_4bit", kind, **(options or {}))
    return Case(name, settings, write, format, in_place=False, **others)


def gptq(bits, group, **settings):
    return {"quant_method": "gptq", "bits": bits, "group_size": group} | settings


def scheme(bits, kind, strategy, **others):
    return {"num_bits": bits, "type": kind, "strategy": strategy} | others


def compressed_settings(format, **groups):
    return {
        "quant_method": "compressed-tensors",
        "format": format,
        "config_groups": groups,
        "ignore": ["lm_head"],
    }


def compressed(name, format, stored_as, weights, inputs=None, order=None, **others):
    group = {"targets": ["Linear"], "weights": weights, "input_activations": inputs}
    write = writer("compressed", inputs, order, **weights)
    return Case(name, compressed_settings(stored_as, group_0=group), write, format, **others)


BLOCKS = ((384, 640),)
WORDS = ((352, 640),)  # AutoAWQ and AutoGPTQ pack 32 rows at a time
NVFP4 = scheme(4, "float", "tensor_group", group_size=16)
FP8_ROWS = scheme(8, "float", "channel")
MLP = ("gate_proj", "up_proj", "down_proj")
ATTENTION = ("q_proj", "k_proj", "v_proj", "o_proj")
F16 = {"torch_dtype": "float16"}
STATIC = {
    "round_inputs": rounds("e4m3", INPUT_SCALE),
    "input_tensors": {"input_scale": INPUT_SCALE},
}

# fmt: off
FP8_CASES = [
    Case("fp8-static", fp8(activation_scheme="static", ignored_layers=["lm_head"]),
         writer("torch_fp8", False, "bfloat16"), "e4m3", **STATIC,
         kv_scales={"k_proj.output_scale": 0.01, "v_proj.output_scale": 0.006}),
    Case("fp8-transformers", fp8(activation_scheme="static", weight_block_size=None),
         writer("transformers_fp8"), "e4m3", round_inputs=rounds("e4m3", INPUT_SCALE),
         input_tensors={"activation_scale": INPUT_SCALE}),
    Case("fp8-dynamic", fp8(activation_scheme="dynamic"), writer("torch_fp8", True, "float16"),
         "e4m3", round_inputs=rounds("e4m3_token"), kv_scales={"kv_scale": 0.01}),
    Case("fp8-block", fp8(activation_scheme="dynamic", fmt="e4m3", weight_block_size=[128, 128]),
         writer("partial_block_fp8"), "e4m3-b128x128 bf16", sizes=((576, 200),),
         round_inputs=rounds("e4m3_group"), model={"intermediate_size": 192}, on_gpu=True),
    Case("fp8-ue8m0", fp8(weight_block_size=[128, 128], scale_fmt="ue8m0"),
         writer("transformers_fp8", (128, 128), "ue8m0"), "e4m3-b128x128 e8m0", sizes=BLOCKS,
         round_inputs=rounds("e4m3_group", True), model={"num_key_value_heads": 2}, on_gpu=True),
    Case("e5m2-unscaled", None, writer("torch_cast", "float8_e5m2"), "e5m2", model=AWKWARD,
         on_gpu=True),
    Case("e4m3-unscaled", fp8(weight_scale_method="none"), writer("torch_cast", "float8_e4m3fn"),
         "e4m3"),
    Case("fbgemm", {"quant_method": "fbgemm_fp8", "activation_scale_ub": 3.0},
         writer("torch_fp8", True), "e4m3", round_inputs=rounds("e4m3_token", 3.0), model=AWKWARD,
         on_gpu=True),
    gptqmodel_fp8("gptqmodel-fp8-tensor", "e4m3", "float8_e4m3fn", "tensor"),
    gptqmodel_fp8("gptqmodel-e5m2-row", "e5m2", "float8_e5m2", "row"),
    gptqmodel_fp8("gptqmodel-fp8-block", "e4m3-b64x32 f32", "float8_e4m3fn", "block", [64, 32],
                  sizes=BLOCKS),
    Case("modelopt-fp8", {"quantization": {"quant_algo": "FP8", "exclude_modules": ["lm_head"]}},
         writer("modelopt_fp8", "tensor"), "e4m3", **STATIC, side_file="hf_quant_config.json",
         kv_scales={"k_proj.k_scale": 0.01, "v_proj.v_scale": 0.006}, on_gpu=True),
    Case("modelopt-fp8-row", modelopt("FP8_PER_CHANNEL_PER_TOKEN"), writer("modelopt_fp8", "row"),
         "e4m3", round_inputs=rounds("e4m3_token")),
    Case("modelopt-fp8-block", modelopt("fp8_pb_wo"), writer("modelopt_fp8", "block"),
         "e4m3-b128x128 f32"),
    compressed("ct-fp8-static", "e4m3", "float-quantized", scheme(8, "float", "tensor"),
               scheme(8, "float", "tensor"), **STATIC),
    compressed("ct-fp8-dynamic", "e4m3", "float-quantized", FP8_ROWS,
               scheme(8, "float", "token", dynamic=True), round_inputs=rounds("e4m3_token"),
               kv_scales={"k_scale": [0.01, 0.004], "v_scale": [0.003, 0.008]},
               model={"num_key_value_heads": 2}, on_gpu=True),
    compressed("ct-fp8-block", "e4m3-b128x128 bf16", "float-quantized",
               scheme(8, "float", "block", block_structure=[128, 128]),
               scheme(8, "float", "group", group_size=128, dynamic=True),
               round_inputs=rounds("e4m3_group")),
]

FP4_CASES = [
    Case("modelopt-nvfp4", modelopt("NVFP4", group_size=16), writer("modelopt_nvfp4"),
         "e2m1-g16 e4m3", sizes=((328, 640), (96, 10944)), on_gpu=True,
         round_inputs=rounds("nvfp4", NVFP4_INPUT_SCALE),
         input_tensors={"input_scale": NVFP4_INPUT_SCALE}),
    Case("modelopt-mixed",
         modelopt("MIXED_PRECISION", quantized_layers={
             "model.layers.0.self_attn.q_proj": {"quant_algo": "fp8_pb_wo"},
             "model.layers.0.self_attn.v_proj": {"quant_algo": "FP8"},
             "lm_head": {"quant_algo": "W4A16_NVFP4", "group_size": 16},
             **{f"model.layers.0.mlp.{name}": {"quant_algo": "W4A16_NVFP4"} for name in MLP},
         }, ignore=[]),
         writer("modelopt_nvfp4"), "e2m1-g16 e4m3", model=AWKWARD, on_gpu=True,
         writers={"q_proj": writer("modelopt_fp8", "block"), "k_proj": None, "o_proj": None,
                  "v_proj": writer("modelopt_fp8", "tensor"), "lm_head": writer("modelopt_nvfp4")}),
    compressed("ct-nvfp4", "e2m1-g16 e4m3", "nvfp4-pack-quantized", NVFP4,
               NVFP4 | {"dynamic": "local"}, round_inputs=rounds("nvfp4", NVFP4_INPUT_SCALE),
               input_tensors={"input_global_scale": 1 / NVFP4_INPUT_SCALE}),
    Case("ct-mixed",
         compressed_settings("mixed-precision",
                             group_0={"targets": ["Linear"], "weights": NVFP4},
                             group_1={"targets": ["re:.*self_attn"], "weights": FP8_ROWS}),
         writer("compressed", **NVFP4), "e2m1-g16 e4m3",
         writers=dict.fromkeys(ATTENTION, writer("compressed", **FP8_ROWS))),
    compressed("ct-mxfp4", "e2m1-g32 e8m0", "mxfp4-pack-quantized",
               scheme(4, "float", "group", group_size=32), on_gpu=True),
    Case("mxfp4", {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn"]},
         writer("gpt_oss_mxfp4"), "e2m1-g32 e8m0", writers=dict.fromkeys(ATTENTION)),
    bitsandbytes("bnb-nf4-nested", "table4-g64 f32", "nf4", ["lm_head", "k_proj"], {"nested": True},
                 sizes=((328, 640), (96, 10944)), writers={"k_proj": None}, on_gpu=True),
    bitsandbytes("bnb-fp4-crossing", "table4-g64 f32", "fp4", sizes=((300, 100), (7, 33)),
                 model={"hidden_size": 96, "intermediate_size": 100}, on_gpu=True),
    bitsandbytes("bnb-nf4-bf16-4096", "table4-g256 f32", "nf4",
                 options={"nested": True, "block": 4096, "container": "bfloat16"}),
    bitsandbytes("bnb-fp4-f16-32", "table4-g32 f32", "fp4",
                 options={"nested": True, "block": 32, "container": "float16"}),
    bitsandbytes("bnb-nf4-f32-128", "table4-g128 f32", "nf4",
                 options={"block": 128, "container": "float32"}),
]

INTEGER_CASES = [
    Case("bnb-int8", {"quant_method": "bitsandbytes", "load_in_8bit": True},
         writer("bitsandbytes_int8"), "int8", sizes=((300, 101),)),
    Case("awq", {"quant_method": "awq", "bits": 4, "group_size": 128, "version": "GEMM"},
         writer("autoawq", 128), "uint4-g128-zeros f16", in_place=False, sizes=WORDS,
         model=F16 | {"attention_bias": True}, on_gpu=True),
    Case("awq-rows", {"w_bit": 4, "q_group_size": -1, "version": "gemm"}, writer("autoawq", -1),
         "uint4-g256-zeros f16", in_place=False, sizes=((288, 100),),
         model={"hidden_size": 96, "intermediate_size": 160},
         side_file="quant_config.json"),
    Case("gptq-v1", gptq(4, 128, sym=False), writer("gptqmodel", 4, 128, 1),
         "uint4-g128-zeros f16", in_place=False, sizes=((328, 640), (96, 10944)),
         model={"intermediate_size": 208}, on_gpu=True),
    Case("gptq-v2", gptq(4, 128, sym=False, checkpoint_format="gptq_v2"),
         writer("gptqmodel", 4, 128, 2), "uint4-g128-zeros f16", in_place=False,
         model={"intermediate_size": 208}),
    Case("gptq-8-act-order", gptq(8, 64, sym=False, desc_act=True, lm_head=True),
         writer("gptqmodel", 8, 64, 1, order="own"), "uint8-g64-zeros-permuted f16",
         in_place=False, model=AWKWARD, on_gpu=True,
         writers={"lm_head": writer("gptqmodel", 8, 64, 1, order="own")}),
    Case("gptq-dynamic",
         gptq(8, -1, format="gptq_v2",
              dynamic={r"-:.*\.o_proj": {}, r"+:.*\.mlp\.": {"bits": 4, "group_size": 32}}),
         writer("gptqmodel", 4, 32, 2, True), "uint4-g32 f16", in_place=False,
         writers=dict.fromkeys(ATTENTION, writer("gptqmodel", 8, -1, 2, True)) | {"o_proj": None}),
    Case("auto-gptq-act-order", {"bits": 4, "group_size": 128, "desc_act": True, "sym": True},
         writer("auto_gptq", 4, 128, "shared"), "uint4-g128-permuted f16", in_place=False,
         sizes=WORDS, model=F16, side_file="quantize_config.json", on_gpu=True),
    compressed("ct-w4a16", "uint4-g128 bf16", "pack-quantized",
               scheme(4, "int", "group", group_size=128), on_gpu=True),
    compressed("ct-w4a16-act-order", "uint4-g32-zeros-permuted bf16", "pack-quantized",
               scheme(4, "int", "group", group_size=32, symmetric=False, actorder="group"),
               order="own", in_place=False, sizes=((300, 640),)),
    compressed("ct-w4a16-rows", "uint4", "pack-quantized", scheme(4, "int", "channel"),
               sizes=((300, 101),), model={"hidden_size": 96, "intermediate_size": 100},
               on_gpu=True),
    compressed("ct-w8a16", "uint8-g64-zeros bf16", "pack-quantized",
               scheme(8, "int", "group", group_size=64, symmetric=False), sizes=((301, 640),)),
    compressed("ct-w8a8", "int8", "int-quantized", scheme(8, "int", "channel"),
               scheme(8, "int", "token", dynamic=True), round_inputs=rounds("int8_token"),
               model=AWKWARD, on_gpu=True),
    compressed("ct-w8a8-static", "uint8-g256-zeros bf16", "int-quantized",
               scheme(8, "int", "channel", symmetric=False),
               scheme(8, "int", "tensor", symmetric=False), in_place=False, model=AWKWARD,
               round_inputs=rounds("int8", 0.04, -30), on_gpu=True,
               input_tensors={"input_scale": 0.04, "input_zero_point": -30}),
    Case("mlx-4bit", {"bits": 4, "group_size": 64}, writer("mlx", 4, 64), "uint4-g64-offsets bf16",
         writers={"embed_tokens": writer("mlx", 4, 64)}, model={"tie_word_embeddings": True},
         on_gpu=True),
    Case("mlx-8bit",
         {"bits": 8, "group_size": 32, "mode": "affine", "lm_head": {"bits": 4, "group_size": 32}},
         writer("mlx", 8, 32), "uint8-g32-offsets bf16",
         writers={"embed_tokens": writer("mlx", 8, 32), "lm_head": writer("mlx", 4, 32)},
         model={"hidden_size": 96, "intermediate_size": 160}, on_gpu=True),
]
# fmt: on

CASES = {case.name: case for case in FP8_CASES + FP4_CASES + INTEGER_CASES}
