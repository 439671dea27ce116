"""Median milliseconds for a request to a running server, with @modelcontextprotocol/server-memory in the same run.

usage: python tests/bench/servers.py PEER [SHAPE ...]

PEER is node_modules/.bin/mcp-server-memory, after `npm install @modelcontextprotocol/server-memory`.
"""

import json
import random
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import stores

sys.path[:0] = [str(Path(__file__).resolve().parents[level]) for level in (1, 2)]
from clients import Http, Mcp  # noqa: E402
from support import World  # noqa: E402

RUNS, RANDOM = 21, random.Random(3)


def timed(action, before=tuple):
    times = []
    for _ in range(RUNS):
        before()
        start = time.perf_counter()
        action()
        times.append(time.perf_counter() - start)
    return f"{median(times) * 1000:.1f}"


def measure(add, search, others):
    """Each search is the first after a write."""
    search("warm")
    row = {"add": timed(add)}
    row.update(
        {f"recall {name}": timed(lambda query=query: search(query), add) for name, query in stores.QUERIES.items()}
    )
    return row | {name: timed(action, add) for name, action in others.items()}


def measure_vardemem(client):
    others = {name: lambda name=name: client.do(name) for name in ("hello", "pack", "due")}
    others["task add"] = lambda: client.do("task add", title=stores.sentence(RANDOM))
    return measure(
        lambda: client.do("add", text=stores.sentence(RANDOM)), lambda query: client.do("recall", query=query), others
    )


def measure_peer(world, program, diary):
    """The peer's graph holds an entity for each entry."""
    graph = world.home / "graph.jsonl"
    with graph.open("w") as file, diary.open() as lines:
        for at, line in enumerate(lines):
            print(
                json.dumps(
                    {
                        "type": "entity",
                        "name": f"e{at}",
                        "entityType": "note",
                        "observations": [json.loads(line)["text"]],
                    }
                ),
                file=file,
            )
    with Mcp(world.start(program=[program], env={"MEMORY_FILE_PATH": str(graph)})) as peer:
        peer.request(
            "initialize", protocolVersion="2025-06-18", capabilities={}, clientInfo={"name": "bench", "version": "1"}
        )

        def add():
            peer.do(
                "create_entities",
                entities=[
                    {"name": str(RANDOM.random()), "entityType": "note", "observations": [stores.sentence(RANDOM)]}
                ],
            )

        return measure(add, lambda query: peer.do("search_nodes", query=query), {})


if __name__ == "__main__":
    for shape in sys.argv[2:] or ["100k"]:
        with tempfile.TemporaryDirectory() as folder:
            world, diary = World(folder, folder).make_repository(), Path(folder, "diary.jsonl")
            stores.write_diary(diary, *stores.SHAPES[shape][:4])
            world.cli("import", diary)
            with Mcp(world.start("mcp")) as mcp, Http(world.start) as http:
                columns = [measure_vardemem(mcp), measure_vardemem(http), measure_peer(world, sys.argv[1], diary)]
        print(f"| {shape}, ms | MCP | HTTP | server-memory |\n|---|---|---|---|")
        for name in columns[0]:
            print(f"| {name} | " + " | ".join(column.get(name, "") for column in columns) + " |")
