"""A store and an install that the last release made, once its file is replaced by this one."""

import shutil
import subprocess
import sys

import pytest
from stand_in import Session
from support import ROOT, SCRIPT, block, days_ago

RELEASE = "681dadd"


@pytest.fixture
def release(world):
    """The program as it was released. The tests replace its file."""
    shown = subprocess.run(["git", "show", f"{RELEASE}:vardemem.py"], cwd=ROOT, capture_output=True)
    if shown.returncode:
        pytest.skip("needs the repository's history")
    path = world.home / "tools/vardemem.py"
    path.parent.mkdir()
    path.write_bytes(shown.stdout)
    return [sys.executable, "-c", f"import sys; sys.path[0] = {str(path.parent)!r}; import vardemem; vardemem.launch()"]


@pytest.mark.parametrize("shared", [False, True])
@pytest.mark.long
def test_all_of_it_opens_and_the_old_hooks_keep_working(world, release, shared):
    def old(*arguments, **options):
        return world.json(*arguments, program=release, **options)

    old("init", *(["--shared"] if shared else []))
    notes = world.home / "notes"
    notes.mkdir()
    (notes / "2026-03-04.md").write_text("## 14:05 Planned the whole release\nWith Sam\n## Done\n- Shipped search\n")
    (notes / "db.md").write_text("---\nname: db\ndescription: The database port\n---\nIt is 5432.")
    old("import", notes)
    old(
        "import",
        "-",
        input="".join(f'{{"date": "{days_ago(n)}", "text": "Day {n} {"word " * 38}"}}\n' for n in range(200)),
    )
    due = old("due")["due"][0]
    old("roll", due["range"], "Summed up")
    old("finalize", input=block(new_tasks=["Ship"], current_state="Going"))
    old("rule", "prefer", "Be brief")
    world.rule_file("staging", "---\ngrade: mandatory\n---\nStaging first")
    old("install")
    exported = world.cli("export", program=release).stdout
    shutil.copy(SCRIPT, world.home / "tools")

    assert world.cli("export").stdout.replace('"paths": [], ', "") == exported
    session = Session(world, attended=False).start()
    assert all(
        text in session.page for text in ("Summed up", "TASK-001", "Going", "Be brief", "Staging first", "Day 0")
    )
    assert "Staging first" in "".join(session.fire("SubagentStart", agent_id="a"))
    session.say(block(changelog_append="After the upgrade"))
    session.stop()
    session.edit()
    session.fire("SessionEnd")
    assert world.texts(days_ago(0))[-2:] == ["After the upgrade", "Changed a.py"]
    (notes / "db.md").write_text((notes / "db.md").read_text().replace("5432", "6543"))
    world.do("import", path=str(notes))
    assert [len(world.found(query)) for query in ("Sam", "search", "database port")] == [1, 1, 1]
    assert "install" in world.cli("doctor", program=release, status=1).stdout
    world.cli("install", program=release)
    world.cli("doctor", program=release)
    assert (world.folder / ".claude/settings.local.json").read_text().count(" hook start") == 3


def test_the_release_reads_what_this_version_writes_until_the_format_is_raised(world, release):
    world.diary(3)
    world.do("finalize", reply=block(new_tasks=["Ship"]))
    world.do("import", git=True)
    world.do("rule add", text="Be brief", person=True)
    world.do("config", name="sync", value="on")
    id = world.add("Written later")
    world.cli("doctor", program=release)
    assert "Written later" in world.cli("hello", program=release).stdout
    world.do("forget", range=id)
    assert "format 2" in world.cli("hello", program=release, status=1).stderr
