"""How long `finalize` takes, as a whole process, over each reply in huge_replies.py.

usage: python tests/bench/replies.py
"""

import sys
import tempfile
import time
from pathlib import Path

sys.path[:0] = [str(Path(__file__).resolve().parents[level]) for level in (1, 2)]
from huge_replies import HUGE_REPLIES  # noqa: E402
from support import World  # noqa: E402

with tempfile.TemporaryDirectory() as folder:
    world = World(folder, folder)
    world.cli("add", "A first entry")
    for name, make in HUGE_REPLIES.items():
        reply, start = make().encode(), time.perf_counter()
        process = world.start("finalize")
        process.communicate(reply)
        print(f"{time.perf_counter() - start:5.2f} s  exit {process.returncode}  {name}", flush=True)
