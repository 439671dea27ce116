"""Import of JSON Lines and of other tools' stores, and export."""

import json
import os
import resource
import signal

import pytest
from support import block, days_ago


def folder_of(world, files):
    top = world.home / "notes"
    for name, content in files.items():
        (top / name).parent.mkdir(parents=True, exist_ok=True)
        (top / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return top


def import_twice(world, top):
    """The first import's result. The source must be left as it was, and a second import must add nothing."""
    before = {path: path.read_bytes() for path in top.rglob("*") if path.is_file()}
    planned = world.do("import", path=str(top), dry_run=True)
    result = world.do("import", path=str(top))
    journal = world.journal()
    assert planned["added"] == result["added"]
    assert world.do("import", path=str(top))["added"] == 0
    assert world.journal() == journal
    assert {path: path.read_bytes() for path in top.rglob("*") if path.is_file()} == before
    return result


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


def test_the_date_may_be_anywhere_in_the_path_and_skipped_files_are_named(world):
    names = [
        "2026-03-04.md",
        "journal-2026-03-04.md",
        "2026_03_04.md",
        "2026-03-04-slug.md",
        "2026-03-04/142210-slug.md",
        "2026/03/04.md",
    ]
    skipped = {
        "ideas.md": "No date",
        "03-04-2026.md": "Which month?",
        "2026-03-05.md": b"caf\xe9",
        "2026-03-06.png": "x",
        "2999-01-01.md": "Later",
        "2026-03-07.md": "# 2026-03-07\n",
    }
    result = import_twice(
        world, folder_of(world, {**{name: f"Written in file {at}" for at, name in enumerate(names)}, **skipped})
    )
    assert result["added"] == len(world.texts("2026-03-04")) == 6
    assert {row["file"] for row in result["skipped"]} == set(skipped)
    assert all(row["reason"] for row in result["skipped"])


@pytest.mark.parametrize("ending", ["\n", "\r\n"])
def test_markdown_notes_get_useful_headlines(world, ending):
    files = {
        "2026-03-01.md": (
            "\ufeff---\ntags: [work]\n---\n# Sunday, 1 March 2026\n\n## 14:05\nFixed the parser\n```\n"
            "## not a heading\n```\n## 09:00 — Planned the next release\nWith [[Sam]]\n"
        ),
        "2026-03-02.md": "- Met the bank\n  - about the loan\n- Bought milk\n",
        "2026-03-03.md": "# 2026-03-03\n## Done\n- Shipped search\n- Wrote docs\n",
        "diary.md": "# Diary\n## 2026-03-04 — Moved to the new office\nBoxes\n## 2026-03-05\nUnpacked\n",
    }
    top = folder_of(world, {name: content.replace("\n", ending) for name, content in files.items()})
    assert import_twice(world, top)["skipped"] == []
    expected = [
        "Planned the next release; Fixed the parser",
        "Met the bank; Bought milk",
        "Done: Shipped search",
        "Moved to the new office",
        "Unpacked",
    ]
    assert [line["text"] for line in world.do("read")["lines"]] == expected
    assert len(world.found(tags="work")) == 2
    assert "Met the bank\n  - about the loan" in world.texts()
    for addition in ("- Took a call", "- Went home"):
        with (top / "2026-03-03.md").open("a") as file:
            file.write(addition + "\n")
        assert world.do("import", path=str(top))["added"] == 1
        assert world.texts("2026-03-03")[-1] == addition


def test_an_edited_note_supersedes_its_earlier_self(world):
    for mark, port in ((" ", 80), ("x", 8000), ("x", 8080)):
        import_twice(
            world,
            folder_of(world, {"2026-03-06.md": f"- [{mark}] Call Bob\n- The server port is {port}\n- Had lunch\n"}),
        )
    assert sorted(world.found()) == ["Had lunch", "The server port is 8080", "[x] Call Bob"]


def test_the_clutter_of_note_taking_apps_leads_no_day(world):
    files = {
        "2026/03-March/01.md": (
            "---\nmood: great\n---\n<< [[2026-02-28]] | [[2026-03-02]] >>\n```dataview\nLIST\n```\nFixed the heater"
        ),
        "journals/2026_03_02.md": "collapsed:: true\n- Met Sam",
        "logseq/bak/2026-03-09T10.md": "An old copy",
        "week-2026-03-03.md": "## 2026-03-03 — Tue\nPainted\n## 2026-03-04 — Wed\nDried",
        "202603051405.md": "## Deadline 2999-01-01\nFar off",
    }
    import_twice(world, folder_of(world, files))
    lines = [(line["first"][-1], line["text"]) for line in world.do("read")["lines"]]
    assert lines == list(
        zip("12345", ["Fixed the heater", "Met Sam", "Painted", "Dried", "Deadline 2999-01-01: Far off"])
    )
    assert world.do("show", what="2026-03-01")["entries"][0]["data"]["front_matter"] == {"mood": "great"}


def test_auto_memory_is_imported_and_a_changed_file_supersedes_its_entry(world):
    memory = "---\nname: db-port\ndescription: The database port\nmetadata:\n  type: project\n---\nIt is {}.\n"
    top = folder_of(world, {"db.md": memory.format(5432), "MEMORY.md": "# Memory\n- [Port](db.md) — the port\n"})
    assert [row["file"] for row in import_twice(world, top)["skipped"]] == ["MEMORY.md"]
    os.utime(top / "db.md", (10**9, 10**9))
    assert world.do("import", path=str(top))["added"] == 0
    (top / "db.md").write_text(memory.format(6543))
    world.do("import", path=str(top))
    assert world.found("database port", type="fact", tags="project") == ["The database port\nIt is 6543."]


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
