"""A stand-in for Claude Code."""

import datetime
import json
import os
import shlex
from concurrent.futures import ThreadPoolExecutor

import in_process
from support import SCRIPT


class Session:
    """Keeps a transcript, and runs the installed hooks. `told_user` is what the last event showed the user."""

    def __init__(self, world, id="one", attended=True):
        self.world, self.id, self.transcript = world, id, world.home / f"{id}.jsonl"
        if not (world.folder / ".claude").exists():
            world.do("install")
        self.env = {"CLAUDE_CODE_SESSION_ATTENDED": str(int(attended)), "CLAUDE_PROJECT_DIR": str(world.folder)}
        self.env.update(CLAUDE_CODE_SESSION_ID=id, CLAUDE_ENV_FILE=str(world.home / f"{id}.env"))
        self.pid = "$PPID"

    def run_hooks(self, commands, payload):
        launcher = shlex.split(commands[0])[0]
        if in_process.is_possible() and os.path.realpath(launcher + ".py") == str(SCRIPT):  # and not a copy of it
            commands = [command.replace("$PPID", str(os.getpid())) for command in commands]
            argvs = [shlex.split(command.partition(" 2>/dev/null")[0]) for command in commands]
            env = {**self.world.env, **self.env}
            return [in_process.run(argv, self.world.folder, env, payload.encode()) for argv in argvs]
        with ThreadPoolExecutor(8) as pool:
            return list(pool.map(lambda command: self.world.shell(command, payload, self.env), commands))

    def fire(self, event, **payload):
        hooks = json.loads((self.world.folder / ".claude/settings.local.json").read_text())["hooks"][event][-1]["hooks"]
        text = json.dumps({"session_id": self.id, "transcript_path": str(self.transcript), "cwd": "/", **payload})
        results = self.run_hooks([hook["command"].replace("$PPID", self.pid) for hook in hooks], text)
        assert {done.returncode for done in results} == {0}
        outputs = [json.loads(done.stdout) for done in results if done.stdout]
        self.told_user = "\n".join(output["systemMessage"] for output in outputs if "systemMessage" in output)
        return [
            output["hookSpecificOutput"]["additionalContext"] for output in outputs if "hookSpecificOutput" in output
        ]

    def start(self, source="startup"):
        self.page = "\n".join(self.fire("SessionStart", source=source))
        return self

    def stop(self, **payload):
        return "".join(self.fire("Stop", **payload))

    def row(self, kind, *content, **extra):
        now = datetime.datetime.now(datetime.timezone.utc).isoformat()
        with self.transcript.open("a") as file:
            print(
                json.dumps({"type": kind, "timestamp": now, "message": {"id": f"m{now}", "content": content}, **extra}),
                file=file,
            )

    def say(self, text):
        self.row("assistant", {"type": "text", "text": text})

    def use(self, name, failed=False, **given):
        id = f"t{self.transcript.exists() and self.transcript.stat().st_size}"
        self.row("assistant", {"type": "tool_use", "id": id, "name": name, "input": given})
        self.row("user", {"type": "tool_result", "tool_use_id": id, "is_error": failed, "content": "ok"})

    def edit(self, name="a.py"):
        self.use("Edit", file_path=str(self.world.folder / name))

    def shell(self, command):
        self.use("Bash", command=command)
        done = self.world.shell(f'. "$CLAUDE_ENV_FILE"; {command}', env=self.env)
        assert done.returncode == 0, done.stderr

    def prompt(self, text, **payload):
        """This and the next two return what the hooks add to the context."""
        return "".join(self.fire("UserPromptSubmit", prompt=text, cwd=str(self.world.folder), **payload))

    def read(self, name, **payload):
        given = {"file_path": str(self.world.folder / name)}
        return "".join(self.fire("PostToolUse", tool_name="Read", tool_input=given, **payload))

    def ran(self, command, error="", **payload):
        event = "PostToolUseFailure" if error else "PostToolUse"
        payload.update(tool_name="Bash", tool_input={"command": command}, cwd=str(self.world.folder))
        return "".join(self.fire(event, **payload, **({"error": f"Exit code 1\n{error}"} if error else {})))
