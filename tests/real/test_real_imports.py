"""In each real host, a session that ran without hooks is imported, and the next gets a hint from it."""

import pytest
from real_hosts import Claude, Codex, Copilot, Gemini, tool

COMMIT = "git add a.py && git commit -m 'Stop the nightly sync from dying'"
CAUSE = "The proxy drops idle sockets after a minute"
REPLY = f"Done! {CAUSE}, so the nightly sync client now turns off keep-alive."
QUESTION = "Why does the nightly sync client turn off keep-alive?"
PATCH = "apply_patch <<'EOF'\n*** Begin Patch\n*** Add File: a.py\n+1\n*** End Patch\nEOF"


def in_claude(world, model):
    host = Claude(world, model)
    calls = tool("Write", file_path=str(world.folder / "a.py"), content="1"), tool("Bash", command=COMMIT)
    return lambda prompt, **given: host.ask("--allowedTools", "Bash,Write", prompt=prompt, **given), calls


def in_codex(world, model):
    host = Codex(world, model)

    def ask(prompt, **given):
        if (world.folder / ".codex").exists():
            host.approve_hooks()
        host.run("exec", "--sandbox", "danger-full-access", prompt, **given)

    return ask, (tool("exec_command", cmd=PATCH), tool("exec_command", cmd=COMMIT))


def in_gemini(world, model):
    calls = tool("write_file", file_path="a.py", content="1"), tool("run_shell_command", command=COMMIT)
    return Gemini(world, model).ask, calls


def in_copilot(world, model):
    calls = (
        tool("create", path=str(world.folder / "a.py"), file_text="1"),
        tool("bash", command=COMMIT, description="x"),
    )
    return Copilot(world, model).ask, calls


HOSTS = {"claude": in_claude, "codex": in_codex, "gemini": in_gemini, "copilot": in_copilot}


@pytest.mark.parametrize("host", HOSTS)
def test_a_session_without_hooks_is_imported_and_hinted(world, model, host):
    ask, (edit, commit) = HOSTS[host](world, model)
    ask("My private prompt", script=[["Let me look.", edit], commit, REPLY])
    assert world.json("import", "--sessions").items() >= {"added": 1, "skipped": []}.items()
    (entry,) = world.do("show", what="today")["entries"]
    subject, hash = "Stop the nightly sync from dying", world.git("rev-parse", "--short", "HEAD").strip()
    assert entry["text"] == f"{subject}\nChanged a.py\nCommit {hash} {subject}\n\n{REPLY}"
    assert (entry["actor"], entry["files"]) == (host, ["a.py"])
    world.add("Later work, which takes the place of the hand-off")
    world.cli("install", "claude" if host == "copilot" else host)
    ask(QUESTION, script=["Because."])
    assert f"- {entry['id']} (today) {subject}" in model.requests[-1]
    assert CAUSE in model.requests[-1]


def test_a_forks_copy_of_the_work_is_not_imported_and_a_subagents_edit_is(world, claude):
    write = tool("Write", file_path=str(world.folder / "sub.py"), content="1")
    task = tool("Agent", description="Write", prompt="Write it", run_in_background=False)
    first = claude.ask("--allowedTools", "Write,Agent", script=[task, write, "Written.", "Done."])
    claude.ask("--resume", first["session_id"], "--fork-session")
    world.do("import", sessions=True)
    assert world.texts() == ["Changed sub.py\n\nDone."]
