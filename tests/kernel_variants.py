"""The variants of the kernels that are compiled for every architecture, at real models' shapes."""

ARCHS = (80, 89, 90, 100, 120)

# A spill in these would slow every step.
HOT = {
    *("stream", "tiled", "panels", "expert_stream", "expert_tiled"),
    *("attend_decode", "attend_prefill", "attend_hopper", "delta_decode", "delta_scan"),
}

DEFAULTS = "bench --prompt 8 --generate 1 --tuning off"
CANDIDATES = "tune --max-batch 2 --prefill-chunk 16 --memory 30G"

GPTQ8 = {"quant_method": "gptq", "bits": 8, "group_size": 128, "sym": True}
LLM_INT8 = {"quant_method": "bitsandbytes", "load_in_8bit": True}
E5M2 = {"quant_method": "fp8", "fmt": "e5m2", "activation_scheme": "dynamic"}
FP8_BLOCKS = E5M2 | {"fmt": "e4m3", "weight_block_size": [128, 128]}
NVFP4 = {"quant_method": "modelopt", "quant_algo": "NVFP4", "ignore": ["lm_head"]}

# A shape in bench/models, its quantisation, other changes to its config, and the command.
MODELS = {
    "bf16": ("Llama-3.1-8B", None, {}, DEFAULTS),
    "int4": ("Llama-3.1-8B", None, {}, f"{DEFAULTS} --quantize int4 --kv-dtype fp8"),
    "fp8": ("Llama-3.1-8B", None, {}, f"{DEFAULTS} --quantize fp8"),
    "nf4": ("Qwen3-4B", None, {}, f"{DEFAULTS} --quantize nf4"),
    "fp8-blocks": ("Qwen3-4B", FP8_BLOCKS, {}, DEFAULTS),
    "e5m2": ("Llama-3.2-1B", E5M2, {"head_dim": 96}, f"{DEFAULTS} --activations 16bit"),
    "int8": ("Llama-3.2-1B", LLM_INT8, {}, DEFAULTS),
    "gptq8-f16": ("Llama-3.2-1B", GPTQ8, {"dtype": "float16"}, DEFAULTS),
    "nvfp4": ("Llama-3.1-8B", NVFP4, {}, f"{CANDIDATES} --activations checkpoint"),
    "gemma": ("Gemma-4-26B-A4B-NVFP4", None, {}, DEFAULTS),
    "gpt-oss": ("gpt-oss-20b", None, {}, DEFAULTS),
    "hybrid": ("Qwen3.5-35B-A3B", None, {}, DEFAULTS),
}

HOPPER, NOT_HOPPER, BLACKWELL = (90,), (80, 89, 100, 120), (100, 120)

# For each model: a kernel, macros that pick one of its variants, and the architectures that have it
# if not all do.
VARIANTS = {
    "bf16": [
        ("stream", "CODE=PLAIN TOKENS=1 OUTPUT_STEP=GATED"),
        ("stream", "CODE=PLAIN TOKENS=8 OUTPUT_STEP=ADD", NOT_HOPPER),
        ("panels", "TOKENS=8 OUTPUT_STEP=ADD SPLITS=2", HOPPER),
        ("panels", "TOKENS=128 OUTPUT_STEP=GATED", HOPPER),
        ("attend_decode", "HEAD_SIZE=128"),
        ("attend_prefill", "HEAD_SIZE=128", NOT_HOPPER),
        ("attend_hopper", "HEAD_SIZE=128", HOPPER),
        ("cache_write", ""),
        ("expand", "EMBED=1"),
        ("rows", "NORM=1"),
        ("output", "OUTPUT_STEP=GATED"),
        ("sample", ""),
        ("copy_words", ""),
        ("fill_random", ""),
        ("read_all", ""),
    ],
    "int4": [
        ("stream", "CODE=UINT4 TOKENS=1 OUTPUT_STEP=GATED"),
        ("stream", "CODE=UINT4 TOKENS=8 OUTPUT_STEP=ADD"),
        ("tiled", "CODE=UINT4 TOKENS=64 OUTPUT_STEP=GATED"),
        ("expand", "CODE=UINT4"),
        ("attend_decode", "CACHE_TYPE=E4M3"),
        ("attend_prefill", "CACHE_TYPE=E4M3", NOT_HOPPER),
        ("attend_hopper", "CACHE_TYPE=E4M3", HOPPER),
    ],
    "fp8": [
        ("stream", "CODE=CODE_E4M3 TOKENS=1 OUTPUT_STEP=GATED"),
        ("panels", "CODE=CODE_E4M3 TOKENS=128 OUTPUT_STEP=GATED", HOPPER),
    ],
    "nf4": [("stream", "CODE=TABLE4 TOKENS=1"), ("tiled", "CODE=TABLE4 TOKENS=64")],
    "fp8-blocks": [
        ("stream", "CODE=CODE_E4M3 TOKENS=1"),
        ("tiled", "CODE=CODE_E4M3 TOKENS=64"),
    ],
    "e5m2": [
        ("stream", "CODE=CODE_E5M2 TOKENS=2"),
        ("tiled", "CODE=CODE_E5M2 TOKENS=32"),
        ("attend_prefill", "HEAD_SIZE=96", HOPPER),
    ],
    "int8": [("stream", "CODE=INT8 TOKENS=4"), ("tiled", "CODE=INT8 TOKENS=16")],
    "gptq8-f16": [
        ("stream", "CODE=UINT8 TOKENS=1 ACTIVATION=F16"),
        ("tiled", "CODE=UINT8 TOKENS=64 ACTIVATION=F16"),
    ],
    "nvfp4": [
        ("stream", "CODE=E2M1 TOKENS=1 OUTPUT_STEP=GATED"),
        ("tiled", "CODE=E2M1 TOKENS=16"),
        ("tiled", "CODE=PLAIN", NOT_HOPPER),
        ("portable", "CODE=E2M1"),
        ("rows", "SCHEME=NVFP4"),
        ("tile_scales", "", BLACKWELL),
    ],
    "gemma": [
        ("attend_decode", "HEAD_SIZE=512"),
        ("attend_prefill", "HEAD_SIZE=512", NOT_HOPPER),
        ("attend_hopper", "HEAD_SIZE=512", HOPPER),
        ("expert_stream", "CODE=E2M1 OUTPUT_STEP=GATED"),
        ("expert_tiled", "CODE=E2M1 TOKENS=64"),
        ("merge", ""),
    ],
    "gpt-oss": [
        ("attend_decode", "HEAD_SIZE=64 SINKS=1"),
        ("attend_prefill", "HEAD_SIZE=64 WINDOW=128", NOT_HOPPER),
        ("attend_hopper", "HEAD_SIZE=64 WINDOW=128", HOPPER),
        ("expert_stream", "SCALE_TYPE=E8M0 OUTPUT_STEP=STORE"),
    ],
    "hybrid": [
        ("attend_decode", "HEAD_SIZE=256"),
        ("attend_prefill", "HEAD_SIZE=256", NOT_HOPPER),
        ("attend_hopper", "HEAD_SIZE=256", HOPPER),
        ("expert_stream", "CODE=PLAIN OUTPUT_STEP=STORE"),
        ("expert_tiled", "CODE=PLAIN TOKENS=16"),
        ("expert_group", ""),
        ("expert_sum", ""),
        ("delta_decode", ""),
        ("delta_solve", ""),
        ("delta_scan", ""),
        ("delta_norm", ""),
    ],
}
