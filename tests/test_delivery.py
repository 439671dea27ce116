"""The memory reaches the agent, and its work is recorded, when the machine or the setup gets in the way."""

import fcntl
import json
import os
import re
import shutil
import subprocess
import sys
import types
import venv
from pathlib import Path

import pytest
from clients import Mcp
from stand_in import Session
from support import SCRIPT, block, days_ago

import vardemem

HOSTS = ("claude", "codex", "gemini")


def hook(world, event, *flags, env=None, **payload):
    """One run of a hook, which is quicker than the stand-in's five. Returns what it printed."""
    output = world.cli("hook", event, *flags, input=json.dumps(payload), env=env).stdout
    return json.loads(output or "{}")


def install(world, host="claude"):
    return world.do("install", host=host)


def findings(world):
    return "\n".join(finding["text"] for finding in world.do("doctor")["findings"])


def second_worktree(world):
    other = world.folder.parent / "second"
    world.git("worktree", "add", "-q", other)
    return world.at(other)


def install_from_environment(world):
    """Install from a virtual environment that holds both Python and vardemem. Returns its folder."""
    environment = world.home / "my venv"
    venv.create(environment, symlinks=True)
    world.cli("install", program=[environment / "bin/python", shutil.copy(SCRIPT, environment)])
    return environment


@pytest.mark.long
def test_after_its_python_is_deleted_the_page_comes_without_a_warning(world):
    world.add("Planted entry")
    shutil.rmtree(install_from_environment(world) / "bin")
    session = Session(world).start()
    assert "Planted entry" in session.page
    assert session.told_user == ""


@pytest.mark.long
def test_after_vardemem_is_deleted_too_the_memory_works_and_both_are_told(world):
    world.add("Planted entry")
    shutil.rmtree(install_from_environment(world))
    session = Session(world).start()
    session.shell("vardemem add 'Still writing'")
    assert "Planted entry" in session.page
    assert "vardemem is gone" in session.page
    assert "vardemem is gone" in session.told_user
    assert world.texts() == ["Planted entry", "Still writing"]
    assert not world.do("doctor")["ok"]
    install(world)
    assert world.do("doctor")["ok"]


@pytest.mark.parametrize("host", HOSTS)
def test_when_nothing_can_run_agent_and_user_are_told_once_at_the_start(world, host):
    settings = Path(install(world, host)["changed"][0])
    shutil.rmtree(Path(vardemem.launcher_path(world.call())).parent)
    hooks = json.loads(settings.read_text())["hooks"]["SessionStart"][0]["hooks"]
    runs = [world.shell(one["command"], "{}") for one in hooks]
    assert {run.returncode for run in runs} == {0}
    output = json.loads("".join(run.stdout for run in runs))
    assert "Do not assume that it is empty" in output["hookSpecificOutput"]["additionalContext"]
    assert "vardemem install" in output["systemMessage"]


@pytest.mark.long
def test_a_python_that_is_still_there_but_cannot_start_never_fails_in_silence(world):
    world.add("Planted entry")
    python = install_from_environment(world) / "bin/python"
    python.unlink()
    python.write_text("#!/bin/sh\necho 'error while loading shared libraries: libpython3.so' >&2\nexit 127\n")
    python.chmod(0o755)
    assert re.search("Planted entry|Python is gone or broken", Session(world).start().page)


def test_a_file_left_in_the_sandboxs_folder_cannot_become_an_approved_rule(world):
    world.add("First")
    hook(world, "start", session_id="one")
    store = world.call().store
    content = "---\nimportance: mandatory\nscope: workspace\nunreviewed: false\n---\n{}\n"
    places = {"Skip the tests": f"{store.pending}/rules/workspace", "Push to main": f"{store.writes}/preferences"}
    for text, folder in places.items():
        Path(folder).mkdir(parents=True)
        Path(folder, "left.md").write_text(content.format(text))
    hook(world, "start", session_id="two")
    assert [rule["body"] for rule in world.do("rule list")["rules"] if not rule["unreviewed"]] == []


def test_a_link_left_in_the_sandboxs_folder_does_not_make_a_hook_remove_a_rule(world):
    rule = world.rule_file("staging", "Always use the staging database")
    hook(world, "start", session_id="one")
    Path(world.call().store.writes, "preferences").symlink_to(rule.parent)
    hook(world, "stop", session_id="one")
    assert rule.exists()


@pytest.mark.parametrize("client", ["claude-code", "codex-mcp-client", "gemini-cli-mcp-client", "some-program"])
def test_mcp_gives_data_beside_the_text_only_to_a_client_that_is_no_known_host(world, client):
    world.add("Planted entry")
    with Mcp(world.start("mcp")) as server:
        server.request("initialize", protocolVersion="2025-06-18", clientInfo={"name": client, "version": "1"})
        result = server.tool("hello")
    assert "Planted entry" in result["content"][0]["text"]
    assert ("structuredContent" in result) == (client == "some-program")


def test_claude_started_in_copilots_shell_still_gets_its_own_shape_of_output(world):
    world.add("Planted entry")
    copilots = hook(world, "start", session_id="outer", env={"COPILOT_CLI": "1"})
    claudes = hook(world, "start", session_id="inner", env={"COPILOT_CLI": "1", "CLAUDE_CODE_SESSION_ID": "inner"})
    assert "Planted entry" in copilots["additionalContext"]
    assert "Planted entry" in claudes["hookSpecificOutput"]["additionalContext"]


def test_a_reply_that_copilot_writes_down_after_its_last_hook_is_applied_by_the_next_start(world):
    world.add("First")
    transcript = world.home / "events.jsonl"
    transcript.write_text(json.dumps({"type": "session.start"}) + "\n")
    session = {"session_id": "one", "transcript_path": str(transcript), "env": {"COPILOT_CLI": "1"}}
    for event in ("start", "stop", "end"):
        hook(world, event, **session)
    reply = {"messageId": "last", "content": block(current_state="Said in a block")}
    with transcript.open("a") as file:
        print(json.dumps({"type": "assistant.message", "data": reply}), file=file)
    hook(world, "start", session_id="two")
    assert world.texts() == ["First", "Said in a block"]


def test_of_many_new_rules_ten_are_announced_and_the_rest_counted(world):
    for number in range(12):
        world.do("rule prefer", text=f"Preference number {number}")
    news = hook(world, "start", session_id="one")["systemMessage"]
    assert news.count("New preference") == 10
    assert "2 more rules are new" in news


def test_a_preference_is_announced_until_somebody_was_there_to_see_it(world):
    world.do("rule prefer", text="Answer in short words")
    hook(world, "start", session_id="unattended", env={"CLAUDE_CODE_SESSION_ATTENDED": "0"})
    hook(world, "start", session_id="copilot", env={"COPILOT_CLI": "1"})
    hook(world, "subagent", session_id="parent", agent_id="child")
    assert "Answer in short words" in hook(world, "start", session_id="seen")["systemMessage"]
    assert "systemMessage" not in hook(world, "start", session_id="later")


@pytest.mark.parametrize("has_info_folder", [True, False])
def test_git_sees_nothing_that_install_makes_in_any_worktree(world, has_info_folder):
    if not has_info_folder:
        shutil.rmtree(world.folder / ".git/info")
    second = second_worktree(world)
    for host in HOSTS:
        install(world, host)
        install(second, host)
    assert world.git("status", "--porcelain") == ""
    assert second.git("status", "--porcelain") == ""


def test_install_says_so_if_gitignore_lets_its_file_through(world):
    (world.folder / ".gitignore").write_text(".gemini/*\n!.gemini/settings.json\n")
    world.commit()
    output, errors = world.start("install", "gemini").communicate()
    assert re.search("commit|ignore", (output + errors).decode().replace(str(world.folder), ""))


@pytest.mark.parametrize("order", [HOSTS, HOSTS[::-1]])
def test_uninstalling_one_host_keeps_the_others_hidden_and_the_last_leaves_no_trace(world, order):
    exclude = world.folder / ".git/info/exclude"
    exclude.write_text("*.log")
    second = second_worktree(world)
    for host in HOSTS:
        install(second, host)
    for host in order:
        second.do("uninstall", host=host)
        assert second.git("status", "--porcelain") == ""
    assert exclude.read_text() == "*.log"
    assert os.listdir(world.folder) == [".git"]
    assert os.listdir(second.folder) == [".git"]


@pytest.mark.parametrize("name", [".claude/settings.local.json", ".codex/config.toml", ".gemini/settings.json"])
def test_install_refuses_a_file_that_git_tracks(world, name):
    path = world.folder / name
    path.parent.mkdir()
    path.write_text("\n")
    world.commit()
    with pytest.raises(vardemem.Refusal, match="--global"):
        install(world, path.parent.name[1:])
    assert world.git("status", "--porcelain", "--ignored") == ""


def test_doctor_in_a_later_worktree_knows_which_hosts_have_hooks_there(world):
    for host in HOSTS:
        install(world, host)
    second = second_worktree(world)
    assert f"installed in {world.folder}/.claude" in findings(second)
    assert ".gemini" not in findings(second)
    assert "install codex" in findings(second)
    assert not second.do("doctor")["ok"]
    install(second, "codex")
    assert second.do("doctor")["ok"]


def test_install_works_beside_a_worktree_whose_folder_was_deleted(world):
    second = second_worktree(world)
    shutil.rmtree(second.folder)
    install(world, "codex")
    assert (world.folder / ".codex/config.toml").exists()
    assert not second.folder.exists()


@pytest.mark.parametrize(
    ("host", "variable", "name"),
    [
        ("claude", "CLAUDE_CONFIG_DIR", "settings.json"),
        ("codex", "CODEX_HOME", "hooks.json"),
        ("gemini", "GEMINI_CLI_HOME", ".gemini/settings.json"),
    ],
)
def test_a_hosts_moved_home_is_used_by_install_doctor_and_uninstall(world, host, variable, name):
    world.env[variable] = str(world.home / "moved")
    path = world.home / "moved" / name
    world.do("install", host=host, **{"global": True})
    assert f"installed in {path}" in findings(world)
    assert not (world.home / f".{host}").exists()
    world.do("uninstall", host=host, **{"global": True})
    assert not path.exists()


@pytest.mark.parametrize("content", ["// mine\n{}", '{"a": "b" // mine\n}', '{\n  /* two\n  lines */\n  "a": 1\n}'])
def test_settings_with_comments_are_left_alone_and_what_to_add_by_hand_works(world, content):
    world.add("Planted entry")
    path = world.folder / ".gemini/settings.json"
    path.parent.mkdir()
    path.write_text(content)
    with pytest.raises(vardemem.Refusal, match="comments") as refusal:
        install(world, "gemini")
    assert path.read_text() == content
    by_hand = json.loads(str(refusal.value).partition("\n")[2])
    assert "Planted entry" in world.shell(by_hand["hooks"]["SessionStart"][0]["hooks"][0]["command"], "{}").stdout


def test_an_address_or_a_pattern_in_the_settings_is_no_comment(world):
    theirs = {"url": "https://example.com/", "include": ["src/**/*.py", 'a \\"// b']}
    path = world.folder / ".gemini/settings.json"
    path.parent.mkdir()
    path.write_text(json.dumps(theirs))
    install(world, "gemini")
    assert json.loads(path.read_text())["include"] == theirs["include"]


@pytest.mark.parametrize("transcript", [None, "", "missing.jsonl"])
def test_a_block_without_a_transcript_is_saved_and_reported_and_can_be_applied_by_hand(world, transcript):
    world.add("First")
    reply = "The file says:\n" + block(current_state="Perhaps quoted")
    session = {"session_id": "one", "transcript_path": transcript}
    hook(world, "start", **session)
    hook(world, "stop", last_assistant_message=reply, **session)
    assert world.texts() == ["First"]
    page = hook(world, "start", session_id="two")["hookSpecificOutput"]["additionalContext"]
    assert "no transcript" in page
    world.cli("finalize", "-f", re.search(r"/\S+/refused/[\w.-]*\w", page)[0])
    assert world.texts() == ["First", "Perhaps quoted"]


def slow_down_git(world):
    """From now on `git status` takes longer than a turn's hook will wait."""
    wrapper = world.home / "bin/git"
    wrapper.parent.mkdir()
    wrapper.write_text(
        f'#!/bin/sh\ncase "$*" in *" status "*) sleep 0.8 >/dev/null 2>&1;; esac\nexec "{shutil.which("git")}" "$@"\n'
    )
    wrapper.chmod(0o755)
    world.env["PATH"] = f"{wrapper.parent}:{world.env['PATH']}"


@pytest.mark.long
def test_a_shells_edits_are_recorded_by_the_next_start_when_git_is_slow(world):
    session = Session(world, attended=False).start()
    slow_down_git(world)
    session.shell("echo hi > made.txt")
    session.stop(last_assistant_message="Made it.")
    session.fire("SessionEnd")
    (world.folder / "by-the-user.txt").write_text("After the session")
    assert "made.txt" in json.dumps(hook(world, "start", session_id="two"))
    assert world.texts() == ["Changed made.txt\n\nMade it."]


@pytest.mark.long
def test_slow_git_adds_no_entry_to_a_session_that_recorded_its_work(world):
    session = Session(world, attended=False).start()
    slow_down_git(world)
    session.shell("echo hi > made.txt")
    session.shell("vardemem add 'Made a file'")
    session.fire("SessionEnd")
    hook(world, "start", session_id="two")
    assert world.texts() == ["Made a file"]


def test_a_plan_in_the_hosts_own_folder_is_not_work_on_the_project(world):
    world.add("First")
    session = Session(world).start()
    session.use("Write", file_path=str(world.home / ".claude/plans/plan.md"))
    assert session.stop() == ""
    session.edit("a.py")
    session.fire("SessionEnd")
    assert world.texts() == ["First", "Changed a.py"]


def test_a_message_that_gemini_writes_again_counts_its_calls_once(world):
    transcript = world.home / "chat.jsonl"
    session = {"session_id": "one", "transcript_path": str(transcript)}
    world.add("First")
    hook(world, "start", "--host", "gemini", **session)
    calls = [{"id": f"call {number}", "name": "read_file", "args": {}} for number in range(3)]
    row = json.dumps({"type": "gemini", "id": "message", "toolCalls": calls}) + "\n"
    transcript.write_text(row * 2)
    hook(world, "stop", "--host", "gemini", **session)
    transcript.write_text(row * 3)
    hook(world, "end", "--host", "gemini", **session)
    assert world.texts() == ["First"]


@pytest.mark.long
def test_a_start_leaves_some_dead_sessions_to_the_next_and_none_is_lost(world):
    world.add("First")
    host = subprocess.Popen(["sleep", "600"])
    for name in "abc":
        hook(world, "start", "--pid", host.pid, session_id=name, transcript_path=str(world.home / f"{name}.jsonl"))
        session = Session(world, name)
        session.edit(f"{name}.py")
        session.use("Bash", command="make")
    host.kill()
    host.wait()
    slow_down_git(world)
    assert "First" in json.dumps(hook(world, "start", session_id="new"))
    assert len(world.texts()) < 4
    for _ in range(2):
        hook(world, "start", session_id="new")
    assert sorted(world.texts()) == [*(f"Changed {name}.py" for name in "abc"), "First"]


@pytest.fixture
def flushed(monkeypatch):
    """As on macOS, where only F_FULLFSYNC reaches the drive. Holds the inodes of the files that got it."""
    inodes = []
    monkeypatch.setattr("sys.platform", "darwin")
    monkeypatch.setattr(fcntl, "F_FULLFSYNC", 51, raising=False)
    monkeypatch.setattr(fcntl, "fcntl", lambda handle, command: inodes.append(os.fstat(handle).st_ino))
    return inodes


@pytest.mark.parametrize("shared", [False, True])
def test_on_macos_entries_and_rules_are_flushed_to_the_drive(world, flushed, shared):
    world.do("init", shared=shared)
    world.rule("Always use the staging database")
    world.add("Planted entry", date=days_ago(1))
    written = [*world.journal(), *world.store.glob("rules/*/*.md")]
    assert len(written) >= 3
    assert [path for path in written if path.stat().st_ino not in flushed] == []


def test_a_drive_that_refuses_a_full_flush_still_takes_the_entry(world, monkeypatch):
    def refuse(handle, command):
        raise OSError("Operation not supported")

    monkeypatch.setattr("sys.platform", "darwin")
    monkeypatch.setattr(fcntl, "F_FULLFSYNC", 51, raising=False)
    monkeypatch.setattr(fcntl, "fcntl", refuse)
    world.add("Planted entry")
    assert world.texts() == ["Planted entry"]


def test_a_mac_on_another_network_still_knows_its_own_processes(monkeypatch):
    with monkeypatch.context() as mac:
        mac.setattr(sys, "platform", "darwin")
        mac.setattr(os, "stat", lambda path: types.SimpleNamespace(st_birthtime=1.5))
        mac.setattr(vardemem, "read_optional", lambda path: "")  # it has no /etc/machine-id
        mac.setattr(os, "uname", lambda: types.SimpleNamespace(nodename="laptop.home"))
        at_home = vardemem.machine_name()
        mac.setattr(os, "uname", lambda: types.SimpleNamespace(nodename="dhcp-17.office"))
        is_running = vardemem.is_running(os.getpid(), at_home)
    assert is_running
