"""Checks that need the linters: no function has too many branches, and mypy catches a record's misspelt key."""

import sys
import tempfile
from pathlib import Path

from mypy import api
from radon.complexity import cc_visit
from radon.visitors import Function

SOURCE = (Path(__file__).resolve().parent.parent / "vardemem.py").read_text("utf-8")
MOST_BRANCHES = 15
KEYS = ['rule["importance"]', 'task["priority"]', 'fact["date"]', 'line["version"]', 'message["subject"]']


def with_inner(functions):
    for function in functions:
        yield function
        yield from with_inner(function.closures)


def tangled_functions():
    for function in with_inner(block for block in cc_visit(SOURCE) if isinstance(block, Function)):
        if function.complexity > MOST_BRANCHES:
            yield f"{function.name} has {function.complexity} branches. Give its steps names of their own."


def unchecked_keys():
    """Misspell every use of each key, and expect an error on each of those lines."""
    source, lines = SOURCE, set()
    for key in KEYS:
        key = key if key in SOURCE else key.replace('"', "'")  # inside an f-string
        uses = {number for number, line in enumerate(SOURCE.split("\n"), 1) if key in line}
        if not uses:
            yield f"{key} is not in the source. List another key."
        lines |= uses
        source = source.replace(key, f"{key[:-2]}_x{key[-2:]}")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "misspelt.py")
        path.write_text(source, "utf-8")
        report = api.run(["--strict", "--cache-dir", folder, str(path)])[0]
    for number in sorted(lines):
        if f"misspelt.py:{number}: error" not in report:
            yield f"mypy accepts a misspelt key in line {number}. Give the record its type."


if __name__ == "__main__":
    sys.exit("\n".join([*tangled_functions(), *unchecked_keys()]) or 0)
