"""Small clients for vardemem's two servers."""

import http.client
import json
import os
import pty
from urllib.parse import urlsplit


class Mcp:
    def __init__(self, process):
        self.process = process

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.process.communicate()

    def send(self, line):
        self.process.stdin.write(line.encode() + b"\n")
        self.process.stdin.flush()
        return json.loads(self.process.stdout.readline())

    def request(self, method, id=1, **params):
        return self.send(json.dumps({"jsonrpc": "2.0", "id": id, "method": method, "params": params}))

    def tool(self, operation, /, **arguments):
        name, _, action = operation.partition(" ")
        return self.request(
            "tools/call", name=name, arguments={**arguments, "action": action} if action else arguments
        )["result"]

    def text(self, operation, /, **arguments):
        result = self.tool(operation, **arguments)
        assert not result.get("isError"), result
        return result["content"][0]["text"]

    def do(self, operation, /, **arguments):
        result = self.tool(operation, **arguments)
        assert not result.get("isError"), result
        return result["structuredContent"]


class Http:
    """Starts `serve` through `start`, in a terminal if it is to be a person's."""

    def __init__(self, start, person=False):
        reading, writing = pty.openpty() if person else os.pipe()
        self.process = start("serve", "--json", stdout=writing, **({"stdin": writing} if person else {}))
        os.close(writing)
        self.output = os.fdopen(reading)
        self.facts = json.loads(self.output.readline())
        self.connection = http.client.HTTPConnection(urlsplit(self.facts["url"]).netloc, timeout=60)

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.connection.close()
        self.process.terminate()
        self.process.communicate()
        self.output.close()

    def request(self, path, body=None, **headers):
        headers = {"Authorization": "Bearer " + self.facts["token"], **headers}
        self.connection.request(
            "GET" if body is None else "POST", path, body, {name: value for name, value in headers.items() if value}
        )
        response = self.connection.getresponse()
        return response.status, json.loads(response.read())

    def do(self, operation, /, **arguments):
        status, data = self.request("/api/" + operation.replace(" ", "/"), json.dumps(arguments))
        assert status == 200, data
        return data
