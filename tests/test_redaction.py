"""Redaction removes an entry's words from all that vardemem keeps, or names each place that still has them."""

import shutil
import sqlite3

import pytest
from stand_in import Session
from support import block, days_ago

import vardemem

PRIVATE = "Zebediah has a private diagnosis"


def redact(world, id):
    """What the user is told."""
    return "\n".join(world.do("redact", id=id, person=True)["notices"])


def files_with(world, word="ebediah"):
    tops = [world.home / ".local", world.folder / ".vardemem"]
    return [path for top in tops for path in top.rglob("*") if path.is_file() and word.encode() in path.read_bytes()]


def refuse(world, reply):
    with pytest.raises(vardemem.Refusal, match="saved in"):
        world.do("finalize", reply=reply)


def entry_ids(world, type):
    return [record["id"] for record in world.do("export")["records"] if record["type"] == type]


def test_a_reply_refused_before_the_store_existed_is_deleted(world):
    refuse(world, f"I noted that {PRIVATE}.")
    id = world.add(PRIVATE)
    assert len(files_with(world)) > 1
    redact(world, id)
    assert files_with(world) == []


@pytest.mark.parametrize(
    "text, reply",
    [
        ("Zebediah", "Zebediah"),
        ("Zebediah", "It was Zebediah, they say"),
        ("PIN 4821", "The PIN 4821"),
        (PRIVATE, PRIVATE.upper()),
        (PRIVATE, PRIVATE.replace(" ", "\n")),
        (f"First line\n{PRIVATE}", block(context=f"First line\n{PRIVATE}", tasks=[{"id": "TASK-9"}])),
        ("Åsa är sjukskriven", block(context="Åsa är sjukskriven", tasks=[{"id": "TASK-9"}])),
        ("张伟的诊断是抑郁症", "我记下了张伟的诊断是抑郁症。"),
        ("The door code for the office is x7k2m9q4", "Try x7k2m9q4"),
    ],
)
def test_a_refused_reply_with_the_words_is_deleted_and_no_other(world, text, reply):
    id = world.add(text)
    refuse(world, reply)
    refuse(world, "Nothing to do with it")
    redact(world, id)
    assert [path.read_text() for path in world.store.glob("local/refused/*")] == ["Nothing to do with it"]


def test_a_candidates_first_wording_in_its_review_is_named_and_can_be_redacted(world):
    id = world.do("rule propose", text=PRIVATE)["id"]
    world.do("rule approve", id=id, text="Keep health matters out of notes", person=True)
    (review,) = entry_ids(world, "review")
    assert review in redact(world, id)
    redact(world, review)
    assert files_with(world) == []
    assert "Keep health matters" in world.page()


def test_a_rule_file_with_the_words_is_named(world):
    id = world.rule(PRIVATE)
    (path,) = world.store.glob("rules/*/*.md")
    assert str(path) in redact(world, id)


def test_a_preference_with_the_words_is_named(world):
    id = world.add(PRIVATE)
    world.do("rule prefer", text=f"Remember that {PRIVATE}")
    told = redact(world, id)
    (path,) = files_with(world)
    assert str(path) in told


def test_a_reply_that_inherited_the_subject_is_named(world):
    id = world.do("message send", text="See me", subject=PRIVATE, to="bob")["id"]
    reply = world.do("message send", text="Will do", reply_to=id, actor="bob")["id"]
    assert reply in redact(world, id)
    redact(world, reply)
    assert files_with(world) == []


def test_the_later_entries_of_a_task_that_repeat_its_title_are_named(world):
    world.do("task add", title=PRIVATE)
    world.do("task start", id="1")
    first, second = entry_ids(world, "task")
    assert second in redact(world, first)
    redact(world, second)
    assert files_with(world) == []


@pytest.mark.parametrize("field", ["description", "evidence", "reasoning"])
def test_another_entry_with_the_words_of_a_tasks_field_is_named(world, field):
    world.do("task add", title="Call HR", **{field: PRIVATE})
    note = world.add(f"Heard that {PRIVATE}")
    assert note in redact(world, entry_ids(world, "task")[0])


@pytest.mark.parametrize("field", ["tags", "entities"])
def test_a_correction_that_inherited_a_private_label_loses_it_or_is_named(world, field):
    id = world.add("Met the patient", **{field: "zebediah-diagnosis-2"})
    later = world.add("Saw them on Monday", supersedes=id)
    told = redact(world, id)
    assert later in told or files_with(world) == []


def test_a_summary_of_another_day_with_the_words_is_named(world):
    id = world.add(PRIVATE, date=days_ago(3))
    world.add("Other work", date=days_ago(1))
    world.do("roll", range=days_ago(1), text=PRIVATE)
    told = redact(world, id)
    (path,) = files_with(world)
    assert str(path) in told


@pytest.mark.parametrize("sync", ["off", "on"])
@pytest.mark.parametrize("carried_by", ["copying", "importing"])
def test_the_private_store_behind_a_shared_one_loses_the_words_too(world, carried_by, sync):
    world.do("config", name="sync", value=sync)
    refuse(world, block(changelog_append=PRIVATE, tasks=[{"id": "TASK-009"}]))
    id = world.add(PRIVATE)
    world.do("roll", range=days_ago(0), text=PRIVATE)
    private, records = world.store, list(world.do("export")["records"])
    world.found("Zebediah")
    world.do("init", shared=True)
    if carried_by == "copying":
        shutil.copytree(private / "journal", world.store / "journal", dirs_exist_ok=True)
    else:
        world.load(records)
    redact(world, id)
    assert files_with(world) == []


def test_restore_does_not_bring_back_what_was_redacted(world):
    world.do("init", shared=True)
    id = world.add(PRIVATE)
    redact(world, id)
    shutil.rmtree(world.store / "journal")
    world.do("restore")
    assert world.texts(id) == ["[redacted]"]
    assert files_with(world) == []


def test_a_text_that_git_brings_back_leaves_no_trace_in_a_new_index(world, monkeypatch):
    real_connect = sqlite3.connect

    def connect_as_most_builds_do(*given, **options):
        db = real_connect(*given, **options)
        db.execute("PRAGMA secure_delete = OFF")  # Debian's has it on
        return db

    monkeypatch.setattr(sqlite3, "connect", connect_as_most_builds_do)
    id = world.add("Notes\n" + f"{PRIVATE}\n" * 900, date=days_ago(3))
    ((path, before),) = world.journal().items()
    redact(world, id)
    path.write_bytes(before)
    world.call().memory.delete_index()
    assert world.texts(id) == ["[redacted]"]
    assert files_with(world) == [path]


def test_what_the_hooks_kept_of_a_session_loses_the_words(world):
    id = world.add(PRIVATE)
    world.do("task add", title="Call HR")
    session = Session(world).start()
    session.say(f'```vem_update v1\n{{"context": "{PRIVATE}" oops}}\n```')
    session.stop(last_assistant_message=PRIVATE)
    redact(world, id)
    assert files_with(world) == []


@pytest.mark.parametrize("to", ["bob", ""])
def test_a_redacted_message_reaches_nobody(world, to):
    redact(world, world.do("message send", text=PRIVATE, to=to, actor="ann")["id"])
    for agent in ("bob", "carol"):
        assert world.do("message list", agent=agent)["messages"] == []
        assert "redacted" not in world.page(agent=agent)


def test_a_redacted_reply_leaves_the_rest_of_its_thread(world):
    first = world.do("message send", text="Who is away?", to="bob", actor="ann")["id"]
    second = world.do("message send", text=PRIVATE, reply_to=first, actor="bob")["id"]
    world.do("message send", text="Thanks", reply_to=second, actor="ann")
    redact(world, second)
    thread = world.do("message list", thread=first, actor="ann")["messages"]
    assert {message["text"] for message in thread} == {"Who is away?", "Thanks"}


def test_redacting_a_tasks_first_entry_says_that_its_steps_are_gone_and_keeps_its_links(world):
    world.do("task add", title="First")
    world.do("task add", title=PRIVATE, validation="pytest", priority="high", depends_on="1")
    assert "validation_steps" in redact(world, entry_ids(world, "task")[1])
    task = world.do("task show", id="2")
    assert task["priority"] == "high"
    assert task["depends_on"] == ["TASK-001"]


def test_a_redacted_candidate_no_longer_waits_for_review(world):
    redact(world, world.do("rule propose", text=PRIVATE, confidence=0.9)["id"])
    assert world.do("rule list")["pending"] == 0
    assert world.do("rule stats")["buckets"][0]["waiting"] == 0


@pytest.mark.parametrize("copy_name", ["0.md", "z.md"])
def test_a_marker_hides_a_copy_of_its_entry_even_before_the_record_of_the_redaction_arrives(world, copy_name):
    id = world.add(PRIVATE, date=days_ago(1))
    ((path, content),) = world.journal().items()
    redact(world, id)
    next(world.store.glob(f"journal/*/{days_ago(0)}.md")).unlink()
    path.with_name(f"{path.stem}.{copy_name}").write_bytes(content)
    assert world.texts() == [vardemem.REDACTED]
