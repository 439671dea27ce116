"""Rules that come with the work: by a file's path, a tag or an object."""

import pytest
from stand_in import Session

import vardemem

RULE = "Never edit a merged migration.\nAdd a new one."
TOLD = f"{vardemem.RULES_HEADING}\n- [mandatory] Never edit a merged migration.\n  Add a new one."


@pytest.mark.parametrize(
    "glob, matching, others",
    [
        ("db/**", "db/a.sql db/x/y/a.sql", "db src/db/a.sql dbx/a.sql"),
        ("db/", "db/a.sql src/db/a.sql", "dbx/a.sql"),
        ("/db", "db/a.sql", "src/db/a.sql"),
        ("*.sql", "a.sql db/x/a.sql", "a.sqlite"),
        ("src/*.py", "src/a.py src/.a.py", "src/x/a.py lib/src/a.py"),
        ("src/**/test_*.py", "src/test_a.py src/x/y/test_a.py", "test_a.py src/a.py"),
        ("app/[id]/*.[ch]", "app/[id]/a.c", "app/[id]/a.d"),
    ],
)
def test_globs(glob, matching, others):
    paths = f"{matching} {others}".split()
    assert [path for path in paths if vardemem.glob_matches(glob, path)] == matching.split()


@pytest.mark.parametrize(
    "matter",
    [
        "paths: db/**, *.{ts,tsx}",
        'paths: ["db/**", "*.{ts, tsx}"]',
        'paths:\n  - "db/**"\n  - "*.{ts,tsx}"',
        "paths: db/** *.ts *.tsx",
        "Paths: db/** , *.ts, *.tsx,  # the schema",
        "paths: db\\**, *.ts, *.tsx",
    ],
)
def test_paths_may_be_written_in_the_usual_ways(world, matter):
    world.rule_file("a", f"---\n{matter}\n---\nAsk first")
    assert world.do("rule list")["rules"][0]["paths"] == ["db/**", "*.ts", "*.tsx"]


@pytest.mark.parametrize("glob", ["!db/**", "../x", "~/x", "{a,b}" * 50])
def test_a_glob_that_could_never_match_or_has_no_end_is_refused(world, glob):
    with pytest.raises(vardemem.Refusal, match="glob"):
        world.do("rule propose", text="Ask first", paths=[glob])


def test_paths_survive_approval_editing_and_export(world):
    id = world.json("rule", "propose", RULE, "--paths", f"{world.folder}/db/**,*.{{c,h}}", "--paths", "x")["id"]
    world.do("rule approve", id=id, person=True)
    world.do("rule edit", id=id, text="Other words", person=True)
    assert "in /db/**, in *.c, in *.h, in x" in world.cli("rule", "list").stdout
    other = world.at(world.folder.parent / "other").make_repository()
    (world.home / "all.jsonl").write_text(world.cli("export").stdout)
    other.cli("import", world.home / "all.jsonl")
    assert other.do("rule list", pending=True)["candidates"][-1]["paths"] == ["/db/**", "*.c", "*.h", "x"]
    world.do("rule edit", id=id, paths=[""], person=True)
    assert "Other words" in world.page()


def test_the_same_words_for_other_files_are_no_duplicate(world):
    world.rule(RULE, paths=["db/**"])
    assert "duplicate" in world.do("rule propose", text=RULE, paths=["db/**"])
    assert "duplicate" not in world.do("rule propose", text=RULE, paths=["web/**"])
    assert "duplicate" not in world.do("rule propose", text=RULE)


def test_a_rule_with_paths_is_counted_on_the_page_and_comes_once_with_its_file(world):
    world.rule(RULE, paths=["db/**"], importance="mandatory")
    session = Session(world).start()
    assert "merged migration" not in session.page
    assert "db/** (1)" in session.page
    assert session.read("src/a.py") == ""
    assert world.do("rule list")["rules"][0]["delivered"] == "never"
    assert session.read("db/001.sql") == TOLD
    assert session.read("db/002.sql") == ""
    assert world.do("rule list")["rules"][0]["delivered"] != "never"
    assert session.start("compact").read("db/002.sql") == TOLD


def test_a_path_from_the_top_stays_there_and_may_have_spaces(world):
    world.rule_file("a", "---\npaths: ./README.md, **/my notes.md\n---\nAsk first")
    assert Session(world, "a").read("docs/README.md") == ""
    assert "Ask first" in Session(world, "b").read("README.md")
    assert "Ask first" in Session(world, "c").read("docs/my notes.md")


@pytest.mark.parametrize("command", ["cat db/1.sql|head", "sed -i s/a/b/ db/*.sql", "git rm db/0.sql", 'cat "db/a b"'])
def test_a_shell_command_that_names_the_files_brings_the_rule(world, command):
    world.rule(RULE, paths=["db/**"], importance="mandatory")
    (world.folder / "db").mkdir()
    (world.folder / "db/a b").touch()
    assert Session(world).ran(command) == TOLD


@pytest.mark.parametrize("prompt", ["change things in db/.", "update the Makefile", "请修改db/001.sql文件"])
def test_a_prompt_that_names_the_files_brings_the_rule(world, prompt):
    world.rule(RULE, paths=["db/**", "Makefile"], importance="mandatory")
    (world.folder / "db").mkdir()
    (world.folder / "Makefile").touch()
    assert Session(world).prompt(prompt) == TOLD


def test_recall_gives_the_rules_for_files(world):
    world.rule(RULE, paths=["db/**"], importance="mandatory")
    assert TOLD in world.cli("recall", "--constraints", "--files", "db/a.sql").stdout
    assert TOLD not in world.cli("recall", "--constraints", "--files", "a.sql").stdout


def test_a_pinned_rule_is_on_the_page_and_is_not_repeated(world):
    world.rule(RULE, paths=["db/**"], pin=True)
    session = Session(world).start()
    assert "merged migration" in session.page
    assert session.read("db/001.sql") == ""


def test_a_tag_comes_when_a_prompt_or_a_path_names_it(world):
    world.rule(RULE, tags=["migrations"], importance="mandatory")
    assert Session(world, "a").prompt("Tidy the styles") == ""
    assert Session(world, "b").prompt("Write a migration for this") == TOLD
    assert Session(world, "c").read("app/migrations/0001.py") == TOLD


def test_an_objects_rule_comes_when_the_prompt_names_it(world):
    world.rule("Invoice them quarterly", scope="object:Acme Corp")
    session = Session(world)
    assert session.prompt("Bill Acme Corporation") == ""
    assert "[important, about acme corp] Invoice them quarterly" in session.prompt("Bill Acme Corp.")


def test_a_candidate_and_another_users_rule_never_come(world):
    world.do("rule propose", text="Not approved", paths=["db/**"])
    world.rule("Not yours", paths=["db/**"], scope="user:someone")
    assert Session(world).read("db/a.sql") == ""


def test_a_rule_that_was_reworded_comes_again(world):
    id = world.rule("Ask first, and wait", paths=["db/**"])
    session = Session(world)
    assert session.read("db/a.sql")
    world.do("rule edit", id=id, text="Ask first", person=True)
    assert session.read("db/a.sql").endswith("] Ask first")


def test_rules_that_do_not_fit_are_counted_and_come_next_time(world):
    for letter, grade in zip("abc", ("advisory", "important", "mandatory")):
        world.rule(f"{letter} " * 1900, paths=["db/**"], importance=grade)
    session = Session(world)
    first, second = session.read("db/a.sql"), session.read("db/a.sql")
    assert len(first) < 10_000
    assert "1 more of 3 rules" in first
    assert [text.count("- [") for text in (first, second)] == [2, 1]
    assert "[advisory]" in second
