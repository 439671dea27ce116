"""Windows's own Python, under Wine: the commands, parallel writers, install, the hooks and MCP."""

import json
import os
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest
from real_hosts import need
from support import ROOT, SCRIPT, block, days_ago

PYTHON = ROOT / ".venv/windows"


def windows_path(path):
    return "Z:" + str(path).replace("/", "\\")


@pytest.fixture(scope="session")
def wine(tmp_path_factory):
    """The environment of a Wine of our own."""
    need(
        shutil.which("wine") and (PYTHON / "python.exe").exists(), "Wine, and the Python that tests/run --all installs"
    )
    home = tmp_path_factory.mktemp("wine")
    env = {"PATH": os.environ["PATH"], "HOME": str(home), "WINEDEBUG": "-all", "LANG": "C.UTF-8", "TZ": "UTC"}
    env.update(WINEDLLOVERRIDES="mscoree,mshtml=", WINEPATH=windows_path(PYTHON / "Library/bin"))
    quiet = {"env": env, "stdin": subprocess.DEVNULL, "stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    (home / ".wine").mkdir()
    subprocess.run(["wineserver", "-p"], **quiet)  # else the first program's pipes stay open for as long as it runs
    subprocess.run(["wineboot", "--init"], check=True, **quiet)
    yield env
    subprocess.run(["wineserver", "-k"], **quiet)


class Windows:
    """A user whose home folder has a space and an accent in its name."""

    def __init__(self, world, env):
        self.world, self.folder, self.home = world, world.folder, world.home.parent / "Jo Ålm"
        self.script = self.home / "tools/vardemem.py"
        self.script.parent.mkdir(parents=True)
        shutil.copy(SCRIPT, self.script)
        self.env = {**env, "VARDEMEM_TEST_HOME": windows_path(self.home)}
        self.start = (
            "import os, sys; os.environ['USERPROFILE'] = os.environ['VARDEMEM_TEST_HOME'];"  # Wine sets its own
        )

    def python(self, code, *arguments, input="", status=0, env=None):
        done = subprocess.run(
            ["wine", PYTHON / "python.exe", "-c", self.start + code, *map(str, arguments)],
            cwd=self.folder,
            env={**self.env, **(env or {})},
            input=input.encode(),
            capture_output=True,
            timeout=120,
        )
        assert done.returncode == status, (done.stdout + done.stderr).decode(errors="replace")
        return done.stdout.decode()

    def cli(self, *arguments, **options):
        code = f"sys.path[0] = {windows_path(self.script.parent)!r}; import vardemem; vardemem.launch()"
        return self.python(code, *arguments, **options)

    def json(self, *arguments, **options):
        return json.loads(self.cli(*arguments, "--json", **options))

    def run(self, command, **options):
        """A line for cmd, or a list of words."""
        code = "import json, subprocess; line = json.loads(os.environ['LINE']);"
        code += "sys.exit(subprocess.call(line, shell=type(line) is str))"
        return self.python(code, input=options["input"], env={**options.get("env", {}), "LINE": json.dumps(command)})

    def fire(self, event, **payload):
        settings = json.loads((self.folder / ".claude/settings.local.json").read_text())
        given = json.dumps({"session_id": "one", "cwd": windows_path(self.folder), **payload})
        env = {"CLAUDE_ENV_FILE": windows_path(self.home / "env")}
        with ThreadPoolExecutor() as pool:
            hooks = settings["hooks"][event][0]["hooks"]
            outputs = list(pool.map(lambda hook: self.run(hook["command"], input=given, env=env), hooks))
        return "\n".join(json.loads(output)["hookSpecificOutput"]["additionalContext"] for output in outputs if output)


@pytest.fixture
def windows(world, wine):
    return Windows(world, wine)


def test_the_commands(windows):
    assert windows.json("selftest")["ok"]
    (windows.folder / "notes").mkdir()
    (windows.folder / "notes/2026-03-04.md").write_bytes("# Opened the café today\r\nIt went well\r\n".encode())
    id = windows.json("add", "-", "--files", "notes\\2026-03-04.md", input="记忆 one\r\ntwo\r\n")["id"]
    assert (
        windows.json("show", id)["entries"][0].items()
        >= {"text": "记忆 one\ntwo", "files": ["notes/2026-03-04.md"]}.items()
    )
    written = windows.json("import", "notes")["id"]
    assert windows.json("recall", "caf.", "--regex")["facts"][0]["date"] == "2026-03-04"
    windows.cli("forget", written)
    windows.cli("finalize", input=block(new_tasks=["Ship"]))
    windows.cli("rule", "prefer", "Be brief", "--global")
    assert windows.json("import", "-", input=windows.cli("export"))["added"] == 0
    assert [text in windows.cli("hello") for text in ("TASK-001", "Be brief", "记忆", "café")] == [
        True,
        True,
        True,
        False,
    ]
    assert windows.json("doctor")["ok"]
    assert [store["days"] for store in windows.json("stores")["stores"]] == [2, 1]
    store = next(windows.home.glob(".local/share/vardemem/app-*"))
    assert not any(b"\r" in path.read_bytes() for path in store.rglob("*.md"))
    assert "记忆" in windows.world.cli("hello", "--dir", store).stdout  # and Linux reads what Windows wrote


@pytest.mark.parametrize("shared", [False, True])
def test_parallel_writers_lose_nothing_and_share_no_task_number(windows, shared):
    if shared:
        windows.cli("init", "--shared")
    code = (
        f"sys.path[0] = {windows_path(windows.script.parent)!r}; import vardemem;"
        "kinds = ['add'], ['task', 'add'], ['recall'];"
        "commands = [[*words, f'{sys.argv[1]} {n}'] for n in range(8) for words in kinds];"
        "sys.exit(any([vardemem.main(words) for words in commands]))"
    )
    with ThreadPoolExecutor(6) as pool:
        list(pool.map(lambda writer: windows.python(code, f"Writer {writer}"), range(6)))
    assert len(windows.json("show", "today")["entries"]) == 96
    assert sorted(task["id"] for task in windows.json("task", "list")["tasks"]) == [
        f"TASK-{n:03}" for n in range(1, 49)
    ]
    assert windows.json("doctor")["ok"]


def test_install_and_every_hook(windows):
    warning = "Money\nAmounts are integer cents"
    old = {"date": days_ago(90), "text": warning, "type": "decision", "files": ["src/money.py"]}
    lines = [old, {"date": days_ago(80), "text": "Sync\nECONNRESET is the proxy's fault"}]
    lines += [{"date": days_ago(age), "text": f"Day {age} " + "word " * 40} for age in range(70)]
    windows.cli("import", "-", input="\n".join(map(json.dumps, lines)))
    windows.cli("install")
    assert windows.json("doctor")["ok"]
    transcript = windows.home / "transcript.jsonl"
    session = {"transcript_path": windows_path(transcript)}
    page = windows.fire("SessionStart", source="startup", **session)
    assert all(text in page for text in ("part 2 of 2", "Day 69", "\nvardemem add - <<"))
    assert (windows.home / "env").read_bytes().startswith(b"export PATH='/z/")
    assert "proxy's fault" in windows.fire("UserPromptSubmit", prompt="Why ECONNRESET?", **session)
    edited = {"file_path": windows_path(windows.folder / "src/money.py")}
    assert "integer cents" in windows.fire("PostToolUse", tool_input=edited, **session)
    parts = [
        {"type": "text", "text": block(current_state="Going")},
        {"type": "tool_use", "name": "Edit", "input": edited},
    ]
    for part, event in zip(parts, ("Stop", "SessionEnd")):
        with transcript.open("a") as file:
            print(json.dumps({"type": "assistant", "message": {"id": event, "content": [part]}}), file=file)
        windows.fire(event, **session)
    assert [entry["text"] for entry in windows.json("show", "today")["entries"]][1:] == [
        "Going",
        "Changed src/money.py",
    ]
    windows.script.rename(windows.script.with_name("gone.py"))
    assert "a spare copy is running" in windows.fire("SessionStart", source="startup", session_id="two")
    windows.script.with_name("gone.py").rename(windows.script)
    windows.cli("uninstall")
    assert not (windows.folder / ".claude").exists()


def test_mcp_as_a_host_starts_it(windows):
    windows.cli("install", "gemini")
    server = json.loads((windows.folder / ".gemini/settings.json").read_text())["mcpServers"]["vardemem"]
    calls = [{"name": "add", "arguments": {"text": "Café"}}, {"name": "recall", "arguments": {"query": "cafe"}}]
    requests = "".join(json.dumps({"id": 1, "method": "tools/call", "params": call}) + "\n" for call in calls)
    answers = windows.run([server["command"], *server["args"]], input=requests).splitlines()
    assert json.loads(answers[1])["result"]["content"][0]["text"].endswith("Café")
