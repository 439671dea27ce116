"""Entries know their files, and search uses them."""

import time

import pytest
from stand_in import Session
from support import block, days_ago


def files_of(world):
    return [entry.get("files", []) for entry in world.do("show", what="9d..today")["entries"]]


def make_files(world, *names):
    for name in names:
        (world.folder / name).parent.mkdir(parents=True, exist_ok=True)
        (world.folder / name).write_text("x")


@pytest.mark.parametrize("spelling", ["a.py", "./a.py", "../src/a.py", "src/a.py", "{top}/src/a.py", "{link}/src/a.py"])
def test_a_path_is_recorded_relative_to_the_project_however_it_is_given(world, tmp_path, spelling):
    make_files(world, "src/a.py")
    (tmp_path / "link").symlink_to(world.folder)
    world.at(world.folder / "src").add("Split it", files=spelling.format(top=world.folder, link=tmp_path / "link"))
    assert files_of(world) == [["src/a.py"]]


def test_files_go_out_and_come_back_in_json_lines(world, tmp_path):
    paths = ["./a.py", f"{world.folder}/docs/b, c.md"]
    world.load(
        [{"date": days_ago(1), "text": "One", "files": paths}, {"date": days_ago(1), "text": "Two", "files": "x,y"}]
    )
    other = world.at(tmp_path / "other").make_repository()
    other.load(world.do("export")["records"])
    assert files_of(other) == [["a.py", "docs/b, c.md"], ["x", "y"]]
    assert "(files: x, y)" in other.cli("show", "yesterday").stdout


def test_a_correction_keeps_the_files_and_a_redaction_drops_them(world):
    new = world.add("Port 8080", supersedes=world.add("Port 80", files="conf.py"))
    assert files_of(world) == [["conf.py"], ["conf.py"]]
    world.do("redact", id=new, person=True)
    assert files_of(world)[1] == []


def test_an_agents_entry_gets_what_the_session_changed_since_its_last_one(world):
    make_files(world, "from_before.py")
    time.sleep(0.02)
    session = Session(world).start()
    session.edit("src/a.py")
    session.use("Read", file_path="read.py")
    session.use("Write", failed=True, file_path="denied.py")
    session.shell("vardemem add 'First' --files named.py")
    session.edit("src/b.py")
    session.stop()
    session.shell("sleep 0.02; echo x > made.py; vardemem add 'Second'")
    session.shell("vardemem add 'Nothing changed since'")
    session.edit("src/c.py")
    session.say(block(changelog_append="By a block"))
    session.stop()
    session.edit("src/d.py")
    session.fire("SessionEnd")
    assert files_of(world) == [["named.py", "src/a.py"], ["src/b.py", "made.py"], [], ["src/c.py"], ["src/d.py"]]


def test_a_person_and_a_back_dated_entry_get_no_sessions_files(world):
    session = Session(world).start()
    session.edit("a.py")
    world.cli("add", "By the user")
    session.shell("vardemem add 'Of an earlier day' --date yesterday")
    assert files_of(world) == [[], []]


def test_with_no_query_what_is_known_of_files_is_listed_lasting_things_first(world):
    world.add("Keep money in cents", type="decision", files="src/money.py", date=days_ago(9))
    world.add("Rounding happens in `money.py:40`.", type="fact", date=days_ago(8))
    world.add("About an entity", entities="src/money.py", date=days_ago(3))
    world.add(f"Tidied [it]({world.folder}/src/money.py)", date=days_ago(2))
    world.add("Another of that name", files="money.py")
    world.add("See https://example.org/src/money.py and lib/money.py")
    starts = [text.split()[0] for text in world.found(files="src/money.py")]
    assert starts == ["Rounding", "Keep", "Tidied", "About"]
    assert world.found(files="src") == ["Keep money in cents", "About an entity"]
    assert world.found(files="src/money.py", type="decision") == ["Keep money in cents"]


def test_a_path_in_an_old_entrys_text_favours_it(world):
    world.add("Raised the timeout in lib/a.c", date=days_ago(2))
    world.add("Raised the timeout in lib/b.c", date=days_ago(1))
    assert world.found("timeout", files="lib/a.c")[0].endswith("a.c")


def test_a_file_that_is_gone_is_marked_and_nothing_else_is(world):
    make_files(world, "src/legacy.py", "src/ui/parts/Button.tsx", "old.py")
    world.commit()
    others = "parts/Button.tsx, /etc/app/dsn.conf, https://a.org/dsn.js, example.org/dsn.html, and/or os.path"
    world.add(f"The DSN is set in src/legacy.py, not in {others}", files="old.py")
    assert "gone" not in world.do("recall", query="where is the DSN set?")["facts"][0]
    world.git("rm", "-q", "src/legacy.py", "old.py")
    assert world.do("recall", query="where is the DSN set?")["facts"][0]["gone"] == ["src/legacy.py", "old.py"]
    assert "[file gone: src/legacy.py, old.py]" in world.cli("recall", "DSN").stdout


def test_a_path_in_passing_lists_a_note_that_has_its_own_files_but_does_not_raise_it(world):
    world.add("Raised the timeout\nUnlike in lib/a.c", files="lib/b.c", date=days_ago(2))
    world.add("Lowered the timeout", date=days_ago(1))
    assert len(world.found(files="lib/a.c")) == 1
    assert world.found("timeout", files="lib/a.c")[0] == "Lowered the timeout"


def test_a_correction_that_names_its_own_files_takes_no_others(world):
    world.add("It is in the settings", files="settings.py", supersedes=world.add("It is in conf", files="conf.py"))
    assert files_of(world) == [["conf.py"], ["settings.py"]]
