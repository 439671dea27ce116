"""How often the installed hooks bring a question's evidence, and how often they speak when they should not.

usage: python tests/bench/hints.py DATA [--in-process]

DATA is as for recall.py, and also holds idle-prompts.txt.
"""

import json
import random
import re
import sys
import tempfile
import uuid
from collections import defaultdict
from pathlib import Path
from statistics import mean

sys.path[:0] = [str(Path(__file__).resolve().parents[level]) for level in (1, 2)]
from stand_in import Session  # noqa: E402
from support import ROOT, World  # noqa: E402

import vardemem  # noqa: E402

SIZES = (3000, 300, 30)
FOUND = ("found", "found after reading its files")


def read_lines(path):
    return [json.loads(line) for line in path.open(encoding="utf-8")]


def fire_in_process(session, event, **payload):
    call = session.world.call()
    call.host, call.session = "claude", session.id
    output = vardemem.Hook(call, vardemem.CLAUDE_EVENTS[event], payload, {}).run()
    return [output["hookSpecificOutput"]["additionalContext"]] if output else []


def hinted(world, prompt, files=()):
    """The line numbers of the entries that come in a new session, which reads the files and then gets the prompt."""
    session = Session(world, uuid.uuid4().hex)
    fire = fire_in_process if "--in-process" in sys.argv else Session.fire
    said = []
    for path in files[:3]:
        said += fire(session, "PostToolUse", tool_name="Read", tool_input={"file_path": str(world.folder / path)})
    said += fire(session, "UserPromptSubmit", prompt=prompt, cwd=str(world.folder))
    return {int(id, 16) for id in re.findall(r"(?m)^- (\w{12}) \(", "\n".join(said))}


def wrong_prompts(data, other_set):
    """Prompts that should get no hint, by kind."""

    def sample(pattern, key):
        texts = [row[key] for path in sorted(data.glob(pattern)) for row in read_lines(path)]
        return random.Random(1).sample(texts, 50)

    return {
        "idle": (data / "idle-prompts.txt").read_text().splitlines(),
        "unrelated": Path(__file__).with_name("unrelated-prompts.txt").read_text().splitlines(),
        "chat": sample("beam/*.entries.jsonl", "text"),
        "other project": sample(f"{other_set}/*.questions.jsonl", "question"),
    }


def measure(path, questions, size, wrong, results):
    """A smaller store is the newest entries, with the questions whose evidence it still has."""
    entries = list(enumerate(read_lines(path)))[-size:]
    with tempfile.TemporaryDirectory() as folder:
        world = World(Path(folder, "home"), Path(folder, "project")).make_repository()
        world.load({**entry, "id": f"{line:012x}"} for line, entry in entries)
        world.found("build the index")
        for case in read_lines(questions):
            if max(case["evidence"]) >= entries[0][0]:
                for column, files in zip(FOUND, ([], case.get("files", []))):
                    results[column].append(not hinted(world, case["question"], files).isdisjoint(case["evidence"]))
        for kind, prompts in wrong.items():
            results[kind] += [bool(hinted(world, prompt)) for prompt in prompts]


def report(name, size, stores, wrong):
    results = defaultdict(list)
    for path, questions in stores:
        measure(path, questions, size, wrong, results)
    figures = " | ".join(f"{100 * mean(results[column]):.1f}" for column in [*FOUND, *wrong])
    print(f"| {name}, {size:,} | {len(results[FOUND[0]])} | {figures} |", flush=True)


if __name__ == "__main__":
    data = Path(sys.argv[1])
    columns = [*FOUND, *wrong_prompts(data, "git")]
    print(f"| Store | Questions | {' | '.join(columns)} |\n" + "|---" * (len(columns) + 2) + "|")
    for size in SIZES:
        for name, other in (("git", "curl"), ("curl", "git")):
            paths = sorted(data.glob(f"{name}/*.entries.jsonl"))
            stores = [(path, path.with_name(path.name.replace("entries", "questions"))) for path in paths]
            report(name, size, stores, wrong_prompts(data, other))
    diary = [(ROOT / "examples/diary.jsonl", Path(__file__).with_name("reports.jsonl"))]
    report("diary", 150, diary, wrong_prompts(data, "git"))
