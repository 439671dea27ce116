"""Import of git history and past sessions, and the offers of both."""

import json
import re

import pytest
from stand_in import Session
from support import days_ago

import vardemem

TOKEN = "ghp_" + "a1B2" * 9


def commit(world, message, *files, author="Ann Lee <ann@renovate.example.com>", age=1):
    for name in files:
        (world.folder / name).write_text(message)
    world.git("add", "-A")
    world.git("commit", "-q", "--allow-empty", "-m", message, "--author", author, f"--date={days_ago(age)}T12:00:00Z")
    return world.git("rev-parse", "HEAD").strip()


def test_a_commit_is_an_entry_without_its_trailers_and_ranks_below_what_was_written(world):
    trailers = "Fixes: #12\nSigned-off-by: A <a@example.com>\nChange-Id: I12\n\nCo-authored-by: B <b@example.com>"
    hash = commit(
        world, f"Fix the cache\n\nIt leaked {TOKEN}.\nBug: it was never cleared\n\n{trailers}", "a b.py", "ø.py"
    )
    commit(world, "Bump lodash", author="dependabot[bot] <x@example.com>")
    world.git("checkout", "-qb", "side")
    commit(world, "Side work", age=2)
    world.git("checkout", "-q", "main")
    world.git("merge", "-q", "--no-ff", "side")
    world.add("A small thing", date=days_ago(1), importance=1)
    assert world.json("import", "--git")["added"] == 3
    entry = next(entry for entry in world.do("show", what="yesterday")["entries"] if "files" in entry)
    assert entry["text"] == f"Fix the cache\n\nIt leaked [masked token].\nBug: it was never cleared\n(git {hash[:10]})"
    assert (entry["actor"], entry["files"], entry["data"]["commit"]) == ("Ann Lee", ["a b.py", "ø.py"], hash)
    assert world.found(hash[:7]) == world.found(hash) == [entry["text"]]
    assert world.do("read")["lines"][1]["text"] == "A small thing; Fix the cache"


def test_after_a_rebase_only_what_is_new_is_added(world):
    world.git("checkout", "-qb", "side")
    for name in "ab":
        commit(world, "wip", name)
    assert world.do("import", git=True)["added"] == 3
    world.git("checkout", "-q", "main")
    commit(world, "Meanwhile", "c")
    world.git("rebase", "-q", "--signoff", "main", "side")
    assert world.do("import", git=True).items() >= {"added": 1, "known": 3}.items()


def test_the_newest_commits_come_unless_since_asks_for_more(world, monkeypatch):
    monkeypatch.setattr("vardemem.USUAL_COMMITS", 3)
    for age in range(9, 0, -1):
        commit(world, f"Age {age}", age=age)
    result = world.do("import", git=True)
    assert (result["added"], "--since" in result["notices"][0]) == (3, True)
    assert world.do("import", git=True, since="6d")["added"] == 4  # with the repository's first, of today


def test_wrong_requests_say_what_to_do(world, tmp_path):
    assert "--git or --sessions" in world.cli("import", status=2).stderr
    assert "goes with --git" in world.cli("import", "--sessions", "--since", "7d", status=2).stderr
    assert "not in a git repository" in world.at(tmp_path / "plain").cli("import", "--git", status=1).stderr
    world.do("init", shared=True)
    assert "shared store" in world.cli("import", "--sessions", status=1).stderr
    assert "shared store" in world.cli("import", Claude(world, "a").edit().path, status=1).stderr


class Claude:
    """A transcript as Claude Code 2.0 wrote it: no prompt is marked, and there is no title."""

    def __init__(self, world, id, folder=None):
        self.id, self.folder, self.age, self.count = id, folder or world.folder, 3, 0
        self.path = world.home / ".claude/projects" / re.sub(r"[^A-Za-z0-9]", "-", str(self.folder)) / f"{id}.jsonl"
        self.path.parent.mkdir(parents=True, exist_ok=True)
        self.row("user", "My private prompt")

    def row(self, kind, content, **more):
        self.count += 1
        stamp = f"{days_ago(self.age)}T10:{self.count:02}:00.000Z"
        row = {"type": kind, "sessionId": self.id, "cwd": str(self.folder), "timestamp": stamp, **more}
        with self.path.open("a") as file:
            print(json.dumps({**row, "message": {"id": f"m{self.count}", "content": content}}), file=file)
        return self

    def say(self, text):
        return self.row("assistant", [{"type": "text", "text": text}])

    def use(self, name, output="ok", failed=False, **given):
        id = f"t{self.count}"
        self.row("assistant", [{"type": "tool_use", "id": id, "name": name, "input": given}])
        return self.row("user", [{"type": "tool_result", "tool_use_id": id, "content": output, "is_error": failed}])

    def edit(self, name="a.py"):
        return self.use("Edit", file_path=str(self.folder / name))


def test_each_session_and_day_that_did_work_gets_one_entry(world, tmp_path):
    session = Claude(world, "long").say("Let me look.").edit().say(f"Done! The pool leaked. Key: {TOKEN}")
    session.row("user", "Another private prompt").say("All tests pass.")
    session.age = 2
    session.row("user", "Go on").use("Bash", "[main 9f3ab21] Close the pool\n 1 file", command="git commit -am x")
    Claude(world, "idle").say("Hello")
    Claude(world, "recorded").edit()
    world.load([{"date": days_ago(3), "text": "By the agent", "session": "recorded"}])
    Claude(world, "neighbour", tmp_path / "app-two").edit()
    world.at(world.folder / "inner").make_repository()
    Claude(world, "nested", world.folder / "inner").edit()
    Claude(world, "below", world.folder / ".claude/worktrees/gone").edit("b.py")
    assert [world.do("import", sessions=True)["added"] for _ in range(2)] == [3, 0]
    assert world.texts() == [
        "By the agent",
        "Changed b.py",
        "Changed a.py\n\nDone! The pool leaked. Key: [masked token]\n\nAll tests pass.",
        "Close the pool\nMade 1 commit\nCommit 9f3ab21 Close the pool",
    ]
    assert not any(b"private prompt" in content for content in world.journal().values())


@pytest.mark.parametrize(
    "command, failed, headline",
    [
        ('git add . && git commit -qm "Don\'t leak"', False, "Don't leak"),
        ("git commit -q -m \"$(cat <<'EOF'\nClose the pool\n\nWhy.\nEOF\n)\"", False, "Close the pool"),
        ("git -C . commit -q -F - <<EOF\nClose the pool\nEOF", False, "Close the pool"),
        ("git commit -qm Fix && git push", False, "Fix"),
        ("git commit -q -F msg.txt\ncat > creds <<'EOF'\nprivate words\nEOF", False, "Changed a.py"),
        ("git commit -qm 'Refused by a hook'", True, "Changed a.py"),
        ("echo 'git commit -m \"Only quoted\"'", False, "Changed a.py"),
    ],
)
def test_the_headline_is_the_title_or_the_commits_or_the_files(world, command, failed, headline):
    session = Claude(world, "one").edit().use("Bash", "", failed, command=command).say("Done!")
    written = world.do("import", path=str(session.path))["id"]
    assert world.do("read")["lines"][0]["text"] == headline
    world.do("forget", range=written)
    session.row("ai-title", "", aiTitle="Fix the pool")
    world.do("import", path=str(session.path))
    assert world.do("read")["lines"][0]["text"] == "Fix the pool"


def test_the_hook_and_the_import_write_the_same_entry_with_4_kb_of_replies(world, tmp_path):
    session = Session(world, attended=False).start()
    session.row("user", {"type": "text", "text": "A prompt"}, sessionId=session.id, cwd=str(world.folder))
    session.edit()
    for turn in range(3):
        session.say(f"Turn {turn}. " + "Words and words. " * 200)
        session.stop()
        session.row("user", {"type": "text", "text": "A prompt"})
    assert world.do("import", path=str(session.transcript))["added"] == 0  # the hooks still follow it
    session.fire("SessionEnd")
    assert world.do("import", path=str(session.transcript))["added"] == 0
    (text,) = world.texts()
    assert re.findall(r"Turn \d", text) == ["Turn 0", "Turn 1", "Turn 2"]
    assert 3800 < len(text.encode()) < 4096
    other = world.at(tmp_path / "other").make_repository()
    other.do("import", path=str(session.transcript))
    assert [one[:400] for one in other.texts()] == [text[:400]]


@pytest.mark.parametrize("fate", ["forget", "redact", "closed a day later"])
def test_what_the_hooks_recorded_is_not_imported_again(world, fate):
    session = Session(world, attended=False).start()
    session.row("user", {"type": "text", "text": "A prompt"}, sessionId=session.id, cwd=str(world.folder))
    session.edit()
    session.stop()
    world.shift = 86400 if "later" in fate else 0
    call = world.call()
    call.host, call.session = "claude", session.id
    vardemem.Hook(call, "end", {}, {}).run()
    (entry,) = world.do("recall")["facts"]
    if " " not in fate:
        world.do(fate, id=entry["id"], range=entry["id"], person=True)
    assert world.do("import", path=str(session.transcript))["added"] == 0


def test_a_damaged_transcript_is_named_and_costs_no_other(world):
    Claude(world, "good").edit("good.py")
    torn = Claude(world, "torn").edit("torn.py")
    with torn.path.open("ab") as file:
        file.write(
            b'\xff\x00\n[]\n{"type": "assistant", "message": {"content": [5, {"type": "tool_use"}]}}\n{"type": "as'
        )
    torn.path.with_name("junk.jsonl").write_bytes(b"\x00" * 5000)
    result = world.do("import", sessions=True)
    assert sorted(row["file"].rpartition("/")[2] for row in result["skipped"]) == ["junk.jsonl", "torn.jsonl"]
    assert sorted(world.texts()) == ["Changed good.py", "Changed torn.py"]


@pytest.fixture
def history(world):
    for name in ("docs/adr/0001-cents.md", "notes/2026-03-04.md", "node_modules/x/2026-03-04.md", "README.md"):
        (world.folder / name).parent.mkdir(parents=True, exist_ok=True)
        (world.folder / name).write_text(f"Words of {name}")
    commit(world, "Add notes")
    memory = Claude(world, "one").edit().path.parent / "memory"
    memory.mkdir()
    (memory / "MEMORY.md").write_text("Use make")
    return ["import --git", "import --sessions", f"import {memory}", "import docs/adr", "import notes"]


def test_install_doctor_and_an_empty_page_name_what_could_be_imported_until_it_is(world, history):
    def offered(text):
        return re.findall(r"(?m)vardemem(?:\.py)? (import .*)$", text)

    assert offered(world.cli("install").stderr) == offered(world.cli("doctor").stdout) == history
    assert offered(Session(world, "new").start().page) == history
    assert not world.journal()
    for done, command in enumerate(history, 1):
        world.cli(*command.split())
        assert offered(world.cli("doctor").stdout) == history[done:]


def test_at_a_terminal_install_asks_about_each(world, history):
    status, screen = world.terminal("install", typed="n\ny\n\nno\nyes\n")
    assert (status, screen.count("[y/N]"), screen.count("To take it all back")) == (0, 5, 2)
    assert world.texts() == ["Words of notes/2026-03-04.md", "Changed a.py"]


def test_a_past_session_that_wrote_its_own_entry_is_not_offered(world):
    for id in ("recorded", "unrecorded"):
        Claude(world, id).edit()
    world.cli("add", "Did the work", env={"CLAUDE_CODE_SESSION_ID": "recorded"})
    assert "Not imported: 1 past session," in world.cli("doctor").stdout
