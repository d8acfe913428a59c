"""llama.cpp's converter, run in this process on tiny checkpoints that have no tokenizer."""

import contextlib
import importlib
import json
import sys

CLASSES = {
    "llama": "Llama",
    "mixtral": "Mixtral",
    "phi3": "Phi3",
    "qwen2": "Qwen2",
    "qwen3": "Qwen3",
    "qwen3_moe": "Qwen3Moe",
    "qwen3_5_text": "Qwen3_5",
    "qwen3_5_moe_text": "Qwen3_5Moe",
    "gemma2": "Gemma2",
    "gemma3_text": "Gemma3",
    "gemma4_text": "Gemma4",
    "gpt_oss": "GptOss",
    "qwen3_next": "Qwen3Next",
    "deepseek_v2": "DeepseekV2",
    "deepseek_v3": "DeepseekV3",
    "glm4_moe": "Glm4Moe",
    "glm4_moe_lite": "Glm4MoeLite",
    "granite": "Granite",
    "granitemoehybrid": "GraniteMoeHybrid",
    "nemotron_h": "NemotronH",
    "lfm2": "Lfm2",
    "lfm2_moe": "Lfm2Moe",
    "laguna": "Laguna",
}

own_modules = {}


def take_modules():
    names = [name for name in sys.modules if name.split(".")[0] in ("gguf", "conversion")]
    return {name: sys.modules.pop(name) for name in names}


@contextlib.contextmanager
def imported(source):
    """The converter needs its own gguf, and other tests the installed one."""
    installed, path = take_modules(), sys.path[:]
    sys.modules.update(own_modules)
    sys.path[:0] = [str(source), str(source / "gguf-py")]
    try:
        yield importlib.import_module("conversion"), importlib.import_module("gguf")
    finally:
        own_modules.update(take_modules())
        sys.modules.update(installed)
        sys.path[:] = path


def convert(source, folder, file, outtype="BF16", type_of=None, **options):
    """`type_of` may name a type for a GGUF tensor. `options` are the converter's."""
    config = json.loads((folder / "config.json").read_text())
    config.setdefault("architectures", [f"{CLASSES.get(config['model_type'])}ForCausalLM"])
    (folder / "config.json").write_text(json.dumps(config))
    text = config.get("text_config", config)
    if text["model_type"] in ("gemma3_text", "gemma4_text", "gemma4_unified_text"):
        tokenizer = {"model": {"vocab": [""] * text["vocab_size"]}, "added_tokens": []}
        (folder / "tokenizer.json").write_text(json.dumps(tokenizer))  # to count the rows

    with imported(source) as (conversion, gguf):
        usual = conversion.get_model_class(config["architectures"][0])
        if config["model_type"] == "mistral3":  # whose class would hand over to one of these
            is_latent = text["model_type"] == "mistral4"
            usual = usual.Mistral4Model if is_latent else usual.Ministral3Model

        class Converter(usual):
            model_arch = usual.model_arch
            no_mtp = not text.keys() & {"mtp_num_hidden_layers", "num_nextn_predict_layers"}

            def set_vocab(self):
                self.gguf_writer.add_tokenizer_model("none")

            def tensor_force_quant(self, name, new_name, bid, n_dims):
                kind = type_of and type_of(new_name)
                return gguf.GGMLQuantizationType[kind] if kind else False

        if config["model_type"] == "nemotron_h":  # transformers' defaults would give it experts
            options["hparams"] = config
        kind = gguf.LlamaFileType["ALL_F32" if outtype == "F32" else f"MOSTLY_{outtype}"]
        Converter(folder, kind, file, eager=True, **options).write()
    (folder / "tokenizer.json").unlink(missing_ok=True)
    return file
