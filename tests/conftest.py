import pytest
from scheduling import Nightly


@pytest.fixture
def nightly(tmp_path):
    return Nightly(tmp_path)
