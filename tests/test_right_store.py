"""A write goes to the store whose page the writer reads, or the writer is told where it went."""

import json
import os
import re
import shutil

import pytest
from clients import Http, Mcp
from stand_in import Session
from support import block

import vardemem

CLAUDE = {"CLAUDECODE": "1", "CLAUDE_CODE_SESSION_ID": "one"}


def start_session(world, id="one", *options):
    payload = json.dumps({"session_id": id, "cwd": str(world.folder)})
    return world.cli("hook", "start", *options, input=payload).stdout


def notices(result):
    return "\n".join(result.get("notices", []))


@pytest.fixture
def other(world, tmp_path):
    return world.at(tmp_path / "other").make_repository()


# In a session


def test_an_agent_that_enters_a_submodule_writes_to_the_store_of_its_page(world, other):
    world.git("-c", "protocol.file.allow=always", "submodule", "add", "-q", other.folder, "lib")
    Session(world).start().shell("cd lib && vardemem add 'From the submodule'")
    assert world.texts() == ["From the submodule"]
    assert world.at(world.folder / "lib").texts() == []


@pytest.mark.parametrize("place", ["another repository", "a nested repository", "no project"])
def test_a_session_reads_and_writes_its_own_store_wherever_it_stands(world, other, tmp_path, place):
    places = {"another repository": other.folder, "a nested repository": world.folder / "vendor/lib"}
    away = world.at(places.get(place, tmp_path / "scratch"))
    if place == "a nested repository":
        away.make_repository()
    away.add("Belongs here")
    start_session(world)
    assert away.cli("add", "From afar", env=CLAUDE).stderr == ""
    assert "From afar" in away.cli("hello", env=CLAUDE).stdout
    assert world.texts() == ["From afar"]
    assert away.texts() == ["Belongs here"]


def test_finalize_and_both_servers_follow_the_session(world, other):
    start_session(world)
    other.cli("finalize", input=block(changelog_append="By finalize"), env=CLAUDE)
    with Mcp(other.start("mcp", env=CLAUDE)) as mcp:
        mcp.text("add", text="By MCP")
    with Http(lambda *arguments, **options: other.start(*arguments, env=CLAUDE, **options)) as http:
        http.do("add", text="By HTTP")
    assert world.texts() == ["By finalize", "By MCP", "By HTTP"]


def test_two_sessions_at_once_each_keep_their_store(world, other):
    start_session(world, "one")
    start_session(other, "two")
    other.cli("add", "By one", env=CLAUDE)
    world.cli("add", "By two", env={**CLAUDE, "CLAUDE_CODE_SESSION_ID": "two"})
    assert world.texts() == ["By one"]
    assert other.texts() == ["By two"]


def test_a_codex_session_keeps_its_store(world, other):
    start_session(world, "one", "--host", "codex")
    other.cli("add", "From afar", env={"CODEX_SESSION_ID": "one"})
    assert world.texts() == ["From afar"]


def test_a_gemini_shell_has_no_session_id_and_keeps_its_store_or_is_told(world, other):
    start_session(world, "one", "--host", "gemini", "--pid", str(os.getpid()))
    world.at(world.folder / "lib").make_repository().cli("add", "From below", env={"GEMINI_CLI": "1"})
    assert world.texts() == ["From below"]
    told = other.cli("add", "From afar", env={"GEMINI_CLI": "1"}).stderr
    assert str(other.store) in told
    assert str(world.store) in told


def test_a_session_that_names_another_store_is_obeyed_and_told(world, other):
    other.do("init")
    start_session(world)
    assert str(world.store) in world.cli("add", "There", "--dir", other.store, env=CLAUDE).stderr
    assert other.texts() == ["There"]


def test_a_session_is_told_when_a_checkout_has_changed_its_store(world):
    world.do("init", shared=True)
    world.commit()
    start_session(world)
    world.git("checkout", "-q", "HEAD~1")
    assert str(world.store) in world.cli("add", "On the old branch", env=CLAUDE).stderr


def test_init_in_a_session_sets_up_the_folder_that_it_runs_in(world, other):
    start_session(world)
    other.cli("init", "--shared", env=CLAUDE)
    assert other.store == other.folder / ".vardemem"
    assert not (world.folder / ".vardemem").exists()


def test_a_session_that_is_resumed_elsewhere_writes_where_its_new_page_came_from(world, other):
    start_session(world)
    start_session(other)
    world.cli("add", "After resuming", env=CLAUDE)
    assert other.texts() == ["After resuming"]


def test_a_session_whose_worktree_was_removed_does_not_write_elsewhere_in_silence(world, other, tmp_path):
    world.git("worktree", "add", "-q", tmp_path / "tree")
    start_session(world.at(tmp_path / "tree"))
    world.git("worktree", "remove", tmp_path / "tree")
    told = other.cli("add", "From afar", env=CLAUDE).stderr
    went_elsewhere_in_silence = other.texts() == ["From afar"] and not told
    assert not went_elsewhere_in_silence


# A new clone at the same path


@pytest.fixture
def origin(world, tmp_path):
    """A remote with two commits, of a project that has a memory."""
    world.add("Remembered")
    world.git("commit", "-q", "--allow-empty", "-m", "Second")
    world.git("clone", "-q", "--bare", ".", tmp_path / "origin")
    return tmp_path / "origin"


def clone_again(world, source, *options):
    shutil.rmtree(world.folder)
    world.at(world.folder.parent).git("clone", "-q", *options, source.as_uri(), world.folder)


def offered_store(text):
    return re.search(r"init --adopt ([\w-]+)", text)[1]


def test_a_shallow_clone_is_offered_the_memory_on_every_surface_until_it_adopts_it(world, origin):
    name = world.store.name
    clone_again(world, origin, "--depth", "1")
    assert offered_store(world.page()) == name
    assert offered_store(json.loads(start_session(world))["systemMessage"]) == name
    assert offered_store(json.dumps(world.do("doctor"))) == name
    world.cli("init", "--adopt", name)
    assert world.texts() == ["Remembered"]
    assert "--adopt" not in world.page()


def test_what_a_shallow_clone_wrote_before_adopting_can_be_brought_along(world, origin):
    clone_again(world, origin, "--depth", "1")
    name = offered_store(notices(world.do("add", text="Meanwhile")))
    advice = world.cli("init", "--adopt", name).stderr
    assert world.shell(advice.partition("copy it: ")[2]).returncode == 0
    assert world.texts() == ["Remembered", "Meanwhile"]


def test_a_shallow_clone_finds_the_memory_once_it_has_the_whole_history(world, origin):
    clone_again(world, origin, "--depth", "1")
    assert world.texts() == []
    world.git("fetch", "-q", "--unshallow")
    assert world.texts() == ["Remembered"]


def test_a_shallow_clone_of_another_project_does_not_get_the_memory(world, other, origin):
    other.git("commit", "-q", "--allow-empty", "-m", "Second")
    clone_again(world, other.folder, "--depth", "1")
    assert world.texts() == []


def test_init_settles_that_a_shallow_clone_is_another_project(world, other, origin):
    other.git("commit", "-q", "--allow-empty", "-m", "Second")
    clone_again(world, other.folder, "--depth", "1")
    world.do("init")
    assert world.do("doctor")["ok"]


def test_a_full_clone_finds_the_memory_after_a_shallow_one_had_its_own(world):
    root = world.git("rev-parse", "HEAD")
    while root < "8":  # so that a commit with a lower id is soon found
        shutil.rmtree(world.folder / ".git")
        root = world.make_repository().git("rev-parse", "HEAD")
    world.add("Remembered")
    while world.git("rev-parse", "HEAD") >= root:
        world.git("commit", "-q", "--allow-empty", "-m", "More")
    origin = world.folder.parent / "origin"
    world.git("clone", "-q", "--bare", ".", origin)
    clone_again(world, origin, "--depth", "1")
    world.add("In the shallow clone")
    clone_again(world, origin)
    assert re.search("Remembered|--adopt", world.page())


def test_adopting_a_store_that_is_not_there_changes_nothing(world):
    world.add("Remembered")
    assert "no store named" in world.cli("init", "--adopt", "typo", status=1).stderr
    assert world.texts() == ["Remembered"]


# Copies


def copy_of(world, name):
    assert world.shell(f"cp -r . '../{name}'").returncode == 0
    return world.at(world.folder.parent / name)


def test_a_copy_of_a_repository_gets_its_own_memory(world):
    world.add("The template's")
    copy = copy_of(world, "copy")
    copy.add("The copy's")
    assert copy.texts() == ["The copy's"]
    assert world.texts() == ["The template's"]


def test_a_copy_of_an_unused_copy_gets_its_own_memory(world):
    world.add("The template's")
    first = copy_of(world, "first")
    second = copy_of(first, "second")
    second.add("The second's")
    assert first.texts() == []
    assert world.texts() == ["The template's"]


def test_a_copy_whose_original_is_deleted_counts_as_moved(world):
    world.add("Remembered")
    copy = copy_of(world, "copy")
    shutil.rmtree(world.folder)
    assert copy.texts() == ["Remembered"]


def test_a_backup_that_is_moved_back_has_the_memory_again(world):
    world.add("Remembered")
    backup = copy_of(world, "backup")
    backup.page()
    shutil.rmtree(world.folder)
    backup.folder.rename(world.folder)
    assert world.texts() == ["Remembered"]


# A repository at the home folder, and no project at all


@pytest.fixture
def dotfiles(world):
    return world.at(world.home).make_repository()


def test_init_gives_each_folder_below_a_home_repository_its_own_store(dotfiles):
    dotfiles.add("About the dotfiles")
    for name in ("thesis", "taxes"):
        dotfiles.at(dotfiles.home / name).do("init")
        dotfiles.at(dotfiles.home / name / "drafts").add(f"About {name}")
    assert dotfiles.at(dotfiles.home / "thesis").texts() == ["About thesis"]
    assert dotfiles.at(dotfiles.home / "taxes").texts() == ["About taxes"]
    assert dotfiles.texts() == ["About the dotfiles"]


def test_sharing_below_a_home_repository_does_not_share_the_home_folder(dotfiles):
    thesis = dotfiles.at(dotfiles.home / "thesis")
    thesis.do("init", shared=True)
    assert thesis.store == thesis.folder / ".vardemem"
    assert not (dotfiles.home / ".vardemem").exists()


def test_init_in_a_subfolder_of_an_ordinary_repository_keeps_its_store(world):
    world.add("Remembered")
    assert world.at(world.folder / "src").do("init")["path"] == str(world.store)


def test_a_write_in_a_plain_folder_below_a_home_repository_says_where_it_went(dotfiles):
    thesis = dotfiles.at(dotfiles.home / "thesis")
    assert "init" in notices(thesis.do("add", text="About the thesis"))


@pytest.fixture
def nowhere(world, tmp_path):
    return world.at(tmp_path / "nowhere")


@pytest.mark.parametrize(
    ("operation", "given"),
    [
        ("add", {"text": "A note"}),
        ("add", {"text": "Answer briefly", "type": "preference"}),
        ("task add", {"title": "A task"}),
        ("decision add", {"title": "A decision"}),
        ("rule propose", {"text": "Run the tests first"}),
        ("message send", {"text": "A message"}),
        ("config", {"name": "remind", "value": "never"}),
    ],
)
def test_each_write_outside_any_project_says_where_it_went(nowhere, operation, given):
    nowhere.add("Not the first write")
    told = notices(nowhere.do(operation, **given))
    assert str(nowhere.store) in told
    assert "init" in told


def test_each_surface_says_that_a_write_went_to_the_personal_store(nowhere):
    assert "personal" in nowhere.cli("add", "By the command line").stderr
    assert "personal" in nowhere.cli("finalize", input=block(changelog_append="By finalize")).stderr
    assert "personal" in notices(nowhere.diary(1))
    with Mcp(nowhere.start("mcp")) as mcp:
        assert "personal" in mcp.text("add", text="By MCP")
    with Http(nowhere.start) as http:
        assert "personal" in notices(http.do("add", text="By HTTP"))


def test_a_write_to_a_store_that_the_user_chose_needs_no_notice(world, nowhere):
    nowhere.do("init")
    assert notices(nowhere.do("add", text="In a folder")) == ""
    assert notices(world.do("add", text="In a repository")) == ""


# A left-over .vardemem/


@pytest.mark.parametrize(
    ("name", "was_shared"),
    [(".DS_Store", False), (".DS_Store", True), ("journal/2020/._a.md", True), ("local/lock", False)],
)
def test_litter_in_a_left_over_folder_does_not_hide_the_private_page(world, name, was_shared):
    world.add("Private")
    if was_shared:
        world.do("init", shared=True)
        world.commit()
        world.git("checkout", "-q", "HEAD~1")
    path = world.folder / ".vardemem" / name
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(b"\0\0\0\1Bud1")
    assert "Private" in world.page()
    assert "not loaded" not in world.page()
    world.do("init")
    assert world.texts() == ["Private"]


def test_a_write_beside_a_shared_store_that_is_not_trusted_says_where_it_went(world):
    (world.folder / ".vardemem").mkdir()
    (world.folder / ".vardemem/config.json").write_text('{"format": 1, "shared": true}')
    told = notices(world.do("add", text="Private"))
    assert str(world.store) in told
    assert "not loaded" in told


def test_a_reader_finds_the_same_store_at_every_step_of_its_making(world, monkeypatch):
    replace_file, seen = vardemem.replace_file, [world.store]

    def replace_and_look(*arguments, **options):
        replace_file(*arguments, **options)
        with monkeypatch.context() as undone:
            undone.setattr(vardemem, "replace_file", replace_file)
            seen.append(world.store)

    monkeypatch.setattr(vardemem, "replace_file", replace_and_look)
    world.add("The first entry")
    assert len(seen) > 2
    assert set(seen) == {world.store}


def test_a_reader_that_was_held_up_while_the_store_was_made_finds_it(world, monkeypatch):
    free_name = vardemem.Project.free_name

    def after_another_process(project):
        monkeypatch.setattr(vardemem.Project, "free_name", free_name)
        world.add("The first entry")
        return free_name(project)

    monkeypatch.setattr(vardemem.Project, "free_name", after_another_process)
    assert "The first entry" in world.page()
