"""Helper models, scripted: what they may touch, and what is done with their answers."""

import json
import os
import signal
import sys
import time

import pytest
from support import ROOT, days_ago, use_route

import vardemem

GOOD = "Tuned the parser"


def route(world, code, **settings):
    """A helper that has `prompt` and `home`, and notes its process group and each prompt."""
    start = f"import json, os, re, subprocess, sys, time\nprompt, home = sys.stdin.read(), {str(world.home)!r}\n"
    start += "print(json.dumps([os.getpgrp(), prompt]), file=open(home + '/runs', 'a'), flush=True)\n"
    command = [sys.executable, "-c", start + code]
    use_route(world, {"name": "mine", "command": command, "jobs": vardemem.JOBS, **settings})


def runs(world):
    path = world.home / "runs"
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


def assert_no_process_is_left(world):
    groups = {str(group) for group, _ in runs(world)}
    for _ in range(50):
        living = [
            line
            for line in world.shell("ps -A -o pgid=,stat=").stdout.splitlines()
            if line.split()[0] in groups and "Z" not in line
        ]
        if not living:
            return
        time.sleep(0.1)
    assert living == []


@pytest.fixture
def diary(world):
    world.diary(100, GOOD + " on port 8080, step {}")
    return world


def test_with_no_route_summarize_says_how_to_set_one_up_and_a_store_cannot_supply_one(diary):
    (diary.store / "routes.json").write_text((ROOT / "examples/routes.json").read_text())
    message = diary.cli("summarize", status=1).stderr
    assert f"{diary.home}/.config/vardemem/routes.json" in message
    assert "--route claude" in message
    examples = json.loads((ROOT / "examples/routes.json").read_text())["routes"]
    assert all(vardemem.parse_route(one, "").jobs for one in examples)


@pytest.mark.parametrize(
    "answer",
    [
        GOOD,
        f"Sure! Here it is:\n\n{GOOD}\n\nLet me know if you need more.",
        f'```json\n{{"summary": "{GOOD}"}}\n```',
        f'<think>\n9 things\n</think>\nSummary: "{GOOD}"',
    ],
)
def test_good_answers_are_written_with_their_route(diary, answer):
    route(diary, f"print({answer!r})")
    due = len(diary.do("due")["due"])
    assert len(diary.json("summarize", "--limit", "2")["written"]) == 2
    assert len(diary.json("summarize")["written"]) == due - 2
    assert {(line["text"], line["author"]) for line in diary.do("read")["lines"] if line["days"] > 1} == {
        (GOOD, "route mine")
    }


@pytest.mark.parametrize(
    "code, reason",
    [
        pytest.param("subprocess.Popen(['sleep', '99']); time.sleep(99)", "no answer in 2 s", marks=pytest.mark.long),
        ("while True: print('x' * 999)", "printed more than"),
        pytest.param("while True: print('x' * 999, file=sys.stderr)", "no answer in 2 s", marks=pytest.mark.long),
        (f"print({GOOD!r}); sys.exit(3)", "status 3"),
        ("subprocess.Popen(['sleep', '99'])", "empty"),
        ("print(prompt)", "lines, not one"),
        ('print("I\'m sorry, I cannot summarize the parser")', "refusal"),
        (f"print({GOOD!r} + ' on port 808')", "names 808"),
        (f"print({GOOD!r} + ' a thousand times')", "names thousand"),
        (f"print({GOOD!r} + ' on port ' + re.search(r'(20..)-..-..', prompt)[1])", "names 20"),
        (f"print({GOOD!r} + ' in lexer.py')", "names lexer.py"),
        (f"print({GOOD!r} + ' with Redis')", "names Redis"),
        ("print('Various things happened over this period')", "too few"),
        (f"print({GOOD!r} * 20)", "over the limit"),
        (f"print(json.dumps(dict(text={GOOD!r}, job='other')))", "another job"),
    ],
)
def test_a_bad_answer_is_tried_once_more_and_then_nothing_is_written(diary, code, reason):
    route(diary, code, seconds=2)
    (rejected,) = diary.json("summarize", "--limit", "1", status=1)["rejected"]
    assert reason in rejected["reason"]
    assert not (diary.store / "spine").exists()
    assert [reason in prompt for _, prompt in runs(diary)] == [False, True]
    assert_no_process_is_left(diary)


def test_a_summary_may_name_its_days_and_spell_out_its_numbers():
    source = "2026-03-04 Moved 3 workers\n2026-03-09 Tuned the parser"
    for text in (
        "Moved three workers in March 2026",
        "March 4-9, 2026: tuned the parser",
        "Tuned the parser on 2026-03-09",
    ):
        assert vardemem.only_line([text], 200, source) == text


def test_a_helper_gets_an_empty_folder_and_only_the_variables_that_are_named(diary):
    route(
        diary, f"json.dump([dict(os.environ), os.listdir()], open(home + '/saw', 'w')); print({GOOD!r})", env=["WANTED"]
    )
    diary.cli("summarize", "--limit", "1", env={"WANTED": "yes", "SECRET": "hunter2"})
    environ, files = json.loads((diary.home / "saw").read_text())
    assert environ.keys() - {"LC_CTYPE", "__CF_USER_TEXT_ENCODING"} == {"WANTED", "VARDEMEM_HOOKS"}
    assert files == []
    assert vardemem.hooks_are_off(environ)


def test_no_lock_is_held_while_a_helper_runs_and_a_stale_answer_is_dropped(diary):
    add = [
        sys.executable,
        str(ROOT / "vardemem.py"),
        "add",
        "News",
        "--dir",
        str(diary.store),
        "--date",
        diary.do("due")["due"][0]["range"][:10],
    ]
    route(diary, f"subprocess.run({add!r}, check=True, capture_output=True); print({GOOD!r})")
    assert "stale" in diary.cli("summarize", "--limit", "1", status=1).stdout
    assert "News" in diary.texts()
    assert not (diary.store / "spine").exists()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
@pytest.mark.long
def test_an_interrupted_run_keeps_what_it_wrote_and_leaves_no_process(diary, number):
    route(diary, f"time.sleep(99 * (len(open(home + '/runs').readlines()) > 2)); print({GOOD!r})", parallel=1)
    due = len(diary.do("due")["due"])
    process = diary.start("summarize")
    while len(runs(diary)) < 3 or len(diary.do("due")["due"]) > due - 2:
        time.sleep(0.05)
    os.kill(process.pid, number)
    assert b"Traceback" not in process.communicate()[1]
    assert process.returncode == 130
    assert_no_process_is_left(diary)
    route(diary, f"print({GOOD!r})")
    assert len(diary.json("summarize")["written"]) == due - 2


def test_consolidate_files_one_merge_which_retires_its_rules_once_approved(world):
    texts = [
        "Always run the unit tests before a commit",
        "Run the unit tests before each commit, always",
        "Never run the unit tests before a commit",
    ]
    for text in texts:
        world.rule(text, importance="mandatory" if "each" in text else "advisory")
    world.rule("Always run unit tests before a commit", scope="agent:bot")
    (merged,) = world.json("consolidate")["candidates"]
    assert (merged["body"], merged["importance"]) == (texts[1], "mandatory")
    assert world.json("consolidate")["candidates"] == []
    assert len(world.do("rule list")["rules"]) == 4
    status, screen = world.terminal("rule", "approve", merged["id"])
    assert status == 0
    assert texts[0] in screen
    assert len(world.do("rule list")["rules"]) == 3
    assert [entry["data"].get("replaces") for entry in world.do("rule stats")["decisions"][:3]] == [None, None, 2]


def test_a_helper_mines_recent_episodes_into_candidates_only(world):
    id = world.add("The deploy failed because the migrations had not run", type="episode")
    world.add("Ancient trouble", type="episode", date=days_ago(99))
    route(world, "print('Run the migrations before a deploy [0123456789ab]')")
    assert "not given" in world.cli("consolidate", status=1).stdout
    route(world, f"print('- Run the migrations before a deploy [{id}]')")
    (candidate,) = world.json("consolidate")["candidates"]
    assert (candidate["body"], candidate["evidence"]) == ("Run the migrations before a deploy", [id])
    assert world.json("consolidate")["candidates"] == []
    assert "migrations" not in world.page()
    assert "Ancient" not in str(runs(world))


@pytest.mark.parametrize(
    "answer, kept",
    [
        ("Port 8080 [{}].", True),
        ("Port 8080 [{}] [0123456789ab].", False),
        ("Port 8080 [{}] [2].", False),
        ("Port 8080.", False),
        ("Port 9090 [{}].", False),
        ("The server is on port 8080. " * 30 + "[{}]", False),
    ],
)
def test_an_answer_must_cite_the_facts_and_the_facts_come_regardless(world, answer, kept):
    world.rule("Be brief")
    id = world.add("The server is on port 8080")
    route(world, f"print({answer.format(id)!r})")
    done = world.cli("recall", "which port?", "--answer", "--constraints")
    lines = done.stdout.splitlines()
    assert "Be brief" in lines[1]
    assert lines[-1].startswith(id)
    assert lines[-2].startswith("Derived by mine") == kept
    assert ("No answer is given" in done.stderr) != kept


def test_with_no_facts_no_helper_is_asked(world):
    world.add("Begun")
    route(world, "print('Port 8080.')")
    assert "no facts to answer from" in world.cli("recall", "which port?", "--answer").stderr
    assert runs(world) == []


def test_a_helper_words_the_merge_of_two_rules_which_waits_for_a_person(world):
    texts = ["Always run the unit tests before a commit", "Run the unit tests before each commit, always"]
    ids = [world.rule(texts[0], importance="advisory"), world.rule(texts[1], importance="mandatory")]
    route(world, "print('Deploy to port 9090 on Fridays')")
    assert "merging" in world.cli("consolidate", status=1).stdout
    assert world.do("rule list")["pending"] == 0
    route(world, "print('Rule: Run the unit tests before a commit')")
    (merged,) = world.json("consolidate")["candidates"]
    assert (merged["body"], merged["importance"]) == ("Run the unit tests before a commit", "mandatory")
    assert sorted(merged["replaces"]) == sorted(ids)
    assert [text for text in texts if text not in runs(world)[-1][1]] == []
    assert merged["body"] not in world.page()
    world.do("rule approve", id=merged["id"], person=True)
    assert [rule["body"] for rule in world.do("rule list")["rules"]] == [merged["body"]]
