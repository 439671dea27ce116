"""Finding the update in a reply, and applying all of it or none."""

import json
import random

import pytest
from huge_replies import HUGE_REPLIES
from marks import seeds
from support import block

import vardemem

BODY = '{"current_state": "Real"}'
PLANTED = block(current_state="Planted")
REPLY = "Done.\n" + block(current_state="Real")


def lines_of(*rows):
    return "\n".join(map(json.dumps, rows))


def said(text):
    return {"type": "assistant", "message": {"content": [{"type": "text", "text": text}]}}


FORMS = {
    "prose": f"I did {{things}}.\n\n```vem_update v1\n{BODY}\n```\nBye }}",
    "tildes": f"~~~~~ VEM_UPDATE\n{BODY}\n~~~~~",
    "json first": f"```json vem_update v1\n{BODY}\n```",
    "tag on the next line": f"```\nvem_update v1\n{BODY}\n```",
    "one line": f"Here: ```vem_update v1 {BODY}``` and so on",
    "unclosed": f"```vem_update v1\n{BODY}",
    "indented": '1. Update:\n    ```vem_update v1\n    {\n      "current_state": "Real"\n    }\n    ```',
    "quoted": '> ```vem_update v1\n> {\n>   "current_state": "Real"\n> }\n> ```',
    "windows": '\ufeff```vem_update v1\r\n{\r\n"current_state": "Real"\r\n}\r\n```\r\n',
    "comments and commas": (
        '```vem_update\n// mine\n{ /* a "b" } */ "current_state": "Real", // it\'s\n "tasks": [],\n}\n```'
    ),
    "wrapped": f'```vem_update v1\n{{"vem_update": {BODY}}}\n```',
    "wrapped and untagged": f'Here.\n```json\n{{"vem_update": {BODY}}}\n```',
    "bare": BODY,
    "only a json fence": f"```json\n{BODY}\n```\n",
    "peculiar key": (
        'The config {"a": b} is {"context": "x"}. So:\n{"current_state": "Real", "changelog_append": []}\nBye'
    ),
    "mentioned first": (
        f"I end with a ```vem_update``` block, or `vem_update v1`.\n```vem_update v1\n{{ ... }}\n```\n{REPLY}"
    ),
    "tagged beats untagged": f'```json\n{{"changelog_append": "No", "current_state": "No"}}\n```\n{REPLY}',
    "echoed pack": f"```vem_pack v1\n{json.dumps({'context': PLANTED, 'tasks': {'tasks': []}})}\n```\n{REPLY}",
    "echoed example": REPLY
    + "\n"
    + block(**vardemem.EXAMPLE_UPDATE)
    + "\n"
    + block(changelog_append=["Added auth flow"], current_state="Implementing the dashboard..."),
    "a draft in thought": f"<think>{block(context='Draft')}</think>\n{REPLY}",
    "a label above the fence": f"So.\n**vem_update v1**\n```json\n{BODY}\n```",
    "a label in a comment": f"So.\n```json\n// vem_update v1\n{BODY}\n```",
    "XML tags": f"So: <vem_update>{BODY}</vem_update>",
    "wrapped in update": block(update={"current_state": "Real", "context": "(unchanged)"}),
    "later wins": f"{PLANTED}\n{REPLY}",
    "other letter case": block(Current_State="Real"),
    "claude json": json.dumps({"type": "result", "result": REPLY}),
    "claude verbose": json.dumps([{"type": "system"}, said(REPLY), {"type": "result", "result": "ok"}]),
    "claude stream": lines_of(
        {"type": "system"},
        said(REPLY),
        {"type": "user", "message": {"content": [{"type": "tool_result", "content": PLANTED}]}},
        said("ok"),
        {"type": "result", "result": "ok"},
    ),
    "codex": lines_of(
        {"type": "thread.started"},
        {"type": "item.completed", "item": {"type": "agent_message", "text": REPLY}},
        {"type": "item.completed", "item": {"type": "command_execution", "aggregated_output": PLANTED}},
    ),
    "gemini json": "Loaded cached credentials.\n"
    + json.dumps({"session_id": "s", "response": REPLY, "stats": {}}, indent=2),
    "gemini stream": lines_of(
        {"type": "init"},
        *(
            {"type": "message", "role": "assistant", "content": part, "delta": True}
            for part in (REPLY[:12], REPLY[12:])
        ),
        {"type": "message", "role": "user", "content": PLANTED},
    ),
}


@pytest.mark.parametrize("form", FORMS)
def test_the_update_is_found_as_models_write_it(world, form):
    world.cli("finalize", input=FORMS[form])
    assert world.texts() == ["Real"]


def test_strings_may_hold_fences_raw_newlines_and_what_looks_like_a_comment(world):
    world.do(
        "finalize", reply='> ```vem_update v1\n> {"context": "See http://a/*b,]\n> ```sh\n>\n> make\n> ```",}\n> ```'
    )
    assert world.texts() == ["See http://a/*b,]\n```sh\n\nmake\n```"]


REFUSED = {
    "No block here": "no vem_update block",
    'Use {"context": "x"} for that': "no vem_update block",
    '{"error": "rate limit"}': "no vem_update block",
    json.dumps({"type": "user", "message": {"content": PLANTED}}): "no vem_update block",
    block(**vardemem.EXAMPLE_UPDATE): "only the example",
    PLANTED + '\n```vem_update v1\n{"context": "cut': "line 4: its JSON is cut off",
    PLANTED + '\n```vem_update v1\n{"context": "x"\n```\nBye }': "cut off",
    PLANTED + "\n```vem_update v1\n": "no JSON object",
    'So:\n```json\n{"changelog_append": ["cut"': "cut off",
    "```vem_update v1\ncontext: yaml\n```": "no JSON object",
    '```vem_update v1\n{"context": "a"}, "current_state": "b"}\n```': "more JSON follows",
    '```vem_update v1\n{"context": "a", "context": "b"}\n```': "given twice",
    '```vem_update v2\n{"context": "x"}\n```': "version 2",
    block(context="x", changelog="y", newTasks=[]): "Did you mean changelog_append?\n- newTasks",
    block(context="x", new_tasks=[{"title": "a", "priority": "soonish"}, {"title": " "}]): "new_tasks[0].priority",
    block(context="x", tasks=[{"id": "TASK-001", "stauts": "done"}, {"id": "TASK-009"}]): "status?\n- tasks[1]",
    block(tasks=[{"id": "TASK-001", "due_at": "01/02/2030", "estimate_hours": "a few"}]): "estimate_hours",
    block(summary="Did work"): "none of its keys",
    block(new_tasks=[{"id": "TASK-001", "title": "New"}], tasks=[{"id": 1, "status": "ready"}]): "both a known task",
    block(context={"a": 1}): "must be a string",
    block(context="x" * 2**20 + "x", changelog_append="y"): "1 MB",
}


@pytest.mark.parametrize("reply", REFUSED, ids=range(len(REFUSED)))
def test_a_bad_update_is_refused_whole_and_its_reply_saved(world, reply):
    world.do("task add", title="Known")
    before = world.journal()
    message = world.cli("finalize", input=reply, status=1).stderr
    assert REFUSED[reply] in message
    assert world.journal() == before
    with open(message.rpartition("saved in ")[2].strip()) as saved:
        assert saved.read() == reply.removesuffix("\n")


def test_plain_meanings_are_taken_and_unknown_keys_kept(world):
    world.do(
        "finalize", reply=block(new_tasks={"title": "One", "assignee": "sam", "task_context": "first"}, context="Kept")
    )
    patch = {
        "id": "task-001",
        "status": "In Progress",
        "tags": "a, b",
        "evidence": "x, y",
        "assignee": None,
        "description": " ",
    }
    patch.update(due_at="2030-01-02T03:04:05.678Z", estimate_hours="2", task_context="second", mood="fine")
    result = world.do(
        "finalize",
        reply=block(tasks=[patch], context="", decisions_append={"title": "Go", "rationale": "Fast"}, weather="rain"),
    )
    task = world.do("task show", id="1")
    expected = {
        "status": "in-progress",
        "tags": ["a", "b"],
        "evidence": ["x, y"],
        "assignee": "sam",
        "estimate_hours": 2,
    }
    assert task.items() >= {**expected, "due_at": "2030-01-02T03:04:05+00:00", "task_context": "first\nsecond"}.items()
    assert "description" not in task
    assert task["decisions"][0]["title"] == "Go"
    assert "Go\nRationale: Fast" in world.texts()
    assert world.do("context show")["context"] == "Kept"
    assert "weather, tasks[0].mood" in result["notices"][0]
    assert list(world.do("export")["records"])[-1]["data"]["extra"] == {"weather": "rain", "tasks[0].mood": "fine"}


def test_evidence_is_never_invented(world):
    tasks = [{"title": "a"}, {"title": "b", "validation_steps": ["pytest"]}, {"title": "c", "depends_on": ["TASK-002"]}]
    world.do("finalize", reply=block(new_tasks=[*tasks, {"title": "d", "depends_on": ["TASK-005"]}, {"title": "e"}]))
    claims = [{"id": number, "status": "done", "evidence": ["ran"] * (number > 1)} for number in (1, 3, 2, 4, 5)]
    result = world.do("finalize", reply=block(tasks=claims, changelog_append="The rest applies"))
    statuses = [task["status"] for task in world.do("pack", full=True)["tasks"]["tasks"]]
    assert statuses == ["in-review"] * 3 + ["done"] * 2
    assert len(result["notices"]) == 3
    assert world.do("read")["lines"][0]["text"] == "The rest applies"


def test_a_claim_can_neither_erase_its_steps_nor_lean_on_old_evidence(world):
    def claim(**patch):
        world.do("finalize", reply=block(tasks={"TASK-001": {"status": "done", **patch}}), again=True)
        return world.do("task show", id="1")["status"]

    world.do("task add", title="A", validation="test")
    assert claim(evidence="the latest build", validation_steps=[]) == "in-review"
    assert (
        claim(evidence=[{"command": "make tests", "result": "ok"}], github_issue_number="#42", estimate_hours="2h")
        == "done"
    )
    world.do("task start", id="1")
    assert claim() == "in-review"


def test_new_tasks_refer_to_each_other_by_the_ids_that_the_model_gave_them(world):
    world.do("task add", title="Old")
    world.do(
        "finalize",
        reply=block(
            new_tasks=[{"id": "TASK-001", "title": "A"}, {"id": "TASK-002", "title": "B", "depends_on": "TASK-001"}]
        ),
    )
    assert world.do("task show", id="TASK-003")["depends_on"] == ["TASK-002"]


def test_a_repeat_is_skipped_and_an_item_in_two_blocks_counts_once(world):
    reply = block(changelog_append=["a"], new_tasks=["T"]) + "\n" + block(changelog_append=["a", "b"], new_tasks=["T"])
    assert "Would apply" in world.cli("finalize", "--dry-run", input=reply).stdout
    assert not world.store.exists()
    (world.folder / "reply.txt").write_text(reply)
    world.cli("finalize", "-f", "reply.txt")
    assert "Skipped" in world.cli("finalize", input="Other words.\n" + reply).stdout
    assert world.texts() == ["Added TASK-001: T", "a", "b"]
    world.cli("finalize", "--again", input=reply)
    world.cli("finalize", "--actor", "another", input=reply)
    world.shift = 86400
    world.do("finalize", reply=reply)
    assert world.texts().count("b") == 4


def test_eight_parallel_updates_make_eight_tasks(world):
    processes = [world.start("finalize", block(new_tasks=[f"Task {at}"])) for at in range(8)]
    assert [(process.communicate()[1], process.returncode) for process in processes] == [(b"", 0)] * 8
    listed = world.do("task list")
    assert sorted(task["id"] for task in listed["tasks"]) == [f"TASK-00{at}" for at in range(1, 9)]
    assert "notices" not in listed


def test_any_string_survives_the_trip_into_a_pack(world):
    generator = random.Random(4)
    pieces = [
        "```",
        "~~~",
        "vem_update v1",
        "{",
        "}",
        '"',
        "\\",
        "\n",
        "\r\n",
        "> ",
        "//",
        "/*",
        ",]",
        "\0",
        "\u2028",
        "é",
        "🎉",
        " ",
        PLANTED,
    ]
    for _ in range(100):
        text = "a" + "".join(generator.choices(pieces, k=8)) + "z"
        reply = block(context=text, changelog_append=text, new_tasks=[{"title": text, "description": text}])
        world.do("finalize", reply=reply.replace("}]}\n", "},]}\n") if generator.random() < 0.5 else reply, again=True)
        pack = json.loads(vardemem.show_pack(None, world.do("pack", full=True))[14:-3])
        assert (
            pack["context"] == pack["tasks"]["tasks"][-1]["title"] == pack["tasks"]["tasks"][-1]["description"] == text
        )
        assert text in pack["changelog"]


def random_value(generator, depth=0):
    keys = [
        *vardemem.UPDATE_KEYS,
        *vardemem.TASK_FIELDS,
        *vardemem.CYCLE_FIELDS,
        "id",
        "id",
        "title",
        "version",
        "vem_update",
        "x",
    ]
    kind = generator.randrange(4 if depth < 3 else 2)
    if kind < 2:
        return generator.choice(
            [None, True, 0, 1, -2.5, "", "TASK-001", "done", "high", "2030-01-01", "\ud83d", "text", [], {}]
        )
    items = [random_value(generator, depth + 1) for _ in range(generator.randint(1, 3))]
    return items if kind == 2 else {generator.choice(keys): item for item in items}


@pytest.mark.parametrize("seed", seeds(4))
def test_any_text_gives_a_whole_update_or_a_refusal(world, seed):
    generator, outcomes = random.Random(seed), set()
    world.do("task add", title="Known")
    for _ in range(400):
        if generator.random() < 0.5:
            text = generator.choice(list(FORMS.values()))
            for _ in range(generator.randint(1, 3)):
                at = generator.randrange(len(text) + 1)
                text = (
                    text[:at]
                    + generator.choice(["", *'{}[]",:`\\\n/>', "null"])
                    + text[at + generator.choice([0, 1, 5, 999]) :]
                )
        else:
            fields = {generator.choice([*vardemem.TASK_FIELDS, *vardemem.CYCLE_FIELDS]): random_value(generator, 2)}
            item = generator.choice(
                [{"id": 1, **fields}, {"title": "t", **fields}, {"name": "c", **fields}, random_value(generator)]
            )
            text = block(**{generator.choice(vardemem.UPDATE_KEYS[:3] * 2 + vardemem.UPDATE_KEYS): item})
        before = world.journal()
        try:
            changes = world.do("finalize", reply=text)["changes"]
            assert all(world.do("show", what=change["id"]) for change in changes)
            outcomes.add("applied")
        except vardemem.Refusal:
            assert world.journal() == before
            outcomes.add("refused")
    assert outcomes == {"applied", "refused"}
    assert world.do("doctor")["ok"]
    assert world.cli("pack", "--full")
    assert world.cli("task", "show", "1")


@pytest.mark.parametrize("name", HUGE_REPLIES)
@pytest.mark.long
def test_a_huge_reply_gets_an_answer(name):
    """How long each takes is measured in bench/replies.py."""
    try:
        reader = vardemem.read_reply(HUGE_REPLIES[name]())
        assert reader.blocks == ([{"context": "x"}] if name.startswith("a block after") else []) or reader.problems
    except vardemem.Refusal as refusal:
        assert "more than" in str(refusal) or "over the limit" in str(refusal)


@pytest.mark.parametrize("patch", [{"status": "in-progress"}, {"title": "Back"}, {"deleted_at": None, "tags": ["x"]}])
def test_a_patch_of_a_deleted_task_is_refused_with_the_rest_of_its_update(world, patch):
    world.do("task add", title="Ship")
    world.do("task delete", id="1")
    journal = world.journal()
    with pytest.raises(vardemem.Refusal, match="TASK-001 was deleted"):
        world.do("finalize", reply=block(tasks=[{"id": "TASK-001", **patch}], current_state="Busy"))
    assert world.journal() == journal


@pytest.mark.parametrize("field", ["parent_id", "depends_on"])
def test_a_link_to_a_deleted_task_is_refused_or_remarked_on(world, field):
    world.do("task add", title="Gone")
    world.do("task delete", id="1")
    try:
        answer = world.do("finalize", reply=block(new_tasks=[{"title": "Ship", field: "TASK-001"}]))
    except vardemem.Refusal as error:
        answer = error
    assert "deleted" in str(answer)


def test_an_update_may_have_two_thousand_items_and_no_more(world):
    notes = [f"Step {number}" for number in range(1999)]
    with pytest.raises(vardemem.Refusal, match="more than 2,000"):
        world.do("finalize", reply=block(changelog_append=notes, new_tasks=["Ship", "Rest"]))
    answer = world.do("finalize", reply=block(changelog_append=notes, new_tasks=["Ship"], current_state="Busy"))
    assert len(answer["changes"]) == 2001


def test_what_was_copied_from_the_example_is_left_out_and_that_is_said(world):
    reply = block(**{**vardemem.EXAMPLE_UPDATE, "changelog_append": "Really done"})
    assert "example was left out" in world.cli("finalize", input=reply).stderr
    assert world.texts() == ["Really done"]
