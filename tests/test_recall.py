"""Search, typed memories, corrections, links and redaction."""

import itertools
import random
import re
import time
import types
import unicodedata

import pytest
from support import block, days_ago

import vardemem

NEAR_MISSES = [
    "ADR-017 and ADR 16",
    "src/b.py and a py file in src",
    "Plain C code",
    "The token needs a refresh",
    "署名 and 部门",
]


@pytest.mark.parametrize(
    "query, text",
    [
        ("部署", "明天部署数据库"),
        ("データベース", "明日データベースを移行する"),
        ("ADR-016", "Wrote up the reasons for the queue, at some length, in ADR-016."),
        ("src/a.py", "Split the long module src/a.py in two"),
        ("C++", "Ported it to C++"),
        ("don't", "We don't retry"),
        ("cafe", "Met at the café"),
        ("café", "Met at the cafe"),
        ("refresh_token", "Rotated the refresh_token after the incident"),
        ("migrating zebra databases", "The database migration ran"),
        ("who wrote it?", "Sam is writing the guide"),
        ("authent", "Authentication works"),
        ("to be or not to be", "To be, or not to be"),
        ("🎉", "Launched 🎉"),
        ("user by id", "Renamed getUserById"),
        ("getuserbyid", "Renamed getUserById"),
        ("http server", "Replaced HTTPServer"),
        ("9f3ab21", "Reverted 9f3ab21c77"),
        ("9f3ab21c77", "Reverted 9f3ab21"),
        ("резервная копия база", "Настроили резервное копирование базы"),
        ("копия", "Настроили резервное копирование базы"),
        ("배포", unicodedata.normalize("NFD", "내일 배포합니다")),
        (unicodedata.normalize("NFD", "배포"), "내일 배포합니다"),
        ("viet", "Translated into tiếng Việt"),
        ('"NEAR(', "Near the end"),
    ],
)
def test_search_finds_it_first(world, query, text):
    world.load({"date": days_ago(age), "text": one} for age, one in enumerate([*NEAR_MISSES, text, *NEAR_MISSES]))
    assert world.found(query)[0] == text


def test_no_query_is_a_syntax_error(world):
    world.add("AND OR NOT near * x")
    generator = random.Random(5)
    pieces = [
        *"\"'()*^:-+{}[]\\%_,. \0",
        "AND",
        "OR",
        "NOT",
        "NEAR",
        "text",
        "x",
        "部",
        "\ud83d",
        "²",
        "may",
        "2026-13-45",
        "٣",
    ]
    for _ in range(500):
        result = world.do(
            "recall",
            query="".join(generator.choices(pieces, k=generator.randint(1, 6))),
            regex=generator.random() < 0.2,
        )
        assert len(result["facts"]) <= 1
        assert result["more"] == 0


def test_a_hit_in_a_long_entry_shows_the_passage_and_its_tags_apply_throughout(world):
    filler = "Routine words about nothing much. " * 400
    id = world.add(f"A long day\n{filler}\nThe walrus key lives in the vault.\n{filler}", tags="ops")
    world.add(f"The walrus slept.\n{filler}\nThe vault was shut.")
    fact = world.do("recall", query="walrus vault")["facts"][0]
    assert fact["id"] == id
    assert "walrus key lives in the vault" in fact["text"]
    assert len(fact["text"]) <= 1000
    assert fact["cut"] > 26_000
    assert len(world.found("walrus", tags="OPS")) == 1
    assert "walrus key" in world.found(r"key \w+ in", regex=True)[0]


def test_filters_and_an_empty_query(world):
    world.add("Cache one", date=days_ago(9), tags="web", entities="Redis", type="fact", actor="sam")
    world.add("Cache two", date=days_ago(5), tags="web,db")
    world.add("Cache three", type="skill")
    cases = [
        ({"tags": "web"}, "two one"),
        ({"entities": "redis"}, "one"),
        ({"type": "fact,skill"}, "three one"),
        ({"actor": "Sam"}, "one"),
    ]
    cases += [
        ({"since": days_ago(5)}, "three two"),
        ({"until": days_ago(5), "tags": "db"}, "two"),
        ({"filters": {"tags": ["db"]}}, "two"),
    ]
    for filters, expected in cases:
        for query in ({}, {"query": "cache"}, {"query": "^Cache", "regex": True}):
            assert [text[6:] for text in world.found(**query, **filters)] == expected.split(), (query, filters)


def test_filters_combine(world):
    axes = {"type": ("note", "fact", "episode"), "actor": ("ann", "bo"), "tags": ("web", "db"), "age": (40, 2)}
    entries = {
        f"Cache {at}": dict(zip(axes, values)) for at, values in enumerate(itertools.product(*axes.values()), 100)
    }
    world.load(
        {"date": days_ago(e["age"]), "text": text, "type": e["type"], "actor": e["actor"], "tags": [e["tags"]]}
        for text, e in entries.items()
    )
    types = ("", "note", "fact", "note,fact", "note,episode")
    for kinds, actor, tag, oldest in itertools.product(types, ("", "bo", "nobody"), ("", "db"), (0, 10)):
        expected = {
            text
            for text, e in entries.items()
            if e["type"] in (kinds or e["type"]) and actor in ("", e["actor"]) and tag in ("", e["tags"])
            if e["age"] < (oldest or (30 if e["type"] == "episode" else 99))
        }
        given = {"type": kinds, "actor": actor, "tags": tag, "since": oldest and days_ago(oldest), "limit": 50}
        given = {name: value for name, value in given.items() if value}
        for query in ({}, {"query": "cache"}, {"query": "^Cache", "regex": True}):
            assert set(world.found(**query, **given)) == expected, (query, given)


@pytest.mark.parametrize("rare", [2000, 5])
def test_a_date_in_the_question_favours_its_days(world, monkeypatch, rare):
    monkeypatch.setattr(vardemem, "CANDIDATE_LIMIT", rare)
    world.shift = int(vardemem.instant_of("2026-01-15T12:00:00Z") / 10**6 - time.time())
    world.load({"date": "2025-12-20", "text": f"Deployed again and again, no. {at + 100}"} for at in range(200))
    world.load({"date": f"2025-{month:02}-10", "text": f"Deployed build {month}"} for month in range(1, 13))
    for question in ("what was deployed in March?", "deployed on 8 March 2025", "deployed 2025-03-10"):
        assert world.found(question)[0] == "Deployed build 3"


def test_output_is_bounded_and_counts_the_rest(world):
    world.load({"date": days_ago(at % 50), "text": f"Widget {at}\n" + "记忆 widget\n" * 60} for at in range(300))
    assert world.do("recall", query="widget")["more"] == 290
    output = world.cli("recall", "widget", "--limit", "5000").stdout
    shown = output.count("\n") - 1
    assert shown < 120
    assert len(output.encode()) <= 28_000
    assert f"({300 - shown} more" in output


def test_a_needle_of_common_words_is_found_among_many(world, monkeypatch):
    monkeypatch.setattr(vardemem, "CANDIDATE_LIMIT", 20)
    records = [
        {"date": days_ago(at % 90), "text": f"{word} step {at}"}
        for at, word in enumerate(["alpha", "beta", "gamma"] * 200)
    ]
    world.load(
        [
            {"date": days_ago(200), "text": "gamma beta alpha"},
            {"date": days_ago(201), "text": "quokka beta"},
            {"date": days_ago(1), "text": "quokka"},
            *records,
        ]
    )
    for limit in (30_000, 300, 50):
        monkeypatch.setattr(vardemem, "MATCH_LIMIT", limit)
        assert world.found("alpha beta gamma")[0] == "gamma beta alpha"
        assert world.found("beta quokka")[0] == "quokka beta"
        assert world.do("recall", query="alpha beta")["more_is_estimate"]


@pytest.mark.parametrize("pattern", [r"^b", r"a$", r"(?i)É", "\0", r"%", r"(a)\1"])
def test_a_pattern_finds_exactly_what_python_finds(world, pattern):
    texts = ["a\nb", "ab", "é", "x\0aa", "100%"]
    world.load({"date": days_ago(1), "text": text} for text in texts)
    assert set(world.found(pattern, regex=True)) == {text for text in texts if re.search(pattern, text, re.MULTILINE)}


def test_a_pattern_with_many_matches_gives_the_newest(world):
    world.diary(100)
    result = world.do("recall", query=r"Day \d+ of", regex=True, limit=2)
    assert [fact["date"] for fact in result["facts"]] == [days_ago(1), days_ago(2)]
    assert result["more"] == 98


def test_a_runaway_pattern_is_stopped(world, monkeypatch):
    monkeypatch.setattr(vardemem, "PATTERN_SECONDS", 1)
    world.add("a" * 60 + "!")
    with pytest.raises(vardemem.Refusal, match="Simplify"):
        world.found("(a+)+$", regex=True)


def test_an_interrupt_during_a_pattern_is_taken_for_neither_damage_nor_slowness(world, monkeypatch):
    def interrupt(text):
        raise KeyboardInterrupt

    world.add("Anything")
    monkeypatch.setattr(vardemem, "compile_pattern", lambda call, text: types.SimpleNamespace(search=interrupt))
    with pytest.raises(KeyboardInterrupt):
        world.found("any", regex=True)


def test_episodes_expire_from_search_and_never_reach_the_page(world):
    world.add("Old episode", type="episode", date=days_ago(31))
    world.add("New episode", type="episode", date=days_ago(29))
    assert world.found("episode", type="episode") == ["New episode"]
    assert world.found("episode") == world.found() == ["New episode"]
    assert "episode" not in world.page()
    world.do("config", name="episode_days", value=60)
    assert len(world.found("episode")) == 2


def test_a_fact_is_not_stored_twice_but_a_note_is(world):
    id = world.add("The server uses port 80", type="fact")
    assert f"duplicate of fact {id}" in world.cli("add", "the server uses  port 80.", "--type", "fact").stdout
    notice = world.cli("add", "The server uses port 8080", "--type", "fact").stderr
    assert id in notice
    assert world.add("Same") != world.add("Same")
    assert len(world.texts()) == 4
    assert world.shell(notice.partition("replaces that: ")[2]).returncode == 0
    assert world.found("port") == ["The server uses port 8080"]


def test_the_case_of_a_flag_is_no_duplicate(world):
    assert world.add("Run ls -r", type="skill") != world.add("Run ls -R", type="skill")


def test_a_correction_replaces_the_old_entry_everywhere_but_in_the_journal(world):
    world.diary(200)
    world.add("Today")
    line = next(line for line in world.do("read")["lines"] if line["days"] > 1)
    old = world.add("Apache listens on port 80", date=line["first"], importance=5, tags="web")
    for due in world.do("due")["due"]:
        world.do("roll", text="Apache on port 80" if due["range"][:10] == line["first"] else "Work", **due)
    middle = world.add("It is 8000", supersedes=old)
    assert middle in world.cli("add", "x", "--supersedes", old, status=1).stderr
    new = world.add("It is 8080", supersedes=middle[:6])
    (fact,) = world.do("recall", query="apache port", tags="web")["facts"]
    assert (fact["id"], fact["text"], fact["replaces"]) == (new, "It is 8080", old)
    assert "8080" in world.page()
    assert "Apache" not in world.page() + world.do("due")["source"]
    assert "8000" not in world.page()
    assert [due["range"] for due in world.do("due")["due"]] == [vardemem.line_range(line)]
    assert f"SUPERSEDED by {middle}" in world.cli("show", old).stdout


def test_links_are_shown_both_ways(world):
    early = world.add("See [[Cache design|the design]] and [[Nowhere]]")
    design = world.add("# Cache design\nTwo tiers")
    later = world.add("Three tiers", link=f"refines:{design}")
    entries = {entry["id"]: entry for entry in world.do("show", what=days_ago(0))["entries"]}
    assert entries[early]["links"] == [f"mentions:{design}", "mentions:[[nowhere]]"]
    assert entries[later]["links"] == [f"refines:{design}"]
    assert entries[design]["linked_from"] == [f"mentions:{early}", f"refines:{later}"]
    assert "derived_from" in world.cli("add", "x", "--link", f"likes:{design}", status=1).stderr


def test_redact_needs_a_person_and_leaves_the_text_nowhere(world):
    secret = "Zebediah's diagnosis is private"
    source = [{"date": days_ago(age), "text": secret if age == 150 else f"Day {age}"} for age in range(200)]
    world.load(source)
    (fact,) = world.do("recall", query="Zebediah")["facts"]
    world.do(
        "roll",
        range=next(vardemem.line_range(line) for line in world.do("read")["lines"] if line["last"] >= fact["date"]),
        text=secret,
    )
    world.cli("finalize", input=secret, status=1)
    world.cli("hook", "start", input="{}")
    assert "Only a person" in world.cli("redact", fact["id"], input="y\n", status=1).stderr
    assert world.terminal("redact", fact["id"], typed="n\n")[0] == 1
    assert world.found("Zebediah")
    status, screen = world.terminal("redact", fact["id"])
    assert status == 0
    assert "Git history" in screen
    assert world.load(source)["added"] == 0
    world.load([{"date": fact["date"], "text": f"Reworded\n{secret}"}])
    assert world.found("Zebediah") == []
    assert world.texts(fact["id"]) == ["[redacted]"]
    assert world.do("doctor")["ok"]
    assert [path for path in world.store.rglob("*") if path.is_file() and b"ebediah" in path.read_bytes()] == []


def test_redacting_part_of_an_update_or_a_typed_note_costs_nothing_else(world):
    changes = world.do(
        "finalize", reply=block(changelog_append=["Kept", "Private words"], new_tasks=["Private title"])
    )["changes"]
    (path,) = world.journal()
    path.write_text(path.read_text() + "\nPrivate and typed\n")
    for id in (changes[0]["id"], changes[2]["id"], world.do("recall", query="typed")["facts"][0]["id"]):
        world.do("redact", id=id, person=True)
    assert "Private" not in path.read_text()
    assert "Kept" in world.texts()
    assert world.do("doctor")["ok"]
    assert [(task["id"], task["title"]) for task in world.do("task list")["tasks"]] == [("TASK-001", "[redacted]")]


@pytest.mark.parametrize("hash", ["8293175a48", "8293175048", "a293175048", "1234e56aed", "2019031fed"])
def test_any_start_of_a_hash_finds_its_entry(world, hash):
    world.add(f"Fixed in {hash}")
    world.add("Fixed in 5550001a48")
    assert [world.found(hash[:length]) for length in (7, 8, 10)] == [[f"Fixed in {hash}"]] * 3
