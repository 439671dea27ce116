"""The MCP server, as the official SDK sees it."""

import asyncio
import sys

import pytest
from support import PROGRAM


@pytest.mark.skipif(sys.version_info < (3, 10), reason="the MCP SDK needs Python 3.10")
@pytest.mark.parametrize("mode", ["legacy", "2026-07-28"])
def test_the_official_sdk_runs_the_whole_loop(world, mode):
    from mcp import Client, StdioServerParameters

    async def loop():
        server = StdioServerParameters(command=PROGRAM[0], args=[*PROGRAM[1:], "mcp"], env=world.env, cwd=world.folder)
        async with Client(server, mode=mode) as client:
            assert {"hello", "add", "recall", "task"} <= {tool.name for tool in (await client.list_tools()).tools}
            await client.call_tool("add", {"text": "Found the walrus"})
            due = (await client.call_tool("due", {})).structured_content["due"][0]
            await client.call_tool("roll", {**due, "text": "Early days"})
            found = await client.call_tool("recall", {"query": "walrus"})
            return found.content[0].text, (await client.call_tool("hello", {})).content[0].text

    world.diary(100)
    found, page = asyncio.run(loop())
    assert "Found the walrus" in found
    assert "Found the walrus" in page
    assert "| Early days" in page
