"""The chat template, end tokens and default sampling of a GGUF file."""

import json

import pytest
from millrace import Chat, Model
from support import BUILD, llama_cpp, millrace, refusal
from support.gguf_keys import write_keys
from support.serving import Server

FACTS = BUILD / "tests" / "model_facts"
HELLO = [{"role": "user", "content": "a"}]
TOOLS = [{"type": "function", "function": {"name": "f"}}]


@pytest.fixture
def write(tmp_path):
    def write_model(keys, specials=()):
        tokens = ["<unk>", "<s>", "</s>", "<pad>", "a", *specials]
        usual = {
            "general.architecture": "llama",
            "llama.block_count": 1,
            "llama.context_length": 64,
            "llama.embedding_length": 64,
            "llama.feed_forward_length": 64,
            "llama.attention.head_count": 1,
            "llama.attention.layer_norm_rms_epsilon": 1e-5,
            "model": "llama",
            "tokens": tokens,
            "scores": [0.0] * len(tokens),
        }
        matrices = ["attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"]
        norms = ["blk.0.attn_norm", "blk.0.ffn_norm", "output_norm"]
        shapes = [("token_embd.weight", (len(tokens), 64))]
        shapes += [(f"blk.0.{name}.weight", (64, 64)) for name in matrices]
        shapes += [(f"{name}.weight", (64,)) for name in norms]
        return write_keys(tmp_path / "m.gguf", usual | keys, shapes)

    return write_model


def facts(file):
    return json.loads(millrace(file, program=FACTS))


def sampling(**settings):
    return {f"general.sampling.{name}": value for name, value in settings.items()}


# ---- Templates ----


def test_templates_by_name_and_their_variables(write):
    turn = "{{ messages[0].content }}"
    keys = {
        "padding_token_id": 3,
        "tokenizer.chat_template": "{{ bos_token ~ unk_token ~ pad_token ~ mask_token }}" + turn,
        "tokenizer.chat_template.tool_use": "{{ tools | tojson }}{{ eos_token }}" + turn,
        "tokenizer.chat_template.rag": "{% never compiled %}",
    }
    model = Model(write(keys), without_weights=True)
    assert model.render(Chat(HELLO)) == "<s><unk><pad>a"
    assert model.render(Chat(HELLO, TOOLS)) == json.dumps(TOOLS) + "</s>a"
    replaced = Model(write(keys), without_weights=True, chat_template=turn + "{{ eos_token }}")
    assert replaced.render(Chat(HELLO)) == "a</s>"


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (None, "has no chat template"),
        (b"\xff", "tokenizer.chat_template is not UTF-8"),
        (3, "tokenizer.chat_template is an integer"),
    ],
)
def test_a_missing_or_bad_template_leaves_the_tokenizer(write, source, message):
    file = write({"tokenizer.chat_template": source, "add_space_prefix": False})
    assert message in refusal("tokenize", file, "--chat", stdin=json.dumps({"messages": HELLO}))
    assert json.loads(millrace("tokenize", file, stdin="a")) == [1, 4]


# ---- End tokens and sampling ----


@pytest.mark.parametrize(
    ("keys", "specials", "ends"),
    [
        ({}, ["<|im_start|>"], [2]),
        (
            {"eos_token_id": 5, "eot_token_id": 6, "eom_token_id": 7},
            ["<x>", "<y>", "<z>"],
            [5, 6, 7],
        ),
        (
            {},
            ["<|eot_id|>", "<|im_end|>", "<end_of_turn>", "<turn|>", "<|end|>"],
            [2, 5, 6, 7, 8, 9],
        ),
        ({"eot_token_id": 5}, ["<|end|>", "<|return|>", "<|call|>"], [2, 6, 7]),
        ({}, ["<|eom|>", "<|eot|>"], [2, 5, 6]),
        ({}, ["<|eom|>", "<|eot|>", "<|message|>"], [2, 6]),
        ({"model": "none", "tokens": None, "eos_token_id": 3}, [], [3]),
    ],
)
def test_end_tokens_by_key_and_by_spelling(write, keys, specials, ends):
    assert facts(write(keys, specials))["end_tokens"] == ends


def test_default_sampling(write):
    assert facts(write({}))["sampling"] == [0, 0, 0, 0, 0]
    assert facts(write(sampling(top_k=3)))["sampling"] == [1, 3, 0, 0, 0]
    obeyed = sampling(temp=0.7, top_k=20, top_p=0.8, min_p=0.1, penalty_repeat=1.05)
    idle = sampling(mirostat=0, mirostat_tau=5.0, xtc_probability=0.0, penalty_last_n=-1)
    read = facts(write(obeyed | idle | {"suppress_tokens": [4, 3]}))
    assert (read["sampling"], read["banned"]) == ([0.7, 20, 0.8, 0.1, 1.05], [4, 3])


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (sampling(mirostat=2), "general.sampling.mirostat is not supported"),
        (sampling(xtc_probability=0.5), "general.sampling.xtc_probability is not supported"),
        (sampling(penalty_last_n=64), "general.sampling.penalty_last_n is not supported"),
        (sampling(sequence="top_k"), "general.sampling.sequence is not supported"),
        (sampling(top_p=1.5), "general.sampling.top_p is 1.5"),
        (sampling(top_k=1.5), "general.sampling.top_k is a number"),
        (sampling(temp="hot"), "general.sampling.temp is a string"),
        ({"suppress_tokens": [-1]}, "suppress_tokens[0] is not a token id"),
        ({"eot_token_id": 99}, "eot_token_id is 99"),
    ],
)
def test_other_settings_are_refused_by_name(write, keys, message):
    assert message in refusal(write(keys), program=FACTS)


def test_overrides_replace_and_drop_the_files_settings(write):
    file = write(sampling(temp=100.0, mirostat=2))

    def replies(**overrides):
        given = json.dumps(overrides | sampling(mirostat=None))
        with Server(file, "--override-generation-config", given) as server:
            fields = {"prompt": [4], "max_tokens": 30, "ignore_eos": True, "return_token_ids": True}
            answers = [server.post("/v1/completions", seed=seed, **fields) for seed in range(2)]
        return {tuple(answer["choices"][0]["token_ids"]) for answer in answers}

    assert len(replies()) == 2
    assert len(replies(temperature=0)) == 1


# ---- A trained model ----


def test_smollm2_converted_by_llama_cpp_chats(smollm2, llama_cpp_source):
    file = llama_cpp.cached(
        f"smollm2-q8_0-{llama_cpp.VERSION}.gguf",
        lambda path: llama_cpp.convert(llama_cpp_source, smollm2, path, "q8_0"),
    )
    question = "What is the capital of France?"
    messages = [{"role": "user", "content": question}]
    texts = (llama_cpp_source / "models" / "ggml-vocab-qwen35.gguf.inp").read_text("utf-8")
    ours, theirs = (Model(name, without_weights=True) for name in (file, smollm2))
    for prompt in (texts, "<|im_start|>a\x04<|im_end|>", Chat(messages)):
        ids = theirs.encode(prompt)
        assert ours.encode(prompt) == ids
        assert ours.decode(ids) == theirs.decode(ids)

    reply = millrace("run", file, question, "--device", "cpu", "--max-tokens", 100)
    assert "Paris" in reply
    with Server(file, "--max-model-len", 256) as server:
        (choice,) = server.post("/v1/chat/completions", messages=messages, temperature=0)["choices"]
    assert (choice["message"]["content"], choice["finish_reason"]) == (reply.strip(), "stop")
