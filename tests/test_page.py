"""What an agent needs from the page to carry on, and what it is asked to do in return."""

import datetime
import random
import re

import pytest
from marks import seeds
from stand_in import Session
from support import block, days_ago

import vardemem

PLAN = "Next, rotate the keys."


def notes(world):
    lines = world.page().split("\n")
    start = next(at for at, line in enumerate(lines) if line.startswith("## Notes"))
    return lines[start + 1 : next(at for at, line in enumerate(lines) if line.startswith("## History"))]


def own_diary(world, days, text="Day {} of the work"):
    for age in range(days, 0, -1):
        world.add(text.format(age), date=days_ago(age))


@pytest.mark.parametrize("length, whole", [(3000, True), (20_000, False)])
def test_the_hand_off_comes_first_whole_or_with_its_start_and_end(world, length, whole):
    world.diary(400, "{} " + "long " * 50)
    world.do("context set", current_state="Going")
    id = world.add("Began here\n" + "word " * (length // 5) + PLAN, actor="sam")
    line = notes(world)[0]
    assert re.fullmatch(rf"Last session \(.*sam\): Began here — .*{PLAN}", line)
    assert (f"show {id}" not in line) == whole


def test_spare_lines_show_the_newest_entries(world):
    world.add("Yesterday's work\nIts details", date="yesterday")
    texts = [f"Step {number} " + "of the work " * 8 + "ends" for number in range(9)] + ["Fixed a typo"]
    for text in texts:
        world.add(text)
    assert [line.partition("): ")[2] for line in notes(world)] == [*texts, "Yesterday's work — Its details"]


def test_an_automatic_entry_is_the_hand_off_and_imported_background_is_not(world):
    world.add(f"Older work\n{PLAN}", date="yesterday")
    session = Session(world, attended=False).start()
    session.edit()
    session.say("Half done.")
    session.fire("SessionEnd")
    (world.folder / "MEMORY.md").write_text("## Build\nUse make")
    world.do("import", path="MEMORY.md")
    world.do("import", git=True)
    assert notes(world)[0].endswith("claude, automatic): Changed a.py — Half done.")
    assert notes(world)[-1].endswith(PLAN)


def test_lasting_facts_and_skills_have_a_place_on_a_full_page(world):
    world.diary(400)
    world.add("To run the tests, use make check", type="skill", date="85d")
    world.add("The vault is in Oslo", type="fact", importance=5, date="300d")
    world.load({"date": days_ago(200 - number), "text": f"Fact {number}", "type": "fact"} for number in range(30))
    for number in range(60):
        world.rule_file(str(number), f"Rule {number}")
    shown = [line.partition(": ")[2] for line in notes(world)[-3:]]
    assert shown[:2] == ["The vault is in Oslo", "To run the tests, use make check"]
    assert notes(world)[-1].startswith("(30 more facts and skills")


def test_a_state_says_how_old_it_is_and_how_much_has_happened_since(world):
    world.load([{"date": days_ago(301), "type": "state", "text": "Do not deploy"}])
    world.diary(240)
    assert f"Old state, may no longer hold ({days_ago(301)}, 10 months ago; 240 entries since): Do" in world.page()
    world.do("finalize", reply=block(changelog_append="Shipped", current_state="Deploy at will"))
    assert f"Current state ({days_ago(0)}, today; 0 entries since): Deploy at will" in world.page()


def test_summaries_stand_in_for_the_line_that_they_are_merged_into(world):
    last = datetime.date(2026, 12, 28)  # fixed, since the calendar decides which days share a line
    world.load({"date": str(last - datetime.timedelta(age)), "text": f"Day {age}"} for age in range(200))
    for due in world.do("due")["due"]:
        world.do("roll", text=f"Sum {due['range'][:10]}", **due)

    def text_from(first):
        return next(line["text"] for line in world.do("read", budget=40)["lines"] if line["first"] == first)

    assert text_from("2026-10-31") == "Sum 2026-10-31 (+4 days)"
    assert text_from("2026-10-23") == "Sum 2026-10-23; Sum 2026-10-27"
    world.add("Late news", date="2026-10-23")
    assert text_from("2026-10-23") == "Sum 2026-10-27 (+4 days)"


def test_a_stand_in_has_the_headlines_that_set_its_days_apart_and_no_address(world):
    subjects = [first + second for first in "bdfgklmnprstvz" for second in ("ark", "elm", "ism", "ox", "urn", "ap")] * 3
    texts = (
        "Shipped the {0} {0}er for {0}ville: https://example.com/a/{0}",
        "Ran the daily health check {1}",
        "Next steps",
    )
    world.load(
        {"date": days_ago(age), "text": text.format(subject, age)}
        for age, subject in enumerate(subjects, 1)
        for text in texts
    )
    lines = world.do("read")["lines"]
    stand_ins = [line["text"] for line in lines if line["days"] > 2]  # two days leave room for a routine headline
    assert len(stand_ins) > 20
    assert [text for text in stand_ins if "health" in text or "Next" in text or "Shipped" not in text] == []
    assert not any("example.com" in line["text"] for line in lines)


def test_a_days_line_has_no_empty_headline_and_the_right_count(world):
    for text in ("a", "b", "c", "x" * 93, "y" * 93):
        world.add(text)
    assert world.do("read")["lines"][0]["text"] == f"{'x' * 93}; {'y' * 93} (+3 more)"


def test_one_reminder_asks_for_two_lines_in_6_kb_and_one_call_answers_it(world):
    own_diary(world, 130, "Day {}\n" + "记忆 " * 900)
    session = Session(world).start()
    session.edit()
    reminder = session.stop()
    asked = re.findall(r"(?m)^## (\S+): notes", reminder)
    assert (len(asked), len(reminder.encode()) <= 6000) == (2, True)
    session.shell(reminder[reminder.index("vardemem add") :].replace("YOUR SUMMARY", "Summed up"))
    assert world.page().count("Summed up") == 2


def test_a_line_that_a_new_day_has_merged_can_still_be_rolled(world):
    world.diary(200)
    for day in range(1, 60):
        due = world.do("due")["due"]
        world.shift = day * 86400
        world.add("A new day")
        wider = [line["range"] for line in world.do("due")["due"] if line not in due]
        if merged := [
            line
            for line in due
            for span in wider
            if span[:10] <= line["range"][:10] and line["range"][-10:] <= span[-10:]
        ]:
            break
    world.do("roll", text="Summed up", **merged[0])
    assert "~ Summed up" in world.page()


def test_roll_keeps_the_good_lines(world):
    world.diary(200)
    good, bad = world.do("due")["due"][:2]
    done = world.cli("roll", "-", input=f"{bad['range']} {'x' * 201}\n{good['range']} Fine", status=1)
    assert f"Not recorded: The summary of {bad['range']} is 201 bytes" in done.stdout
    assert "| Fine" in world.page()


def test_a_wide_range_gives_whole_headlines_of_the_entries_that_matter(world):
    headline = "Entry {} has a headline of some length, which says what was done and why it was done, in full"
    world.diary(100)
    line = world.do("due")["due"][0]
    day = line["range"][:10]
    world.load(
        {"date": day, "text": headline.format(n) + "\nBody " * 99, "importance": 3 + (n > 390)} for n in range(401)
    )
    source = world.do("due")["source"].split("\n")
    assert all("in full" in text for text in source if "Entry" in text)
    assert any(headline.format(400) in text for text in source)
    assert "cut or left out" in source[-1]


@pytest.mark.parametrize("shape", ["many", "one"])
def test_the_text_of_show_fits_one_call_and_says_how_to_go_on(world, shape):
    words = [f"w{number}记" for number in range(9000)]
    step = 30 if shape == "many" else len(words)
    world.load({"date": days_ago(3), "text": " ".join(words[at : at + step])} for at in range(0, len(words), step))
    outputs = [world.cli("show", "9d..today").stdout]
    while command := re.search(r"To go on: (.*)\)$", outputs[-1]):
        outputs.append(world.shell(command[1]).stdout)
    assert max(len(output.encode()) for output in outputs) < 25_000
    assert re.findall(r"w\d+记", "".join(outputs)) == words
    assert re.findall(r"w\d+记", world.cli("show", "9d..today", "--json").stdout) == words


def test_a_like_decision_is_pointed_out_and_any_write_can_supersede_it(world):
    old = world.do("decision add", title="Use MySQL for orders", reason="We know it")["id"]
    rival = world.do("decision add", title="Use Postgres for orders")
    assert f"It resembles {old}" in rival["notices"][0]
    new = world.do("decision add", title="Use Postgres for orders", supersedes=old)["id"]
    assert world.found(type="decision") == ["Use Postgres for orders"]
    assert new in world.do("pack")["decisions"]
    assert (
        "resembles"
        in world.do("finalize", reply=block(decisions_append="Use DB2 for orders"), dry_run=True)["notices"][0]
    )
    world.do("finalize", reply=block(decisions_append={"text": "Use SQLite for orders", "supersedes": new}))
    assert world.found(type="decision") == ["Use SQLite for orders"]


@pytest.mark.parametrize("shared", [False, True])
def test_the_same_note_twice_in_a_day_is_told(world, shared):
    world.do("init", shared=shared)
    first = world.add("Deployed\nAll went well")
    assert "notices" not in world.do("add", text="All went well")
    assert f"It repeats {first}" in world.do("add", text="Deployed\nAll went well")["notices"][0]


@pytest.mark.parametrize("age", [0, 3])
@pytest.mark.parametrize("way", ["forgotten", "superseded", "imported and taken back"])
def test_a_note_does_not_repeat_one_that_no_longer_counts(world, age, way):
    date = days_ago(age)
    if way == "forgotten":
        world.do("forget", range=world.add("Deployed", date=date))
    elif way == "superseded":
        world.add("Rolled back", supersedes=world.add("Deployed", date=date))
    else:
        world.do("forget", range=world.load([{"date": date, "text": "Deployed"}])["id"])
    again = world.do("add", text="Deployed", date=date)
    assert "notices" not in again
    assert f"It repeats {again['id']}" in world.do("add", text="Deployed", date=date)["notices"][0]


def test_doctor_says_what_the_page_costs(world):
    world.diary(100)
    page = world.cli("hello").stdout
    assert re.search(
        rf"Page: {page.count(chr(10))} lines and {len(page.encode()) - 1:,} bytes, .* tokens",
        world.cli("doctor").stdout,
    )


@pytest.mark.parametrize("seed", seeds(12))
def test_any_page_keeps_its_limits_and_has_each_day_in_one_line(world, seed):
    chance = random.Random(seed)
    page_lines = chance.choice([30, 45, 60, 120, 120])
    world.do("config", name="page_lines", value=page_lines)
    ages = chance.sample(range(1, 900), chance.choice([5, 100, 500]))
    kinds = ["note"] * 5 + ["fact", "skill", "decision", "task", "state", "context", "message"]

    def record(age):
        text = " ".join(f"记忆{chance.randrange(9999)}" for _ in range(chance.choice([20, 40, 900])))
        return {"date": days_ago(age), "text": text, "type": chance.choice(kinds), "actor": chance.choice(["a", "b"])}

    world.load([*({**record(age), "type": "note"} for age in ages), *map(record, chance.choices(ages, k=60))])
    for _ in range(chance.randrange(6)):
        world.add(record(0)["text"] + PLAN)
    for number in range(chance.randrange(30)):
        world.rule_file(str(number), "Rule " * chance.randint(1, 300))
    page = world.page().replace(world.call().command, "vardemem")
    assert page.count("\n") < page_lines
    assert len(page.encode()) <= vardemem.page_bytes(page_lines)
    assert "\n".join(map(vardemem.show_line, world.do("read")["lines"])) in page
    assert "\nLast session (" in page


def test_the_last_sessions_entries_that_do_not_fit_are_counted(world):
    for number in range(45):
        world.add(f"Step {number}")
    assert notes(world)[0].startswith("(33 earlier entries of the last session")
