"""The real hosts, as private copies from npm, each run with a cleared environment against a scripted model."""

import json
import os
import shutil
import subprocess
import tempfile
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from support import ROOT

import vardemem

BIN = Path(os.environ.get("VARDEMEM_TEST_HOSTS", ROOT / ".venv/hosts"), "node_modules/.bin")


def need(found, what):
    """Skip a test whose program is missing, except in CI, which installs them all."""
    if not found:
        (pytest.fail if os.environ.get("VARDEMEM_TEST_ALL") else pytest.skip)(f"needs {what}")


def put(path, value):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(value if isinstance(value, str) else json.dumps(value))


def tool(name, /, **arguments):
    return {"name": name, "input": arguments}


def anthropic_events(parts, number):
    usage = {"input_tokens": 10, "output_tokens": 1}
    yield {
        "type": "message_start",
        "message": {
            "id": f"msg_{number}",
            "type": "message",
            "role": "assistant",
            "model": "scripted",
            "content": [],
            "usage": usage,
        },
    }
    for at, part in enumerate(parts):
        if isinstance(part, str):
            opening, delta = {"type": "text", "text": ""}, {"type": "text_delta", "text": part}
        else:
            opening = {"type": "tool_use", "id": f"toolu_{number}_{at}", "name": part["name"], "input": {}}
            delta = {"type": "input_json_delta", "partial_json": json.dumps(part["input"])}
        yield {"type": "content_block_start", "index": at, "content_block": opening}
        yield {"type": "content_block_delta", "index": at, "delta": delta}
        yield {"type": "content_block_stop", "index": at}
    reason = "end_turn" if isinstance(parts[-1], str) else "tool_use"
    yield {"type": "message_delta", "delta": {"stop_reason": reason}, "usage": usage}
    yield {"type": "message_stop"}


def openai_events(parts, number):
    yield {"type": "response.created", "response": {"id": f"resp_{number}"}}
    for at, part in enumerate(parts):
        if isinstance(part, str):
            item = {
                "type": "message",
                "role": "assistant",
                "id": f"msg_{number}_{at}",
                "content": [{"type": "output_text", "text": part}],
            }
        else:
            namespace, _, name = part["name"].rpartition(".")
            item = {
                "type": "function_call",
                "call_id": f"call_{number}_{at}",
                "name": name,
                "arguments": json.dumps(part["input"]),
            }
            item.update(vardemem.non_empty(namespace=namespace))
        yield {"type": "response.output_item.done", "item": item}
    yield {"type": "response.completed", "response": {"id": f"resp_{number}"}}


def gemini_events(parts, number):
    parts = [
        {"text": part} if isinstance(part, str) else {"functionCall": {"name": part["name"], "args": part["input"]}}
        for part in parts
    ]
    yield {"candidates": [{"content": {"role": "model", "parts": parts}, "finishReason": "STOP"}]}


def chat_events(parts, number):
    """Chat completions, which Copilot uses."""
    head = {"id": f"chat_{number}", "object": "chat.completion.chunk", "created": 1, "model": "scripted"}
    delta = {"role": "assistant", "content": "".join(part for part in parts if isinstance(part, str))}
    for at, part in enumerate(part for part in parts if not isinstance(part, str)):
        function = {"name": part["name"], "arguments": json.dumps(part["input"])}
        call = {"index": at, "id": f"call_{number}_{at}", "type": "function", "function": function}
        delta.setdefault("tool_calls", []).append(call)
    reason = "tool_calls" if "tool_calls" in delta else "stop"
    usage = {"prompt_tokens": 10, "completion_tokens": 1, "total_tokens": 11}
    yield {**head, "choices": [{"index": 0, "delta": delta}]}
    yield {**head, "choices": [{"index": 0, "delta": {}, "finish_reason": reason}], "usage": usage}


class Model(ThreadingHTTPServer):
    """Answers each request with the next of `script`: a text, a list of texts and tool calls, or a function of the
    request. It is also the hosts' proxy, and refuses to be one, so nothing leaves the machine."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), ModelHandler)
        self.script, self.requests, self.default = [], [], "ok"
        self.url = f"http://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, daemon=True).start()


class ModelHandler(BaseHTTPRequestHandler):
    def do_POST(self):
        body, model = json.loads(self.rfile.read(int(self.headers["Content-Length"]))), self.server
        formats = {
            "/v1/messages": anthropic_events,
            "/v1/responses": openai_events,
            ":streamGenerateContent": gemini_events,
            "/chat/completions": chat_events,
        }
        events = next(
            (events for ending, events in formats.items() if self.path.partition("?")[0].endswith(ending)), None
        )
        content = json.dumps({"input_tokens": 10, "totalTokens": 10})
        if events:
            text = "\n".join(vardemem.strings_in(body))
            model.requests.append(text)
            reply = model.script.pop(0) if model.script and body.get("tools") else model.default
            parts = vardemem.as_list(reply(text) if callable(reply) else reply)
            content = "".join(
                f"event: {event['type']}\ndata: {json.dumps(event)}\n\n"
                if "type" in event
                else f"data: {json.dumps(event)}\n\n"
                for event in events(parts, os.urandom(4).hex())
            )
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream" if events else "application/json")
        self.end_headers()
        self.wfile.write(content.encode())

    def log_message(self, *arguments):
        pass


class Host:
    def __init__(self, name, world, model):
        need(
            shutil.which("node") and (BIN / name).exists(), f"Node, and {name} from npm, which tests/run --all installs"
        )
        self.name, self.world, self.model = name, world, model
        self.temporary = tempfile.TemporaryDirectory()  # short enough for the sockets of a sandbox, unlike tmp_path
        path = f"{Path(shutil.which('node')).parent}:/usr/bin:/bin"
        self.env = {"PATH": path, "HOME": str(world.home), "TMPDIR": self.temporary.name, "TZ": "UTC"}
        self.env.update(LANG="C.UTF-8", SHELL="/bin/bash", HTTPS_PROXY=model.url, NO_PROXY="127.0.0.1")
        self.env.update(
            ANTHROPIC_API_KEY="dummy",
            ANTHROPIC_BASE_URL=model.url,
            GEMINI_API_KEY="dummy",
            GOOGLE_GEMINI_BASE_URL=model.url,
        )
        quiet = (
            "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC",
            "DISABLE_TELEMETRY",
            "DISABLE_ERROR_REPORTING",
            "DISABLE_AUTOUPDATER",
        )
        self.env.update(dict.fromkeys(quiet, "1"))

    def run(self, *arguments, script=(), folder=None):
        self.model.script, self.model.requests = list(script), []
        options = {
            "cwd": folder or self.world.folder,
            "env": self.env,
            "capture_output": True,
            "text": True,
            "timeout": 180,
        }
        done = subprocess.run([BIN / self.name, *arguments], stdin=subprocess.DEVNULL, **options)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    @property
    def heard(self):
        """All the text of the model's last request."""
        return self.model.requests[-1]


class Claude(Host):
    def __init__(self, world, model):
        super().__init__("claude", world, model)

    def ask(self, *flags, prompt="hi", **options):
        return json.loads(self.run("-p", prompt, "--output-format", "json", *flags, **options))


class Codex(Host):
    """It trusts the project."""

    def __init__(self, world, model):
        super().__init__("codex", world, model)
        self.config = world.home / ".codex/config.toml"
        put(
            self.config,
            'model = "scripted"\nmodel_provider = "mock"\n'
            f'[model_providers.mock]\nname = "mock"\nbase_url = "{model.url}/v1"\nwire_api = "responses"\n'
            f'[projects."{world.folder}"]\ntrust_level = "trusted"\n',
        )

    def approve_hooks(self, folder=None):
        """What /hooks does: record each hook's hash, which the app server reports."""
        folder = folder or self.world.folder
        requests = [
            ("initialize", {"clientInfo": {"name": "test", "version": "1"}}),
            ("hooks/list", {"cwds": [str(folder)]}),
        ]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with subprocess.Popen([BIN / "codex", "app-server"], cwd=folder, env=self.env, **pipes) as server:
            for id, (method, params) in enumerate(requests):
                print(json.dumps({"id": id, "method": method, "params": params}), file=server.stdin, flush=True)
                answer = next(message for message in map(json.loads, server.stdout) if message.get("id") == id)
        hooks = answer["result"]["data"][0]["hooks"]
        assert len(hooks) == len(vardemem.COMMON_EVENTS)
        with self.config.open("a") as file:
            for hook in hooks:
                file.write(f'\n[hooks.state."{hook["key"]}"]\ntrusted_hash = "{hook["currentHash"]}"\n')


class Gemini(Host):
    """It trusts the project, and keeps its own files in `home`/.gemini."""

    def __init__(self, world, model, home=None):
        super().__init__("gemini", world, model)
        if home:
            self.env["GEMINI_CLI_HOME"] = str(home)
        folder = (home or world.home) / ".gemini"
        login = {"auth": {"selectedType": "gemini-api-key"}}
        put(folder / "settings.json", {"security": login, "privacy": {"usageStatisticsEnabled": False}})
        put(folder / "trustedFolders.json", {str(world.folder): "TRUST_FOLDER"})

    def ask(self, prompt="hi", **options):
        return self.run("-m", "gemini-2.5-flash", "--yolo", "-o", "json", "-p", prompt, **options)


class Copilot(Host):
    """It trusts the project."""

    def __init__(self, world, model):
        super().__init__("copilot", world, model)
        self.env.update(COPILOT_PROVIDER_BASE_URL=model.url + "/v1", COPILOT_MODEL="scripted", COPILOT_OFFLINE="true")
        put(world.home / ".copilot/config.json", {"trustedFolders": [str(world.folder)]})

    def ask(self, prompt="hi", **options):
        return self.run("-p", prompt, "--allow-all-tools", **options)
