import os
import time

import pytest
from support import World

os.environ["TZ"] = "UTC"
time.tzset()


@pytest.fixture
def world(tmp_path):
    """A user in a new git repository, with no store yet."""
    return World(tmp_path / "home", tmp_path / "app").make_repository()


def pytest_collection_modifyitems(items):
    """The longest test goes first, so that no core waits for it at the end."""
    items.sort(key=lambda item: item.path.name != "test_year.py")
