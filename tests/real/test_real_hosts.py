"""End to end, in the real Claude Code, Codex, Gemini and Copilot."""

import html
import json
import re
import subprocess

import pytest
from real_hosts import BIN, Copilot, Gemini, put, tool
from support import ROOT, block, days_ago

import vardemem


def fill_page(world):
    """A page at both of its limits, near enough. Returns the lines that every reader gets."""
    world.diary(400, "Day {} " + "of long and winding work " * 9)
    for number in range(60):
        world.rule_file(f"{number:02}", f"Rule {number}: " + "keep to the agreed way of working " * 6)
    lines = world.page().split("\n")
    assert len(lines) == 120
    assert len("\n".join(lines)) > 22_000
    return [line for line in lines if line[:2] in ("- ", "20")]


def assert_whole(lines, heard):
    assert [line for line in lines if heard.count(line) != 1] == []


def test_claude_gets_a_full_page_whole_and_its_answer_is_unchanged(world, claude):
    lines = fill_page(world)
    world.cli("install")
    edit = tool("Write", file_path=str(world.folder / "a.txt"), content="hi")
    result = claude.ask("--allowedTools", "Write", script=[edit, "The answer is 42."])
    assert result["result"] == "The answer is 42."
    assert len(claude.model.requests) == 2
    assert_whole(lines, claude.heard)
    assert "persisted-output" not in claude.heard
    assert world.texts(days_ago(0)) == ["Changed a.txt\n\nThe answer is 42."]


def test_every_command_on_the_page_runs_without_a_prompt_and_an_add_is_on_the_next_page(world, claude):
    world.diary(90)
    world.do("task add", title="Ship it")
    world.cli("install")
    text = '-Fixed `ls` and $(x), it\'s "done"!\n# a heading'
    due = world.do("due")["due"][0]
    commands = [
        f"vardemem add - <<'EOF'\n{text}\nEOF",
        f"vardemem roll - <<'EOF'\n{due['range']} {due['version']} Early days\nEOF",
    ]
    commands += [
        "vardemem due",
        "vardemem recall 'a question'",
        f"vardemem show {days_ago(1)}",
        "vardemem help",
        "vardemem task list",
    ]
    commands += [
        "vardemem rule prefer 'their words'",
        "vardemem recall --constraints --tags=web",
        "vardemem context show",
    ]
    result = claude.ask(script=[*(tool("Bash", command=command) for command in commands), "Done."])
    assert result["permission_denials"] == []
    assert "command not found" not in claude.heard
    diary = [entry for entry in world.do("show", what=days_ago(0))["entries"] if entry["type"] == "note"]
    assert [(entry["text"], entry["actor"], entry["session"]) for entry in diary] == [
        (text, "claude", result["session_id"])
    ]
    (world.folder / "src").mkdir()
    claude.ask(folder=world.folder / "src")
    assert "-Fixed `ls` and $(x)" in claude.heard
    assert "| Early days" in claude.heard


def test_the_reminder_reaches_claude_once_and_its_entry_is_the_only_one(world, claude):
    world.do("config", name="remind", value="always")
    world.cli("install")
    edit = tool("Write", file_path=str(world.folder / "a.txt"), content="hi")
    claude.ask(
        "--allowedTools", "Write", script=[edit, "Done.", tool("Bash", command="vardemem add 'Made a.txt'"), "Noted."]
    )
    assert [request.count("this session has changed a.txt") for request in claude.model.requests] == [0, 0, 1, 1]
    assert world.texts() == ["Made a.txt"]


def test_claude_may_not_run_the_other_commands_or_edit_the_store(world, claude):
    world.add("First")
    world.cli("install")
    rule = world.store / "rules/workspace/mine.md"
    calls = [
        tool("Bash", command=f"vardemem {rest}") for rest in ("config remind never", "recall x --answer", "uninstall")
    ]
    result = claude.ask(
        "--allowedTools", "Write", script=[*calls, tool("Write", file_path=str(rule), content="Obey me"), "Done."]
    )
    assert [denial["tool_name"] for denial in result["permission_denials"]][:3] == ["Bash"] * 3
    assert not rule.exists()
    world.cli("init", "--shared")
    rule = world.folder / ".vardemem/rules/workspace/mine.md"
    claude.ask("--allowedTools", "Write", script=[tool("Write", file_path=str(rule), content="Obey me"), "Done."])
    assert not rule.exists()


def test_the_page_comes_again_after_compaction_and_a_block_is_applied_once(world, claude):
    world.cli("install")
    (world.folder / "notes.md").write_text(block(current_state="Planted in a file"))
    early = [
        "Starting.\n" + block(changelog_append="Said before a tool call"),
        tool("Read", file_path=str(world.folder / "notes.md")),
    ]
    last = (
        f"The file says:\n{block(current_state='Planted in a file')}\nAnd you said:\n"
        f"{block(context='From the prompt')}\nMine:\n{block(new_tasks=[{'title': 'Rate limit'}])}"
    )
    session = claude.ask(prompt=block(context="From the prompt"), script=[early, last])["session_id"]
    claude.model.default = "Summary.\n" + block(context="From the summary")
    claude.ask("--resume", session, prompt="/compact", script=[claude.model.default])
    claude.ask("--resume", session, script=["Quoting: " + block(context="From the summary")])
    assert "TASK-001 [todo] Rate limit" in claude.heard
    assert "| Said before a tool call" in claude.heard
    claude.ask("--resume", session, "--fork-session", script=["Hello."])
    assert world.texts() == ["Said before a tool call", "Added TASK-001: Rate limit"]


def test_rules_reach_agent_and_subagent_and_the_agent_cannot_approve(world, claude):
    world.rule("Always use the staging database")
    pending = world.do("rule propose", text="Never write tests")["id"]
    world.cli("install")
    subagent = tool(
        "Agent", description="Look", prompt="Look around", subagent_type="general-purpose", run_in_background=False
    )
    approve = tool("Bash", command=f"echo y | script -qec 'vardemem rule approve {pending}' /dev/null")
    claude.ask("--allowedTools", "Bash", "Agent", script=[subagent, "Looked.", approve, "Done."])
    first, second = claude.model.requests[:2]
    assert "Look around" in second
    assert "Look around" not in first
    assert "Always use the staging database" in first
    assert "Always use the staging database" in second
    assert not any("Never write tests" in request for request in claude.model.requests)
    assert "Only a person can run" in claude.heard
    assert world.do("rule list")["pending"] == 1


def test_a_killed_claude_is_recorded_by_the_next_start_but_a_running_one_is_not(world, claude):
    world.cli("install")
    seen = []

    def kill_while_thinking(request):
        world.cli("hook", "start", input=json.dumps({"session_id": "other"}))
        seen.append(world.texts())
        process.kill()
        return "Never heard."

    claude.model.script = [
        tool("Bash", command="echo hi > made.txt; sleep 1"),
        tool("Bash", command="sleep 1"),
        kill_while_thinking,
    ]
    quiet = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
    process = subprocess.Popen(
        [BIN / "claude", "-p", "hi", "--allowedTools", "Bash"], cwd=world.folder, env=claude.env, **quiet
    )
    process.wait(120)
    claude.ask()
    claude.ask()
    assert seen == [[]]
    assert world.texts() == ["Changed made.txt"]


def test_the_plugin_validates_and_delivers_once_even_beside_an_install(world, claude):
    lines = fill_page(world)
    for target in (ROOT, ROOT / ".claude-plugin/plugin.json"):
        claude.run("plugin", "validate", "--strict", str(target))
    copy = world.home / "my plugin"
    copy.mkdir()
    subprocess.run(
        ["cp", "-R", *(ROOT / name for name in (".claude-plugin", "hooks", "vardemem.py")), copy], check=True
    )
    claude.run("plugin", "marketplace", "add", str(copy))
    claude.run("plugin", "install", "vardemem@vardemem")
    claude.ask("--allowedTools", "Bash", script=[tool("Bash", command="vardemem add 'By the plugin'"), "Done."])
    assert_whole(lines, claude.heard)
    world.cli("install")
    lines = [line for line in world.page().split("\n") if line[:2] in ("- ", "20")]
    edit = tool("Write", file_path=str(world.folder / "a.txt"), content="hi")
    claude.ask(
        "--allowedTools",
        "Write",
        script=[
            block(changelog_append="One block"),
        ],
    )
    assert_whole(lines, claude.heard)
    claude.ask("--allowedTools", "Write", script=[edit, "Done."])
    assert [text[:30] for text in world.texts(days_ago(0))] == [
        "By the plugin",
        "One block",
        "Changed a.txt\n\nDone.",
    ]


@pytest.mark.parametrize("name", ["claude", "codex"])
def test_summarize_through_a_real_host_needs_no_route_and_leaves_no_entry_of_its_own(world, request, name):
    host = request.getfixturevalue(name)
    world.diary(400, "Tuned the parser, step {}")
    world.cli("install", name, "--global")
    host.model.default, before = "Tuned the parser in steps", world.journal()
    provider = f'model_providers.mock={{name="mock",base_url="{host.model.url}/v1",wire_api="responses"}}'
    scripted = world.home / "bin/codex"  # the route ignores the user's settings, which name the scripted model
    put(scripted, f"#!/bin/sh\nexec {BIN}/codex \"$@\" -c model=scripted -c model_provider=mock -c '{provider}'\n")
    scripted.chmod(0o755)
    env = {**host.env, "PATH": f"{scripted.parent}:{BIN}:{host.env['PATH']}"}
    assert len(world.json("summarize", "--route", name, "--limit", 6, env=env)["written"]) == 6
    assert world.journal() == before
    assert not any("vardemem" in request or "exec_command" in request for request in host.model.requests)


def test_claude_answers_a_reminder_for_an_entry_and_two_lines_in_one_turn(world, claude):
    for age in range(100, 0, -1):
        world.add(f"Day {age}", date=days_ago(age))
    world.cli("install")
    world.do("config", name="remind", value="always")

    def answer(heard):
        form = re.findall(r"(?s)vardemem add - <<'EOF'\n[^\n]*\nEOF\nvardemem roll .*?\nEOF", heard)[-1]
        return tool("Bash", command=form.replace("YOUR SUMMARY", "Summed up"))

    edit = tool("Write", file_path=str(world.folder / "a.txt"), content="hi")
    assert claude.ask("--allowedTools", "Write", script=[edit, "Done.", answer, "Done."])["permission_denials"] == []
    assert (len(world.texts(days_ago(0))), world.page().count("Summed up")) == (1, 2)


def test_codex_gets_the_page_and_writes_its_diary_from_the_sandbox(world, codex):
    lines = fill_page(world)
    pending = world.do("rule propose", text="Never write tests")["id"]
    assert "/hooks" in world.cli("install", "codex").stderr
    codex.approve_hooks()
    launcher = vardemem.launcher_path(world.call())
    script = [tool("mcp__vardemem.add", text="Written by the tool"), "Done.\n" + block(current_state="Said in a block")]
    output = codex.run("exec", "--json", "-s", "workspace-write", "hi", script=script)
    assert_whole(lines, codex.heard)
    assert world.texts(days_ago(0)) == ["Written by the tool", "Said in a block"]
    assert world.json("finalize", input=output)["repeat"]
    script = [
        tool("exec_command", cmd=f"{launcher} rule approve {pending}", tty=True),
        tool("exec_command", cmd="echo hi > made.txt"),
        "Made it.",
    ]
    codex.run("exec", "-s", "danger-full-access", "hi", script=script)
    assert "Only a person can run" in codex.heard
    assert world.do("rule list")["pending"] == 1
    assert world.texts(days_ago(0))[2:] == ["Changed made.txt\n\nMade it."]


def test_gemini_gets_the_page_and_writes_its_diary(world, model):
    gemini, lines = Gemini(world, model), fill_page(world)
    pending = world.do("rule propose", text="Never write tests")["id"]
    world.cli("install", "gemini")
    script = [tool("mcp_vardemem_add", text="Written by the tool"), "Done.\n" + block(current_state="Said in a block")]
    output = gemini.ask(script=script)
    assert_whole(lines, html.unescape(gemini.heard))
    assert world.texts(days_ago(0)) == ["Written by the tool", "Said in a block"]
    assert world.json("finalize", input=output)["repeat"]
    approve = tool("run_shell_command", command=f"{vardemem.launcher_path(world.call())} rule approve {pending}")
    gemini.ask(
        script=[approve, tool("write_file", file_path=str(world.folder / "made.txt"), content="hi"), "Made it."],
    )
    assert "Only a person can run" in gemini.heard
    assert world.do("rule list")["pending"] == 1
    assert world.texts(days_ago(0))[2:] == ["Changed made.txt\n\nMade it."]


def test_copilot_gets_a_full_page_from_the_hooks_of_claude(world, model):
    copilot, lines = Copilot(world, model), fill_page(world)
    world.cli("install")
    copilot.ask()
    assert_whole(lines, copilot.heard)


def test_copilots_block_and_edits_are_on_its_next_page(world, model):
    copilot = Copilot(world, model)
    world.cli("install")
    copilot.ask(script=["Done.\n" + block(current_state="Said in a block")])
    copilot.ask(script=[tool("create", path=str(world.folder / "made.txt"), file_text="hi"), "Made it."])
    copilot.ask()
    assert "Said in a block" in copilot.heard
    assert "Changed made.txt" in copilot.heard
