"""Tasks, decisions, the context, and the pack."""

import json
import re

import pytest
from support import block, days_ago

import vardemem


def ids(world, **given):
    return [task["id"][5:].lstrip("0") for task in world.do("task list", **given)["tasks"]]


def test_every_flag_of_task_add_is_kept(world):
    world.do("finalize", reply=block(new_cycles=[{"name": "Spring", "goal": "Launch"}], new_tasks=["Parent"]))
    flags = (
        "-p high -d Words --tags a,b --type bug --estimate-hours 1.5 --depends-on task-1 "
        "--blocked-by 1 --recurrence weekly --owner o"
    )
    flags += (
        " --reviewer r --parent TASK-001 --order 2 --due-at 2030-01-02 --validation pytest,ruff "
        "--cycle CYCLE-001 --impact-score 0"
    )
    world.cli(
        "task",
        "add",
        "Child",
        *flags.split(),
        "--assignee",
        "sam",
        "--done-when",
        "a, b",
        "--actor",
        "bot",
        "-r",
        "needed",
    )
    task = world.json("task", "show", "task-2")
    expected = {
        "title": "Child",
        "priority": "high",
        "description": "Words",
        "tags": ["a", "b"],
        "type": "bug",
        "estimate_hours": 1.5,
    }
    expected.update(
        depends_on=["TASK-001"], blocked_by=["TASK-001"], recurrence_rule="weekly", owner_id="o", reviewer_id="r"
    )
    expected.update(
        parent_id="TASK-001", subtask_order=2, due_at="2030-01-02T00:00:00Z", validation_steps=["pytest", "ruff"]
    )
    expected.update(
        cycle_id="CYCLE-001", impact_score=0, assignee="sam", acceptance_criteria=["a, b"], waits_on=["TASK-001"]
    )
    assert {name: task[name] for name in expected} == expected
    assert "bot: Added TASK-002 (why: needed)" in world.cli("task", "show", "TASK-002").stdout
    assert ids(world, cycle="CYCLE-001") == ["2"]
    assert "Spring: Launch" in world.cli("cycle", "list").stdout
    cleared = world.json(
        "task", "update", "2", "--depends-on", "", "--assignee", "", "--title", "Renamed", "--status", "in_progress"
    )
    assert (cleared["title"], cleared["status"]) == ("Renamed", "in-progress")
    assert not cleared.keys() & {
        "depends_on",
        "assignee",
    }


def test_done_needs_evidence_each_validation_step_and_no_open_dependency(world):
    world.do("task add", title="First", validation="pytest,Ruff check")
    world.do("task add", title="Second", depends_on="TASK-001")
    before = world.journal()
    assert "no evidence" in world.cli("task", "done", "TASK-001", status=1).stderr
    assert "no evidence" in world.cli("task", "update", "TASK-001", "--status", "done", status=1).stderr
    assert "'Ruff check'" in world.cli("task", "done", "TASK-001", "-e", "pytest passes", status=1).stderr
    assert "waits on TASK-001" in world.cli("task", "done", "TASK-002", "-e", "ran", status=1).stderr
    assert "wait on itself" in world.cli("task", "update", "TASK-001", "--depends-on", "TASK-002", status=1).stderr
    assert world.journal() == before
    done = world.json("task", "done", "TASK-001", "-e", "pytest -k a,b", "-e", "ruff CHECK")
    assert (done["status"], done["evidence"]) == ("done", ["pytest -k a,b", "ruff CHECK"])


def test_ready_is_what_can_start_now_by_priority(world):
    for title, flags in (
        ("a", {"priority": "low"}),
        ("b", {"depends_on": "1", "priority": "critical"}),
        ("c", {"priority": "high"}),
    ):
        world.do("task add", title=title, **flags)
    for title in "defg":
        world.do("task add", title=title, status="backlog" if title == "g" else "todo")
    world.do("task block", id="4", reasoning="needs a", blocked_by="1")
    world.do("task block", id="5", reasoning="waiting on legal")
    world.do("task start", id="6")
    assert ids(world, ready=True) == ["3", "1"]
    assert "waiting on legal" in world.page()
    world.do("task done", id="1", evidence="ran")
    assert ids(world, ready=True) == ["2", "3", "4"]
    assert "blocked_reason" not in world.do("task unblock", id="5")
    assert ids(world, ready=True) == ["2", "3", "5", "4"]
    assert ids(world, ready=True, status="blocked") == ["4"]
    assert ids(world, done=True) == ["1"]
    assert len(ids(world, all=True)) == 7


def test_an_open_title_is_pointed_to_and_a_number_is_never_reused(world):
    world.do("task add", title="Fix the login")
    again = world.cli("task", "add", "fix the  login.")
    assert "TASK-001" in again.stdout
    assert "Not added" in again.stderr
    assert ids(world) == ["1"]
    world.do("task delete", id="TASK-001")
    assert world.do("task add", title="Fix the login")["id"] == "TASK-002"
    assert (ids(world), ids(world, all=True), ids(world, deleted=True)) == (["2"], ["2"], ["1"])
    assert [fact["task"] for fact in world.do("recall", query="login")["facts"]] == ["TASK-002"]


@pytest.mark.parametrize(
    "text, suggested",
    [
        ("Finished the rate limiting for uploads", True),
        ("task-001 is done", True),
        ("Rate limiting for uploads is not finished", False),
        ("Looked at rate limiting for uploads", False),
        ("Fixed the login page", False),
    ],
)
def test_an_entry_that_says_a_task_is_finished_suggests_closing_it(world, text, suggested):
    world.do("task add", title="Add rate limits to uploads")
    for _ in range(2):  # the second time from the cached titles
        assert ("task done TASK-001" in world.cli("add", text).stderr) == suggested
    assert ids(world) == ["1"]
    world.do("task done", id="1", evidence="ran")
    assert "task done" not in world.cli("add", text).stderr


def test_decisions_and_context_reach_the_pack_and_the_task(world):
    world.do("task add", title="Pick a database")
    world.cli(
        "decision",
        "add",
        "Use Postgres",
        "--context",
        "We need joins",
        "--decision",
        "Version 16",
        "--tasks",
        "TASK-001",
    )
    world.cli("context", "set", "--context", "-", "--current-state", "Choosing", input="A shop\n\n```sh\nmake\n```\n")
    assert world.json("context", "show") == {"context": "A shop\n\n```sh\nmake\n```", "current_state": "Choosing"}
    assert "Use Postgres" in world.cli("task", "show", "1").stdout
    lines = world.cli("pack").stdout.splitlines()
    assert (lines[0], lines[-1]) == ("```vem_pack v1", "```")
    assert "```" not in "".join(lines[1:-1])
    pack = json.loads("\n".join(lines[1:-1]))
    assert next(iter(pack)) == "constraints"
    assert pack["context"] == "A shop\n\n```sh\nmake\n```"
    assert pack["decisions"].startswith("Showing 1 of 1")
    assert re.search(r"\(TASK-001\), id \w{12}\nUse Postgres\nDecision: Version 16\nContext: We", pack["decisions"])


def test_the_pack_counts_what_it_leaves_out_and_never_shortens_the_context(world):
    world.diary(30)
    world.do("finalize", reply=block(new_tasks=[f"Task {at}" for at in range(25)], context="word " * 20_000))
    world.do("task done", id="1", evidence="ran")
    pack, full = world.do("pack"), world.do("pack", full=True)
    assert (len(pack["tasks"]["tasks"]), pack["tasks"]["more_open"], pack["tasks"]["closed_not_shown"]) == (20, 4, 1)
    assert pack["changelog"].startswith("Showing 10 of 30")
    assert pack["changelog"].index("Day 1 ") < pack["changelog"].index("Day 2 ")
    assert len(pack["context"]) == 99_999
    assert len(full["tasks"]["tasks"]) == 25
    assert full["changelog"].startswith("Showing 30 of 30")
    with pytest.raises(vardemem.Refusal, match="no vem_update"):
        world.do("finalize", reply=world.cli("pack").stdout)


def test_a_second_agent_is_told_who_holds_a_task_and_must_ask_to_take_it_over(world):
    world.do("task add", title="Ship")
    world.do("task start", id="1", agent="ann")
    world.do("task start", id="1", agent="ann")
    error = world.cli("task", "start", "1", "--agent", "bob", status=1).stderr
    assert "held by ann" in error
    assert "--take-over" in error
    world.cli("task", "start", "1", "--agent", "bob", "--take-over")
    with pytest.raises(vardemem.Refusal, match="held by bob"):
        world.do("task start", id="1", agent="ann")


def test_a_held_task_cannot_be_started_by_way_of_its_status(world):
    world.do("task add", title="Ship", status="in-progress", agent="ann")
    with pytest.raises(vardemem.Refusal, match="held by ann"):
        world.do("task update", id="1", status="wip", agent="bob")
    answer = world.do("finalize", reply=block(tasks=[{"id": "TASK-001", "status": "in-progress"}]), agent="bob")
    assert "held by ann" in answer["notices"][0]


def test_a_task_that_was_put_back_is_free_for_another_agent(world):
    world.do("task add", title="Ship", status="in-progress", agent="ann")
    world.do("task update", id="1", status="todo", agent="ann")
    assert world.do("task start", id="1", agent="bob")["status"] == "in-progress"


def test_of_agents_that_start_a_task_at_once_only_one_succeeds(world):
    world.do("task add", title="Ship")
    processes = [world.start("task", "start", "1", "--agent", name) for name in ("ann", "bob", "cy", "di")]
    for process in processes:
        process.communicate()
    assert sorted(process.returncode for process in processes) == [0, 1, 1, 1]


def test_a_parent_is_neither_ready_nor_closed_until_its_subtasks_are(world):
    world.do("task add", title="Parent")
    world.do("task add", title="First", parent="1")
    world.do("task add", title="Second", parent="1")
    assert ids(world, ready=True) == ["2", "3"]
    with pytest.raises(vardemem.Refusal, match="open subtasks") as refused:
        world.do("task done", id="1", evidence="ok")
    assert "TASK-002" in str(refused.value)
    assert "TASK-003" in str(refused.value)
    world.do("finalize", reply=block(tasks=[{"id": "TASK-001", "status": "done", "evidence": "ok"}]))
    assert world.do("task show", id="1")["status"] == "in-review"
    world.do("task update", id="1", status="todo")
    world.do("task done", id="2", evidence="ok")
    world.do("task delete", id="3")
    assert ids(world, ready=True) == ["1"]


def test_one_update_can_close_a_parent_and_then_its_subtask(world):
    world.do("task add", title="Parent")
    world.do("task add", title="Child", parent="1")
    world.do("finalize", reply=block(tasks=[{"id": id, "status": "done", "evidence": "ok"} for id in ("1", "2")]))
    assert ids(world) == []


@pytest.mark.parametrize("waiting", [{"depends_on": "1"}, {"blocked_by": "1"}, {"status": "blocked"}])
def test_a_subtask_is_not_ready_while_any_task_above_it_waits(world, waiting):
    world.do("task add", title="First")
    world.do("task add", title="Top", **waiting)
    world.do("task add", title="Middle", parent="2")
    world.do("task add", title="Bottom", parent="3")
    assert ids(world, ready=True) == ["1"]


@pytest.mark.parametrize(
    "id, link", [("1", {"parent": "1"}), ("1", {"parent": "2"}), ("1", {"parent": "3"}), ("3", {"depends_on": "1"})]
)
def test_a_loop_through_parents_is_refused(world, id, link):
    world.do("task add", title="Top")
    world.do("task add", title="Middle", parent="1")
    world.do("task add", title="Bottom", parent="2")
    with pytest.raises(vardemem.Refusal, match="itself"):
        world.do("task update", id=id, **link)


def test_a_loop_of_parents_within_one_update_is_refused(world):
    tasks = [{"title": "Hen", "parent_id": "Egg"}, {"title": "Egg", "parent_id": "Hen"}]
    with pytest.raises(vardemem.Refusal, match="own parent"):
        world.do("finalize", reply=block(new_tasks=tasks))


def test_a_subtask_that_waits_on_its_parent_and_has_its_own_subtask_leaves_something_ready(world):
    world.do("task add", title="Top")
    world.do("task add", title="Follow-up", parent="1", depends_on="1")
    world.do("task add", title="Part of it", parent="2")
    assert ids(world, ready=True) == ["1"]


@pytest.mark.parametrize(
    "flag, value, field",
    [
        ("estimate_hours", 2, "estimate_hours"),
        ("impact_score", 0, "impact_score"),
        ("order", 1, "subtask_order"),
        ("due_at", "2020-01-01", "due_at"),
        ("parent", "1", "parent_id"),
        ("depends_on", "1", "depends_on"),
        ("assignee", "sam", "assignee"),
        ("tags", "db", "tags"),
    ],
)
def test_an_empty_value_clears_a_field(world, flag, value, field):
    world.do("task add", title="Other")
    assert field in world.do("task add", title="Ship", **{flag: value})
    world.cli("task", "update", "2", "--" + flag.replace("_", "-"), "")
    assert world.do("task show", id="2").get(field, []) == []


def test_a_cycle_is_found_by_its_name_after_the_update_that_made_it(world):
    world.do("finalize", reply=block(new_cycles=["Spring", "Summer"]))
    assert world.do("task add", title="Ship", cycle="summer")["cycle_id"] == "CYCLE-002"
    with pytest.raises(vardemem.Refusal, match="no cycle"):
        world.do("task add", title="Rest", cycle=".")


def test_clashing_numbers_are_settled_alike_whether_they_arrive_one_by_one_or_together(world):
    def numbers():
        return {task["title"]: task["id"] for task in world.do("task list")["tasks"]}

    world.do("init")
    for age, (title, number) in enumerate([("Oak", 1), ("Elm", 2), ("Ash", 1), ("Fir", 2), ("Yew", 3)]):
        data = {"number": number, "set": {"title": title}}
        entry = vardemem.Entry("task", title, {"data": data}, days_ago(9 - age), "12:00:00.000000+00:00")
        call = world.call()
        with call.memory.locked():
            vardemem.write(call, [entry])
        call.memory.close()
        one_by_one = numbers()
    assert one_by_one == {title: f"TASK-00{at}" for at, title in enumerate(["Oak", "Elm", "Yew", "Ash", "Fir"], 1)}
    (world.store / "local/index.sqlite").unlink()
    assert numbers() == one_by_one
