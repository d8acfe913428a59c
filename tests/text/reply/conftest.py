import pytest
from support.replies import Parser


@pytest.fixture(scope="session")
def parse(tmp_path_factory):
    return Parser(tmp_path_factory.mktemp("reply"))
