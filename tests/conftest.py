import datetime
import functools
import os
import shutil
import time

import in_process
import pytest
import support
from support import World

os.environ["TZ"] = "UTC"
time.tzset()

LONGEST_TEST_SECONDS = 120  # of those that compare dates


def pytest_addoption(parser):
    parser.addoption("--in-process", action="store_true", help="run commands and hooks without starting a process")


def pytest_runtest_setup(item):
    in_process.WANTED = item.config.getoption("in_process") and not item.get_closest_marker("processes")
    keep_clear_of_midnight()
    support.TODAY = datetime.datetime.now(datetime.timezone.utc).date()


def keep_clear_of_midnight():
    """Tests use the real clock, as git and the hosts do. So that each sees one day, none starts at the end of a day."""
    seconds_left = 86400 - time.time() % 86400
    if seconds_left < LONGEST_TEST_SECONDS:
        time.sleep(seconds_left + 1)


@pytest.fixture(autouse=True)
def without_waiting_for_the_disk(monkeypatch):
    """In this process only, where the tests would sync some 30,000 times."""
    monkeypatch.setattr(os, "fsync", os.fstat)


@functools.cache
def new_repository(base, day):
    """A git directory with one commit, of that day. Copying it is quicker than running git for each test."""
    top = base / f"new-{day}"
    git = World(top / "home", top / "app").make_repository().folder / ".git"
    for unused in ("hooks", "branches", "objects/info", "objects/pack", "refs/tags"):
        shutil.rmtree(git / unused, ignore_errors=True)
    return git


@pytest.fixture
def world(tmp_path, tmp_path_factory):
    """A user in a new git repository, with no store yet."""
    git = new_repository(tmp_path_factory.getbasetemp(), support.TODAY)
    shutil.copytree(git, tmp_path / "app/.git", copy_function=shutil.copyfile)
    return World(tmp_path / "home", tmp_path / "app")


def pytest_collection_modifyitems(items):
    """The longest test goes first, so that no core waits for it at the end."""
    items.sort(key=lambda item: item.path.name != "test_year.py")
