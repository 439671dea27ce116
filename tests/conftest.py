import os
import shutil
import time

import in_process
import pytest
from support import World

os.environ["TZ"] = "UTC"
time.tzset()


def pytest_addoption(parser):
    parser.addoption("--in-process", action="store_true", help="run commands and hooks without starting a process")


def pytest_runtest_setup(item):
    in_process.WANTED = item.config.getoption("in_process") and not item.get_closest_marker("processes")


@pytest.fixture(autouse=True)
def without_waiting_for_the_disk(monkeypatch):
    """In this process only, where the tests would sync some 30,000 times."""
    monkeypatch.setattr(os, "fsync", os.fstat)


@pytest.fixture(scope="session")
def new_repository(tmp_path_factory):
    """A git directory with one commit. Copying it is quicker than running git for each test."""
    top = tmp_path_factory.mktemp("new")
    git = World(top / "home", top / "app").make_repository().folder / ".git"
    for unused in ("hooks", "branches", "objects/info", "objects/pack", "refs/tags"):
        shutil.rmtree(git / unused, ignore_errors=True)
    return git


@pytest.fixture
def world(tmp_path, new_repository):
    """A user in a new git repository, with no store yet."""
    shutil.copytree(new_repository, tmp_path / "app/.git", copy_function=shutil.copyfile)
    return World(tmp_path / "home", tmp_path / "app")


def pytest_collection_modifyitems(items):
    """The longest test goes first, so that no core waits for it at the end."""
    items.sort(key=lambda item: item.path.name != "test_year.py")
