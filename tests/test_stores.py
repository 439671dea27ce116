"""Which store a command uses, shared stores, settings, and the index as something that can be thrown away."""

import json
import os
import random
import shutil
import sqlite3
import stat

import pytest
from marks import seeds
from support import ROOT, World, days_ago

import vardemem


def test_a_private_store_is_outside_the_project_and_only_its_owner_can_enter(world):
    world.add("x")
    assert world.git("status", "--porcelain", "--ignored") == ""
    assert world.store.parent == world.home / ".local/share/vardemem"
    assert stat.S_IMODE(world.store.stat().st_mode) == 0o700


def test_reading_makes_nothing(world):
    before = sorted(world.home.parent.rglob("*"))
    needs = {"show": {"what": days_ago(0)}, "recall": {"query": "x"}}
    for name, one in vardemem.OPERATIONS.items():
        if one.access == vardemem.READS and name != "task show" or name in ("doctor", "config", "selftest"):
            world.do(name, **needs.get(name, {}))
    assert sorted(world.home.parent.rglob("*")) == before


def test_subfolders_worktrees_links_and_renames_share_a_store_and_namesakes_do_not(world, tmp_path):
    world.add("Ours")
    world.git("worktree", "add", "-q", tmp_path / "tree")
    (tmp_path / "link").symlink_to(world.folder)
    for place in (world.folder / "src/deep", tmp_path / "tree", tmp_path / "link"):
        assert world.at(place).texts() == ["Ours"]
    assert world.at(tmp_path / "b/app").make_repository().texts() == []
    world.folder.rename(tmp_path / "renamed")
    assert world.at(tmp_path / "renamed").texts() == ["Ours"]
    stranger = world.at(world.folder).make_repository()
    stranger.add("Theirs")
    assert stranger.texts() == ["Theirs"]
    assert world.at(tmp_path / "renamed").texts() == ["Ours"]


def test_a_fresh_clone_at_the_same_path_finds_the_store_again(world, tmp_path):
    world.add("Ours")
    world.git("clone", "-q", "--bare", ".", tmp_path / "origin")
    shutil.rmtree(world.folder)
    world.at(tmp_path).git("clone", "-q", "origin", "app")
    assert world.texts() == ["Ours"]


def test_outside_git_there_is_one_personal_store_until_init(world, tmp_path):
    one, other = world.at(tmp_path / "one"), world.at(tmp_path / "other")
    one.add("Personal")
    assert other.texts() == ["Personal"]
    assert one.cli("hook", "start", input="{}").stdout == ""
    other.do("init")
    other.add("Its own")
    assert world.at(tmp_path / "other/sub").texts() == ["Its own"]
    assert one.texts() == ["Personal"]


def test_a_named_store_must_exist(world):
    assert "holds no store" in world.cli("hello", "--dir", "typo", status=1).stderr
    assert "holds no store" in world.cli("add", "x", env={"VARDEMEM_DIR": "typo"}, status=1).stderr
    assert world.json("init", "--dir", "~/m")["path"] == str(world.home / "m")
    world.cli("--dir", "~/m", "add", "There")
    assert "There" in world.cli("read", env={"VARDEMEM_DIR": "~/m"}).stdout
    assert world.texts() == []


def test_a_store_of_a_newer_format_is_refused_by_name_and_not_written_to(world):
    world.add("x")
    store = world.store
    (store / "config.json").write_text('{"format": 3}')
    before = {path: path.read_bytes() for path in store.rglob("*") if path.is_file()}
    for arguments in (["hello"], ["add", "y"], ["init"], ["config", "remind", "never"], ["finalize", "{}"]):
        assert "format 3" in world.cli(*arguments, status=1).stderr
    assert "format 3" in world.cli("hook", "start", input="{}").stdout
    assert {path: path.read_bytes() for path in store.rglob("*") if path.is_file()} == before


def test_settings_are_checked_and_read_as_people_save_them(world):
    assert world.json("config", "Page-Lines", "200") == {"settings": {"page_lines": 200}}
    assert "30 to 1000" in world.cli("config", "page_lines", "5", status=1).stderr
    path = world.store / "config.json"
    path.write_bytes(b'\xef\xbb\xbf\r\n{"format": 1,\r\n"Page_Lines": "90", "remind": "NEVER"}\r\n')
    assert world.do("config")["settings"].items() >= {"page_lines": 90, "remind": "never"}.items()
    path.write_text('{"format": 1,}')
    assert f"{path} is not valid JSON" in world.cli("hello", status=1).stderr


@pytest.fixture
def clones(world, tmp_path):
    world.do("init", shared=True)
    world.add("Before the clone")
    world.commit()
    world.git("clone", "-q", ".", tmp_path / "theirs")
    return world, World(tmp_path / "home2", tmp_path / "theirs", "Sam")


def merge(one, other):
    one.commit()
    other.commit()
    one.git("pull", "-q", "--no-rebase", "--no-edit", other.folder, "main")
    other.git("pull", "-q", "--no-rebase", one.folder, "main")


def test_a_shared_store_is_not_loaded_until_it_is_trusted(clones):
    ours, theirs = clones
    assert "Before the clone" not in theirs.page()
    assert "not loaded" in theirs.page()
    theirs.do("init")
    assert theirs.texts() == ["Before the clone"]
    assert theirs.git("status", "--porcelain") == ""
    assert "local" not in ours.git("ls-files")


def test_two_clones_write_on_one_day_and_merge_cleanly(clones):
    clones[1].do("init")
    for clone in clones:
        clone.diary(100)  # the same entries arrive twice
        clone.add(f"By {clone.name}\n1\n2\n3\n4\n5")
        clone.do("roll", text=f"Summed by {clone.name}", **clone.do("due")["due"][0])
    merge(*clones)
    assert len(clones[0].texts()) == 103
    assert clones[0].texts() == clones[1].texts()
    assert clones[0].do("read") == clones[1].do("read")
    assert clones[0].do("doctor")["ok"]


def test_two_branches_of_one_clone_merge_cleanly(clones):
    world = clones[0]
    for branch in ("one", "two"):
        world.git("checkout", "-qb", branch, "main")
        world.add(f"On {branch}")
        world.commit()
    assert "On one" not in world.texts()
    world.git("merge", "-q", "--no-edit", "one")
    assert world.texts() == ["Before the clone", "On one", "On two"]


def test_two_clones_that_made_the_same_task_number_keep_both_for_good(clones):
    ours, theirs = clones
    theirs.do("init")
    for clone in clones:
        assert clone.do("task add", title=f"{clone.name}'s")["id"] == "TASK-001"
    theirs.do("task start", id="TASK-001", reasoning="Sam's reason")
    merge(ours, theirs)
    for clone in clones:
        listed = clone.do("task list")
        assert [(task["id"], task["title"]) for task in listed["tasks"]] == [
            ("TASK-002", "Sam's"),
            ("TASK-001", "Jo's"),
        ]
        assert "now TASK-002" in listed["notices"][0]
        assert clone.do("task add", title=f"Later, {clone.name}")["id"] == "TASK-003"
    merge(ours, theirs)
    assert [row["reason"] for row in ours.do("task show", id="TASK-002")["history"]][:2] == ["", "Sam's reason"]
    assert {task["id"] for task in ours.do("task list")["tasks"]} == {"TASK-001", "TASK-002", "TASK-003", "TASK-004"}


@pytest.mark.parametrize("link", ["local/pages", "local/seen.json", "rules/workspace/a.md", "journal/2020", "spine"])
def test_a_link_in_a_shared_store_reaches_none_of_the_users_files(clones, link):
    world, private = clones[0], clones[0].home / "docs/2020-01-01.md"
    private.parent.mkdir()
    private.write_text("My thesis")
    os.utime(private, (0, 0))
    path = world.store / link
    path.parent.mkdir(parents=True, exist_ok=True)
    path.symlink_to(private if "." in link else private.parent)
    output = world.cli("hook", "start", input="{}").stdout
    assert "symbolic link" in output
    assert "thesis" not in output
    assert private.read_text() == "My thesis"


def test_a_copied_project_does_not_act_on_the_originals_files(clones, tmp_path):
    world = clones[0]
    id = world.rule("Be brief")
    world.page()
    copy = world.at(shutil.copytree(world.folder, tmp_path / "copy"))
    copy.do("init")
    copy.do("rule retire", id=id, person=True)
    assert "Be brief" in world.page()
    assert "Be brief" not in copy.page()


def test_a_branch_from_before_the_sharing_says_so_and_stays_clean(clones):
    world = clones[0]
    world.git("checkout", "-q", "HEAD~1")
    world.add("On the old branch")
    assert "no .vardemem/" in world.page()
    assert world.git("status", "--porcelain") == ""


def test_a_clone_in_a_folders_place_inherits_neither_diary_nor_trust_but_git_init_does(clones, tmp_path):
    kept, replaced = (clones[1].at(tmp_path / name) for name in ("kept", "replaced"))
    for folder in (kept, replaced):
        folder.do("init", shared=True)
        folder.add("Mine")
    shutil.rmtree(replaced.folder)
    clones[0].git("clone", "-q", ".", replaced.folder)
    assert replaced.texts() == []
    assert kept.make_repository().texts() == ["Mine"]


def test_teammates_who_use_the_same_host_get_each_others_messages(clones):
    clones[1].do("init")
    clones[0].cli("message", "send", "The API is frozen", env={"CLAUDECODE": "1"})
    clones[1].add("Something to commit")
    merge(*clones)
    assert ["from claude/Jo" in one.cli("hello", env={"CLAUDECODE": "1"}).stdout for one in clones] == [False, True]


def test_going_shared_neither_publishes_nor_strands_the_private_diary(world):
    world.add("Private thoughts")
    advice = world.cli("init", "--shared").stderr
    assert world.texts() == []
    assert world.shell(advice.partition("shared store: ")[2]).returncode == 0
    assert world.texts() == ["Private thoughts"]


def answers(world):
    return [world.do("read"), world.do("recall", query="work 7"), world.do("task list"), world.page()]


@pytest.fixture
def used(world):
    world.diary(100)
    world.do("task add", title="A task")
    world.do("roll", text="A summary", **world.do("due")["due"][0])
    return world


@pytest.mark.parametrize("harm", ["deleted", "garbage", "half garbage", "cut", "other version", "folder"])
def test_a_harmed_index_changes_no_answer(used, harm):
    before, path = answers(used), used.store / "local/index.sqlite"
    content = path.read_bytes()
    shutil.rmtree(path.parent) if harm == "deleted" else path.unlink()
    harmed = {"garbage": b"x" * 9000, "half garbage": content[:16384].ljust(len(content), b"x"), "cut": content[:20000]}
    harmed["other version"] = content[:60] + b"\0\0\0\x63" + content[64:]
    if harm in harmed:
        path.write_bytes(harmed[harm])
    elif harm == "folder":
        path.mkdir()
    assert answers(used) == before


@pytest.mark.parametrize("seed", seeds(3))
def test_an_index_kept_up_to_date_answers_as_a_fresh_one_does(world, seed):
    generator, ids = random.Random(seed), [world.add("The first step")]

    def change_a_file():
        path, content = generator.choice(sorted(world.journal().items()))
        twice, torn = content[content.rfind(b"\n<!-- entry") :], content[: generator.randrange(len(content) + 1)]
        path.write_bytes(
            generator.choice([content + b"A typed step\n", content + twice, torn, content.replace(b"step", b"walk", 1)])
        )

    for step in range(60):
        world.shift += generator.choice([1, 1, 1, -5])
        action = generator.randrange(8)
        if action == 0:
            change_a_file()
        elif action == 1:
            world.do("task add", title=f"Task of step {step}")
        elif action == 2:
            vardemem.refusal_of(world.add, f"Corrected step {step}", supersedes=generator.choice(ids))
        else:
            ids.append(world.add(f"Work at step {step}", date=days_ago(generator.randrange(1, 3))))
        kept = [*answers(world), world.texts(), world.do("recall", query="step walk", limit=99)]
        if step % 6 == 5:
            (world.store / "local/index.sqlite").unlink()
            assert [*answers(world), world.texts(), world.do("recall", query="step walk", limit=99)] == kept


@pytest.mark.long
def test_a_locked_index_changes_no_answer(used):
    before = used.do("read")
    holder = sqlite3.connect(used.store / "local/index.sqlite", isolation_level=None)
    holder.execute("BEGIN EXCLUSIVE")
    assert used.do("read") == before
    holder.close()


def test_a_rename_is_noticed_though_it_changes_no_time(world, monkeypatch):
    """As on Windows, or within one tick of the clock. A reader may have seen a write's file before it got its name."""
    monkeypatch.setattr(vardemem, "change_time", lambda facts: facts.st_mtime_ns)
    world.do("init", shared=True)
    world.do("task add", title="First")
    (path,) = world.journal()
    unfinished = path.rename(f"{path}.tmp")
    assert world.do("task list")["tasks"] == []
    unfinished.rename(path)
    assert world.do("task add", title="Second")["id"] == "TASK-002"


@pytest.mark.long
def test_a_slow_reader_does_not_undo_what_a_quicker_one_indexed(world, monkeypatch):
    world.add("The first", date="2025-03-01")
    world.page()
    world.add("The second", date="2025-03-02")
    scan = vardemem.scan_store

    def scan_and_be_overtaken(*arguments):
        found = scan(*arguments)
        world.cli("add", "The third", "--date", "2025-03-03")
        world.cli("read")
        return found

    monkeypatch.setattr(vardemem, "scan_store", scan_and_be_overtaken)
    assert [line["text"] for line in world.do("read")["lines"]] == ["The first", "The second", "The third"]


@pytest.mark.parametrize("only", [{"actor": "sam"}, {"tags": "odd"}])
def test_a_filter_holds_when_the_index_fails_in_the_middle_of_a_search(used, monkeypatch, only):
    id, count = used.add("Work by another", **only), vardemem.Ranking.candidates

    def harm_then_count(*arguments):
        monkeypatch.undo()
        (used.store / "local/index.sqlite").write_bytes(b"x" * 9000)
        count(*arguments)
        pytest.fail("the harm went unnoticed")

    monkeypatch.setattr(vardemem.Ranking, "candidates", harm_then_count)
    assert [fact["id"] for fact in used.do("recall", query="work", **only)["facts"]] == [id]


def test_a_read_only_store_is_read_and_a_write_is_refused(used):
    used.page()
    used.add("Not yet indexed")
    subprocess_options = {"program": used.without_privileges()}
    for path in [used.store, *used.store.rglob("*")]:
        path.chmod(0o555 if path.is_dir() else 0o444)
    try:
        for arguments in (["hello"], ["recall", "indexed"], ["hook", "start"]):
            assert "Not yet indexed" in used.cli(*arguments, **subprocess_options).stdout
        assert "Permission denied" in used.cli("add", "x", status=1, **subprocess_options).stderr
    finally:
        used.shell(f"chmod -R u+w '{used.store}'")


def test_deleting_the_spine_loses_only_summaries(used):
    texts, due = used.texts(), used.do("due")["due"]
    shutil.rmtree(used.store / "spine")
    assert used.texts() == texts
    assert len(used.do("due")["due"]) == len(due) + 1


def test_editors_and_git_may_change_line_endings_and_trailing_spaces(used):
    used.add("Ends in spaces  \n\nand goes on", date=used.do("read")["lines"][-3]["first"])
    before = answers(used)
    for path in used.store.rglob("*.md"):
        path.write_bytes(b"\xef\xbb\xbf" + b"\r\n".join(line.rstrip() for line in path.read_bytes().split(b"\n")))
    assert answers(used) == before


def test_an_edit_that_keeps_size_and_time_is_seen(used):
    used.found("work")
    path = min(used.journal())
    facts = path.stat()
    path.write_text(path.read_text().replace("work", "walk"))
    os.utime(path, ns=(facts.st_atime_ns, facts.st_mtime_ns))
    assert used.found("walk") == ["Day 100 of the walk"]
    assert used.do("recall", query="work")["more"] == 89


def test_a_store_of_format_1_opens_whole(world):
    """The fixture is frozen: it stands for what users have stored. Never regenerate it."""
    fixture = ROOT / "tests/format-1"
    shutil.copytree(fixture / "store", world.home / "store")
    expected = json.loads((fixture / "expected.json").read_text("utf-8"))

    def run(*arguments):
        return world.cli(*arguments, "--json", "--dir", "~/store", "--user", "jo").stdout

    records = [json.loads(line) for line in run("export").split("\n") if line]
    assert {record["type"] for record in records} >= set(vardemem.ENTRY_TYPES[:16])
    assert [record for record in records if record["type"] != "rule"] == expected["export"]
    assert json.loads(run("task", "list", "--all"))["tasks"] == expected["tasks"]
    assert [
        line["text"] for line in json.loads(run("read", "--budget", "12"))["lines"] if "author" in line
    ] == expected["summaries"]
    rules = json.loads(run("recall", "--constraints", "--tags", "web"))["constraints"]["rows"]
    assert rules == [{**rule, "paths": [], "personal": False} for rule in expected["rules"]]
    assert json.loads(run("doctor"))["ok"]


def test_config_prints_each_setting_with_its_value_and_meaning(world):
    assert world.cli("config", "remind", "never").stdout.startswith("remind = never  # in which sessions")
    assert [line.split()[0] for line in world.cli("config").stdout.splitlines()] == list(vardemem.SETTINGS)


def test_a_file_is_written_through_a_link_to_a_folder_that_is_not_there_yet(tmp_path):
    (tmp_path / "link").symlink_to(tmp_path / "dotfiles")
    vardemem.replace_file(str(tmp_path / "link/settings.json"), "{}")
    assert (tmp_path / "dotfiles/settings.json").read_text() == "{}"
