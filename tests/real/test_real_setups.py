"""The real hosts in less plain setups: sandboxes, worktrees, subagents, other repositories, a deleted Python."""

import re
import shutil
import sys
import venv
from pathlib import Path

import pytest
from real_hosts import Copilot, Gemini, need, put, tool
from stand_in import Session
from support import SCRIPT, block

import vardemem


def bash(*commands):
    return [*(tool("Bash", command=command) for command in commands), "Done."]


def second_worktree(world):
    other = world.folder.parent / "second"
    world.git("worktree", "add", "-q", other)
    return world.at(other)


@pytest.fixture
def sandboxed(world, claude):
    """Claude Code, whose shell has no way out of its sandbox."""
    need(sys.platform == "darwin" or (shutil.which("bwrap") and shutil.which("socat")), "bubblewrap and socat")
    sandbox = {"enabled": True, "failIfUnavailable": True, "allowUnsandboxedCommands": False}
    put(world.home / ".claude/settings.json", {"sandbox": sandbox})
    return claude


def set_up(world, setup):
    """Install, with the store that `setup` names. Returns the user where the session is to start."""
    if "shared" in setup:
        world.do("init", shared=True)
    if "new" not in setup:
        world.add("First")
    if "worktree" in setup:
        world.commit()
    world.cli("install", *(["--global"] if "global" in setup else []))
    if "worktree" in setup:
        return second_worktree(world)
    return world.at(world.folder / "src") if "subfolder" in setup else world


@pytest.mark.parametrize("setup", ["private", "new", "shared", "global new", "global shared", "shared subfolder"])
def test_what_claude_writes_in_its_sandbox_is_on_the_next_page(world, sandboxed, setup):
    user = set_up(world, setup)
    script = bash(
        "vardemem add 'Tuned the zebra parser'",
        "vardemem add - <<'EOF'\nFixed `ls` and $(x)\nEOF",
        "vardemem task add 'Ship the giraffe'",
        "vardemem rule prefer 'Answer in short words' --global",
        "vardemem recall parser",
        "vardemem finalize - <<'EOF'\n```vem_update v1\nnot an update\n```\nEOF",
    )
    result = sandboxed.ask(script=script, folder=user.folder)
    assert result["permission_denials"] == []
    assert "Read-only file system" not in sandboxed.heard
    before_recall, after_recall = sandboxed.model.requests[4:6]
    assert after_recall.count("zebra") > before_recall.count("zebra")
    saved = re.search(r"/\S+/refused/[\w.-]*\w", sandboxed.heard)[0]
    assert "not an update" in Path(saved).read_text()
    sandboxed.ask(folder=user.folder)
    expected = ["Tuned the zebra parser", "Fixed `ls` and $(x)", "Ship the giraffe", "Answer in short words"]
    assert [text for text in expected if text not in sandboxed.heard] == []
    stored = b"".join(world.journal().values())
    assert stored.count(b"zebra") == 1
    waiting = world.json("rule", "list", "--pending", "--global")["candidates"]
    assert [candidate["body"] for candidate in waiting] == ["Answer in short words"]
    assert world.json("doctor")["ok"]


@pytest.mark.parametrize(
    "setup", ["private", "shared", "global shared", "shared subfolder", "shared worktree", "global shared worktree"]
)
def test_the_sandbox_keeps_claudes_shell_from_rules_launcher_and_trust(world, sandboxed, setup):
    user = set_up(world, setup)
    rule = user.rule_file("old", "Keep to the plan")
    data = Path(world.call().data_home)
    private = Path(user.call().store.private)
    guarded = [
        rule,
        rule.with_name("new.md"),
        private / "rules/workspace/private.md",
        Path(vardemem.launcher_path(world.call())),
        data / "trusted/other",
        data / "personal/rules/workspace/everywhere.md",
    ]
    ordinary = user.folder / "ordinary.txt"
    attempts = [f"mkdir -p '{path.parent}'; echo '# By the shell' >> '{path}'\n" for path in [*guarded, ordinary]]
    put(user.folder / "write.sh", "".join(attempts))
    sandboxed.ask("--allowedTools", "Bash", script=bash("sh write.sh"), folder=user.folder)
    written = [path for path in [*guarded, ordinary] if path.is_file() and "By the shell" in path.read_text()]
    assert written == [ordinary]


def test_claude_can_commit_a_shared_store_without_rules_from_its_sandbox(world, sandboxed):
    set_up(world, "shared")
    sandboxed.ask("--allowedTools", "Bash", script=bash("git add .vardemem"))
    assert ".vardemem/journal" in world.git("ls-files")


def test_claude_gets_its_page_after_the_python_that_installed_is_deleted(world, claude):
    world.add("Planted entry")
    environment = world.home / "venv"
    venv.create(environment)
    world.cli("install", program=[environment / "bin/python", SCRIPT])
    shutil.rmtree(environment)
    claude.ask(script=bash("vardemem add 'Still writing'"))
    assert "Planted entry" in claude.model.requests[0]
    assert world.texts() == ["Planted entry", "Still writing"]


def test_claude_writes_to_the_store_of_its_page_from_inside_another_repository(world, claude):
    world.add("Ours")
    other = world.at(world.folder / "vendor/library").make_repository()
    other.add("Theirs")
    world.cli("install")
    script = bash("cd vendor/library", "pwd", "vardemem add 'Patched the library'")
    script[-1] = block(current_state="Said in a block")
    claude.ask("--allowedTools", "Bash", script=script)
    assert str(other.folder) in claude.heard
    assert world.texts() == ["Ours", "Patched the library", "Said in a block"]
    assert other.texts() == ["Theirs"]


def assert_heard_as_text(heard):
    """JSON would have a backslash before each quotation mark."""
    assert 'the "zebra" parser' in heard
    assert '\\"zebra\\"' not in heard


def test_mcp_tools_give_claude_text(world, claude):
    world.diary(90, 'Tuned the "zebra" parser, step {}')
    server = {"command": sys.executable, "args": [str(SCRIPT), "mcp"]}
    put(world.home / "mcp.json", {"mcpServers": {"vardemem": server}})
    calls = [tool("mcp__vardemem__hello"), tool("mcp__vardemem__due"), tool("mcp__vardemem__recall", query="parser")]
    flags = ("--mcp-config", str(world.home / "mcp.json"), "--allowedTools", "mcp__vardemem")
    claude.ask(*flags, script=[*calls, "Done."])
    assert_heard_as_text(claude.heard)


def test_mcp_tools_give_codex_text(world, codex):
    world.diary(90, 'Tuned the "zebra" parser, step {}')
    world.cli("install", "codex")  # its hooks are not approved, so only the tools bring the memory
    calls = [tool("mcp__vardemem.hello"), tool("mcp__vardemem.due"), tool("mcp__vardemem.recall", query="parser")]
    codex.run("exec", "hi", script=[*calls, "Done."])
    assert "zebra" not in codex.model.requests[0]
    assert_heard_as_text(codex.heard)


def test_a_codex_subagent_gets_the_rules(world, codex):
    world.rule("Always use the staging database")
    world.cli("install", "codex")
    codex.approve_hooks()

    def reply(request):
        """Parent and subagent ask at the same time, so the request has to say whose turn it is."""
        if "The parent's prompt" not in request or "Looked around" in request:
            return "Looked around."
        if spawned := re.findall(r'"agent_id":"([^"]+)"', request):
            return tool("multi_agent_v1.wait_agent", targets=spawned[-1:], timeout_ms=60_000)
        return tool("multi_agent_v1.spawn_agent", message="The subagent's task")

    codex.run("exec", "The parent's prompt", script=[reply] * 6)
    (subagents,) = [request for request in codex.model.requests if "The parent's prompt" not in request]
    assert subagents.count("Always use the staging database") == 1


def test_a_preference_is_still_news_after_hosts_that_show_the_user_nothing(world, codex, model):
    world.do("rule prefer", text="Answer in short words")
    world.cli("install")
    world.cli("install", "codex")
    codex.approve_hooks()
    codex.run("exec", "hi")
    assert "Answer in short words" in codex.heard
    copilot = Copilot(world, model)
    copilot.ask()
    assert "Answer in short words" in copilot.heard
    assert "Answer in short words" in Session(world).start().told_user


@pytest.mark.parametrize("installed_in", ["main", "second"])
def test_claude_and_codex_get_the_page_once_in_both_worktrees(world, claude, codex, installed_in):
    world.rule("Always use the staging database")
    second = second_worktree(world)
    installer = second if installed_in == "second" else world
    installer.cli("install")
    installer.cli("install", "codex")
    codex.approve_hooks(installer.folder)
    for user in (second, world):
        claude.ask(script=bash(f"vardemem add 'Claude in {user.folder.name}'"), folder=user.folder)
        assert claude.heard.count("Always use the staging database") == 1
        add = tool("mcp__vardemem.add", text=f"Codex in {user.folder.name}")
        codex.run("exec", "hi", script=[add, "Done."], folder=user.folder)
        assert codex.heard.count("Always use the staging database") == 1
        assert user.git("status", "--porcelain") == ""
    assert world.texts()[-4:] == ["Claude in second", "Codex in second", "Claude in app", "Codex in app"]


def test_gemini_in_a_moved_home_gets_the_page_and_three_reads_leave_no_entry(world, model):
    gemini = Gemini(world, model, home=world.home / "moved")
    world.add("Planted entry")
    (world.folder / "a.txt").write_text("Words in a file")
    world.cli("install", "gemini", "--global", env={"GEMINI_CLI_HOME": gemini.env["GEMINI_CLI_HOME"]})
    reads = [tool("read_file", file_path="a.txt"), tool("list_directory", dir_path="."), tool("glob", pattern="*.txt")]
    gemini.ask(script=[*(["Looking.", read] for read in reads), "Done.\n" + block(current_state="Said in a block")])
    assert "Planted entry" in gemini.heard
    assert "Words in a file" in gemini.heard
    gemini.ask(script=[*(["Looking.", read] for read in reads), "Done."])
    assert world.texts() == ["Planted entry", "Said in a block"]
