"""Seconds and peak memory for importing 5,000 commits, and 1 GB of Claude Code's transcripts.

usage: python tests/bench/imports.py
"""

import json
import random
import re
import subprocess
import tempfile
import time
from pathlib import Path

import stores
from speed import Bench, install

RANDOM = random.Random(3)


def words(count):
    return " ".join(stores.sentence(RANDOM) for _ in range(count))


def write_commits(bench, count):
    commits = []
    for number in range(count):
        message = f"{words(1)}\n\n{words(5)} See src/token_{number}.py.\n\nSigned-off-by: A <a@example.com>\n"
        files = "".join(f"M 644 inline src/{RANDOM.randrange(900)}.py\ndata 5\n{number:05}\n" for _ in range(3))
        person = f"A <a@example.com> {int(time.time()) - (count - number) * 20_000} +0000"
        commits.append(f"commit refs/heads/work\ncommitter {person}\ndata {len(message)}\n{message}\n{files}")
    options = {"cwd": bench.folder, "env": bench.env, "check": True}
    subprocess.run(["git", "fast-import", "--quiet"], input="".join(commits).encode(), **options)
    subprocess.run(["git", "checkout", "-q", "work"], **options)


def turn_rows(folder, number, output):
    """A prompt, ten tool calls and a reply."""
    yield {"type": "user", "message": {"content": words(1)}}
    for at in range(10):
        id = f"toolu_{number}_{at}"
        edit = {"name": "Edit", "input": {"file_path": f"{folder}/src/{RANDOM.randrange(900)}.py"}}
        call = edit if at % 3 else {"name": "Bash", "input": {"command": "make test && git commit -m 'Go on'"}}
        yield {"type": "assistant", "message": {"id": id, "content": [{"type": "tool_use", "id": id, **call}]}}
        yield {"type": "user", "message": {"content": [{"type": "tool_result", "tool_use_id": id, "content": output}]}}
    yield {"type": "assistant", "message": {"id": str(number), "content": [{"type": "text", "text": words(8)}]}}


def write_transcripts(bench, sessions, output):
    """1 GB in all. Each session repeats one turn, on a day of its own."""
    folder = bench.folder / ".claude/projects" / re.sub("[^A-Za-z0-9]", "-", str(bench.folder))
    folder.mkdir(parents=True)
    for number in range(sessions):
        stamp = time.strftime("%Y-%m-%dT%H:%M:%S.000Z", time.gmtime(time.time() - (number % 300 + 1) * 86400))
        common = {"sessionId": f"s{number}", "cwd": str(bench.folder), "timestamp": stamp}
        turn = "".join(json.dumps({**row, **common}) + "\n" for row in turn_rows(bench.folder, number, output))
        with (folder / f"s{number}.jsonl").open("w") as file:
            for _ in range(10**9 // sessions // len(turn) + 1):
                file.write(turn)


CASES = {
    "5,000 commits": ("--git", lambda bench: write_commits(bench, 5000)),
    "1 GB: 1,000 sessions, 4 KB from each tool": (
        "--sessions",
        lambda bench: write_transcripts(bench, 1000, words(50)),
    ),
    "1 GB: one session, 0.3 KB from each tool": ("--sessions", lambda bench: write_transcripts(bench, 1, words(4))),
}

if __name__ == "__main__":
    print("| Import | Seconds | MB |\n|---|---|---|")
    with tempfile.TemporaryDirectory() as top:
        venv = install(Path(top))
        for name, (flag, write) in CASES.items():
            with tempfile.TemporaryDirectory() as folder:
                bench = Bench(Path(folder).resolve(), venv, 1)
                write(bench)
                seconds, memory = bench.run(bench.vardemem("import", flag))
                assert list(bench.folder.glob(".local/share/vardemem/*/journal/*/*.md"))
                print(f"| {name} | {seconds:.1f} | {memory:.0f} |", flush=True)
