"""Arguments, encodings, exit statuses and pipes."""

import random
import re
import signal
import subprocess
import sys
import time

import pytest
from support import PROGRAM

import vardemem


@pytest.mark.parametrize(
    "arguments",
    [
        ["nonsense"],
        ["task"],
        ["task", "ad", "x"],
        ["add"],
        ["add", "a", "b"],
        ["add", "x", "--what"],
        ["read", "--budget", "many"],
        ["--what"],
        ["recall", "x", "--tag", "y"],
    ],
)
def test_wrong_usage_is_one_line_and_status_2(world, arguments):
    done = world.cli(*arguments, status=2)
    assert done.stdout == ""
    assert done.stderr.count("\n") == 1
    assert not world.store.exists()


def test_every_command_has_help(world, capsys):
    overview = world.cli("help").stdout
    for name, one in vardemem.OPERATIONS.items():
        with pytest.raises(SystemExit, match="0"):
            vardemem.parse_arguments(one, ["--help"])
        assert re.search(rf"(?m)(^  |[:,] ){name}\b", overview), name
        assert "--json" in capsys.readouterr().out
    assert "--evidence" in world.cli("help", "task", "done").stdout
    assert vardemem.VERSION in world.cli("--version").stdout


@pytest.mark.parametrize(
    "env",
    [{"LC_ALL": "C"}, {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}, {"PYTHONIOENCODING": "cp1252"}],
)
@pytest.mark.processes
def test_text_makes_the_round_trip_in_any_locale(world, env):
    text = "Độ → 记忆 🎉"
    world.cli("add", text, env=env)
    world.cli("add", "-", input=f"\ufeff{text}\r\n", env=env)
    assert world.texts() == [text, text]
    assert text in world.cli("recall", "记忆", env=env).stdout


def test_text_may_start_with_a_dash_and_a_query_need_not_be_quoted(world):
    world.cli("add", "- a bullet")
    world.cli("add", "--tags", "help", "--", "--force")
    assert world.texts() == ["- a bullet", "--force"]
    assert "a bullet" in world.cli("recall", "the", "bullet", "--limit", "1").stdout
    assert "not UTF-8" in world.cli("add", "-", input=b"caf\xe9", status=1).stderr


def test_a_closed_pipe_and_ctrl_c_end_cleanly(world):
    world.diary(300, "{} " + "x" * 2000)
    with world.start("export") as process:
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 0)
    with world.start("add", "-") as process:
        process.stdin.write(b"x" * 10**6)  # returns only once vardemem is reading
        time.sleep(0.1)
        process.send_signal(signal.SIGINT)
        assert process.wait() == 130
        assert b"Traceback" not in process.stderr.read()


@pytest.mark.parametrize(
    "arguments, unwanted",
    [
        (["add", "x", "--tags", "a", "--json"], {"sqlite3", "argparse"}),
        (["hello"], set()),
        (["hook", "start"], {"argparse"}),
    ],
)
def test_everyday_commands_import_nothing_heavy(world, arguments, unwanted):
    world.add("Makes the store")
    done = world.cli(*arguments, input="{}", program=[sys.executable, "-S", "-X", "importtime", *PROGRAM[1:]])
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "json" in imported
    assert not imported & {
        "subprocess",
        "typing",
        "pathlib",
        "tempfile",
        "shutil",
        "socket",
        "hashlib",
        *unwanted,
    }


def test_without_fts5_search_says_so_and_the_rest_works(world):
    patch = (
        "import sqlite3; real = sqlite3.connect\nclass Bare(sqlite3.Connection):\n def execute(self, query, *values):\n"
    )
    patch += "  return super().execute(query.replace('fts5', 'absent'), *values)\n"
    program = [*PROGRAM[:2], patch + "sqlite3.connect = lambda *a, **k: real(*a, factory=Bare, **k)\n" + PROGRAM[2]]
    world.cli("add", "A fact", "--type", "fact", program=program)
    assert "A fact" in world.cli("hello", program=program).stdout
    assert "FTS5" in world.cli("recall", "fact", program=program, status=1).stderr


def test_the_script_runs_as_it_stands(world):
    assert subprocess.run([vardemem.__file__, "--version"], capture_output=True, env=world.env).returncode == 0


def test_help_leads_with_the_everyday_commands_and_a_commands_own_flags(world):
    assert [line.split()[0] for line in world.cli("help").stdout.splitlines()[2:6]] == [
        "hello",
        "add",
        "recall",
        "show",
    ]
    assert world.cli("add", "--help").stdout.count("--mission") == 1


@pytest.mark.parametrize(
    "typed, shown",
    [
        ("search redis", "Use Redis"),
        ("find redis --limit 1", "Use Redis"),
        ("status", "## History"),
        ("tasks", "TASK-001"),
        ("rules", "There are no rules"),
        ("decision list", "Use Redis"),
        ("show today", "Use Redis"),
        ("decision add X --reason Y", "Recorded"),
        ("context set --state Going", "Set the state"),
        ("task update 1 --note Soon", "TASK-001"),
        ("add X --importance high", "Recorded"),
        ("finalize reply.md", "Applied"),
    ],
)
def test_what_a_model_would_guess_works(world, typed, shown):
    world.do("decision add", title="Use Redis")
    world.do("task add", title="Ship")
    (world.folder / "reply.md").write_text('{"context": "A shop"}')
    assert shown in world.cli(*typed.split()).stdout


@pytest.mark.parametrize(
    "typed, advice",
    [
        ("remember X", "Did you mean: vardemem add X\n"),
        ("note X --tags a", "Did you mean: vardemem add X --tags a\n"),
        ("log X", "Did you mean: vardemem add X\n"),
        ("log", "Did you mean: vardemem recall\n"),
        ("task close 1", "Did you mean: vardemem task done 1\n"),
        ("state set X", "Did you mean: vardemem context set --current-state X\n"),
        ("config set hints off", "Did you mean: vardemem config hints off\n"),
        ("context set X", "Its flags are: --context, --current-state,"),
        ("add X --tag a", "Did you mean --tags? Its flags are: --date,"),
    ],
)
def test_any_other_guess_is_answered_with_what_was_meant_and_writes_nothing(world, typed, advice):
    assert advice in world.cli(*typed.split(), status=2).stderr
    assert not world.store.exists()


@pytest.mark.parametrize("name", vardemem.OPERATIONS)
def test_plain_arguments_mean_the_same_without_argparse(name):
    one, chance = vardemem.OPERATIONS[name], random.Random(name)
    params = [*one.params, *one.besides_own(vardemem.COMMON_PARAMS)]
    flags = [flag for param in params for flag in param.flags]
    values = ["a", "a b", "a=b", "-", "", "-1", "- a", "--no-pin"]
    compared = 0
    for _ in range(25):
        arguments = ["x" for param in params if not param.flags]
        arguments += [word for param in params if param.flags and param.required for word in (param.flags[0], "y")]
        for flag in chance.choices(flags, k=chance.randint(1, 2)):
            value = chance.choice(values)
            arguments += chance.choice([[flag], [flag, value], [f"{flag}={value}"]])
        try:
            expected = vardemem.parse_with_argparse(one, arguments)
        except vardemem.Misuse:
            with pytest.raises(vardemem.Misuse):
                vardemem.parse_arguments(one, arguments)
        else:
            assert vardemem.parse_arguments(one, arguments) == expected, arguments
            compared += 1
    assert compared
