#!/usr/bin/env python3
"""The daily loop on a made-up diary, in a temporary store. Your own memory is not touched."""

import json
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).resolve().parent


class Demo:
    def __init__(self, folder):
        project = Path(folder, "tideline")
        project.mkdir()
        self.options = {"cwd": project, "stdout": subprocess.PIPE, "encoding": "utf-8", "check": True}
        self.options["env"] = {"HOME": folder, "USER": "demo", "PATH": folder}
        self.command = Path(folder, "vardemem")  # so that the output names the command as it would once installed
        self.command.symlink_to(HERE.parent / "vardemem.py")

    def run(self, *arguments, given=""):
        return subprocess.run([sys.executable, self.command, *arguments], input=given, **self.options).stdout

    def show(self, why, *arguments, given=""):
        print(f"\n# {why}\n$ vardemem {shlex.join(arguments)}", flush=True)
        print(self.run(*arguments, given=given), end="", flush=True)

    def hint(self, prompt):
        output = json.loads(self.run("hook", "prompt", given=json.dumps({"session_id": "demo", "prompt": prompt})))
        print(f"\n# A hook adds what bears on your prompt, unasked\n> {prompt}")
        print(output["hookSpecificOutput"]["additionalContext"], flush=True)


def main():
    with tempfile.TemporaryDirectory() as folder:
        demo = Demo(folder)
        demo.run("init")
        demo.show("Bring in 150 days of work on a ferry line's booking service", "import", str(HERE / "diary.jsonl"))
        demo.show("Record today's work", "add", "Moved the staging database to port 5544")
        demo.show("Find an old fact", "recall", "why did we get a double booking?", "--limit", "2")
        demo.hint("Search is slow again at noon. Is an index missing on sailings?")
        due = json.loads(demo.run("due", "--json"))
        print(f"\n# Older days share a line. `vardemem due` gives the entries behind the next one\n{due['source']}")
        summary = "; ".join(line.partition(" ")[2] for line in due["source"].splitlines())[:200]
        demo.show("An agent would sum them up; this script just joins them", "roll", due["due"][0]["range"], summary)
        demo.show("What the next session starts with", "hello")


if __name__ == "__main__":
    main()
