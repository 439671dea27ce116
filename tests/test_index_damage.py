"""The index is only a cache: damage to it, a stalled search or an old SQLite costs no answer."""

import json
import os
import sqlite3
from contextlib import closing
from functools import partial

import pytest
from clients import Http, Mcp
from support import PROGRAM, days_ago

import vardemem

BLOCK = 4096
SLOW_PATTERN = "(a+)+$"


@pytest.fixture
def index(world):
    """The path of an index that has something in each of its tables."""
    world.diary(12, "Tuned the parser, step {}")
    world.do("task add", title="Ship the parser")
    world.do("task add", title="Announce it", depends_on="1")
    world.do("roll", range=days_ago(5), text="A quiet day")
    world.rule("Be brief")
    world.found("parser")
    return world.store / "local/index.sqlite"


def answers(world):
    return [
        world.do("hello"),
        world.do("recall", query="parser"),
        world.do("recall", query=r"step \d", regex=True),
        world.do("task list"),
        world.do("show", what=days_ago(3)),
    ]


def damaged_copies(path, step):
    """Zero a block at each offset in turn. The file is written in place, since the index knows its own inode."""
    sound = path.read_bytes()
    spare = path.with_name("spare")
    os.link(path, spare)
    for offset in range(0, len(sound), BLOCK * step):
        if any(sound[offset : offset + BLOCK]):
            path.unlink()
            os.link(spare, path)
            path.write_bytes(sound[:offset] + bytes(BLOCK) + sound[offset + BLOCK :])
            yield offset


def test_no_zeroed_block_of_the_index_makes_a_command_fail(world, index):
    for offset in damaged_copies(index, step=1):
        page, *_ = answers(world)
        assert "## History" in page["text"], offset


def test_no_zeroed_block_of_the_index_changes_an_answer(world, index):
    expected = answers(world)
    for offset in damaged_copies(index, step=1):
        assert answers(world) == expected, offset


def test_doctor_finds_any_zeroed_block_and_makes_the_index_again(world, index):
    expected = answers(world)
    for offset in damaged_copies(index, step=3):
        result = world.do("doctor")
        assert "made again" in json.dumps(result["findings"]), offset
        assert result["ok"], offset
        assert answers(world) == expected, offset


def test_a_write_to_a_store_with_a_damaged_index_is_recorded_once(world, index):
    added = [world.do("task add", title=f"Task at {offset}") for offset in damaged_copies(index, step=3)]
    world.do("doctor")
    listed = world.do("task list")["tasks"]
    assert [task["title"] for task in listed[2:]] == [task["title"] for task in added]


def test_the_start_hook_gives_the_page_from_a_damaged_index(world, index):
    for offset in damaged_copies(index, step=16):
        assert "## History" in world.cli("hook", "start", input="{}").stdout, offset


@pytest.mark.parametrize("kept", [0, 100, BLOCK, 10 * BLOCK + 1])
def test_an_index_that_was_cut_short_changes_no_answer(world, index, kept):
    expected = answers(world)
    os.truncate(index, kept)
    assert answers(world) == expected


def test_a_pattern_finds_an_entry_whose_row_is_no_longer_text(world, index):
    with closing(sqlite3.connect(index)) as db, db:
        assert db.execute("UPDATE entries SET text = CAST(x'ff' AS TEXT) WHERE text LIKE '%step 7'").rowcount == 1
    assert world.found("step 7$", regex=True) == ["Tuned the parser, step 7"]


def program_with(setup):
    """The program, with some lines of Python run before it starts."""
    return [*PROGRAM[:-1], PROGRAM[-1].replace("vardemem.launch()", f"exec({setup!r}); vardemem.launch()")]


@pytest.mark.parametrize("surface", ["http", "mcp"])
@pytest.mark.long
def test_a_pattern_that_runs_out_of_time_in_a_server_leaves_the_index_unlocked(world, surface):
    for text in ("a" * 40 + "!", "Second", "Third"):
        world.add(text)
    start = partial(world.start, program=program_with("vardemem.PATTERN_SECONDS = 1"))
    with Http(start) if surface == "http" else Mcp(start("mcp")) as server:
        with pytest.raises(AssertionError, match="pattern took"):
            server.do("recall", query=SLOW_PATTERN, regex=True)
        with closing(sqlite3.connect(world.store / "local/index.sqlite", timeout=0)) as db:
            db.execute("BEGIN EXCLUSIVE")
        world.add("Fourth")
        assert len(server.do("recall", query="Fourth")["facts"]) == 1


class OldConnection(sqlite3.Connection):
    """Like SQLite 3.26, it refuses a newer tokenizer, yet in a transaction keeps the unusable table."""

    def execute(self, statement, *values):
        if "remove_diacritics 2" in statement:
            if self.in_transaction:
                super().execute(statement, *values)
            raise sqlite3.OperationalError("error in tokenizer constructor")
        return super().execute(statement, *values)

    def executemany(self, statement, rows):
        if super().execute("SELECT 1 FROM sqlite_master WHERE sql LIKE '%remove_diacritics 2%'").fetchall():
            raise sqlite3.OperationalError("error in tokenizer constructor")
        return super().executemany(statement, rows)


class ConnectionWithoutSearch(sqlite3.Connection):
    def execute(self, statement, *values):
        if "USING fts5" in statement:
            raise sqlite3.OperationalError("no such module: fts5")
        return super().execute(statement, *values)


def test_search_works_with_the_tokenizer_of_sqlite_3_26(world, monkeypatch):
    monkeypatch.setattr(sqlite3, "connect", partial(sqlite3.connect, factory=OldConnection))
    monkeypatch.setattr(sqlite3, "sqlite_version_info", (3, 26, 0))
    world.add("Migrated the café's database")
    assert len(world.found("cafe migration")) == 1
    assert world.do("doctor")["ok"]


def test_without_full_text_search_recall_says_so_and_selftest_fails(world, monkeypatch):
    monkeypatch.setattr(sqlite3, "connect", partial(sqlite3.connect, factory=ConnectionWithoutSearch))
    world.add("Migrated the database")
    with pytest.raises(vardemem.Refusal, match="FTS5"):
        world.found("database")
    assert "Migrated" in world.page()
    assert not world.do("selftest")["ok"]


@pytest.mark.parametrize("name", ["hello", "read", "due", "pack"])
def test_the_spine_is_read_from_one_state_while_another_process_updates_the_index(world, index, monkeypatch, name):
    """Otherwise the day that has just gone would be taken for damage, and the whole index built again."""
    expected = world.do(name)
    cover = vardemem.cover

    def cover_and_lose_a_day(*arguments):
        monkeypatch.setattr(vardemem, "cover", cover)
        next(world.store.glob(f"journal/*/{days_ago(3)}.md")).unlink()
        other = world.call().memory
        other.hurry(patience=0.01, deadline=float("inf"))
        assert other.run(lambda: len(other.index.days().numbers)) == 12  # of 13, with today
        return cover(*arguments)

    monkeypatch.setattr(vardemem, "cover", cover_and_lose_a_day)
    call = world.call()
    assert vardemem.OPERATIONS[name].run(call, {}) == expected
    assert call.memory.index_trouble == []
    assert "step 3" not in world.page()
