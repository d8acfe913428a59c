"""Overrides of config.json and generation_config.json count as if the files had been edited."""

import json

import numpy as np
import pytest
from support import families, millrace, oracle, refusal
from support.serving import write_config, write_scripted_model

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 48}
LINEAR = {"rope_type": "linear", "factor": 3.0}
BASE = {"rope_theta": 700.0}
PARTIAL = BASE | {"partial_rotary_factor": 0.25}
PLAIN = {"rope_type": "default"}
BY_LAYER = {"full_attention": PLAIN | BASE, "sliding_attention": PLAIN | {"rope_theta": 90.0}}

# The family; what its file says; the overrides; and what an edited file would say.
CASES = {
    "a number": ("qwen3", BASE, {"rms_norm_eps": 0.5}, BASE | {"rms_norm_eps": 0.5}),
    "yarn": ("qwen3", BASE, {"rope_scaling": YARN}, BASE | {"rope_scaling": YARN}),
    "an object is replaced": (
        "qwen3",
        BASE | {"rope_scaling": YARN | {"attention_factor": 2.0}},
        {"rope_scaling": YARN},
        BASE | {"rope_scaling": YARN},
    ),
    "the new spelling over the old": (
        "qwen3",
        BASE | {"rope_scaling": LINEAR},
        {"rope_parameters": YARN},
        BASE | {"rope_scaling": YARN},
    ),
    "the old spelling over the new": (
        "qwen3",
        {"rope_parameters": PLAIN | BASE},
        {"rope_scaling": YARN},
        BASE | {"rope_scaling": YARN},
    ),
    "no scaling": ("qwen3", {"rope_parameters": YARN | BASE}, {"rope_scaling": None}, BASE),
    "the base alone": (
        "qwen3",
        {"rope_parameters": YARN | BASE},
        {"rope_theta": 90.0},
        {"rope_parameters": YARN | {"rope_theta": 90.0}},
    ),
    "text_config for a text model": (
        "qwen3",
        BASE,
        {"text_config": {"rope_parameters": YARN}},
        BASE | {"rope_scaling": YARN},
    ),
    "text_config is merged": (
        "qwen3_5",
        {"rope_parameters": YARN | PARTIAL},
        {"text_config": {"rope_parameters": {"factor": 8.0}}},
        {"rope_parameters": YARN | PARTIAL | {"factor": 8.0}},
    ),
    "type over rope_type": (
        "qwen3_5",
        {"rope_parameters": PLAIN | PARTIAL},
        {"text_config": {"rope_parameters": {"type": "linear", "factor": 3.0}}},
        {"rope_parameters": LINEAR | PARTIAL},
    ),
    "a text key outside text_config": (
        "qwen3_5",
        {"rope_parameters": PLAIN | PARTIAL},
        {"rope_parameters": YARN},
        {"rope_parameters": YARN | PARTIAL},
    ),
    "one type of layer": (
        "gemma3_text",
        {"rope_parameters": BY_LAYER},
        {"rope_parameters": {"full_attention": LINEAR}},
        {"rope_parameters": BY_LAYER | {"full_attention": LINEAR | BASE}},
    ),
}


@pytest.fixture(scope="module")
def logits(tmp_path_factory):
    folders = {}

    def of(family, settings, *options):
        if family not in folders:
            folders[family] = tmp_path_factory.mktemp(family)
            families.make_checkpoint(folders[family], family)
        config = families.config_of(family)
        text = config.get("text_config", config)
        for key in [key for key in text if key.startswith(("rope_", "partial_"))]:
            del text[key]
        text |= settings
        (folders[family] / "config.json").write_text(json.dumps(config))
        ids = oracle.random_ids(20)
        return oracle.our_logits(folders[family], ids, "--device=cpu", "--threads=1", *options)

    return of


@pytest.mark.parametrize("case", CASES)
def test_an_override_gives_the_logits_of_an_edited_file(logits, case):
    family, stored, overrides, edited = CASES[case]
    overridden = logits(family, stored, "--hf-overrides", json.dumps(overrides))
    assert np.array_equal(overridden, logits(family, edited))
    assert not np.array_equal(overridden, logits(family, stored))


def inspect(folder, *options):
    return json.loads(millrace("inspect", folder, "--json", *options))


def test_yarn_lengthens_the_context_however_it_is_typed(tmp_path):
    write_config(tmp_path, max_position_embeddings=48)
    for options in [
        ["--hf-overrides", json.dumps({"rope_scaling": YARN})],
        ["--hf_overrides.rope_scaling=" + json.dumps(YARN)],
        ["--hf-overrides.rope_scaling.rope_type", "yarn", "--hf-overrides.rope_scaling.factor=4"],
    ]:
        report = inspect(tmp_path, *options)
        assert (report["rope"], report["max_context"]) == ("yarn", 192)


@pytest.mark.parametrize("command", ["run", "score", "bench", "tune", "serve"])
def test_every_command_checks_overrides_as_it_does_the_file(tmp_path, command):
    write_scripted_model(tmp_path)
    own = {"run": ["Hi"], "score": ["--text", "-"], "serve": ["--port", 0]}.get(command, [])
    overrides = '--hf-overrides={"rope_scaling": {"type": "dynamic"}}'
    message = refusal(command, tmp_path, *own, "--device=cpu", overrides, stdin="Hi")
    assert 'with the overrides: config.json: type is "dynamic", which is not supp' in message


@pytest.mark.parametrize(
    ("option", "overrides", "cause"),
    [
        ("--hf-overrides", {"text_config": 1}, "text_config must be an object"),
        ("--hf-overrides", {"rope_theta": 5.0}, "rope_parameters.full_attention"),
        ("--hf-overrides", {"hidden_size": "wide"}, 'hidden_size is "wide"'),
        ("--override-generation-config", {"max_tokens": 5}, "max_tokens is 5"),
        ("--override-generation-config", {"num_beams": 2}, "num_beams is 2"),
        ("--override-generation-config", {"top_p": 2}, "top_p is 2"),
        ("--override-generation-config", {"presence_penalty": 3}, "presence_penalty is 3"),
    ],
)
def test_an_override_that_cannot_be_obeyed_is_named(tmp_path, option, overrides, cause):
    config = families.config_of("gemma3_text", rope_parameters=BY_LAYER)
    (tmp_path / "config.json").write_text(json.dumps(config))
    report = inspect(tmp_path, option, json.dumps(overrides))
    assert not report["supported"] and cause in report["reason"]


def test_run_takes_its_defaults_from_the_overrides(tmp_path):
    write_scripted_model(tmp_path)
    (tmp_path / "generation_config.json").write_text("{}")

    def reply(*options, **overrides):
        options += ("--override-generation-config", json.dumps(overrides))
        return millrace("run", tmp_path, "--raw", "<greet>", "--device=cpu", "--seed=1", *options)

    assert reply(max_new_tokens=2).rstrip() == "Hello, world"
    assert reply(stop_strings=[", w"]).rstrip() == "Hello"
    hot = reply("--temperature=50", max_new_tokens=8)
    assert hot != reply(max_new_tokens=8)
    assert reply(temperature=50, max_new_tokens=8) == hot  # although the file has no do_sample
    assert reply(temperature=50, do_sample=False) == reply()
