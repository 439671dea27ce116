import pytest
from real_hosts import Model


@pytest.fixture
def model():
    with Model() as server:
        yield server
        server.shutdown()
