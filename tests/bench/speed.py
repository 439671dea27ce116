"""Whole-process times, as multiples of a bare `python -c pass` in the same clean virtual environment.

usage: python tests/bench/speed.py [--runs N] [SHAPE ...]

Builds a wheel, installs it, and for each shape of store (see stores.py) times every everyday command: repeated, and
as the first call after a write. Each run of a command is paired with a run of the bare interpreter.
"""

import argparse
import json
import os
import random
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import stores

ROOT = Path(__file__).resolve().parents[2]
ERROR = "Error: timeout in the billing worker: read ECONNRESET\n"
LOG = "12:00:00 INFO worker 7 took a job from the queue\n" * 21_000 + ERROR
ABOUT_SECRETS = "Moved the API token and the password check into "
WITH_A_HASH = "The password and token tests pass since 9fceb02d0ae598e95dc970b74767f19372d61af8"
WITH_A_TOKEN = "Set the API token to Zx9Qw3Er7Ty1Ui5Op2As8Df4 on staging"
WITH_A_PASSWORD = "Put DB_PASSWORD=Xk3qZT9vLm2p in the settings for staging"
ADD_EACH = """
import json, sys, vardemem
for entry in map(json.loads, open(sys.argv[1])):
    assert not vardemem.main(["add", entry.pop("text"), "--tags", ",".join(entry.pop("tags", [])),
                              *(f"--{key}={value}" for key, value in entry.items())])
"""


class Bench:
    def __init__(self, folder, venv, runs):
        self.folder, self.runs, self.random = folder, runs, random.Random(2)
        self.session = "bench"
        self.python, self.command = str(venv / "bin/python"), str(venv / "bin/vardemem")
        self.env = {"HOME": str(folder), "PATH": f"{venv}/bin:{os.environ['PATH']}", "USER": "bench"}
        subprocess.run(["git", "init", "-q", folder], check=True, env=self.env)
        identity = ["-c", "user.name=bench", "-c", "user.email=bench@example.com"]
        subprocess.run(
            ["git", *identity, "commit", "-q", "--allow-empty", "-m", "Start"], cwd=folder, check=True, env=self.env
        )

    def run(self, command, text=""):
        """Seconds, and peak memory in MB. The processor time is left in `used`."""
        with tempfile.TemporaryFile() as given, tempfile.TemporaryFile() as errors:
            given.write(text.encode())
            given.seek(0)
            start = time.perf_counter()
            process = subprocess.Popen(
                command, cwd=self.folder, env=self.env, stdin=given, stdout=subprocess.DEVNULL, stderr=errors
            )
            _, process.returncode, usage = os.wait4(process.pid, 0)
            seconds = time.perf_counter() - start
            self.used = usage.ru_utime + usage.ru_stime
            errors.seek(0)
            assert not process.returncode, (command, errors.read())
        return seconds, usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)

    def vardemem(self, *arguments):
        return [self.command, *arguments]

    def note(self):
        return self.vardemem("add", stores.sentence(self.random))

    def write(self):
        """On one of the last weeks' days, since a single day would grow past any real one."""
        self.run([*self.note(), f"--date={self.random.randrange(28)}d"])

    def ratio(self, job, write_first):
        times, bare, memory = [], [], 0
        for _ in range(self.runs + 1):
            command = job()
            if write_first:
                self.write()
            bare.append(self.run([self.python, "-c", "pass"])[0])
            seconds, peak = self.run(*command)
            times.append(seconds)
            memory = peak
        self.bare = median(bare)
        return median(one / other for one, other in zip(times[1:], bare[1:])), memory

    def all_hooks(self, event, write_first):
        """The processor time of all of an event's hooks together."""
        hooks = json.loads((self.folder / ".claude/settings.local.json").read_text())["hooks"][event][0]["hooks"]
        ratios = []
        for _ in range(self.runs + 1):
            self.first_part()
            if write_first:
                self.write()
            self.run([self.python, "-c", "pass"])
            bare, used = self.used, 0
            for index in range(len(hooks)):
                self.run(*self.hook(event, index, session_id=self.session))
                used += self.used
            ratios.append(used / bare)
        return median(ratios[1:])

    def fill(self, days, entries, sentences, tasks, rules, shared):
        source = str(self.folder / "diary.jsonl")
        write = f"import stores; stores.write_diary({source!r}, {days}, {entries}, {sentences}, {tasks})"
        subprocess.run([sys.executable, "-c", write], cwd=Path(__file__).parent, check=True)  # keeps this process small
        steps = {}
        if shared:
            self.run(self.vardemem("init", "--shared"))
            self.run([self.python, "-c", ADD_EACH, source])
            store = self.folder / ".vardemem"
        else:
            steps["import"] = self.run(self.vardemem("import", source))
            store = next(self.folder.glob(".local/share/vardemem/*/config.json")).parent
        self.run(self.vardemem("add", "Retries\nThe worker retries twice.", "--type=fact", "--files=billing/worker.py"))
        (store / "rules/workspace").mkdir(parents=True, exist_ok=True)
        for number in range(rules):
            (store / f"rules/workspace/{number}.md").write_text(stores.sentence(self.random))
        (store / "local/index.sqlite").unlink(missing_ok=True)
        steps["index"] = self.run(self.vardemem("read"))
        steps["search index"] = self.run(self.vardemem("recall", "test"))
        self.run(self.vardemem("install"))
        return steps

    def hook(self, event, index=0, **given):
        settings = json.loads((self.folder / ".claude/settings.local.json").read_text())
        transcript = self.folder / "transcript.jsonl"
        transcript.write_text(
            json.dumps({"type": "assistant", "message": {"content": [{"type": "text", "text": "ok"}]}}) + "\n"
        )
        payload = {"session_id": "bench", "cwd": str(self.folder), "transcript_path": str(transcript)}
        payload.update(source="startup", hook_event_name=event, **given)
        return ["/bin/sh", "-c", settings["hooks"][event][0]["hooks"][index]["command"]], json.dumps(payload)

    def hint(self, event, **given):
        """The first in a session, so that there is something to tell."""

        def job():
            self.run(*self.first_part())
            return self.hook(event, session_id=self.session, **given)

        return job

    def first_part(self):
        """Of a new session, once the last has ended."""
        self.run(*self.hook("SessionEnd", session_id=self.session))
        self.session = str(self.random.random())
        return self.hook("SessionStart", session_id=self.session)

    def plugin_part(self):
        """The first, from a copy of the plugin."""
        plugin = self.folder / "plugin"
        if not plugin.exists():
            shutil.copytree(ROOT / "hooks", plugin / "hooks")
            shutil.copy(ROOT / "vardemem.py", plugin)
        hooks = json.loads((plugin / "hooks/hooks.json").read_text())["hooks"]["SessionStart"][0]["hooks"]
        command = hooks[0]["command"].replace("${CLAUDE_PLUGIN_ROOT}", str(plugin))
        return ["/bin/sh", "-c", command], self.first_part()[1]

    def later_part(self):
        self.run(*self.hook("SessionStart"))
        return self.hook("SessionStart", 1)

    def update(self):
        update = {
            "changelog_append": stores.sentence(self.random),
            "new_tasks": [{"title": stores.sentence(self.random)}],
        }
        return self.vardemem("finalize"), f"```vem_update v1\n{json.dumps(update)}\n```"

    def jobs(self):
        def fixed(*arguments):
            return lambda: (self.vardemem(*arguments),)

        yesterday = time.strftime("%Y-%m-%d", time.localtime(time.time() - 86400))
        return {
            "hello": fixed("hello"),
            "start hook, first part": self.first_part,
            "start hook, first part, as a plugin": self.plugin_part,
            "start hook, other parts": self.later_part,
            "prompt hook, idle": self.hint("UserPromptSubmit", prompt="yes, go on"),
            "prompt hook, a question": self.hint("UserPromptSubmit", prompt=stores.QUERIES["a question"]),
            "prompt hook, 60 words": self.hint("UserPromptSubmit", prompt=stores.QUERIES["60 words"]),
            "prompt hook, a log of 1 MB": self.hint("UserPromptSubmit", prompt=LOG),
            "tool hook, a file with a fact": self.hint("PostToolUse", tool_input={"file_path": "billing/worker.py"}),
            "tool hook, a command": self.hint("PostToolUse", tool_input={"command": "npm test"}),
            "tool hook, an error": self.hint("PostToolUseFailure", tool_input={"command": "npm test"}, error=ERROR),
            "stop hook": lambda: self.hook("Stop"),
            "end hook": lambda: self.hook("SessionEnd"),
            "add": lambda: (self.note(),),
            "add, about secrets": fixed("add", ABOUT_SECRETS + "the server"),
            "add, about secrets, with a path and a flag": fixed("add", ABOUT_SECRETS + "auth/keys.py", "--tags=auth"),
            "add, about secrets, with a hash": fixed("add", WITH_A_HASH, "--tags=auth"),
            "add, with a token": fixed("add", WITH_A_TOKEN, "--tags=auth"),
            "add, with a password": fixed("add", WITH_A_PASSWORD, "--tags=auth"),
            "add with flags": lambda: (self.note() + ["--tags", "billing"],),
            "add a fact": lambda: (self.note() + ["--type", "fact"],),
            **{f"recall {name}": fixed("recall", query) for name, query in stores.QUERIES.items()},
            "recall by tag": fixed("recall", "cache timeout", "--tags", "billing", "--constraints"),
            "recall by actor": fixed("recall", stores.QUERIES["a question"], "--actor", "codex"),
            "recall by type": fixed("recall", stores.QUERIES["a question"], "--type", "note"),
            "recall with files": fixed("recall", stores.QUERIES["a question"], "--files", "billing/worker.py"),
            "recall --regex": fixed("recall", "--regex", r"timeout \w+ cache"),
            **{
                name: fixed(*name.split())
                for name in ("read", "due", "pack", "task list", "task list --ready", "rule list")
            },
            "show a day": fixed("show", yesterday),
            "task add": lambda: (self.vardemem("task", "add", stores.sentence(self.random)),),
            "finalize": self.update,
            "hello, lone script": lambda: ([self.python, str(ROOT / "vardemem.py"), "hello"],),
        }


def install(folder):
    source = folder / "source"
    source.mkdir()
    for name in ("vardemem.py", "pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder / "venv"], check=True)
    subprocess.run(
        [sys.executable, "-m", "pip", "--python", folder / "venv/bin/python", "install", "-q", source], check=True
    )
    # The first command splits the bytecode, which is slow. The caller's environment could turn that off.
    subprocess.run([folder / "venv/bin/vardemem", "--version"], check=True, capture_output=True, env={})
    return folder / "venv"


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("shapes", nargs="*", default=list(stores.SHAPES))
    parser.add_argument("--runs", type=int, default=11)
    parser.add_argument("--only", default="", help="time only the jobs whose name has this in it")
    options, rows = parser.parse_args(), {}
    if sys.platform == "linux":  # cores can differ in speed, so both runs of a pair get the same one
        os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    with tempfile.TemporaryDirectory() as top:
        venv = install(Path(top))
        for shape in options.shapes:
            bench, memory = Bench(Path(top, shape), venv, options.runs), 0
            for step, (seconds, peak) in bench.fill(*stores.SHAPES[shape]).items():
                rows.setdefault(f"{step} (s, MB)", {})[shape] = f"{seconds:.1f}, {peak:.0f}"
            for name, job in bench.jobs().items():
                if options.only in name:
                    (repeated, _), (first, peak) = bench.ratio(job, False), bench.ratio(job, True)
                    rows.setdefault(name, {})[shape] = f"{repeated:.1f} / {first:.1f}"
                    memory = max(memory, peak * ("lone" not in name))
            for name, event in (("all hooks of a start", "SessionStart"), ("a subagent's start", "SubagentStart")):
                if options.only in name:
                    repeated, first = bench.all_hooks(event, False), bench.all_hooks(event, True)
                    rows.setdefault(f"{name}, processor time", {})[shape] = f"{repeated:.1f} / {first:.1f}"
            rows.setdefault("most memory, lone script aside (MB)", {})[shape] = f"{memory:.0f}"
            rows.setdefault("bare interpreter (ms)", {})[shape] = f"{bench.bare * 1000:.1f}"
            shutil.rmtree(bench.folder)
    print(
        "| Repeated / after a write | " + " | ".join(options.shapes) + " |\n" + "|---" * (len(options.shapes) + 1) + "|"
    )
    for name, row in rows.items():
        print(f"| {name} | " + " | ".join(row.get(shape, "") for shape in options.shapes) + " |")


if __name__ == "__main__":
    main()
