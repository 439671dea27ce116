"""What the tests share: a throwaway home and project, and vardemem run in them as a user would run it."""

import contextlib
import datetime
import json
import os
import pty
import shlex
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import in_process

import vardemem

ROOT = Path(__file__).resolve().parent.parent
SCRIPT = ROOT / "vardemem.py"
BYTECODE = os.path.join(tempfile.gettempdir(), f"vardemem-test-bytecode-{os.getuid()}")

# COMMAND stands for an installed `vardemem`, so that a command which it prints need not compile the program again.
COMMAND = os.path.join(BYTECODE, vardemem.checksum(sys.executable + str(ROOT)), "vardemem")
START = f"import sys; sys.path[0] = {str(ROOT)!r}; sys.argv[0] = {COMMAND!r}; import vardemem; vardemem.launch()"
PROGRAM = [sys.executable, "-c", START]
vardemem.replace_file(COMMAND, f'#!/bin/sh\nexec {shlex.join(PROGRAM)} "$@"\n', 0o755)


TODAY = None  # conftest.py sets it for each test


def days_ago(count):
    assert TODAY, "Call days_ago inside a test. A date that is worked out at import is wrong once midnight has passed."
    return (TODAY - datetime.timedelta(count)).isoformat()


def block(**update):
    return f"```vem_update v1\n{json.dumps(update)}\n```"


def use_route(world, route):
    path = world.home / ".config/vardemem/routes.json"
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps({"routes": [route]}))


def folder_of(world, files):
    top = world.home / "notes"
    for name, content in files.items():
        (top / name).parent.mkdir(parents=True, exist_ok=True)
        (top / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return top


def import_twice(world, top):
    """The first import's result. The source must be left as it was, and a second import must add nothing."""
    before = {path: path.read_bytes() for path in top.rglob("*") if path.is_file()}
    planned = world.do("import", path=str(top), dry_run=True)
    result = world.do("import", path=str(top))
    journal = world.journal()
    assert planned["added"] == result["added"]
    assert world.do("import", path=str(top))["added"] == 0
    assert world.journal() == journal
    assert {path: path.read_bytes() for path in top.rglob("*") if path.is_file()} == before
    return result


class World:
    """A user with a home folder, standing in a folder. `do` runs an operation, and `cli` a command line."""

    def __init__(self, home, folder, name="Jo"):
        self.home, self.folder = Path(home), Path(folder)
        self.home.mkdir(parents=True, exist_ok=True)
        self.folder.mkdir(parents=True, exist_ok=True)
        identity = f"[user]\n name = {name}\n email = {name.lower()}@example.com\n[init]\n defaultBranch = main\n"
        (self.home / ".gitconfig").write_text(identity + "[maintenance]\n auto = false\n")
        self.name, self.shift = name, 0
        self.env = {"HOME": str(self.home), "PATH": os.environ["PATH"], "TZ": "UTC", "PYTHONPYCACHEPREFIX": BYTECODE}

    def at(self, folder):
        return World(self.home, folder, self.name)

    def git(self, *arguments):
        done = subprocess.run(
            ["git", *map(str, arguments)], cwd=self.folder, env=self.env, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def make_repository(self):
        self.git("init", "-q")
        self.git("commit", "-q", "--allow-empty", "-m", f"Start {os.urandom(4).hex()}")
        return self

    def commit(self):
        self.git("add", "-A")
        self.git("commit", "-qm", "Work")

    def share_bytecode(self, arguments=()):
        """Each test's launcher would otherwise compile the program anew. `install` runs the one that it makes."""
        if "install" in arguments and "--dry-run" not in arguments:
            folder = os.path.dirname(vardemem.launcher_path(self.call()))
            vardemem.make_private_folder(folder)
            with contextlib.suppress(FileExistsError):
                os.symlink(SCRIPT, folder + "/vardemem.py")
        for folder in self.home.glob(".local/share/vardemem/launch/*"):
            if not (folder / "__pycache__").exists() and (folder / "vardemem.py").resolve() == SCRIPT:
                shared = Path(COMMAND).with_name("launcher")
                shared.mkdir(exist_ok=True)
                with contextlib.suppress(FileExistsError):  # hooks start side by side
                    (folder / "__pycache__").symlink_to(shared)

    def call(self):
        call = vardemem.Call(
            str(self.folder), str(self.home), self.env, lambda: time.time_ns() // 1000 + self.shift * 10**6
        )
        call.as_json = True
        return call

    def do(self, operation, /, *, person=False, **given):
        self.share_bytecode([operation])
        call = self.call()
        call.ask = (lambda question: "y") if person else None
        return vardemem.OPERATIONS[operation].run(call, given)

    def add(self, text, **given):
        return self.do("add", text=text, **given)["id"]

    def page(self, **given):
        return self.do("hello", **given)["text"]

    def texts(self, what="1900-01-01..2999-01-01"):
        return [entry["text"] for entry in self.do("show", what=what)["entries"]]

    def found(self, query="", **given):
        return [fact["text"] for fact in self.do("recall", query=query, **given)["facts"]]

    def load(self, records):
        path = self.home / "import.jsonl"
        path.write_text("".join(json.dumps(record) + "\n" for record in records))
        return self.do("import", path=str(path))

    def diary(self, days, text="Day {} of the work"):
        return self.load({"date": days_ago(age), "text": text.format(age)} for age in range(days, 0, -1))

    def rule(self, text, **given):
        id = self.do("rule propose", text=text, **given)["id"]
        self.do("rule approve", id=id, person=True)
        return id

    def rule_file(self, name, content, scope="workspace"):
        if not (self.store / "config.json").exists():
            self.do("init")
        path = self.store / "rules" / scope / f"{name}.md"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    @property
    def store(self):
        return Path(self.call().store.root)

    def journal(self):
        return {path: path.read_bytes() for path in self.store.glob("journal/*/*.md")}

    def start(self, *arguments, env=None, program=PROGRAM, **options):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, **options}
        return subprocess.Popen(
            [*program, *map(str, arguments)], cwd=self.folder, env={**self.env, **(env or {})}, **pipes
        )

    def cli(self, *arguments, input="", status=0, **options):
        self.share_bytecode(() if "program" in options else arguments)
        data = input if isinstance(input, bytes) else input.encode()
        if in_process.is_possible() and options.keys() <= {"env"}:
            env = {**self.env, **(options.get("env") or {})}
            process = in_process.run([COMMAND, *map(str, arguments)], self.folder, env, data)
            out, err = process.stdout.decode(), process.stderr.decode()
        else:
            process = self.start(*arguments, **options)
            out, err = map(bytes.decode, process.communicate(data))
        assert "Traceback" not in err, err
        assert process.returncode == status, (process.returncode, out, err)
        return subprocess.CompletedProcess(arguments, status, out, err)

    def without_privileges(self):
        """The program, run so that file permissions bind it even if the tests run as root."""
        return ["setpriv", "--bounding-set=-dac_override,-dac_read_search"] * (os.getuid() == 0) + PROGRAM

    def json(self, *arguments, **options):
        return json.loads(self.cli(*arguments, "--json", **options).stdout)

    def shell(self, command, input="", env=None):
        self.share_bytecode()
        options = {"cwd": self.folder, "env": {**self.env, **(env or {})}, "capture_output": True, "encoding": "utf-8"}
        return subprocess.run(["/bin/sh", "-c", command], input=input, **options)

    def terminal(self, *arguments, typed="y\n", env=None):
        """Run in a pseudo-terminal, as a person. Returns the exit status and all that the screen showed."""
        master, slave = pty.openpty()
        process = self.start(*arguments, env=env, stdin=slave, stdout=slave, stderr=slave)
        os.close(slave)
        os.write(master, typed.encode())
        shown = b""
        try:
            while chunk := os.read(master, 65536):
                shown += chunk
        except OSError:  # how Linux reports the end of a terminal
            pass
        os.close(master)
        return process.wait(), shown.decode()
