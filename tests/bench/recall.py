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


def read_lines(path):
    return [json.loads(line) for line in path.open(encoding="utf-8")]


def vardemem_top_ten(entries, questions, in_process):
    with tempfile.TemporaryDirectory() as folder:
        world = World(folder, folder)
        world.load({**entry, "id": f"{line:012x}"} for line, entry in enumerate(entries))
        for question in questions:
            found = world.do("recall", query=question) if in_process else world.json("recall", question)
            yield [int(fact["id"], 16) for fact in found["facts"]]


def bm25s_top_ten(entries, questions):
    options = {"stopwords": "en_plus", "stemmer": Stemmer.Stemmer("english"), "show_progress": False}
    model = bm25s.BM25()
    model.index(bm25s.tokenize([entry["text"] for entry in entries], **options), show_progress=False)
    return model.retrieve(bm25s.tokenize(questions, **options), k=10, show_progress=False)[0].tolist()


def measure(folder, in_process):
    shares = {"vardemem": [], "bm25s": []}
    for path in sorted(folder.glob("*.entries.jsonl")):
        entries, cases = read_lines(path), read_lines(path.with_name(path.name.replace("entries", "questions")))
        questions = [case["question"] for case in cases]
        results = vardemem_top_ten(entries, questions, in_process), bm25s_top_ten(entries, questions)
        for name, tops in zip(shares, results):
            shares[name] += [
                len(set(top) & set(case["evidence"])) / len(set(case["evidence"])) for top, case in zip(tops, cases)
            ]
    return len(shares["bm25s"]), *(round(100 * mean(values), 1) for values in shares.values())


if __name__ == "__main__":
    print("| Set | Questions | vardemem | bm25s |\n|---|---|---|---|")
    for folder in sorted(path for path in Path(sys.argv[1]).iterdir() if path.is_dir()):
        print("| {} | {} | {} | {} |".format(folder.name, *measure(folder, "--in-process" in sys.argv)))
