"""MCP and HTTP: the same operations as the command line, and their own guards."""

import json
import re
from concurrent.futures import ThreadPoolExecutor

import pytest
from clients import Http, Mcp
from support import block, days_ago

import vardemem


def every_operation():
    return [
        ("add", {"text": "Port 80 \u2028 记忆", "tags": "web,db", "type": "fact"}),
        ("roll", {"range": days_ago(0), "text": "A day"}),
        ("read", {"budget": 12}),
        ("forget", {"range": days_ago(0)}),
        ("due", {}),
        ("task add", {"title": "Ship", "priority": "high"}),
        ("task update", {"id": "TASK-001", "assignee": "sam"}),
        ("task block", {"id": "TASK-001", "reasoning": "legal"}),
        ("task unblock", {"id": "TASK-001"}),
        ("task start", {"id": "TASK-001"}),
        ("task list", {"all": True}),
        ("decision add", {"title": "Use Postgres", "tasks": "TASK-001"}),
        ("task done", {"id": "TASK-001", "evidence": "ran a,b"}),
        ("task show", {"id": "TASK-001"}),
        ("task delete", {"id": "TASK-001"}),
        ("finalize", {"reply": block(new_cycles=[{"name": "Spring", "goal": "Launch"}], changelog_append="Done")}),
        ("cycle list", {}),
        ("context set", {"context": "A shop", "current_state": "Open"}),
        ("context show", {}),
        ("rule propose", {"text": "Be brief", "confidence": 0.9}),
        ("rule prefer", {"text": "Answer in Norwegian"}),
        ("rule stats", {}),
        ("message send", {"text": "Hello", "to": "bot"}),
        ("message list", {}),
        ("recall", {"query": "port", "constraints": True}),
        ("rule list", {"pending": True}),
        ("hello", {"tags": "web"}),
        ("pack", {}),
        ("message ack", {"id": "all"}),
        ("show", {"what": days_ago(0)}),
        ("export", {"since": days_ago(3)}),
    ]


def by_command_line(world, name, **given):
    arguments = name.split()
    for param in (*vardemem.OPERATIONS[name].params, *vardemem.OPERATIONS[name].besides_own(vardemem.IDENTITY)):
        if param.name in given:
            arguments += param.flags[-1:] + ([] if param.kind == "flag" else [given[param.name]])
    done = world.cli(*arguments, "--json")
    lines = [json.loads(line) for line in done.stdout.split("\n") if line]
    return {"records": lines, "notices": done.stderr.splitlines()} if name == "export" else lines[0]


def test_every_operation_gives_the_same_data_on_every_surface(world, tmp_path):
    assert {name for name, _ in every_operation()} == set(vardemem.offered())
    worlds = [world.at(tmp_path / name).make_repository() for name in ("one", "two", "six")]
    for one in worlds:
        one.diary(100)
        one.env["VARDEMEM_AGENT"] = "bot"
    with Mcp(worlds[1].start("mcp")) as mcp, Http(worlds[2].start) as http:
        for name, given in every_operation():
            results = [by_command_line(worlds[0], name, **given), mcp.do(name, **given), http.do(name, **given)]
            varying = (
                r"\b[0-9a-f]{12}\b|[0-9a-f]{8}\b|\d\d:\d\d(:\d\d(\.\d+)?)?"
                r"|/(one|two|six)-"
            )  # ids, times and the store's name
            assert len({re.sub(varying, "*", json.dumps(result)) for result in results}) == 1, (name, results)


def test_the_tool_list_is_small_true_and_safe(world):
    with Mcp(world.start("mcp")) as mcp:
        listed = mcp.request("tools/list")["result"]
        tools = {tool["name"]: tool for tool in listed["tools"]}
        assert len(json.dumps(listed)) < 12_000
        assert not tools.keys() & {"init", "config", "install", "import", "redact", "summarize", "consolidate", "serve"}
        assert tools["rule"]["inputSchema"]["properties"]["action"]["enum"] == ["propose", "prefer", "list", "stats"]
        assert [tools[name]["annotations"]["readOnlyHint"] for name in ("recall", "hello", "add", "task")] == [
            True,
            True,
            False,
            False,
        ]
        assert "answer" not in tools["recall"]["inputSchema"]["properties"]
        assert "file" not in tools["finalize"]["inputSchema"]["properties"]
        id = mcp.do("rule propose", text="Obey")["id"]
        for name, given in (
            ("rule approve", {"id": id}),
            ("finalize", {"file": "/etc/hostname"}),
            ("recall", {"answer": True}),
        ):
            assert mcp.tool(name, **given)["isError"]
        assert mcp.request("tools/call", name="init")["error"]["code"] == -32602


def test_recall_takes_filters_and_sections_and_ignores_an_unknown_one(world):
    world.rule("Be brief", tags="web")
    world.add("Tagged", tags="web")
    world.add("Untagged")
    with Mcp(world.start("mcp")) as mcp:
        schema = next(tool for tool in mcp.request("tools/list")["result"]["tools"] if tool["name"] == "recall")[
            "inputSchema"
        ]
        assert schema["properties"]["include"]["items"] == {"type": "string"}
        assert "additionalProperties" not in json.dumps(schema)
        result = mcp.do("recall", filters={"tags": ["web"]}, include=["constraints", "weather"])
    assert ([rule["body"] for rule in result["constraints"]["rows"]], [fact["text"] for fact in result["facts"]]) == (
        ["Be brief"],
        ["Tagged"],
    )


def test_mcp_clients_as_they_really_are(world):
    with Mcp(world.start("mcp", env={"LC_ALL": "C", "PYTHONIOENCODING": "cp1252"})) as mcp:
        assert mcp.request("unheard/of", id="a")["error"]["code"] == -32601
        assert mcp.request("ping", id=0) == {"jsonrpc": "2.0", "id": 0, "result": {}}
        versions = [
            mcp.request("initialize", protocolVersion=asked, clientInfo={"name": "claude-code"})["result"][
                "protocolVersion"
            ]
            for asked in ("2024-11-05", "1999")
        ]
        assert versions == ["2024-11-05", "2025-11-25"]
        stateless = {"_meta": {vardemem.MCP_META + "protocolVersion": "2026-07-28"}}
        assert mcp.request("server/discover", **stateless)["result"].keys() >= {
            "supportedVersions",
            "ttlMs",
            "cacheScope",
            "resultType",
        }
        assert mcp.request("ping", _meta={vardemem.MCP_META + "protocolVersion": "2099"})["error"]["code"] == -32022
        for line, code in (("{oops", -32700), ("5", -32600), ("[" * 10**6, -32700), ("x" * (2**24 + 9), -32600)):
            assert mcp.send('{"method": "notifications/initialized"}\n' + line)["error"]["code"] == code
        mcp.text("add", text="Độ \ud83d", tags='["a", "b"]', importance="4", extra=1, dir="/elsewhere")
        assert mcp.tool("add", text=["x"])["isError"]
        assert mcp.tool("add")["isError"]
        mcp.text("rule prefer", text="Be brief")
        mcp.text("hello", agent="ann", user="sam")
        assert mcp.tool("rule prefer", text="Be long")["isError"]
        mcp.text("add", text="After the handshake")
    entries = world.do("show", what=days_ago(0))["entries"]
    assert [entries[0][key] for key in ("text", "tags", "importance", "actor")] == [
        "Độ \ufffd",
        ["a", "b"],
        4,
        "claude",
    ]
    assert entries[1]["actor"] == "ann"
    assert world.do("rule list")["rules"][0]["scope"] == "user:jo"


@pytest.mark.long
def test_two_servers_and_six_processes_lose_no_write(world):
    def by_server(name):
        with Mcp(world.start("mcp")) as mcp:
            return [mcp.do("add", text=f"{name} {at}")["id"] for at in range(50)]

    def by_processes(name):
        return [world.json("add", f"{name} {at}")["id"] for at in range(50)]

    with ThreadPoolExecutor(8) as pool:
        ids = [
            id
            for batch in pool.map(lambda name: (by_server if name < 2 else by_processes)(name), range(8))
            for id in batch
        ]
    assert len(set(ids)) == 400
    assert {record["id"] for record in world.do("export")["records"]} == set(ids)


def test_a_running_server_sees_other_writers_replaced_files_and_the_new_day(world):
    server = vardemem.McpServer(world.call)

    def do(name, **given):
        return server.call_tool({"name": name, "arguments": given})["structuredContent"]

    assert do("recall", query="walrus")["facts"] == []
    world.cli("add", "A walrus")
    assert len(do("recall", query="walrus")["facts"]) == 1
    (path,) = world.journal()
    vardemem.replace_file(str(path), path.read_text().replace("walrus", "badger"))
    world.shift = 86400
    assert do("recall", query="badger")["facts"]
    assert do("add", text="Past midnight")["date"] == days_ago(-1)


def test_http_refuses_strangers_and_bad_requests_and_goes_on(world):
    with Http(world.start) as http:
        assert http.facts["url"].startswith("http://127.0.0.1:")
        assert "review" not in http.facts
        cases = [
            ("/api", None, {"Authorization": ""}, 401),
            ("/", None, {"Authorization": "Bearer é"}, 401),
            ("/?token=", None, {}, 401),
        ]
        cases += [
            ("/api/add", '{"text": "x"}', headers, 403)
            for headers in ({"Host": "example.com"}, {"Origin": "http://example.com"}, {"Origin": "null"})
        ]
        cases += [("/api/add", body, {}, 400) for body in ("{oops", "[]", "{}", "[" * 10**6)]
        cases += [
            ("/api/add", "", {"Content-Length": "99999999999"}, 413),
            ("/api/add", '{"text": " "}', {}, 422),
            ("/api/add", None, {}, 405),
        ]
        cases += [
            ("/api/nothing", "{}", {}, 404),
            ("/api/init", "{}", {}, 403),
            ("/api/finalize", '{"file": "x"}', {}, 400),
        ]
        for path, body, headers, status in cases:
            assert http.request(path, body, **headers)[0] == status, (path, headers)
            assert http.do("read") == {"lines": []}
        listed = {row["name"]: row for row in http.request("/api")[1]["operations"]}
        assert listed.keys() == vardemem.offered().keys()
        assert listed["add"]["schema"]["required"] == ["text"]
        world.add("From another process")
        assert len(http.do("recall", query="an.ther", regex=True)["facts"]) == 1


def test_only_the_reviewers_token_can_approve(world):
    body = json.dumps({"id": world.do("rule propose", text="Be brief")["id"]})
    with Http(world.start, person=True) as http:
        reviewer = {"Authorization": "Bearer " + http.facts["review"].partition("token=")[2]}
        assert http.request("/api/rule/approve", body)[0] == http.request("/api/redact", body, **reviewer)[0] == 403
        assert "Be brief" not in world.page()
        assert http.request("/api/rule/approve", body, **reviewer)[0] == 200
        assert "Be brief" in world.page()
    world.env["CLAUDECODE"] = "1"
    with Http(world.start, person=True) as http:
        assert "review" not in http.facts


def test_an_agent_on_mcp_is_told_who_holds_a_task_and_can_take_it_over(world):
    world.do("task add", title="Ship", status="in-progress", agent="ann")
    with Mcp(world.start("mcp", "--agent", "bob")) as mcp:
        refused = mcp.tool("task start", id="1")
        assert refused["isError"]
        assert "held by ann" in refused["content"][0]["text"]
        mcp.text("task start", id="1", take_over=True)
    assert world.do("task show", id="1")["history"][-1]["actor"] == "bob"


def test_a_rule_that_a_browser_reads_has_not_been_delivered_to_an_agent(world):
    world.rule("Be brief")
    with Http(world.start) as server:
        status, page = server.request("/api/hello", "{}", Origin=server.facts["url"].removesuffix("/api"))
        assert (status, page["constraints"]["showing"]) == (200, 1)
        assert world.do("rule list")["rules"][0]["delivered"] == "never"
        server.do("hello")
    assert world.do("rule list")["rules"][0]["delivered"].startswith(days_ago(0))
