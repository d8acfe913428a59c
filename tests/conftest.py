"""Fixtures for every Python test."""

import gc
import json
import os
from pathlib import Path

import pytest
from support import BUILD, SHARED_DATA, SMOLLM2, fetch_smollm2, has_gpu, llama_cpp
from support.chats import TOKENS, make_chats

os.environ["MILLRACE_LIBRARY"] = str(BUILD / "libmillrace.so")  # for the Python package
# torch's threads spin while they wait, which on shared cores makes tiny models many times slower.
os.environ.setdefault("OMP_NUM_THREADS", "1")
# torch and transformers bring a million objects, which each full collection would walk again.
gc.set_threshold(1_000_000)


@pytest.fixture(scope="session")
def smollm2():
    """The folder of a real trained model, downloaded once into the Hugging Face cache."""
    try:
        return fetch_smollm2()
    except OSError as error:
        pytest.skip(f"{SMOLLM2} cannot be had: {error}")


@pytest.fixture(scope="session")
def llama_cpp_source():
    """llama.cpp's converter and vocabulary files, downloaded once into the user's cache folder."""
    try:
        return llama_cpp.fetch_source()
    except OSError as error:
        pytest.skip(f"the source of {llama_cpp.PACKAGE} cannot be had: {error}")


@pytest.fixture(scope="session")
def shared_data():
    """Published configs and chat templates, which are other people's files and not ours to ship."""
    if not SHARED_DATA.is_dir():
        pytest.skip(f"no published configs and templates in {SHARED_DATA}")
    return SHARED_DATA


@pytest.fixture
def chat_folder(tmp_path):
    """A model's folder that holds only special tokens, until a test adds more."""
    (tmp_path / "config.json").write_text("{}")
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(TOKENS))
    return tmp_path


@pytest.fixture
def render(chat_folder):
    return lambda source, *chats: make_chats(chat_folder, source, chats)


@pytest.fixture(scope="session", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    if request.param == "cuda" and not has_gpu():
        pytest.skip("no GPU")
    return request.param


@pytest.fixture(scope="session")
def kernel_cache(tmp_path_factory):
    """A --cache-dir for the whole run, so that all tests and workers compile each kernel once."""
    if "MILLRACE_TEST_KERNELS" in os.environ:  # a folder that outlasts the run
        return Path(os.environ["MILLRACE_TEST_KERNELS"])
    own = tmp_path_factory.getbasetemp()
    return (own.parent if "PYTEST_XDIST_WORKER" in os.environ else own) / "kernels"
