"""A simulated year through the hooks: two agents, updates, corrections, rules, skipped summaries and killed sessions.

Run with -s to read the pages of one week, one month and one year, and what the memory costs a session.
"""

import datetime
import json
import random
import re
import subprocess
from statistics import mean

import pytest
from support import ROOT, block

import vardemem

WORK = [json.loads(line)["text"] for line in (ROOT / "examples/diary.jsonl").read_text().splitlines()]


class Agent:
    def __init__(self, world, host, id, pid):
        self.world, self.host, self.id, self.pid = world, host, id, pid
        self.bytes = self.turns = 0  # that the memory costs it
        self.transcript = world.home / "transcripts" / id
        self.transcript.parent.mkdir(exist_ok=True)

    def call(self):
        self.world.shift += 60
        call = self.world.call()
        call.host, call.session, call.environ = self.host, self.id, {"CLAUDE_CODE_SESSION_ATTENDED": "1"}
        return call

    def do(self, operation, /, **given):
        return vardemem.OPERATIONS[operation].run(self.call(), given)

    def hook(self, event, part=1):
        options = {"part": f"{part}/3", "pid": str(self.pid)}
        output = vardemem.Hook(self.call(), event, {"transcript_path": str(self.transcript)}, options).run()
        text = output.get("hookSpecificOutput", {}).get("additionalContext", "") or output.get("reason", "")
        self.bytes += len(text.encode())
        return text

    def start(self):
        page = self.hook("start")
        count = int(re.search(r"part 1 of (\d)", page)[1])
        return "\n".join([page, *(self.hook("start", part) for part in range(2, count + 1))])

    def act(self, part):
        moment = datetime.datetime.fromtimestamp(self.call().clock() / 10**6, datetime.timezone.utc)
        row = {"type": "assistant", "message": {"id": moment.isoformat(), "content": [part]}}
        if self.host == "codex":
            call = {"type": "custom_tool_call", "name": part.get("name"), "arguments": json.dumps(part.get("input"))}
            row = {
                "type": "response_item",
                "payload": call if "name" in part else {"role": "assistant", "content": [part]},
            }
        row["timestamp"] = moment.isoformat()
        with self.transcript.open("a") as file:
            print(json.dumps(row), file=file)

    def work(self, generator, text):
        """Edit a file, then record it in one of the ways that agents do, or fail to."""
        self.act({"type": "tool_use", "name": "Edit", "input": {"file_path": f"src/{text.split()[1]}.py"}})
        way, tasks = generator.random(), self.do("task list")["tasks"]
        if way < 0.25:
            finished = [{"id": task["id"], "status": "done", "evidence": "pytest"} for task in tasks[5:6]]
            update = {
                "changelog_append": text,
                "current_state": f"Last: {text.splitlines()[0]}",
                "new_tasks": [generator.choice(WORK)[:60]],
            }
            self.act({"type": "text", "text": "Done.\n" + block(**update, tasks=finished)})
        elif way < 0.6:
            self.turns += 1
            self.do("add", text=text, type="decision" if way < 0.28 else "note")
        else:
            self.act({"type": "text", "text": f"I have finished this: {text}"})
        reminder = self.hook("stop")
        assert len(reminder.encode()) <= 6000
        if reminder and way < 0.9:
            self.turns += 1
            self.do("add", text=text)
            asked = re.findall(r"(?m)^(\S+) (\w{8}) YOUR SUMMARY$", reminder)
            assert len(asked) <= 2
            for span, version in asked:
                self.do("roll", range=span, version=version, text=f"Summary of {span}")
                self.world.summed_up.append(span)


def check_page(page, plan, summed_up):
    assert "Never deploy" in page
    assert plan in page
    for first, last, text in re.findall(r"(?m)^(\S{10})\.\.(\S{10}) \(\d+ days\) ~ (.*)", page):
        if any(first <= span[:10] and span[-10:] <= last for span in summed_up):
            assert re.fullmatch(r"(Summary of \S+ ?)+(\(\+\d+ days?\))?", text), text


@pytest.mark.long
def test_every_session_of_a_year_is_recorded_once_and_the_page_stays_right(world):
    generator, sessions, plan, world.summed_up = random.Random(6), [], "", []
    with subprocess.Popen(["true"]) as gone:
        world.rule("Never deploy on a Friday", importance="mandatory")
    world.do("context set", context="Tideline, a booking service for a small ferry line")
    fact = world.add("The staging database listens on port 5000", type="fact")
    for day in range(1, 366):
        world.shift = day * 86400
        if day % 30 == 0:
            fact = world.add(f"The staging database listens on port {5000 + day}", supersedes=fact)
        for number in range(generator.randint(1, 3)):
            agent = Agent(world, generator.choice(["claude", "codex"]), f"{day}-{number}", gone.pid)
            sessions.append(agent)
            check_page(agent.start(), plan, world.summed_up)
            plan = f"Next, take step {agent.id}."
            details = " ".join(generator.choices(WORK, k=generator.choice([0, 2, 5, 80])))
            agent.work(generator, f"{generator.choice(WORK)}\n{details} {plan}")
            if generator.random() < 0.9:
                agent.hook("end")
        if day in (7, 30, 365):
            reader = Agent(world, "claude", f"reader-{day}", gone.pid)
            reader.hook("start")
            page = world.page(agent="codex")
            print(f"\n\n=== Day {day} ===\n{page}")
            assert page.count("\n") < 120
            assert page.startswith(vardemem.RULES_HEADING)
            assert "WARNING" not in page
            assert f"port {5000 + day // 30 * 30}" in page
            assert ("port 5000" in page) == (day == 7)
            assert world.found("staging port 5000")[0].endswith(str(5000 + day // 30 * 30))
    diary = [record for record in world.do("export")["records"] if record["type"] in ("note", "decision")]
    assert sorted(record["session"] for record in diary) == sorted(agent.id for agent in sessions)
    assert sum("automatic" in record for record in diary) > 50
    assert len(world.summed_up) > 100
    print(
        f"A session: {mean(one.bytes for one in sessions):,.0f} bytes, {mean(one.turns for one in sessions):.2f} turns"
    )
