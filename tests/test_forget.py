"""Crossing out an entry or a whole write, and taking that back."""

import json
import random
import shutil

import pytest
from marks import seeds
from stand_in import Session
from support import ROOT, World, block, days_ago

import vardemem


def views(world):
    queries = ("", "work", "redis port", "latest day", "ship")
    return (
        world.page(),
        world.do("pack"),
        world.do("task list", all=True),
        [world.do("recall", query=q) for q in queries],
    )


@pytest.fixture
def used(world):
    world.diary(100)
    world.do("roll", text="Summed up", **world.do("due")["due"][0])
    world.do("finalize", reply=block(new_tasks=["Ship"], current_state="Shipping", decisions_append="Use Redis"))
    world.fact = world.add("Redis listens on port 6380", type="fact")
    return world


def bad_records(world):
    chance = random.Random(1)
    for number in range(300):
        kind = chance.choice(["note", "fact", "decision", "state", "context", "task", "message", "episode"])
        yield {"date": days_ago(chance.randrange(200)), "text": f"Redis work {number}", "type": kind, "actor": "sam"}
    yield {"date": days_ago(0), "text": "Redis port 1", "type": "fact", "links": ["supersedes:" + world.fact]}
    yield {"date": days_ago(0), "text": "Always use Redis", "type": "constraint"}


def test_an_import_is_taken_back_whole_and_can_be_run_again(used):
    before = views(used)
    first = used.load(bad_records(used))
    imported = views(used)
    journal = used.journal()
    crossing = used.do("forget", range=first["id"])["id"]
    assert views(used) == before
    assert used.do("rule list")["pending"] == 0
    assert all(used.journal()[path].startswith(content) for path, content in journal.items())
    assert used.do("doctor")["findings"][1]["text"] == "Index: good."
    restoring = used.do("forget", range=crossing)["id"]
    assert views(used) == imported != before
    used.do("forget", range=restoring)
    second = used.load(bad_records(used))
    assert (second["added"], second["candidates"], used.load(bad_records(used))["added"]) == (301, 1, 0)
    assert used.found("redis port")[0] == "Redis port 1"
    used.do("forget", range=second["id"])
    assert views(used) == before
    shutil.rmtree(used.store / "local")
    assert views(used) == before


def test_an_update_is_taken_back_with_its_tasks_and_state(used):
    before = views(used)
    done = {"id": "TASK-001", "status": "done", "evidence": "ran"}
    reply = block(tasks=[done], new_tasks=["More"], current_state="Shipped", changelog_append="Shipped the work")
    printed = used.cli("finalize", input=reply).stdout.split()[-1]
    assert len(used.do("show", what=printed)["entries"]) == 5
    used.cli("forget", printed)
    assert views(used) == before
    assert used.do("finalize", reply=reply)["applied"]


def test_what_is_forgotten_does_not_part_the_entries_around_it(world):
    """An entry ranks higher beside one that matches."""
    world.add("The redis cluster")
    for _ in range(3):
        world.do("forget", range=world.add("A mistake"))
    world.add("The port changed, said the people who look after it")
    for text in ("Lunch", "Tea", "A walk", "The port changed"):
        world.add(text)
    ports = [text for text in world.found("redis cluster port") if "port" in text]
    assert ports[0].endswith("look after it")


def test_a_forgotten_entry_is_shown_marked_and_gives_no_hint(world):
    world.load([{"date": days_ago(200), "text": "Sync\nECONNRESET is the proxy's fault"}])
    world.diary(20)
    id = world.do("recall", query="sync")["facts"][0]["id"]
    crossing = world.json("forget", id[:6], "--reason", "Wrong")["id"]
    shown = world.cli("show", id).stdout
    assert all(part in shown for part in ("note FORGOTTEN", "proxy's fault", "forgets:" + crossing))
    assert Session(world).start().prompt("ECONNRESET") == ""
    assert f"forget {crossing}" in world.cli("forget", id, status=1).stderr
    assert "crossed out" in world.cli("add", "x", "--supersedes", id, status=1).stderr
    assert world.load([{"date": days_ago(200), "text": "Sync\nECONNRESET is the proxy's fault"}])["added"] == 0
    world.do("forget", range=crossing)
    assert "proxy's fault" in Session(world, "two").start().prompt("ECONNRESET")


def test_a_persons_decision_cannot_be_forgotten_and_a_forgotten_secret_can_be_redacted(world):
    world.rule("Be brief")
    review = world.do("rule stats")["decisions"][0]["id"]
    assert "cannot be crossed out" in world.cli("forget", review, status=1).stderr
    id = world.add("The door code is zebra crossing")
    world.do("forget", range=id)
    world.do("redact", id=id, person=True)
    assert not any(b"zebra" in content for content in world.journal().values())


def test_a_hook_does_not_apply_a_forgotten_update_again(world):
    session = Session(world).start()
    session.say(block(changelog_append="Wrong"))
    session.stop()
    world.do("forget", range=world.do("show", what="today")["entries"][0]["written_by"][0])
    shutil.rmtree(world.store / "local")
    session.stop()
    assert world.found() == []


def test_what_is_forgotten_stays_so_in_a_copy(used, tmp_path):
    used.do("forget", range=used.load(bad_records(used))["id"])
    exported = used.cli("export").stdout
    copy = used.at(tmp_path / "copy").make_repository()
    copy.cli("import", "-", input=exported)
    assert sorted(copy.cli("export").stdout.split("\n")) == sorted(exported.split("\n"))
    assert copy.do("read") == used.do("read")
    assert used.json("import", "-", input=exported)["added"] == 0


def test_a_crossing_out_travels_through_git(world, tmp_path):
    world.do("init", shared=True)
    written = world.diary(3)["id"]
    world.commit()
    world.git("clone", "-q", ".", tmp_path / "theirs")
    other = World(tmp_path / "home2", tmp_path / "theirs", "Sam")
    other.do("init")
    assert len(other.found()) == 3
    world.do("forget", range=written)
    world.commit()
    other.git("pull", "-q")
    assert other.found() == []


@pytest.mark.parametrize("gain", ["nothing", "a crossing-out", "a rule with paths", "a small page"])
def test_the_format_is_raised_by_what_format_1_would_call_damage(used, gain):
    used.add("### 10:00 forget `abc`")
    used.rule("Be brief", paths=["db/**"] if "paths" in gain else [])
    used.do("config", name="page_lines", value=30 if "small" in gain else 60)
    if gain == "a crossing-out":
        used.do("forget", range=used.fact)
    used.do("init")
    assert json.loads((used.store / "config.json").read_text())["format"] == (1 if gain == "nothing" else 2)


def test_a_store_of_format_2_opens_whole(world):
    store = shutil.copytree(ROOT / "tests/format-2", world.home / "store")
    world.cli("doctor", "--dir", store)
    lines = world.json("read", "--dir", store)["lines"]
    assert [line["text"] for line in lines] == ["Imported, taken back and imported again", "Restored; Kept"]
    assert [task["title"] for task in world.json("task", "list", "--dir", store)["tasks"]] == ["Stays"]
    assert [rule["paths"] for rule in world.json("rule", "list", "--dir", store)["rules"]] == [["db/**"]]
    assert vardemem.Config(str(store)).settings()["page_lines"] == 30


def test_a_forgotten_write_takes_the_later_changes_of_its_tasks_along(world):
    world.add("Begun", date="yesterday")
    before = views(world)
    written = world.do("finalize", reply=block(new_tasks=["Ship"]))["id"]
    world.do("task start", id="1")
    crossing = world.do("forget", range=written)["id"]
    assert views(world) == before
    world.do("forget", range=crossing)
    assert world.do("task show", id="1")["status"] == "in-progress"


def test_redacted_text_does_not_come_back_with_an_import_that_was_taken_back(world):
    record = {"date": days_ago(1), "text": "PIN 482177"}
    written = world.load([record])["id"]
    world.do("redact", id=world.do("recall")["facts"][0]["id"], person=True)
    world.do("forget", range=written)
    assert world.load([record])["added"] == 0


@pytest.mark.parametrize("seed", seeds(6))
def test_after_any_sequence_the_index_is_what_a_new_one_would_be(world, tmp_path, seed):
    chance = random.Random(seed)
    other = world.at(tmp_path / "other").make_repository()
    other.do("forget", range=other.add("Forgotten there", date="9d"))
    sources = [list(other.do("export")["records"]), [{"date": days_ago(age), "text": "Work"} for age in (2, 9)]]
    ids = [world.add("Mine", date="2d")]
    for _ in range(25):
        try:
            result = (
                world.load(chance.choice(sources))
                if chance.random() < 0.4
                else world.do("forget", range=chance.choice(ids))
            )
        except vardemem.Refusal as error:
            assert "crossed out already" in str(error)
            continue
        ids += vardemem.pick(result, "id").values()
        assert world.do("doctor")["findings"][1]["text"] == "Index: good."
