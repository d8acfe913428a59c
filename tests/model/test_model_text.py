"""A model's tokenizer and template may be absent, unusable, or still loading."""

import ctypes
import json
import shutil
import sys

import pytest
from millrace import Engine, Error, Model, _abi
from support import BUILD, ROOT, millrace
from support.tokenizer_styles import save, style

LIBRARY = BUILD / "libmillrace.so"


@pytest.fixture
def model(tmp_path):
    return shutil.copytree(ROOT / "tests" / "fuzz" / "model", tmp_path / "model")


def test_an_added_token_that_the_model_lacks(model):
    size = json.loads((model / "config.json").read_text())["vocab_size"]
    names = [f"<extra{i}>" for i in range(size)]
    (model / "tokenizer_config.json").write_text(json.dumps({"extra_special_tokens": names}))
    with (
        Engine(model, device="cpu", random_weights=True) as engine,
        pytest.raises(Error, match=f"but the model's ids are 0 to {size - 1}"),
    ):
        engine.generate(names[-1], max_tokens=1)


def check_text(folder):
    """What mr_model_check_text() says that the model has, or its message."""
    check = ctypes.CDLL(LIBRARY).mr_model_check_text
    has, error = (ctypes.c_bool(), ctypes.c_bool()), _abi.Error()
    with Model(folder, without_weights=True) as model:
        status = check(*map(ctypes.byref, has), model._handle, ctypes.byref(error))
    return error.message.decode() if status else [flag.value for flag in has]


def test_absence_is_no_fault(model):
    assert check_text(model) == [True, True]
    (model / "chat_template.jinja").unlink()
    assert check_text(model) == [True, False]
    assert json.loads(millrace("tokenize", model, stdin="a"))
    (model / "tokenizer.json").unlink()
    assert check_text(model) == [False, False]


@pytest.mark.parametrize(
    "name, contents, words",
    [
        ("tokenizer.json", '{"model": {"vocab": {"a', "tokenizer.json is not valid JSON"),
        ("tokenizer.json", '{"model": {"type": "Unigram"}}', "tokenizer.json: model: Unigram"),
        ("tokenizer_config.json", '{"legacy"', "tokenizer_config.json is not valid JSON"),
        ("chat_template.jinja", "{% if %}", "template"),
        ("chat_template.jinja", "{% include 'other' %}", "include"),
        *(
            (name, None, f"{name} is a link to a file that is missing")
            for name in ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja")
        ),
    ],
)
def test_a_file_that_cannot_be_used(model, name, contents, words):
    (model / name).unlink(missing_ok=True)
    if contents:
        (model / name).write_text(contents)
    else:
        (model / name).symlink_to("gone")
    assert words in check_text(model)


@pytest.mark.parametrize("name", ["tokenizer.model", "vocab.json", "tekken.json"])
def test_a_tokenizer_in_another_format(model, name):
    (model / "tokenizer.json").rename(model / name)
    message = check_text(model)
    assert name in message
    assert "save_pretrained" in message


FORK = """
import ctypes, os, signal, sys
lib, model, has = ctypes.CDLL(sys.argv[1]), ctypes.c_void_p(), ctypes.c_bool()
assert lib.mr_model_open(ctypes.byref(model), sys.argv[2].encode(), None, None) == 0
if os.fork() == 0:
    signal.alarm(60)
    lib.mr_model_check_text(ctypes.byref(has), ctypes.byref(ctypes.c_bool()), model, None)
    lib.mr_model_free(model)
    os._exit(0 if has else 1)
print(os.wait()[1])
"""


def test_a_child_forked_while_the_tokenizer_loads(tmp_path):
    spec = style("llama3")
    spec["model"]["vocab"] |= {f"unused{i}": i for i in range(2000, 200_000)}
    save(tmp_path, spec)
    (tmp_path / "config.json").write_text('{"model_type": "unknown"}')  # so no weights are sought
    assert millrace("-c", FORK, LIBRARY, tmp_path, program=sys.executable) == "0\n"
