"""Import of Markdown notes: every word arrives, on the right day."""

import os
import random
import re

import pytest
from support import days_ago, folder_of, import_twice


def test_the_date_may_be_anywhere_in_the_path_and_skipped_files_are_named(world):
    names = [
        "2026-03-04.md",
        "journal-2026-03-04.md",
        "2026_03_04.md",
        "2026-03-04-slug.md",
        "2026-03-04/142210-slug.md",
        "2026/03/04.md",
    ]
    skipped = {
        "03-04-2026.md": "Which month?",
        "2026-03-05.md": b"caf\xe9",
        "2026-03-06.png": "x",
        "2999-01-01.md": "Later",
        "2026-03-07.md": "# 2026-03-07\n",
    }
    result = import_twice(
        world, folder_of(world, {**{name: f"Written in file {at}" for at, name in enumerate(names)}, **skipped})
    )
    assert result["added"] == len(world.texts("2026-03-04")) == 6
    assert {row["file"] for row in result["skipped"]} == set(skipped)
    assert all(row["reason"] for row in result["skipped"])


@pytest.mark.parametrize("ending", ["\n", "\r\n"])
def test_markdown_notes_get_useful_headlines(world, ending):
    files = {
        "2026-03-01.md": (
            "\ufeff---\ntags: [work]\n---\n# Sunday, 1 March 2026\n\n## 14:05\nFixed the parser\n```\n"
            "## not a heading\n```\n## 09:00 — Planned the next release\nWith [[Sam]]\n"
        ),
        "2026-03-02.md": "- Met the bank\n  - about the loan\n- Bought milk\n",
        "2026-03-03.md": "# 2026-03-03\n## Done\n- Shipped search\n- Wrote docs\n",
        "diary.md": "# Diary\n## 2026-03-04 — Moved to the new office\nBoxes\n## 2026-03-05\nUnpacked\n",
    }
    top = folder_of(world, {name: content.replace("\n", ending) for name, content in files.items()})
    assert import_twice(world, top)["skipped"] == []
    expected = [
        "Planned the next release; Fixed the parser",
        "Met the bank; Bought milk",
        "Done: Shipped search",
        "Moved to the new office",
        "Unpacked",
    ]
    assert [line["text"] for line in world.do("read")["lines"]] == expected
    assert len(world.found(tags="work")) == 2
    assert "Met the bank\n  - about the loan" in world.texts()
    for addition in ("- Took a call", "- Went home"):
        with (top / "2026-03-03.md").open("a") as file:
            file.write(addition + "\n")
        assert world.do("import", path=str(top))["added"] == 1
        assert world.texts("2026-03-03")[-1] == addition


def test_an_edited_note_supersedes_its_earlier_self(world):
    for mark, port in ((" ", 80), ("x", 8000), ("x", 8080)):
        import_twice(
            world,
            folder_of(world, {"2026-03-06.md": f"- [{mark}] Call Bob\n- The server port is {port}\n- Had lunch\n"}),
        )
    assert sorted(world.found()) == ["Had lunch", "The server port is 8080", "[x] Call Bob"]


def test_the_clutter_of_note_taking_apps_leads_no_day(world):
    files = {
        "2026/03-March/01.md": (
            "---\nmood: great\n---\n<< [[2026-02-28]] | [[2026-03-02]] >>\n```dataview\nLIST\n```\nFixed the heater"
        ),
        "journals/2026_03_02.md": "collapsed:: true\n- Met Sam",
        "logseq/bak/2026-03-09T10.md": "An old copy",
        "week-2026-03-03.md": "## 2026-03-03 — Tue\nPainted\n## 2026-03-04 — Wed\nDried",
        "202603051405.md": "## Deadline 2999-01-01\nFar off",
    }
    import_twice(world, folder_of(world, files))
    lines = [(line["first"][-1], line["text"]) for line in world.do("read")["lines"]]
    assert lines == list(
        zip("12345", ["Fixed the heater", "Met Sam", "Painted", "Dried", "Deadline 2999-01-01: Far off"])
    )
    assert world.do("show", what="2026-03-01")["entries"][0]["text"].endswith("(mood: great)")


def test_auto_memory_is_imported_and_a_changed_file_supersedes_its_entry(world):
    memory = "---\nname: db-port\ndescription: The database port\nmetadata:\n  type: project\n---\nIt is {}.\n"
    top = folder_of(world, {"db.md": memory.format(5432), "MEMORY.md": "# Memory\n- [Port](db.md) — the port\n"})
    assert [row["file"] for row in import_twice(world, top)["skipped"]] == ["MEMORY.md"]
    os.utime(top / "db.md", (10**9, 10**9))
    assert world.do("import", path=str(top))["added"] == 0
    (top / "db.md").write_text(memory.format(6543))
    world.do("import", path=str(top))
    assert world.found("database port", type="fact", tags="project") == ["The database port\nIt is 6543."]


def entries(world):
    return [(entry["date"], entry["type"], entry["text"]) for entry in world.do("export")["records"]]


class Writer:
    """Makes up notes in which each word comes once."""

    def __init__(self, seed):
        self.random, self.count = random.Random(seed), 0

    def words(self, most=7):
        self.count += most
        return " ".join(f"w{self.count - at}x" for at in range(self.random.randint(1, most)))

    def day(self):
        return f"2026-{self.random.randint(1, 12):02}-{self.random.randint(1, 28):02}"

    def pick(self, *forms):
        fillers = {
            "W": self.words,
            "D": self.day,
            "T": lambda: f"{self.random.randrange(24)}:{self.random.randint(10, 59)}",
        }
        return re.sub(r"\b[WDT]\b", lambda match: fillers[match[0]](), self.random.choice(forms))

    def heading(self):
        forms = ("W", "W", "D", "D — W", "W (D)", "T", "T W", "W T", "W D W", "Notes", "404", "[1.2] - D", "W (T UTC)")
        return "#" * self.random.randint(1, 4) + " " + self.pick(*forms, "Monday, 2 March 2026", "3/4/2026 W")

    def block(self):
        lists = ("- W\n- W", "- W\n  W\n  - W", "* W:\n  - W", "1. W\n2. W", "- [ ] W")
        clutter = ("status:: W", "[[W]] [[W]]", "```\n## W\n```", "---", "| W | W |", "> W", "Date: D", "~~~\nW")
        return self.pick("W", "W\nW", *lists, *clutter)

    def note(self):
        opening = self.pick("", "", "---\nW\n---\n", "---\ntitle: W\nmood: W\n# W\n---\n", "---\ndate: D\n---\n")
        blocks = [self.random.choice([self.heading, self.block])() for _ in range(self.random.randint(0, 8))]
        blocks.insert(self.random.randint(0, len(blocks)), self.words())
        return opening + self.random.choice(["\n", "\n\n"]).join(blocks) + "\n"

    def folder(self):
        names = ("D.md", "D-slug.md", "adr/0001-a.md", "CHANGELOG.md", "progress.txt", "MEMORY.md", "bank/context.md")
        files = {f"f{at}/{self.pick(*names)}": self.note() for at in range(25)}
        return {**files, "m.md": self.pick("---\nname: n\ndescription: W\nowner: W\n---\n") + self.note()}


@pytest.mark.parametrize("seed", range(int(os.environ.get("VARDEMEM_TEST_SEEDS", 8))))
def test_every_word_of_generated_notes_arrives_and_a_second_import_adds_nothing(world, seed):
    files = Writer(seed).folder()
    assert import_twice(world, folder_of(world, files))["skipped"] == []
    stored = {}
    for record in world.do("export")["records"]:
        stored.setdefault(record["data"]["file"], set()).update(
            re.findall(r"\w+", record["text"] + " " + record["date"])
        )
    for name, content in files.items():
        words = set(re.findall(r"\w+", content)) - {"title", "date", "name", "n", "description"}
        assert any(words <= arrived for arrived in stored.values()), (name, content)


@pytest.mark.parametrize(
    "heading",
    [
        "Standup moved to 10:30",
        "Session 1 (14:00 UTC)",
        "Cycle 66 — 2026-02-28T15:04Z",
        "404",
        "Market 12 2025 plan",
        "10:30 is the new standup time",
        "Plan for 2026-12-01 launch",
        "Notes on 2026-02-01 outage",
        "Plan for 2999-12-01 launch",
    ],
)
def test_a_heading_keeps_its_words_and_its_files_day(world, heading):
    content = f"## {heading}\nSome text\n## Ideas on 2026-01-05 retro\nMore"
    import_twice(world, folder_of(world, {"2026-03-04.md": content}))
    assert len([text for text in world.texts("2026-03-04") if text.startswith(heading)]) == 1
    assert len(world.texts()) == len(world.texts("2026-03-04")) == 2


def test_a_titled_file_is_one_entry_and_a_decision_record_is_a_decision(world):
    record = "# {}\n\nDate: 2026-02-12\n\n## Status\n\n{}\n\n## Decision\n\nSo.\n"
    files = {
        "2026-02-28.md": "# Cycle 66\n\n## What was done\n\n- Fixed the cache\n\n## Next steps\n\n## Commit receipts\n",
        "adr/0001-cents.md": record.format("1. Keep money in cents", "Accepted"),
        "adr/0002-mysql.md": record.format("2. Use MySQL for orders", "Superseded by 3"),
    }
    import_twice(world, folder_of(world, files))
    assert [(day, kind, text.partition("\n")[0]) for day, kind, text in entries(world)] == [
        ("2026-02-12", "decision", "1. Keep money in cents"),
        ("2026-02-12", "decision", "[superseded] 2. Use MySQL for orders"),
        ("2026-02-28", "note", "Cycle 66: Fixed the cache"),
    ]


def test_undated_sections_are_facts_dated_by_git_or_the_file(world):
    world.add("The plan is to ship on Friday")
    (world.folder / "docs").mkdir()
    (world.folder / "docs/MEMORY.md").write_text("# Shop\n\n## Build\n- Use make\n\n## Known issues\n- A flaky test\n")
    world.git("add", "-A")
    world.git("commit", "-qm", "Notes", "--date=2026-05-06T10:00:00Z")
    (world.folder / "docs/new.md").write_text("Run the tests with make check.")
    notices = world.do("import", path="docs")["notices"]
    assert [notice.rpartition("dated by ")[2] for notice in notices] == ["git.", "the file's time."]
    assert [entry for entry in entries(world) if entry[1] == "fact"] == [
        ("2026-05-06", "fact", "Build: Use make\n(Shop)"),
        ("2026-05-06", "fact", "Known issues: A flaky test"),
        (days_ago(0), "fact", "new: Run the tests with make check."),
    ]
    assert "(dated by: git)" in world.cli("show", "2026-05-06").stdout


def test_a_changelog_gets_its_dates_and_whole_sentences(world):
    released = "## [1.1.0] - 2026-04-11\n\n### Added\n\n- Retries for every call that is refused by the\n  gateway.\n"
    top = folder_of(world, {"CHANGELOG.md": f"# Changelog\n\n## Unreleased\n\n- Dropped XML\n\n{released}"})
    import_twice(world, top)
    assert [(line["first"], line["text"]) for line in world.do("read")["lines"]] == [
        ("2026-04-11", "[1.1.0] - 2026-04-11: Retries for every call that is refused by the gateway."),
        (days_ago(0), "Unreleased: Dropped XML"),
    ]


def test_a_dated_text_file_is_read_by_its_own_path_and_may_grow_at_the_top(world):
    old = "## 2026-01-18 - Added the login form\nIt works.\n"
    path = folder_of(world, {"progress.txt": "# Progress\n" + old}) / "progress.txt"
    assert world.do("import", path=str(path))["added"] == 1
    path.write_text("# Progress\n## 2026-01-19 - Added the logout link\n" + old)
    assert world.do("import", path=str(path))["added"] == 1
    assert [line["text"] for line in world.do("read")["lines"]] == ["Added the login form", "Added the logout link"]


@pytest.mark.parametrize(
    "name, form",
    [
        ("2026-03-04.md", "Redis listens on {}"),
        ("MEMORY.md", "## Redis\nIt listens on {}\n## Build\nUse make"),
        ("redis.md", "---\nname: redis\ndescription: Where Redis listens\n---\n{}"),
    ],
)
def test_a_note_that_is_edited_and_edited_back_stands_as_it_now_is(world, name, form):
    for port in ("6380", "6381", "6380", "6381", "6380"):
        import_twice(world, folder_of(world, {name: form.format(port)}))
        assert [text[-4:] for text in world.found("redis")] == [port]


def test_two_projects_memories_both_stay_and_a_correction_outlasts_a_new_import(world):
    top = folder_of(world, {"a/MEMORY.md": "## Port\nIt is 80", "b/MEMORY.md": "## Port\nIt is 90"})
    for name in "ab":
        world.do("import", path=str(top / name))
    assert sorted(world.found()) == ["Port: It is 80", "Port: It is 90"]
    world.add("Port: It is 81", supersedes=world.do("recall", query="80")["facts"][0]["id"])
    assert world.do("import", path=str(top))["added"] == 0
    assert sorted(world.found()) == ["Port: It is 81", "Port: It is 90"]


def test_auto_memory_is_dated_by_its_own_field(world):
    memory = "---\nname: a\ndescription: A\nmetadata:\n  modified: 2026-05-06T10:00:00.000Z\n---\nB"
    import_twice(world, folder_of(world, {"a.md": memory}))
    assert entries(world) == [("2026-05-06", "fact", "A\nB")]


def test_skipped_files_are_counted_by_reason(world):
    top = folder_of(world, {"2026-03-04.md": "A", "2026-03-05.md": b"\xe9", **{f"{n}.png": "" for n in range(1000)}})
    lines = world.cli("import", top).stdout.splitlines()
    assert lines[0] == "Skipped 0.png, 1.png, 10.png and 997 more: it is not a Markdown or text file."
    assert len(lines) == 4
    assert len(world.json("import", top, "--dry-run")["skipped"]) == 1001


@pytest.mark.parametrize(
    "content",
    [
        "- 2025-12-30: First\n- 2026-01-02: Second\n",
        "2025-12-30 - First\n2026-01-02 Second\n",
        "2025-12-30\nFirst\n\nFriday, 2026-01-02\nSecond\n",
        "2025-12-30\n==========\nFirst\n\n**2026-01-02**\nSecond\n",
        "## Dec 30, 2025\nFirst\n## Fri 2 Jan\nSecond\n",
        "## 2025年12月30日\nFirst\n## 2026年1月2日\nSecond\n",
    ],
)
def test_a_log_is_dated_however_it_marks_its_days(world, content):
    import_twice(world, folder_of(world, {"log.md": content}))
    assert [(day, re.search("First|Second", text)[0]) for day, _, text in entries(world)] == [
        ("2025-12-30", "First"),
        ("2026-01-02", "Second"),
    ]


def test_an_undated_note_is_known_by_its_files_name(world):
    files = {"Postgres.md": "Do not use.", "Memcached.md": "Do not use.", "Redis eviction.md": "## Policy\nLRU"}
    result = import_twice(world, folder_of(world, {**files, "Templates/Daily.md": "## Tasks"}))
    assert [world.found(query) for query in ("memcached", "eviction")] == [["Memcached: Do not use."], ["Policy: LRU"]]
    assert result["skipped"] == [{"file": "Templates/Daily.md", "reason": "it is a template"}]


@pytest.mark.parametrize("old, new", [("accepted", "rejected"), ("03-02", "03-19"), ("So.", "So.\n\nDropped since.")])
def test_any_edit_to_a_decision_record_supersedes_it_whole(world, old, new):
    record = "---\nstatus: accepted\ndate: 2026-03-02\n---\n# Use Mongo\n\nSo."
    for content in (record, record.replace(old, new)):
        import_twice(world, folder_of(world, {"adr/0001-a.md": content}))
    (fact,) = world.do("recall")["facts"]
    assert "Use Mongo\n" in fact["text"]
    assert new in fact["text"] + fact["date"]


def test_a_grown_note_whose_first_import_was_forgotten_arrives_whole_again(world):
    first = world.do("import", path=str(folder_of(world, {"2026-03-04.md": "Redis is on 6380."})))["id"]
    top = folder_of(world, {"2026-03-04.md": "Redis is on 6380.\nAnd it needs TLS."})
    world.do("import", path=str(top))
    world.do("forget", range=first)
    import_twice(world, top)
    assert sorted(world.found()) == ["And it needs TLS.", "Redis is on 6380."]


def test_a_redacted_line_of_an_undated_note_stays_out_when_the_file_changes(world):
    path = folder_of(world, {"MEMORY.md": "The door opens with zebra crossing."}) / "MEMORY.md"
    os.utime(path, (10**9, 10**9))
    world.do("import", path=str(path))
    world.do("redact", id=world.do("recall")["facts"][0]["id"], person=True)
    path.write_text(path.read_text() + "\nAnother line.")
    world.do("import", path=str(path))
    assert world.found() == ["[redacted]\nAnother line."]
