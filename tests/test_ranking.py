"""Each ranking signal alone. A tie goes to the newer entry, so the right one is always older than its rivals."""

import pytest
from support import days_ago

import vardemem


def load_days(world, *days):
    """Record a list of texts for each day, oldest first. Unrelated entries come before them, to make words rare."""
    filler = [[f"Routine chore {number}"] for number in range(20)]
    diary = [*filler, *days]
    world.load({"date": days_ago(len(diary) - at), "text": text} for at, texts in enumerate(diary) for text in texts)


def test_a_rare_word_counts_for_more_than_a_common_one(world):
    load_days(world, ["Fixed the walrus"], ["Fixed the cache"], ["Moved the cache"], ["Tested the cache"])
    assert world.found("cache walrus")[0] == "Fixed the walrus"


def test_a_short_entry_borrows_words_from_the_one_before_it(world):
    load_days(
        world,
        ["Looked at the billing queue", "Raised the timeout", "Lunch break", "Team meeting"],
        ["Looked at the billing report", "Coffee break", "Short walk", "Lowered the timeout"],
    )
    assert world.found("billing timeout")[0] == "Raised the timeout"


def test_query_words_side_by_side_beat_the_same_words_apart(world):
    load_days(world, ["Fixed slow connection pool tests"], ["Fixed slow pool connection tests"])
    assert world.found("the connection pool")[0] == "Fixed slow connection pool tests"


def test_an_entry_that_opens_with_a_query_word_is_about_it(world):
    load_days(world, ["Redis replaced Memcached"], ["Valkey replaced Redis"])
    assert world.found("redis")[0] == "Redis replaced Memcached"


def test_a_statement_beats_a_question(world):
    load_days(world, ["We moved the cache."], ["We moved the cache?"])
    assert world.found("cache")[0] == "We moved the cache."


def test_an_important_entry_beats_an_ordinary_one(world):
    world.add("Raised the timeout", date=days_ago(2), importance=5)
    world.add("Lowered the timeout", date=days_ago(1))
    assert world.found("timeout")[0] == "Raised the timeout"


def test_an_identifier_spelt_exactly_beats_its_words(world):
    load_days(world, ["Rotated the refresh_token"], ["Rotated the refresh token"])
    assert world.found("where is refresh_token used")[0] == "Rotated the refresh_token"


def test_a_short_entry_beats_a_long_one(world):
    load_days(world, ["Fixed the cache"], ["Fixed the cache\n" + "Other work. " * 200])
    assert world.found("cache")[0] == "Fixed the cache"


def test_a_word_in_the_headline_beats_one_in_the_body(world):
    load_days(world, ["Fixed the cache\nMoved the queue"], ["Moved the queue\nFixed the cache"])
    assert world.found("cache")[0] == "Fixed the cache\nMoved the queue"


def test_a_word_that_the_query_repeats_counts_for_more(world):
    load_days(world, ["Fixed the cache"], ["Fixed the queue"])
    assert world.found("cache or queue, the cache")[0] == "Fixed the cache"


def test_a_word_in_an_entrys_paths_counts(world):
    world.load([{"date": days_ago(2), "text": "Raised the timeout", "files": ["src/billing.py"]}])
    world.load([{"date": days_ago(1), "text": "Lowered the timeout", "files": ["src/search.py"]}])
    assert world.found("billing timeout")[0] == "Raised the timeout"


def test_the_files_being_worked_on_are_favoured(world):
    world.load([{"date": days_ago(2), "text": "Raised the timeout", "files": ["src/billing.py"]}])
    world.load([{"date": days_ago(1), "text": "Lowered the timeout", "files": ["src/search.py"]}])
    assert world.found("timeout", files="src/billing.py")[0] == "Raised the timeout"


def test_a_query_for_the_latest_favours_new_entries(world):
    world.add("Release status: blocked", date=days_ago(270))
    world.add("The release went out, status green", date=days_ago(1))
    assert world.found("latest release status")[0] == "The release went out, status green"


def test_with_files_a_new_entry_beats_a_slightly_better_old_one(world):
    world.load([{"date": days_ago(270), "text": "Timeout raised", "files": ["src/billing.py"]}])
    world.load([{"date": days_ago(1), "text": "Lowered the timeout", "files": ["src/billing.py"]}])
    assert world.found("timeout", files="src/billing.py")[0] == "Lowered the timeout"


def test_a_tag_beats_a_word_in_the_text(world):
    world.add("Raised the timeout", date=days_ago(2), tags="billing")
    world.add("Lowered the billing timeout", date=days_ago(1))
    assert world.found("billing")[0] == "Raised the timeout"


def test_a_file_that_few_entries_are_about_counts_for_more(world):
    records = [{"date": days_ago(9), "text": "Raised the timeout", "files": ["a.py"]}]
    records += [{"date": days_ago(age), "text": "Lowered the timeout", "files": ["b.py"]} for age in range(1, 9)]
    world.load(records)
    assert world.found("timeout", files="a.py,b.py")[0] == "Raised the timeout"


def test_a_date_in_a_long_question_favours_its_day(world):
    load_days(
        world, ["Raised the timeout"], *([f"Other chore {number}"] for number in range(9)), ["Lowered the timeout"]
    )
    question = f"which timeout did somebody tune, check, review, measure, deploy and announce on {days_ago(11)}"
    assert world.found(question)[0] == "Raised the timeout"


@pytest.fixture
def crowded(world, monkeypatch):
    """More entries have the rarest word than a shortlist holds. The best are the oldest, which lose every tie."""
    texts = ["gamma beta alpha", "beta alpha", *["alpha"] * 150, *["beta"] * 200, *["gamma"] * 700, "delta"]
    world.load({"date": days_ago(len(texts) - at), "text": f"The {text}"} for at, text in enumerate(texts))
    monkeypatch.setattr(vardemem, "CANDIDATE_LIMIT", 100)
    return world


def test_with_enough_candidates_only_the_words_that_weigh_little_are_left_unread(crowded, monkeypatch):
    read = []
    matches = vardemem.Searcher.matches
    monkeypatch.setattr(vardemem.Searcher, "matches", lambda self, match: read.append(match) or matches(self, match))
    assert crowded.found("alpha beta gamma")[:2] == ["The gamma beta alpha", "The beta alpha"]
    assert '"beta"' in read
    assert '"gamma"' not in read


def test_with_few_candidates_even_the_commonest_word_is_read(crowded):
    assert crowded.found("delta gamma")[:2] == ["The delta", "The gamma"]
