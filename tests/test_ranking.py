"""Each ranking signal alone. A tie goes to the newer entry, so the right one is always older than its rivals."""

from support import days_ago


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


def test_a_word_elsewhere_on_the_same_day_counts(world):
    load_days(
        world,
        ["Raised the worker timeout", "Lunch break", "Team meeting", "Short walk", "Looked at billing"],
        ["Lowered the worker timeout"],
    )
    assert world.found("billing worker timeout")[0] == "Raised the worker timeout"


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
