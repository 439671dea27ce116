"""Questions about time, and results that may no longer be true."""

import time

import pytest
from support import days_ago

import vardemem

DIARY = {  # today is Wednesday, 17 June 2026
    "2025-06-10": "Opened the shop",
    "2026-03-05": "What we did yesterday and last week happened again",
    "2026-05-12": "Painted the door",
    "2026-06-09": "Tuned the cache",
    "2026-06-15": "Met the bank",
    "2026-06-16": "Fixed the till",
    "2026-06-17": "Swept the floor",
}


@pytest.fixture
def diary(world):
    world.shift = int(vardemem.instant_of("2026-06-17T12:00:00Z") / 10**6 - time.time())
    world.load({"date": day, "text": text} for day, text in DIARY.items())
    return world


@pytest.mark.parametrize(
    "question, days",
    [
        ("what did we do on 2026-06-09", ["06-09"]),
        ("what happened on 9 June?", ["06-09"]),
        ("what did we do yesterday", ["06-16"]),
        ("yesterday's work", ["06-16"]),
        ("what did we decide yesterday?", ["06-16"]),
        ("what changed today", ["06-17"]),
        ("what did we do on Monday", ["06-15"]),
        ("what did we work on 2 days ago", ["06-15"]),
        ("what happened this week", ["06-17", "06-16", "06-15"]),
        ("what happened last week", ["06-16", "06-15", "06-09"]),
        ("the past 2 days", ["06-17", "06-16", "06-15"]),
        ("what did we do in May", ["05-12"]),
        ("what did we do on 2026-06-10", []),
    ],
)
def test_a_question_about_days_gives_their_entries(diary, question, days):
    assert diary.found(question) == [DIARY["2026-" + day] for day in days]


def test_the_words_of_a_dated_question_still_count(diary):
    diary.add("Tuned the cache again and again: the cache", date="2026-03-01")
    assert diary.found("cache last week")[0] == "Tuned the cache"
    diary.add("The freeze starts on 2026-06-10", date="2026-03-02")
    assert diary.found("2026-06-10") == ["The freeze starts on 2026-06-10"]


def test_days_may_be_given_as_today_yesterday_and_7d(diary):
    assert diary.found(since="yesterday") == ["Swept the floor", "Fixed the till"]
    assert diary.found(since="2w", until="7d") == ["Tuned the cache"]
    assert diary.texts("Today") == ["Swept the floor"]
    assert diary.texts("2d..yesterday") == ["Met the bank", "Fixed the till"]
    assert diary.texts("100d") == []
    assert "8d..today" in diary.do("show", what="8d")["notices"][0]
    assert diary.do("add", text="Late", date="7d")["date"] == "2026-06-10"
    assert [record["text"] for record in diary.do("export", since="today")["records"]] == ["Swept the floor"]


@pytest.mark.parametrize("word", ["latest", "current", "now", "next"])
def test_a_question_about_the_present_puts_the_newer_entry_first(world, word):
    world.add("Release status: blocked", date=days_ago(280))
    world.add("The release went out, status green", date=days_ago(10))
    assert world.found(f"{word} release status")[0] == "The release went out, status green"


def test_an_entry_that_a_later_one_may_have_changed_points_to_it(world):
    world.add("The API port is 8080", date=days_ago(200))
    world.add("Documented the API port", date=days_ago(30))
    moved = world.add("Moved the API from its old port to 9090", date=days_ago(10))
    world.add("Moved the API docs", date=days_ago(5))
    facts = {fact["text"]: fact for fact in world.do("recall", query="API port")["facts"]}
    assert facts["The API port is 8080"]["later"]["id"] == moved
    assert "later" not in facts["Moved the API from its old port to 9090"]
    assert "9090" in world.cli("recall", "API port", "--limit", "1").stdout
    assert f"The API port is 8080 [see the later {moved}" in world.cli("recall", "API port").stdout
    for vague in ("port", "API port of the staging server behind our blue proxy cluster"):
        assert "see the later" not in world.cli("recall", vague).stdout


def test_a_replaced_state_is_marked_with_the_current_one(world):
    world.do("context set", current_state="Deploy is blocked")
    assert "replaced" not in world.cli("recall", "is the deploy blocked?").stdout
    world.do("context set", current_state="All is live")
    assert world.do("recall", query="is the deploy blocked?")["facts"][0]["replaced_by"]["text"] == "All is live"
    assert "Deploy is blocked [replaced;" in world.cli("recall", "is the deploy blocked?").stdout


@pytest.mark.parametrize("given", [{"query": "redis"}, {}, {"query": "Redis", "regex": True}])
def test_many_states_do_not_crowd_out_the_other_hits(world, given):
    world.load({"date": days_ago(90), "text": f"We have Redis fact {at}", "type": "fact"} for at in range(12))
    world.load({"date": days_ago(at % 80), "text": f"Redis: Redis step {at}", "type": "state"} for at in range(400))
    assert [fact["type"] for fact in world.do("recall", **given)["facts"]] == ["state"] + ["fact"] * 9


@pytest.mark.parametrize("given", [{"query": "walrus"}, {"query": r"walrus \w+", "regex": True}])
def test_a_hit_starts_with_its_headline_and_then_gives_the_passage(world, given):
    world.add("# A long day\n" + "Routine words. " * 200 + "The walrus key is in the vault. " + "More words. " * 200)
    (text,) = world.found(**given)
    assert text.startswith("A long day … ")
    assert "walrus key" in text


def test_a_rule_comes_when_the_query_names_its_tag(world):
    world.rule("Migrate on staging first", tags="db")
    world.rule("Check the totals", tags="payments")

    def rules(query):
        return [rule["body"] for rule in world.do("recall", query=query, constraints=True)["constraints"]["rows"]]

    assert rules("add a column to the db") == ["Migrate on staging first"]
    assert rules("refund a payment") == ["Check the totals"]
    assert rules("restart dbus") == []
