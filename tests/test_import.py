"""Import of JSON Lines and of other tools' stores, and export."""

import json
import resource
import signal
import sys

import pytest
from support import ROOT, block, days_ago, folder_of, import_twice


def test_export_then_import_loses_nothing_and_rules_arrive_as_candidates(world, tmp_path):
    world.diary(120)
    world.add("Port 8080", supersedes=world.add("Port 80 \u2028", type="fact", tags="web", importance=5))
    world.do("finalize", reply=block(new_tasks=["a", {"title": "b", "depends_on": "TASK-001"}], context="Shop"))
    world.do("roll", text="Summed up", **world.do("due")["due"][0])
    world.rule("Be brief", tags="docs", importance="mandatory")
    exported, copy = world.cli("export").stdout, world.at(tmp_path / "copy").make_repository()
    copy.cli("import", "-", input=exported)
    assert "Imported 0 entries" in copy.cli("import", "-", input=exported).stdout
    originals = [record for record in map(json.loads, exported.splitlines()) if record["type"] != "rule"]
    assert [record for record in copy.do("export")["records"] if record in originals] == originals
    assert (copy.do("read")["lines"], copy.do("task list")) == (world.do("read")["lines"], world.do("task list"))
    rules = copy.do("rule list", pending=True)
    assert rules["rules"] == []
    assert [(rule["body"], rule["importance"], rule["tags"]) for rule in rules["candidates"]] == [
        ("Be brief", "mandatory", ["docs"])
    ]
    assert world.json("import", "-", input=exported).items() >= {"added": 0, "candidates": 0, "summaries": 0}.items()


def test_json_lines_are_read_as_people_save_them(world):
    lines = [
        '{"Date": "2026/3/4", "Text": "One", "tags": "a, b", "importance": "5", "mood": "ok"}',
        "",
        '{"date": "March 4, 2026", "text": "One"}',
    ]
    lines += ['{"date": "2026-03-04T23:10:00+02:00", "text": "Two \\ud83d", "type": "Fact", "id": 7}']
    world.cli("import", "-", input=("\ufeff" + "\r\n".join(lines)).encode())
    first, second, third = world.do("show", what="2026-03-04")["entries"]
    assert (first["tags"], first["importance"], first["data"], second["text"]) == (["a", "b"], 5, {"mood": "ok"}, "One")
    assert (third["text"], third["time"], third["type"]) == ("Two \ufffd", "23:10:00.000000+02:00", "fact")


@pytest.mark.parametrize(
    "line, cause",
    [
        (b'{"date": "2026-01-01", "text": "cut', "not JSON"),
        (b'{"date": "2026-02-30", "text": "x"}', "not a day"),
        (b'{"date": "2999-01-01", "text": "x"}', "future"),
        (b'{"text": "x"}', '"date"'),
        (b'{"date": "2026-01-01", "text": "caf\xe9"}', "UTF-8"),
        (b'{"date": "2026-01-01", "text": "x", "importance": 9}', "1 to 5"),
        (b'{"date": "2026-01-01", "text": "x", "links": ["applied:x"]}', "relation"),
        (b"[1]", "object"),
    ],
)
def test_a_broken_line_is_named_and_nothing_is_imported(world, line, cause):
    message = world.cli("import", "-", input=b'{"date": "2026-01-01", "text": "Fine"}\n' + line, status=1).stderr
    assert "line 2" in message
    assert cause in message
    assert not world.store.exists()


@pytest.mark.parametrize("date", ["14/03/2026", "3/14/2026", "14.03.2026", "14th March 2026", "20260314"])
def test_a_date_that_can_be_read_only_one_way_is_taken(world, date):
    world.load([{"date": date, "text": "x", "importance": 4.0}])
    assert world.texts("2026-03-14") == ["x"]


def test_varde_mem_and_optmem(world):
    files = {
        "journal-2026-03-04.md": "Long notes",
        "SPINE.md": "# Spine\n## Days\n2026-03-04 | The gist\n## Blocks\n2026-01-01 | Not a day\n",
    }
    files["LOG.txt"] = "#0 2026-03-05 First memory".ljust(80) + "\n" + "#1 2026-03-06 Second".ljust(80) + "\n"
    import_twice(world, folder_of(world, files))
    assert [line["text"] for line in world.do("read")["lines"]] == ["The gist; Long notes", "First memory", "Second"]


def test_a_vem_folder(world):
    made = {"created_at": "2026-03-04T10:00:00.000Z", "updated_at": "2026-03-05T10:00:00.000Z", "priority": "high"}
    action = {
        "type": "update_status",
        "reasoning": "waiting on legal",
        "actor": None,
        "created_at": "2026-03-04T11:00:00.000Z",
    }
    files = {
        "CONTEXT.md": "A shop",
        "CURRENT_STATE.md": "Starting\n\n---\n\n**Updated · 2026-03-05**\n\nHalfway\n",
        "tasks/objects/ab/TASK-004.json": json.dumps(
            {
                "id": "TASK-004",
                "title": "Ask",
                "status": "blocked",
                "depends_on": ["TASK-001"],
                "cycle_id": "CYCLE-001",
                "actions": [action],
                **made,
            }
        ),
        "tasks/archive/2026-03/TASK-001.json": json.dumps(
            {"id": "TASK-001", "title": "Login", "status": "done", "evidence": ["ran"], **made}
        ),
        "tasks/objects/cd/TASK-009.json": "{broken",
        "cycles/CYCLE-001.json": json.dumps(
            {"id": "CYCLE-001", "name": "Spring", "goal": "Launch", "status": "planned", **made}
        ),
        "decisions/archive/2026-03/a.md": (
            "# Agent Decision\n\n**Date:** 2026-03-04T12:00:00.000Z\n**Related Tasks:** TASK-004\n"
            "\n**Decision:** Use Postgres\n"
        ),
        "changelog/b.md": "# Agent Update\n\n**Date:** 2026-03-04T13:00:00.000Z\n\n- Built the login\n",
    }
    result = import_twice(world, folder_of(world, {".vem/" + name: content for name, content in files.items()}))
    assert [row["file"] for row in result["skipped"]] == ["tasks/objects/cd/TASK-009.json"]
    task = world.do("task show", id="TASK-004")
    assert (
        task.items()
        >= {"status": "blocked", "priority": "high", "depends_on": ["TASK-001"], "cycle_id": "CYCLE-001"}.items()
    )
    assert task["history"][1]["reason"] == "waiting on legal"
    assert task["decisions"][0]["title"] == "Use Postgres"
    assert world.do("context show") == {"context": "A shop", "current_state": "Halfway"}
    assert world.do("read")["lines"][0]["text"] == "Use Postgres; Built the login"
    assert world.do("task add", title="Next")["id"] == "TASK-005"


@pytest.mark.long
def test_progress_is_shown_only_on_a_terminal(world):
    path = world.home / "many.jsonl"
    path.write_text(
        "".join(json.dumps({"date": days_ago(at % 300), "text": f"Entry {at}"}) + "\n" for at in range(60_000))
    )
    assert world.cli("import", path, "--dry-run").stderr == ""
    assert " of " in world.terminal("import", path, "--dry-run")[1]


def test_an_import_with_no_room_for_its_temporary_database_says_so_and_adds_nothing(world):
    world.add("Begun")
    lines = "".join(json.dumps({"date": days_ago(1), "text": f"{n} " + "and so on " * 9000}) + "\n" for n in range(40))

    def limit_file_size():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, 200_000))

    assert "TMPDIR" in world.cli("import", "-", input=lines, status=1, preexec_fn=limit_file_size).stderr
    assert world.texts() == ["Begun"]


@pytest.mark.parametrize("name", ["", " ", None, 7, ["Spring"]])
def test_tasks_and_cycles_that_were_imported_without_a_proper_name_can_be_listed(world, tmp_path, name):
    source = world.at(tmp_path / "source").make_repository()
    source.do("finalize", reply=block(new_cycles=["Spring"], new_tasks=[{"title": "Ship", "cycle_id": "Spring"}]))
    records = list(source.do("export")["records"])
    for record in records[:2]:
        record["data"]["set"]["name" if record["type"] == "cycle" else "title"] = name
    world.load(records)
    assert "CYCLE-001" in world.cli("cycle", "list").stdout
    assert "TASK-001" in world.page()
    assert "TASK-001" in world.do("pack")["tasks"]["tasks"][0]["id"]


BEADS = [
    {"id": "b-1", "title": "Add a check", "status": "closed", "priority": 0, "issue_type": "task"},
    {"id": "b-2", "title": "Ship", "description": "By May", "status": "open", "issue_type": "task"},
    {"id": "b-3", "title": "Party", "issue_type": "task", "dependencies": [{"depends_on_id": "b-2", "type": "blocks"}]},
]
GRAPH = [
    {"type": "entity", "name": "Gateway", "entityType": "service", "observations": ["Listens on 8443"]},
    {"type": "relation", "from": "Gateway", "to": "Redis", "relationType": "uses"},
]


def test_beads_and_the_memory_server_come_through_the_converter_that_the_refusal_names(world):
    world.do("task add", title="Mine")
    issues = [{**issue, "created_at": "2026-03-04T10:00:00.123456789-08:00"} for issue in BEADS]
    files = {"issues.jsonl": issues, "memory.jsonl": GRAPH}
    top = folder_of(world, {name: "\n".join(map(json.dumps, rows)) for name, rows in files.items()})
    assert world.cli("import", top, status=1).stdout.count("examples/convert.py") == 2
    for name in files:
        assert "examples/convert.py" in world.cli("import", top / name, status=1).stderr
        lines = world.cli(top / name, program=[sys.executable, ROOT / "examples/convert.py"]).stdout
        assert [world.json("import", "-", input=lines)["added"] > 0 for _ in range(2)] == [True, False]
    tasks = {task["id"]: task for task in world.do("task list", all=True)["tasks"]}
    assert [tasks[id]["title"] for id in sorted(tasks)] == ["Mine", "Add a check (b-1)", "Ship (b-2)", "Party (b-3)"]
    assert (tasks["TASK-002"]["status"], tasks["TASK-004"]["waits_on"]) == ("done", ["TASK-003"])
    assert sorted(world.found(type="fact")) == ["Gateway (service): Listens on 8443", "Gateway uses Redis"]
