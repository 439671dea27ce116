"""In each real host, an old fix, a warning about a file and a rule for a folder reach the model once, unasked."""

import pytest
from real_hosts import Copilot, Gemini, put, tool
from support import ROOT, days_ago

PROMPT = "The nightly sync dies with ECONNRESET again. Fix it."
FIX = "Turn off keep-alive in the sync client"
WARNING = "Amounts are integer cents, never floats"
RULE = "Never edit a migration that has been merged"
CURE = "Start the queue emulator before the tests"
FAILING = "echo 'QueueUnavailableError: no broker on port 5672' >&2; exit 3"


@pytest.fixture
def project(world):
    put(world.folder / "src/money.py", "cents = 1\n")
    put(world.folder / "db/001.sql", "select 1;\n")
    old = days_ago(95)
    world.load(
        [
            {"date": old, "text": f"Fixed the nightly sync\nIt died with ECONNRESET. {FIX}."},
            {"date": old, "text": f"Money\n{WARNING}.", "type": "decision", "files": ["src/money.py"]},
            {"date": old, "text": f"Got the tests running\nOn QueueUnavailableError: {CURE}."},
        ]
    )
    world.diary(60)
    world.rule(RULE, paths=["db/**"], importance="mandatory")
    return world


def assert_each_came_once(host):
    assert [text for text in (FIX, WARNING, RULE, CURE) if text in host.model.requests[0]] == [FIX]
    assert {text: host.heard.count(text) for text in (FIX, WARNING, RULE, CURE)} == dict.fromkeys(
        (FIX, WARNING, RULE, CURE), 1
    )


def claude_script(world):
    money, migration = str(world.folder / "src/money.py"), str(world.folder / "db/001.sql")
    return [
        [tool("Read", file_path=money), tool("Read", file_path=migration)],
        tool("Edit", file_path=money, old_string="1", new_string="2"),
        tool("Write", file_path=str(world.folder / "db/002.sql"), content="select 2;\n"),
        tool("Bash", command=FAILING),
        tool("Bash", command=FAILING),
        "The answer.",
    ]


@pytest.mark.parametrize("setup", ["install", "plugin", "install and plugin"])
def test_claude(project, claude, setup):
    if "install" in setup:
        project.cli("install")
    plugin = ["--plugin-dir", str(ROOT)] if "plugin" in setup else []
    result = claude.ask("--allowedTools", "Bash,Edit,Write", *plugin, prompt=PROMPT, script=claude_script(project))
    assert result["result"] == "The answer."
    assert (project.folder / "src/money.py").read_text() == "cents = 2\n"
    assert_each_came_once(claude)


def test_a_resumed_claude_is_not_told_again(project, claude):
    project.cli("install")
    first = claude.ask("--allowedTools", "Bash,Edit,Write", prompt=PROMPT, script=claude_script(project))
    script = [tool("Read", file_path=str(project.folder / "db/002.sql")), "Again."]
    claude.ask("--resume", first["session_id"], prompt=PROMPT, script=script)
    assert [claude.heard.count(text) for text in (FIX, RULE)] == [1, 1]


def test_claudes_subagent_is_told_what_its_parent_was(project, claude):
    project.cli("install")
    read = tool("Read", file_path=str(project.folder / "src/money.py"))
    task = tool("Agent", description="Look", prompt="Look at the money", run_in_background=False)
    claude.ask(script=[read, task, read, "Seen.", "Done."])
    of_subagent = claude.model.requests[3]
    assert "Look at the money" in of_subagent
    assert "## History" not in of_subagent
    assert of_subagent.count(WARNING) == 1


def test_codex(project, codex):
    project.cli("install", "codex")
    codex.approve_hooks()
    patch = "apply_patch <<'EOF'\n*** Begin Patch\n*** Add File: db/002.sql\n+select 2;\n*** End Patch\nEOF"
    commands = ["sed -n 1,20p src/money.py", patch, "cat src/money.py db/001.sql", FAILING, FAILING]
    script = [*(tool("exec_command", cmd=command) for command in commands), "The answer."]
    assert codex.run("exec", "--sandbox", "danger-full-access", PROMPT, script=script).strip() == "The answer."
    assert (project.folder / "db/002.sql").exists()
    assert RULE in codex.model.requests[2]
    assert_each_came_once(codex)


def test_gemini(project, model):
    gemini = Gemini(project, model)
    project.cli("install", "gemini")
    script = [
        tool("read_file", file_path="src/money.py"),
        tool("write_file", file_path="db/002.sql", content="select 2;\n"),
        tool("read_file", file_path="db/001.sql"),
        tool("run_shell_command", command=FAILING),
        "The answer.",
    ]
    assert "The answer." in gemini.ask(prompt=PROMPT, script=script)
    assert_each_came_once(gemini)


def test_copilot(project, model):
    copilot = Copilot(project, model)
    project.cli("install")
    script = [
        tool("view", path=str(project.folder / "src/money.py")),
        tool("create", path=str(project.folder / "db/002.sql"), file_text="select 2;\n"),
        tool("view", path=str(project.folder / "db/001.sql")),
        tool("bash", command=f"({FAILING})", description="Test"),
        "The answer.",
    ]
    assert "The answer." in copilot.ask(prompt=PROMPT, script=script)
    assert_each_came_once(copilot)
