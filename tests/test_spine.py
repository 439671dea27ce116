"""The spine and the page."""

import random
from pathlib import Path

import pytest
from marks import long
from support import days_ago

import vardemem


def random_days(generator):
    count = generator.choice([0, 1, 2, 11, 13, 79, 80, 81, 400, 3000, 36500])
    gaps = generator.choice([[1], [1, 1, 1, 1, 3], [1, 30], [1, 2, 3, 200], [7]]) if count < 4000 else [1]
    day = generator.randrange(1000, 5000)
    return [day := day + generator.choice(gaps) for _ in range(count)]


@pytest.mark.parametrize("seed", range(150))
def test_each_day_is_in_exactly_one_line_and_the_newest_has_its_own(seed):
    generator = random.Random(seed)
    days, budget = random_days(generator), generator.choice([12, 13, 40, 80, 120])
    slices = vardemem.cover(days, budget)
    assert len(slices) <= budget
    assert [at for start, end in slices for at in range(start, end)] == list(range(len(days)))
    assert not days or slices[-1] == (len(days) - 1, len(days))


@pytest.mark.parametrize("start", [738_000, 739_123, 739_328, 740_001])
def test_a_daily_diary_needs_few_summaries_and_back_dating_moves_little(start):
    def shared_lines(days):
        return {(days[first], days[end - 1]) for first, end in vardemem.cover(days, 80) if end - first > 1}

    days = list(range(start, start + 400))
    assert len(set().union(*(shared_lines(days[:count]) for count in range(1, 401)))) / 400 <= 0.6
    for older in (1, 2, 50, 3000):
        assert len(shared_lines([start - older, *days]) - shared_lines(days)) <= 2


@pytest.mark.parametrize(
    "seed, count, step",
    [(0, 0, 1), (1, 1, 1), (2, 81, 1), (3, 400, 1), (4, 300, 97), pytest.param(5, 36500, 1, marks=pytest.mark.long)],
)
def test_the_page_keeps_its_limits_and_holds_the_whole_spine(world, seed, count, step):
    generator = random.Random(seed)
    words = ["记忆" * 9, "word", "🎉", "a-very-long-identifier" * 3]
    store = Path(world.do("init")["path"])
    for age in range(count):  # as files, since so many synced writes would be slow
        entry = vardemem.Entry(
            "note", " ".join(generator.choices(words, k=30)), {}, days_ago(age * step), "00:00:00.000000+00:00"
        )
        path = store / f"{vardemem.day_file(entry.day)}.md"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(vardemem.format_entry(entry), "utf-8")
    page, lines = world.cli("hello").stdout, world.do("read")["lines"]
    assert page.count("\n") <= 120
    assert len(page.encode()) <= 28_000
    assert sum(line["days"] for line in lines) == count
    assert world.cli("read").stdout in page
    assert all(one["last"] < other["first"] for one, other in zip(lines, lines[1:]))


def roll_all(world):
    for line in world.do("due")["due"]:
        world.do("roll", text=f"Summary of {line['range']}", **line)


def test_the_loop_of_due_roll_and_forget(world):
    world.diary(400)
    world.add("Today")
    assert "vardemem due" in world.cli("hello").stdout
    while (due := world.cli("due").stdout) != "No line is due.\n":
        assert len(due.encode()) <= 24_000
        assert due.count("YOUR SUMMARY") >= min(len(world.do("due")["due"]), 2)
        command = due[due.index("\n", due.index("Sum up each")) + 1 :]
        assert "missing" in world.shell(command).stderr
        assert world.shell(command.replace("YOUR SUMMARY", "It's `done`: $(x)")).returncode == 0
    lines = [line for line in world.do("read")["lines"] if line["days"] > 1]
    assert {line["text"] for line in lines} == {"It's `done`: $(x)"}
    span = vardemem.line_range(lines[3])
    world.do("forget", range=span)
    assert [line["range"] for line in world.do("due")["due"]] == [span]
    assert "no summary" in world.cli("forget", span, status=1).stderr
    world.cli("roll", span, "--version", world.do("due")["due"][0]["version"], "Again")
    world.add("Older than all", date=days_ago(900))
    assert len(world.do("due")["due"]) <= 2


def test_a_changed_entry_makes_its_one_line_due_and_hides_the_stale_text(world):
    world.diary(200)
    world.add("Today")
    roll_all(world)
    line = next(line for line in world.do("read")["lines"] if line["days"] > 1)
    span = vardemem.line_range(line)
    world.add("An episode", date=line["first"], type="episode")
    assert world.do("due")["due"] == []
    world.add("Back-dated", date=line["first"])
    due = world.do("due")
    assert [item["range"] for item in due["due"]] == [span]
    assert "Back-dated" in due["source"]
    assert "episode" not in due["source"]
    assert f"Summary of {span}" not in world.page()
    assert "have changed" in world.cli("roll", span, "x", "--version", line["version"], status=1).stderr


def test_roll_refuses_with_the_remedy(world):
    world.diary(200)
    span = world.do("due")["due"][0]["range"]
    assert "Cut 10 " in world.cli("roll", span, "é" * 105, status=1).stderr
    assert span in world.cli("roll", f"{span[:10]}..{days_ago(0)}", "x", status=1).stderr
    assert "12 or more" in world.cli("read", "--budget", "3", status=1).stderr
    assert not (world.store / "spine").exists()


def test_the_source_of_a_line_fits_one_tool_call_and_counts_its_cuts(world):
    world.load({"date": days_ago(age), "text": f"Day {age} " + "记忆 " * 3000} for age in range(130) for _ in range(2))
    output = world.cli("due").stdout
    assert 20_000 < len(output.encode()) <= 24_000
    assert "are cut or left out" in output


def test_a_days_line_leads_with_what_matters_and_counts_the_rest(world):
    for at in range(30):
        world.add(f"Routine step number {at}")
    world.add("The big one", importance=5)
    world.do("task add", title="Bookkeeping")
    (line,) = world.do("read")["lines"]
    assert line["text"].startswith("The big one; ")
    assert "Bookkeeping" not in line["text"]
    assert line["text"].endswith(f"(+{31 - len(line['text'].split('; '))} more)")
    assert len(line["text"]) <= 200
    world.do("roll", range=days_ago(0), text="A better line")
    assert world.do("read")["lines"][0]["text"] == "A better line"


def test_an_empty_page_teaches_the_loop_with_commands_that_run_as_printed(world):
    lines = world.cli("hello").stdout.splitlines()
    text = '-`ls` $(x) !! "it\'s" \\n'
    assert len(lines) <= 6
    assert world.shell("\n".join([lines[1], text, lines[3]])).returncode == 0
    assert world.texts() == [text]
    assert all(
        world.shell(command).returncode == 0 for command in world.cli("hello").stdout.splitlines()[-1].split("`")[1::2]
    )


def test_a_crowded_page_leads_with_rules_shows_the_newest_and_counts_its_cuts(world):
    world.diary(400, "Day {} " + "long " * 200)
    for at in range(60):
        world.rule_file(str(at), f"Rule {at}")
    for at in range(50):
        world.do(
            "finalize",
            reply=f'{{"new_tasks": ["Task {at}"], "current_state": "State {at}.", "decisions_append": "Choice {at}"}}',
        )
    world.do("context set", context="The project. " * 500)
    world.do("task update", id="TASK-030", priority="critical")
    world.add("The new entry", importance=5, actor="Sam")
    page = world.page()
    lines = page.split("\n")
    assert len(lines) == 120
    assert lines[0] == vardemem.RULES_HEADING
    assert world.cli("read").stdout in page
    assert "The new entry" in page
    assert "State 49." in page
    assert "State 48." not in page
    assert "bytes: vardemem context show" in page
    assert next(line for line in lines if line.startswith("TASK")).startswith("TASK-030")
    for start, total, more in (
        ("- [", 60, "more of 60 rules"),
        ("TASK-", 50, "more open tasks"),
        ("Decided", 50, "earlier decisions"),
    ):
        assert f"({total - sum(line.startswith(start) for line in lines)} {more}" in page


@pytest.mark.parametrize("lines", [30, long(40), long(60), 120, long(300)])
def test_the_setting_scales_a_page_whose_every_section_is_full(world, lines):
    world.diary(400, "{} " + "记忆" * 200)
    world.do("config", name="page_lines", value=lines)
    for at in range(200):
        world.rule_file(
            str(at),
            f"---\ngrade: {vardemem.GRADES[at % 3]}\ntags: {f't{at}' * (at % 2)}\n---\n"
            + "规则\n" * (at % 4)
            + "规则" * at,
        )
    for at in range(12):
        world.do(
            "finalize",
            reply=vardemem.to_json(
                {
                    "new_tasks": [f"{at}" + "任务" * 99],
                    "context": "背景" * 900,
                    "current_state": "状态" * 900,
                    "decisions_append": "决定" * 200,
                }
            ),
        )
        world.do("message send", text="消息" * 500, subject="题" * 200, actor=f"{at}" + "名" * 99)
    page = world.page()
    assert page.count("\n") < lines
    assert len(page.encode()) < lines * 28_000 // 120
    assert f"\n{days_ago(0)} | " in page


def test_read_explains_the_mark_only_when_a_line_has_it(world):
    world.diary(10)
    assert world.cli("read").stderr == ""
    world.diary(100)
    assert "A line marked ~ has no summary" in world.cli("read").stderr


def test_a_superseded_decision_is_not_on_the_page(world):
    old = world.add("Use MySQL", type="decision")
    world.add("Use Postgres", type="decision", supersedes=old)
    assert "Use Postgres" in world.page()
    assert "MySQL" not in world.page()
