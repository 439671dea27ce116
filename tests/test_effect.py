"""A write that is acknowledged takes effect, or the answer says what of it did not."""

import json

import pytest
from clients import Http, Mcp
from support import World, block, days_ago

import vardemem

AHEAD = [120, 3 * 86400]  # seconds by which a clock is wrong


def state(world):
    return world.do("context show")["current_state"]


def unused(answer):
    return " ".join(notice.partition(". ")[0] for notice in answer.get("notices", []) if "Not used" in notice)


def rebuild_index(world):
    (world.store / "local/index.sqlite").unlink()


@pytest.fixture(params=["private", "shared"])
def either(world, request):
    world.do("init", shared=request.param == "shared")
    return world


@pytest.fixture
def other(world, tmp_path):
    return world.at(tmp_path / "other").make_repository()


@pytest.mark.parametrize("ahead", AHEAD)
def test_a_write_comes_after_those_made_while_the_clock_was_ahead(either, ahead):
    either.do("task add", title="Ship")
    either.shift = ahead
    either.do("task start", id="1")
    either.do("context set", current_state="Old", context="Old")
    either.shift = 0
    either.do("task done", id="1", evidence="ok")
    either.do("context set", current_state="New", context="New")
    for _ in ("as indexed write by write", "as indexed afresh"):
        assert either.do("task show", id="1")["status"] == "done"
        assert state(either) == "New"
        assert either.do("context show")["context"] == "New"
        rebuild_index(either)


@pytest.mark.parametrize("ahead", AHEAD)
def test_updates_keep_their_order_while_the_clock_is_behind_the_journal(either, ahead):
    either.shift = ahead
    either.do("finalize", reply=block(new_tasks=["Ship"], new_cycles=["Spring"], current_state="Old"))
    either.shift = 0
    for priority in ("low", "critical", "high"):
        patches = [{"id": "TASK-001", "priority": "medium"}, {"id": "TASK-001", "priority": priority}]
        either.do("finalize", reply=block(tasks=patches, current_state=priority))
        assert either.do("task show", id="1")["priority"] == priority
        assert state(either) == priority


@pytest.mark.parametrize("ahead", AHEAD)
def test_what_was_made_while_the_clock_was_ahead_can_be_answered(world, ahead):
    world.shift = ahead
    fact = world.add("The port is 8080", type="fact")
    message = world.do("message send", text="Hello", to="bob")["id"]
    candidate = world.do("rule propose", text="Be brief")["id"]
    world.do("task add", title="Ship")
    world.shift = 0
    world.add("The port is 9090", supersedes=fact)
    world.do("message ack", id=message, agent="bob")
    world.do("rule reject", id=candidate, reason="No", person=True)
    world.do("task delete", id="1")
    assert world.found("port") == ["The port is 9090"]
    assert world.do("message list", agent="bob")["messages"] == []
    assert world.do("rule list")["pending"] == 0
    assert world.do("task list")["tasks"] == []


@pytest.mark.parametrize("ahead", AHEAD)
def test_the_pages_last_entry_is_the_one_written_last(world, ahead):
    world.shift = ahead
    world.add("Began the parser\nNext: finish it")
    world.shift = 0
    world.add("Finished the parser\nNext: ship it")
    assert "Next: ship it" in world.page()


def test_an_update_can_be_sent_again_after_another_though_the_clock_was_ahead(world):
    world.shift = 120
    world.do("finalize", reply=block(current_state="Red"))
    world.shift = 0
    world.do("finalize", reply=block(current_state="Green"))
    world.do("finalize", reply=block(current_state="Red"))
    assert state(world) == "Red"


def test_a_teammate_with_a_slower_clock_closes_a_task_for_both(world, tmp_path):
    world.do("init", shared=True)
    world.shift = 3600
    world.do("task add", title="Ship", status="in-progress")
    world.commit()
    world.git("clone", "-q", world.folder, tmp_path / "clone")
    sam = World(tmp_path / "sam", tmp_path / "clone", "Sam")
    sam.do("init", shared=True, person=True)
    sam.do("task done", id="1", evidence="ok")
    sam.commit()
    world.git("pull", "-q", sam.folder)
    assert world.do("task show", id="1")["status"] == "done"


def test_redacting_a_change_keeps_its_place_in_the_order(world):
    world.shift = 120
    world.do("task add", title="Ship", status="in-progress")
    world.shift = 0
    world.do("task done", id="1", evidence="Private words")
    world.do("redact", id=world.do("task show", id="1")["history"][-1]["id"], person=True)
    assert world.do("task show", id="1")["status"] == "done"


def test_an_export_with_days_in_the_future_imports_whole_and_in_order(world, other):
    world.shift = 3 * 86400
    world.add("From the future")
    world.do("roll", range=days_ago(-3), text="A day to come")
    world.do("finalize", reply=block(new_tasks=["Ship"], current_state="Old"))
    world.rule("Be brief")
    world.shift = 0
    world.do("task done", id="1", evidence="ok")
    world.do("context set", current_state="New")
    exported = world.cli("export").stdout
    other.cli("import", "-", input=exported)
    assert other.texts() == world.texts()
    assert other.do("task show", id="1")["status"] == "done"
    assert state(other) == "New"
    assert world.json("import", "-", input=exported)["added"] == 0


def test_an_export_with_typed_and_redacted_entries_imports_whole(world, other):
    world.do("redact", id=world.add("Private words"), person=True)
    world.add("The password is Xk29fjqLm3Zp")
    (path,) = world.journal()
    path.write_text(path.read_text() + "\nTyped by hand\n")
    path.with_name(f"{path.parent.name}-12-31.md").write_text("Typed ahead of its day\n")
    other.load(world.do("export")["records"])
    assert other.texts() == world.texts()


def test_export_says_that_it_leaves_out_preferences_and_where_they_are(world):
    world.add("Begun")
    assert world.cli("export").stderr == ""
    world.do("rule prefer", text="Answer in Norwegian")
    done = world.cli("export")
    assert "Norwegian" not in done.stdout
    assert "1 unreviewed preference" in done.stderr
    (path,) = world.home.rglob("answer-in-norwegian*")
    assert any(str(folder) in done.stderr.split() for folder in path.parents)


@pytest.fixture(params=["mcp", "http"])
def server(world, request):
    with Mcp(world.start("mcp")) if request.param == "mcp" else Http(world.start) as client:
        yield client


def test_a_server_applies_a_tasks_fields_by_the_names_that_it_shows_them_under(server):
    server.do("task add", title="Parent")
    fields = {"validation_steps": ["pytest"], "acceptance_criteria": ["Fast"], "parent_id": "TASK-001"}
    fields.update(owner_id="ann", reviewer_id="bob", subtask_order=2, recurrence_rule="weekly")
    server.do("task add", title="Child", **fields)
    server.do("task start", id="2", assignee="sam")
    server.do("task block", id="2", blocked_reason="legal")
    expected = {**fields, "assignee": "sam", "blocked_reason": "legal"}
    task = server.do("task show", id="2")
    assert {name: task.get(name) for name in expected} == expected


def test_a_server_names_each_argument_that_it_does_not_use(server):
    server.do("task add", title="Ship")
    for operation, given, name in [
        ("add", {"text": "Done", "colour": "red"}, "colour"),
        ("task add", {"title": "Other", "validation": ["a"], "validation_steps": ["b"]}, "validation"),
        ("task add", {"title": "Ship", "priority": "high"}, "priority"),
        ("task start", {"id": "1", "priority": "high"}, "priority"),
        ("task done", {"id": "1", "evidence": "ok", "title": "New"}, "title"),
        ("decision add", {"title": "Use Postgres", "alternatives": "MySQL"}, "alternatives"),
        ("context set", {"context": "A shop", "current_state": ""}, "current_state"),
        ("message send", {"text": "Hello", "cc": "bob"}, "cc"),
        ("rule prefer", {"text": "Be brief", "importance": "mandatory"}, "importance"),
        ("recall", {"query": "x", "filters": {"colour": "red"}}, "colour"),
    ]:
        assert name in unused(server.do(operation, **given)), operation


def test_a_host_that_reads_only_text_is_told_of_an_unused_argument(world):
    with Mcp(world.start("mcp", "--host", "claude")) as mcp:
        assert "Not used: colour" in mcp.text("add", text="Done", colour="red")


@pytest.mark.parametrize("type", ["constraint", "preference"])
@pytest.mark.parametrize("flag, value", [("supersedes", "NOSUCH"), ("date", "2026-01-05"), ("link", "NOSUCH")])
def test_adding_a_rule_with_a_flag_that_only_entries_have_is_refused(world, type, flag, value):
    with pytest.raises(vardemem.Refusal, match=flag):
        world.add("Be brief", type=type, **{flag: value})
    assert not world.store.exists()


@pytest.mark.parametrize(
    "given",
    [
        pytest.param({"pin": True}),
        {"importance": "mandatory"},
    ],
)
def test_a_rule_can_be_proposed_again_to_give_it_more_weight(world, given):
    world.rule("Be brief", tags="docs")
    world.do("rule propose", text="Be brief", tags="docs", **given)
    assert world.do("rule list")["pending"] == 1


def test_an_update_that_names_a_key_twice_loses_neither_list_in_silence(world):
    reply = '```vem_update v1\n{"changelog_append": ["One"], "changelog_append": ["Two"]}\n```'
    try:
        answer = world.do("finalize", reply=reply)
    except vardemem.Refusal as error:
        answer = str(error)
    assert "One" in json.dumps(answer) or "changelog_append" in json.dumps(answer)
