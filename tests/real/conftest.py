import pytest
from real_hosts import Claude, Codex, Model


@pytest.fixture
def model():
    with Model() as server:
        yield server
        server.shutdown()


@pytest.fixture
def claude(world, model):
    return Claude(world, model)


@pytest.fixture
def codex(world, model):
    return Codex(world, model)
