"""Evidence recall@10 through the real command, with bm25s beside it.

usage: python tests/bench/recall.py DATA [--in-process]

DATA holds a folder for each set, and in it N.entries.jsonl and N.questions.jsonl for each store.
"""

import json
import sys
import tempfile
from pathlib import Path
from statistics import mean

import bm25s
import Stemmer

sys.path[:0] = [str(Path(__file__).resolve().parents[level]) for level in (1, 2)]
from support import World  # noqa: E402

COLUMNS = ("vardemem", "with files", "bm25s")


def read_lines(path):
    return [json.loads(line) for line in path.open(encoding="utf-8")]


def vardemem_top_ten(world, question, files, in_process):
    if in_process:
        found = world.do("recall", query=question, files=files)
    else:
        found = json.loads(world.cli("recall", "--json", *(f"--files={path}" for path in files), "--", question).stdout)
    return [int(fact["id"], 16) for fact in found["facts"]]


def bm25s_top_ten(entries, questions):
    options = {"stopwords": "en_plus", "stemmer": Stemmer.Stemmer("english"), "show_progress": False}
    model = bm25s.BM25()
    model.index(bm25s.tokenize([entry["text"] for entry in entries], **options), show_progress=False)
    return model.retrieve(bm25s.tokenize(questions, **options), k=10, show_progress=False)[0].tolist()


def top_tens(entries, cases, in_process):
    """For each column, the first ten results of each question."""
    tops = {"bm25s": bm25s_top_ten(entries, [case["question"] for case in cases])}
    with tempfile.TemporaryDirectory() as folder:
        world = World(folder, folder)
        world.load({**entry, "id": f"{line:012x}"} for line, entry in enumerate(entries))
        tops["vardemem"] = [vardemem_top_ten(world, case["question"], [], in_process) for case in cases]
        if "files" in cases[0]:
            tops["with files"] = [
                vardemem_top_ten(world, case["question"], case["files"], in_process) for case in cases
            ]
    return tops


def measure(folder, in_process):
    shares = {column: [] for column in COLUMNS}
    by_store = []
    for path in sorted(folder.glob("*.entries.jsonl")):
        cases = read_lines(path.with_name(path.name.replace("entries", "questions")))
        evidence = [set(case["evidence"]) for case in cases]
        for column, tops in top_tens(read_lines(path), cases, in_process).items():
            shares[column] += [len(wanted.intersection(top)) / len(wanted) for wanted, top in zip(evidence, tops)]
        by_store.append(100 * mean(shares["vardemem"][-len(cases) :]))
    figures = [f"{100 * mean(values):.1f}" if values else "" for values in shares.values()]
    return [folder.name, str(len(shares["bm25s"])), *figures, f"{min(by_store):.0f} to {max(by_store):.0f}"]


if __name__ == "__main__":
    print(f"| Set | Questions | {' | '.join(COLUMNS)} | vardemem, by store |\n|---|---|---|---|---|---|")
    for folder in sorted(path for path in Path(sys.argv[1]).iterdir() if path.is_dir()):
        print(f"| {' | '.join(measure(folder, '--in-process' in sys.argv))} |", flush=True)
