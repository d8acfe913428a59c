import pytest
from millrace import Engine
from support.serving import write_scripted_model


@pytest.fixture(scope="module")
def scripted_folder(tmp_path_factory):
    return write_scripted_model(tmp_path_factory.mktemp("scripted"))


@pytest.fixture
def scripted(scripted_folder):
    with Engine(scripted_folder, device="cpu", threads=1, max_batch=2, max_queue=2) as engine:
        yield engine
