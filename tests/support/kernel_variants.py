"""The variants of the kernels that are compiled for every architecture, at real models' shapes."""

import shlex

from support import ROOT

ARCHS = (80, 89, 90, 100, 120)

# A spill in these would slow every step.
HOT = {
    *("gemv", "gemm_tiled", "gemm_tma", "gemm_persistent", "gemm_fp8_blocks"),
    *("moe_gemv_up", "moe_gemv_down", "moe_tiled", "moe_persistent"),
    *("attention_decode", "attention_prefill", "attention_hopper", "delta_decode", "delta_scan"),
    *("attention_verify", "attention_merge", "delta_recurrent"),
    *("latent_prologue", "latent_absorbed", "latent_output", "latent_expand"),
    *("mamba_scores", "mamba_gate", "short_convolution"),
    *("streams_down", "streams_up", "index_scores", "index_top_k", "attention_sparse"),
    *("convolution", "selector_top_k", "selector_walk"),
    *("scatter", "centroid_top_k", "centroid_logits", "gather_columns"),
}

# Hopper compiles these only if its own kernels fail, or for odd formats.
NOT_FOR_HOPPER = {"gemm_tiled", "moe_tiled"}
HOPPER_ONLY = {
    "attention_hopper",
    "gemm_tma",
    "gemm_persistent",
    "gemm_fp8_blocks",
    "moe_persistent",
}

DEFAULTS = "bench --prompt 8 --generate 1 --tuning off"
CANDIDATES = "tune --max-batch 2 --prefill-chunk 16 --memory 30G"
QWEN4 = f"{DEFAULTS} --context 4096"
DFLASH2 = f"{DEFAULTS} --draft {shlex.quote(str(ROOT))}/bench/models/Qwen3.8-27B-DFlash2"
DRAFTER_SHAPE = f"{DEFAULTS} --draft {shlex.quote(str(ROOT))}/tests/support/drafter_shapes"

GPTQ8 = {"quant_method": "gptq", "bits": 8, "group_size": 128, "sym": True}
LLM_INT8 = {"quant_method": "bitsandbytes", "load_in_8bit": True}
E5M2 = {"quant_method": "fp8", "fmt": "e5m2", "activation_scheme": "dynamic"}
FP8_BLOCKS = E5M2 | {"fmt": "e4m3", "weight_block_size": [128, 128]}
NVFP4 = {"quant_method": "modelopt", "quant_algo": "NVFP4", "ignore": ["lm_head"]}
NEMOTRON = {"model_type": "nemotron_h", "hybrid_override_pattern": "M*", "mamba_num_heads": 64}
LFM2 = {"model_type": "lfm2", "layer_types": ["conv", "full_attention"]}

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
    "fp8-experts": ("Qwen3-30B-A3B-FP8", None, {}, DEFAULTS),
    "verify": ("Qwen3.6-27B-FP8", None, {}, f"{DEFAULTS} --speculate ngram --draft-tokens 7"),
    "verify-gemma": ("Gemma-4-26B-A4B-NVFP4", None, {}, f"{DEFAULTS} --speculate ngram"),
    "mtp": ("Qwen3.6-27B-FP8", None, {}, f"{DEFAULTS} --speculate mtp"),
    "dflash2": ("Qwen3.6-27B-FP8", None, {"num_hidden_layers": 64}, DFLASH2),
    "eagle3": ("Llama-3.1-8B", None, {}, f"{DRAFTER_SHAPE}/eagle3"),
    "assistant": ("Gemma-4-26B-A4B-NVFP4", None, {}, f"{DRAFTER_SHAPE}/assistant"),
    "latent": ("GLM-4.7-Flash", None, {"v_head_dim": 128}, f"{DEFAULTS} --prompt 512"),
    "mamba": ("Llama-3.2-1B", None, NEMOTRON, f"{DEFAULTS} --speculate ngram"),
    "lfm2": ("Llama-3.2-1B", None, LFM2, DEFAULTS),
    "qwen4": ("Qwen3.8-Flash-Next", None, {"num_hidden_layers": 4, "num_experts": 16}, QWEN4),
    "hybrid": ("Qwen3.5-35B-A3B", None, {}, DEFAULTS),
    "deterministic": ("Qwen3.6-27B-FP8", None, {}, f"{DEFAULTS} --deterministic"),
}

# A shape in bench/models, a recipe of bench/random_gguf.py, and changes to the config.
GGUF_MODELS = {
    "q4_k_m": ("Llama-3.1-8B", "Q4_K_M", {}),
    "q4_k_m-experts": ("Qwen3-30B-A3B", "Q4_K_M", {"num_experts": 16}),
    "q3_k": ("Llama-3.2-1B", "Q3_K", {}),
    "iq3_s": ("Llama-3.2-1B", "IQ3_S", {}),
}

# In place of a model: a program of tests/backend/cuda/drivers that prepares operators itself.
# The cache folder is its first argument.
DRIVERS = {
    "rank": "prepare_rank",
    "collectives": "collective_ranks cuda 3 1 deterministic unchecked",
}

HOPPER, NOT_HOPPER, BLACKWELL = (90,), (80, 89, 100, 120), (100, 120)
AMPERE_AND_HOPPER = (80, 90)

# For each model: a kernel, macros that pick one of its variants, and the architectures that have it
# if not all do.
VARIANTS = {
    "bf16": [
        ("gemv", "CODE=PLAIN TOKENS=1 EPILOGUE=GLU"),
        ("gemv", "CODE=PLAIN TOKENS=8 EPILOGUE=ADD", NOT_HOPPER),
        ("gemm_tma", "TOKENS=8 EPILOGUE=ADD SPLIT_K=2", HOPPER),
        ("gemm_tma", "TOKENS=128 EPILOGUE=GLU", HOPPER),
        ("attention_decode", "HEAD_SIZE=128"),
        ("attention_prefill", "HEAD_SIZE=128", NOT_HOPPER),
        ("attention_hopper", "HEAD_SIZE=128", HOPPER),
        ("cache_write", ""),
        ("dequantize", "EMBED=1"),
        ("rows", "NORM=1"),
        ("epilogue", "EPILOGUE=GLU"),
        ("sample", ""),
        ("advance_positions", ""),
        ("copy_words", ""),
        ("fill_random", ""),
        ("read_all", ""),
    ],
    "int4": [
        ("gemv", "CODE=UINT4 TOKENS=1 EPILOGUE=GLU"),
        ("gemv", "CODE=UINT4 TOKENS=8 EPILOGUE=ADD"),
        ("gemm_tiled", "CODE=UINT4 TOKENS=64 EPILOGUE=GLU", NOT_HOPPER),
        ("gemm_tma", "CODE=UINT4 TOKENS=16 EPILOGUE=ADD", HOPPER),
        ("gemm_persistent", "CODE=UINT4 TOKENS=128 TILES=2 EPILOGUE=GLU", HOPPER),
        ("dequantize", "CODE=UINT4"),
        ("attention_decode", "CACHE_TYPE=E4M3"),
        ("attention_prefill", "CACHE_TYPE=E4M3", NOT_HOPPER),
        ("attention_hopper", "CACHE_TYPE=E4M3", HOPPER),
    ],
    "fp8": [
        ("gemv", "CODE=CODE_E4M3 TOKENS=1 EPILOGUE=GLU"),
        ("gemm_tma", "CODE=CODE_E4M3 TOKENS=128 EPILOGUE=GLU", HOPPER),
    ],
    "nf4": [
        ("gemv", "CODE=TABLE4 TOKENS=1"),
        ("gemm_tiled", "CODE=TABLE4 TOKENS=64", NOT_HOPPER),
        ("gemm_tma", "CODE=TABLE4 TOKENS=64", HOPPER),
    ],
    "fp8-blocks": [
        ("gemv", "CODE=CODE_E4M3 TOKENS=1"),
        ("gemm_tiled", "CODE=CODE_E4M3 TOKENS=64", NOT_HOPPER),
        ("gemm_tma", "CODE=CODE_E4M3 TOKENS=64 TOKEN_MAJOR=1", HOPPER),
        ("gemm_fp8_blocks", "EPILOGUE=GLU", HOPPER),
    ],
    "e5m2": [
        ("gemv", "CODE=CODE_E5M2 TOKENS=2"),
        ("gemm_tiled", "CODE=CODE_E5M2 TOKENS=32", NOT_HOPPER),
        ("gemm_tma", "CODE=CODE_E5M2 TOKENS=32", HOPPER),
        ("attention_prefill", "HEAD_SIZE=96", HOPPER),
    ],
    "int8": [("gemv", "CODE=INT8 TOKENS=4"), ("gemm_tiled", "CODE=INT8 TOKENS=16", NOT_HOPPER)],
    "gptq8-f16": [
        ("gemv", "CODE=UINT8 TOKENS=1 ACTIVATION=F16"),
        ("gemm_tiled", "CODE=UINT8 TOKENS=64 ACTIVATION=F16", NOT_HOPPER),
        ("gemm_tma", "CODE=UINT8 TOKENS=64 ACTIVATION=F16", HOPPER),
    ],
    "nvfp4": [
        ("gemv", "CODE=E2M1 TOKENS=1 EPILOGUE=GLU"),
        ("gemm_tiled", "CODE=E2M1 TOKENS=16", NOT_HOPPER),
        ("gemm_tiled", "CODE=PLAIN", NOT_HOPPER),
        ("gemm_portable", "CODE=E2M1"),
        ("rows", "SCHEME=NVFP4"),
        ("tile_scales", "", BLACKWELL),
    ],
    "q4_k_m": [
        ("gemv", "CODE=UINT4 TOKENS=1 EPILOGUE=GLU", AMPERE_AND_HOPPER),
        ("gemv", "CODE=UINT6 TOKENS=1 EPILOGUE=ADD"),
        ("gemm_tiled", "CODE=UINT6 TOKENS=64", (80,)),
        ("gemm_persistent", "CODE=UINT4 TOKENS=128 EPILOGUE=GLU", HOPPER),
        ("gemm_tma", "CODE=UINT6 TOKENS=64 EPILOGUE=ADD", HOPPER),
    ],
    "q4_k_m-experts": [
        ("moe_gemv_down", "CODE=UINT6", HOPPER),
        ("moe_persistent", "CODE=UINT6 TOKENS=128", HOPPER),
    ],
    "q3_k": [
        ("gemm_tiled", "BITS=2 TOKENS=32 EPILOGUE=GLU", (80,)),
        ("gemm_tma", "BITS=2 TOKENS=32", HOPPER),
    ],
    "iq3_s": [("gemv", "HAS_CODEBOOK=1 TOKENS=1 EPILOGUE=GLU", HOPPER)],
    "gemma": [
        ("attention_decode", "HEAD_SIZE=512"),
        ("attention_prefill", "HEAD_SIZE=512", NOT_HOPPER),
        ("attention_hopper", "HEAD_SIZE=512", HOPPER),
        ("moe_gemv_up", "CODE=E2M1"),
        ("moe_tiled", "CODE=E2M1 TOKENS=64", NOT_HOPPER),
        ("moe_persistent", "CODE=E2M1 TOKENS=32 EPILOGUE=GLU", HOPPER),
        ("merge", ""),
    ],
    "gpt-oss": [
        ("attention_decode", "HEAD_SIZE=64 SINKS=1"),
        ("attention_prefill", "HEAD_SIZE=64 WINDOW=128", NOT_HOPPER),
        ("attention_hopper", "HEAD_SIZE=64 WINDOW=128", HOPPER),
        ("moe_gemv_down", "SCALE_TYPE=E8M0"),
        ("moe_persistent", "SCALE_TYPE=E8M0 TOKENS=128 EPILOGUE=GLU", HOPPER),
    ],
    "fp8-experts": [
        ("moe_gemv_down", "FUSED=1", HOPPER),
        ("moe_persistent", "TOKENS=128 OUTPUT_CODES=1", HOPPER),
    ],
    "verify": [
        ("attention_verify", "HEAD_SIZE=256 TEAM_WARPS=1", HOPPER),
        ("attention_verify", "HEAD_SIZE=256 TEAM_WARPS=4"),
        ("attention_merge", ""),
        ("delta_recurrent", "ROUND_TOKENS=8"),
        ("delta_decode", "ROUND_TOKENS=8"),
    ],
    "verify-gemma": [("attention_verify", "HEAD_SIZE=512 TEAM_WARPS=4", HOPPER)],
    "mtp": [("concat", ""), ("shift", "STORES=0"), ("shift", "STORES=1"), ("sample_drafts", "")],
    "dflash2": [
        ("convolution", "ADDS=0"),
        ("convolution", "ADDS=1"),
        ("selector_top_k", ""),
        ("selector_walk", ""),
    ],
    "eagle3": [("scatter", "")],
    "assistant": [("centroid_top_k", ""), ("centroid_logits", "")],
    "hybrid": [
        ("attention_decode", "HEAD_SIZE=256"),
        ("attention_prefill", "HEAD_SIZE=256", NOT_HOPPER),
        ("attention_hopper", "HEAD_SIZE=256", HOPPER),
        ("moe_gemv_down", "CODE=PLAIN"),
        ("moe_tiled", "CODE=PLAIN TOKENS=16", NOT_HOPPER),
        ("moe_route", ""),
        ("moe_sum", ""),
        ("delta_decode", ""),
        ("delta_solve", ""),
        ("delta_scan", ""),
        ("delta_norm", ""),
    ],
    "latent": [
        ("latent_prologue", ""),
        ("latent_absorbed", ""),
        ("latent_output", ""),
        ("latent_expand", ""),
        ("latent_unpad", ""),
    ],
    "mamba": [
        ("delta_decode", "MAMBA=1", AMPERE_AND_HOPPER),
        ("delta_recurrent", "MAMBA=1", AMPERE_AND_HOPPER),
        ("delta_scan", "MAMBA=1", AMPERE_AND_HOPPER),
        ("mamba_scores", ""),
        ("mamba_gate", ""),
    ],
    "lfm2": [("short_convolution", "")],
    "qwen4": [
        *((f"streams_{name}", "") for name in ("down", "up", "norm", "activate", "mix")),
        *((f"ngram_{name}", "") for name in ("embed", "gate", "convolution")),
        *((f"index_{name}", "") for name in ("keys", "scores", "top_k")),
        ("attention_sparse", ""),
        ("sparse_merge", ""),
        ("delta_decode", "SIGMOID_GATE=1", HOPPER),
    ],
    "deterministic": [("delta_recurrent", ""), ("delta_history", "")],
    "rank": [
        ("dequantize", "N_IDS=248320", AMPERE_AND_HOPPER),
        ("moe_gemv_up", "HELD=32", AMPERE_AND_HOPPER),
        ("moe_gemv_down", "HELD=32", AMPERE_AND_HOPPER),
        ("moe_route", "HELD=32", AMPERE_AND_HOPPER),
        ("moe_tiled", "HELD=32 EPILOGUE=GLU", (80,)),
        ("moe_persistent", "HELD=32 EPILOGUE=GLU", HOPPER),
        ("moe_sum", "HELD=32", AMPERE_AND_HOPPER),
        ("moe_gemv_up", "EPILOGUE=RELU2 GROUPS=8", AMPERE_AND_HOPPER),
        ("moe_gemv_down", "GROUPS=8", HOPPER),
        ("moe_tiled", "EPILOGUE=RELU2 SCALES_INPUT=1", (80,)),
        ("moe_persistent", "EPILOGUE=RELU2 SCALES_INPUT=1", HOPPER),
    ],
    "collectives": [
        ("gather_columns", "RANKS=3 VECTOR_BYTES=16"),
        ("sum_ranks", "RANKS=3"),
        ("pdl_fence", "", HOPPER + BLACKWELL),
    ],
}
