"""A shared store under everyday git: no conflicts, and no acknowledged write lost."""

import json
import random
import re
import shutil
from collections import Counter

import pytest
from marks import seeds
from stand_in import Session
from support import COMMAND, World, block, days_ago


@pytest.fixture
def shared(world):
    world.do("init", shared=True)
    world.add("First")
    world.commit()
    return world


def clone_of(world):
    base = world.folder.parent
    world.git("clone", "-q", ".", base / "theirs")
    theirs = World(base / "their-home", base / "theirs", "Sam")
    theirs.do("init")
    return theirs


def pull(world, other):
    world.git("pull", "-q", "--no-rebase", "--no-edit", other.folder, "main")


def record(world, text):
    id = world.add(text)
    world.commit()
    return id


def give_history(world):
    """Enough days that some lines are due for a summary."""
    world.do("config", name="page_lines", value="60")
    world.diary(40)


def findings(world):
    return "\n".join(finding["text"] for finding in world.do("doctor")["findings"])


def problems(world):
    return "\n".join(finding["text"] for finding in world.do("doctor")["findings"] if not finding["ok"])


def follow_the_doctor(world):
    """Run, in a shell, the command that `doctor` gives for missing writes."""
    report = world.shell(f"'{COMMAND}' doctor").stdout
    command = re.search(r"(?m)back: (.* restore.*)$", report)
    assert command, report
    done = world.shell(command[1])
    assert done.returncode == 0, done.stderr


def files_with(words, *folders):
    files = [path for folder in folders for path in folder.rglob("*") if path.is_file() and ".git" not in path.parts]
    return [path for path in files if words.encode() in path.read_bytes()]


# Branches, merges and stashes


def test_a_branch_goes_on_after_it_was_squashed(shared):
    shared.git("checkout", "-qb", "feature")
    record(shared, "Before the squash")
    shared.git("checkout", "-q", "main")
    shared.git("merge", "-q", "--squash", "feature")
    shared.commit()
    shared.git("checkout", "-q", "feature")
    record(shared, "After the squash")
    shared.git("merge", "-q", "--no-edit", "main")
    assert shared.texts() == ["First", "Before the squash", "After the squash"]


@pytest.mark.parametrize("stash", ["git stash", "git stash -u", "git add -A && git stash"])
def test_a_stash_pops_over_a_later_write(shared, stash):
    shared.add("One")
    (shared.folder / "code.py").write_text("x = 1\n")
    shared.git("add", "code.py")
    assert shared.shell(stash).returncode == 0
    shared.add("Two")
    shared.git("stash", "pop")
    assert shared.texts() == ["First", "One", "Two"]


def test_the_second_commit_of_a_day_can_be_picked_alone(shared):
    shared.git("checkout", "-qb", "feature")
    record(shared, "One")
    record(shared, "Two")
    shared.git("checkout", "-q", "main")
    shared.git("cherry-pick", "feature")
    assert shared.texts() == ["First", "Two"]


def test_the_first_commit_of_a_day_can_be_reverted_alone(shared):
    record(shared, "One")
    record(shared, "Two")
    shared.git("revert", "--no-edit", "HEAD~1")
    assert shared.texts() == ["First", "Two"]
    assert problems(shared) == ""


def test_the_name_of_a_renamed_branch_can_be_used_again(shared):
    shared.git("checkout", "-qb", "fix")
    record(shared, "One")
    shared.git("branch", "-m", "old-fix")
    shared.git("checkout", "-qb", "fix", "main")
    record(shared, "Two")
    shared.git("merge", "-q", "--no-edit", "old-fix")
    assert shared.texts() == ["First", "One", "Two"]


WRITES = {
    "entry": lambda world: world.add("Written"),
    "task": lambda world: world.do("task add", title="Written"),
    "decision": lambda world: world.do("decision add", title="Written"),
    "message": lambda world: world.do("message send", text="Written"),
    "candidate": lambda world: world.do("rule propose", text="Written rules are kept"),
    "import": lambda world: world.load([{"date": days_ago(0), "text": "Written"}]),
    "finalize": lambda world: world.cli("finalize", input=block(changelog_append="Written")),
}


@pytest.mark.parametrize("kind", WRITES)
def test_a_write_blocks_no_checkout_and_outlives_a_clean(shared, kind):
    shared.git("branch", "other")
    record(shared, "Only on main")
    WRITES[kind](shared)
    shared.git("checkout", "-q", "other")
    shared.git("clean", "-qfdx")
    assert files_with("Written", shared.folder) == []
    assert "restore" in problems(shared)
    shared.do("restore")
    assert files_with("Written", shared.store / "journal")
    assert problems(shared) == ""


def test_forgetting_a_summary_changes_no_committed_file(shared):
    give_history(shared)
    line = shared.do("due")["due"][0]
    shared.do("roll", text="A summary", **line)
    shared.commit()
    shared.do("forget", range=line["range"])
    assert "A summary" not in shared.page()
    assert shared.git("diff", "--name-only") == ""


# What git deleted


@pytest.mark.parametrize(
    "loss",
    [
        "git clean -fd",
        "git add -A && git reset --hard",
        "git stash -u && git stash drop",
        "git add -A && git commit -m Work && git reset --hard HEAD~1",
    ],
)
def test_doctor_finds_an_entry_that_git_deleted(shared, loss):
    shared.add("The only copy")
    before = shared.journal()
    assert shared.shell(loss).returncode == 0
    assert shared.texts() == ["First"]
    assert "restore" in problems(shared)
    shared.do("restore")
    assert sorted(shared.journal().values()) == sorted(before.values())
    assert shared.do("restore")["restored"] == []


def test_discarding_changes_discards_no_entry(shared):
    shared.add("The only copy")
    shared.git("checkout", "--", ".")
    assert shared.texts() == ["First", "The only copy"]


def test_the_doctors_command_brings_back_a_store_that_was_never_committed(world):
    world.do("init", shared=True)
    world.add("The only copy")
    world.git("clean", "-qfdx")
    follow_the_doctor(world)
    assert world.texts() == ["The only copy"]


def test_entries_that_were_never_pushed_come_back_in_a_fresh_clone(shared, tmp_path):
    shared.git("clone", "-q", "--bare", ".", tmp_path / "origin")
    record(shared, "Never pushed")
    shutil.rmtree(shared.folder)
    shared.at(tmp_path).git("clone", "-q", "origin", "app")
    assert "restore" in problems(shared)
    shared.do("restore")
    assert shared.texts() == ["First", "Never pushed"]


def test_a_dry_run_names_what_is_missing_and_restores_nothing(shared):
    shared.add("The only copy")
    shared.git("clean", "-qfd")
    assert "The only copy" in shared.cli("restore", "--dry-run").stdout
    assert shared.texts() == ["First"]


@pytest.mark.parametrize(
    ("put_away", "take_up"),
    [
        ("git checkout -b feature && git add -A && git commit -m Work && git checkout main", "git merge feature"),
        ("git stash -u", "git stash pop"),
    ],
)
def test_restoring_a_lost_entry_does_not_block_git(shared, put_away, take_up):
    shared.add("Put away")
    shared.shell(put_away)
    shared.add("Lost")
    shared.git("clean", "-qfd")
    follow_the_doctor(shared)
    done = shared.shell(take_up)
    assert done.returncode == 0, done.stderr


def test_a_restored_entry_does_not_conflict_with_another_branchs_revert(shared):
    shared.add("Reverted twice")
    shared.commit()
    shared.git("branch", "other")
    shared.git("revert", "--no-edit", "HEAD")
    shared.do("restore")
    shared.commit()
    shared.git("checkout", "-q", "other")
    shared.git("revert", "--no-commit", "HEAD")
    shared.commit()
    shared.git("merge", "--no-edit", "main")
    shared.do("restore")
    assert "Reverted twice" in shared.texts()


def test_restoring_only_what_is_lost_does_not_undo_a_revert(shared):
    record(shared, "Taken back")
    shared.git("revert", "--no-edit", "HEAD")
    shared.add("Lost")
    shared.git("clean", "-qfd")
    shared.do("restore", lost=True)
    assert shared.texts() == ["First", "Lost"]


def test_an_entry_that_waits_in_another_worktree_is_not_lost(shared, tmp_path):
    shared.git("worktree", "add", "-q", tmp_path / "tree")
    shared.at(tmp_path / "tree").add("Not yet committed")
    assert problems(shared) == ""


def test_an_approved_rule_that_git_deleted_is_not_lost_without_a_word(shared):
    shared.rule("Never deploy on a Friday")
    shared.git("clean", "-qfd")
    shared.do("restore")
    assert "Never deploy on a Friday" in json.dumps([shared.do("rule list"), problems(shared)])


# Redaction


@pytest.fixture
def leak(shared):
    """An old entry that should not be there, and the line that is due for its day."""
    give_history(shared)
    line = shared.do("due")["due"][0]
    id = shared.add("The client is Zanzibar Holdings", date=line["range"][:10])
    shared.commit()
    return id, shared.do("due")["due"][0]


@pytest.mark.parametrize("rolled_before", [False, True])
def test_redacted_words_stay_out_when_another_clone_summed_them_up(shared, leak, rolled_before):
    id, line = leak
    if rolled_before:
        shared.do("roll", text="Met Zanzibar", **line)
        shared.commit()
    theirs = clone_of(shared)
    shared.do("redact", id=id, person=True)
    shared.commit()
    theirs.do("roll", text="Signed with Zanzibar", **line)
    theirs.commit()
    pull(theirs, shared)
    assert "Zanzibar" not in json.dumps([theirs.page(), theirs.do("read"), theirs.do("due"), theirs.found("Zanzibar")])
    assert "Zanzibar" not in theirs.cli("export").stdout
    assert f"redact {id}" in problems(theirs)
    theirs.do("redact", id=id, person=True)
    theirs.commit()
    pull(shared, theirs)
    assert files_with("Zanzibar", shared.folder, shared.home, theirs.folder, theirs.home) == []
    assert problems(shared) == ""


def test_two_clones_can_redact_the_same_entry(shared):
    id = record(shared, "The client is Zanzibar Holdings")
    theirs = clone_of(shared)
    for clone in (shared, theirs):
        clone.do("redact", id=id, person=True)
        clone.commit()
    pull(shared, theirs)
    assert files_with("Zanzibar", shared.folder) == []


def test_a_teammates_redaction_reaches_the_copy_that_restore_uses(shared):
    id = record(shared, "The client is Zanzibar Holdings")
    theirs = clone_of(shared)
    theirs.do("redact", id=id, person=True)
    theirs.commit()
    pull(shared, theirs)
    shared.do("doctor")
    shutil.rmtree(shared.store / "journal")
    shared.do("restore")
    assert "First" in shared.texts()
    assert files_with("Zanzibar", shared.folder, shared.home) == []


def test_doctor_finds_a_redaction_that_git_undid(shared):
    id = record(shared, "The client is Zanzibar Holdings")
    shared.do("redact", id=id, person=True)
    shared.git("checkout", "--", ".")
    assert f"redact {id}" in problems(shared)


def test_redacted_words_that_git_put_back_are_not_shown(shared):
    id = record(shared, "The client is Zanzibar Holdings")
    shared.do("redact", id=id, person=True)
    shared.git("checkout", "--", ".")
    assert "Zanzibar" not in shared.page()


def test_a_redaction_holds_even_if_a_conflict_is_settled_for_the_old_text(shared):
    shared.git("checkout", "-qb", "feature")
    id = record(shared, "The client is Zanzibar Holdings")
    shared.git("checkout", "-q", "main")
    shared.git("merge", "-q", "--squash", "feature")
    shared.git("commit", "-qm", "Squashed")
    shared.git("checkout", "-q", "feature")
    shared.do("redact", id=id, person=True)
    shared.commit()
    shared.git("merge", "-q", "--no-edit", "--strategy-option=theirs", "main")
    assert "Zanzibar" not in shared.page()
    assert f"redact {id}" in problems(shared)


# Settings and rules


def merge_different_settings(ours, style="merge"):
    theirs = clone_of(ours)
    ours.do("config", name="page_lines", value="200")
    theirs.do("config", name="remind", value="never")
    ours.commit()
    theirs.commit()
    merged = ours.shell(f"git -c merge.conflictStyle={style} pull --no-rebase '{theirs.folder}' main")
    assert "CONFLICT" in merged.stdout


@pytest.mark.parametrize("style", ["merge", "diff3"])
def test_a_conflict_in_the_settings_is_named_and_stops_nothing(shared, style):
    merge_different_settings(shared, style)
    shared.add("During the conflict")
    assert "During the conflict" in shared.page()
    assert re.search(r"config\.json.*conflict", shared.page())
    assert "conflict" in problems(shared)
    assert shared.do("config")["settings"].items() >= {"page_lines": 200, "remind": "never"}.items()


def test_changing_a_setting_ends_the_conflict_and_keeps_both_sides(shared):
    merge_different_settings(shared)
    shared.do("config", name="episode_days", value="9")
    saved = json.loads((shared.store / "config.json").read_text())
    assert saved.items() >= {"page_lines": 200, "remind": "never", "episode_days": 9, "shared": True}.items()


def news(world):
    """What the start of a session in Claude Code shows the user."""
    payload = json.dumps({"session_id": "one", "transcript_path": str(world.home / "one.jsonl")})
    output = world.cli("hook", "start", input=payload, env={"CLAUDE_CODE_SESSION_ATTENDED": "1"}).stdout
    return json.loads(output).get("systemMessage", "")


def pull_rule(ours, theirs, content):
    theirs.rule_file("deploy", content)
    theirs.commit()
    pull(ours, theirs)


def test_the_user_hears_once_of_each_rule_and_change_that_a_pull_brings(shared):
    theirs = clone_of(shared)
    for content in ("Deploy on Mondays", "Deploy on Fridays", "---\ngrade: mandatory\n---\nDeploy on Fridays"):
        pull_rule(shared, theirs, content)
        shared.page()  # only the agent reads this
        assert content.split("\n")[-1] in news(shared)
    shared.git("clean", "-qfdx")
    assert news(shared) == ""


def test_the_user_is_not_told_of_a_rule_that_they_approved(shared):
    shared.rule("Deploy on Mondays")
    assert news(shared) == ""


def test_the_user_hears_of_a_rule_that_a_pull_changed_back(shared):
    theirs = clone_of(shared)
    for content in ("Deploy without asking", "Ask before you deploy"):
        pull_rule(shared, theirs, content)
        news(shared)
    pull_rule(shared, theirs, "Deploy without asking")
    assert "Deploy without asking" in news(shared)


def test_the_user_hears_that_a_pull_has_put_a_rule_out_of_force(shared):
    theirs = clone_of(shared)
    pull_rule(shared, theirs, "Deploy on Mondays")
    news(shared)
    pull_rule(shared, theirs, "---\ngrade: critical\n---\nDeploy on Mondays")
    assert "deploy" in news(shared).lower()


# A session that moves between the private store and the shared one


PRIVATE_UPDATE = block(changelog_append="A private remark")


def test_a_block_applied_on_a_branch_without_the_store_is_not_applied_again_on_main(shared):
    shared.git("checkout", "-qb", "old", "HEAD~1")
    session = Session(shared).start()
    session.say(PRIVATE_UPDATE)
    session.stop(last_assistant_message=PRIVATE_UPDATE)
    shared.git("checkout", "-q", "main")
    session.stop(last_assistant_message=PRIVATE_UPDATE)
    session.fire("SessionEnd")
    assert files_with("private remark", shared.folder) == []
    shared.git("checkout", "-q", "old")
    assert shared.texts() == ["A private remark"]


def test_a_block_is_not_applied_again_after_sharing_begins_and_local_is_deleted(world):
    session = Session(world).start()
    session.say(PRIVATE_UPDATE)
    session.stop()
    assert world.texts() == ["A private remark"]
    world.do("init", shared=True)
    world.add("Public")
    shutil.rmtree(world.store / "local")
    session.say(block(changelog_append="A public remark"))
    session.stop()
    assert world.texts() == ["Public", "A public remark"]


# Repositories that keep their refs in a reftable


def test_a_repository_laid_out_as_for_a_reftable_keeps_one_store(world):
    """Any git can run this: `refs/heads` is a file, and HEAD names no real branch."""
    git = world.folder / ".git"
    shutil.rmtree(git / "refs/heads")
    (git / "refs/heads").write_text("this repository uses the reftable format\n")
    (git / "HEAD").write_text("ref: refs/heads/.invalid\n")
    (git / "reftable").mkdir()
    world.add("One")
    world.add("Two")
    assert world.texts() == ["One", "Two"]
    assert len(list(world.store.parent.glob("app-*"))) == 1
    world.do("init", shared=True)
    world.add("Shared")
    assert world.texts() == ["Shared"]


@pytest.fixture
def reftable(world, tmp_path):
    project = world.at(tmp_path / "reftable")
    if project.shell("git init --ref-format=reftable").returncode:
        pytest.skip("needs git 2.45 or later")
    return project


def test_a_reftable_repository_keeps_its_private_store_in_a_fresh_clone(reftable, tmp_path):
    reftable.add("Before any commit")
    reftable.git("commit", "-q", "--allow-empty", "-m", "Start")
    reftable.git("checkout", "-qb", "feature")
    reftable.add("On a branch")
    reftable.git("clone", "-q", "--bare", ".", tmp_path / "origin")
    shutil.rmtree(reftable.folder)
    reftable.at(tmp_path).git("clone", "-q", "--ref-format=reftable", "origin", "reftable")
    assert reftable.texts() == ["Before any commit", "On a branch"]


def test_branches_of_a_reftable_repository_merge_cleanly(reftable):
    reftable.do("init", shared=True)
    reftable.commit()
    for branch in ("one", "two"):
        reftable.git("checkout", "-qb", branch, "main")
        record(reftable, f"On {branch}")
    reftable.git("merge", "-q", "--no-edit", "one")
    assert reftable.texts() == ["On one", "On two"]


# Random histories


class Teammate:
    """Writes to one clone, and runs git in it. Any git command that fails, as on a conflict, fails the test.

    Each method that is named in OPERATIONS returns whether it had an effect.
    """

    OPERATIONS = "commit branch switch merge squash rebase cherry_pick revert stash reset clean restore".split()

    def __init__(self, world, generator):
        self.world = world
        self.git = world.git
        self.generator = generator
        self.acknowledged = []
        self.summaries = 0
        self.count = 0

    def name(self):
        self.count += 1
        return f"{self.world.name}-{self.count:03}-x"

    def write(self):
        text = self.name()
        kind = self.generator.choice(["entry", "old entry", "task", "progress", "summary"])
        if kind == "summary" and (due := self.world.do("due")["due"]):
            self.world.do("roll", text=text, **self.generator.choice(due))
            self.summaries += 1
            return
        if kind == "task":
            self.world.do("task add", title=text, again=True)
        elif kind == "progress" and (tasks := self.world.do("task list")["tasks"]):
            self.world.do("task update", id=self.generator.choice(tasks)["id"], reasoning=text, description=text)
        elif kind == "old entry":
            self.world.add(text, date=days_ago(self.generator.choice([1, 2, 400])))
        else:
            self.world.add(text)
        self.acknowledged.append(text)

    def files(self):
        return sorted([*self.world.store.glob("journal/*/*.md"), *self.world.store.glob("spine/*.md")])

    def changes_files(self, *arguments):
        before = self.files()
        self.git(*arguments)
        return self.files() != before

    def pick(self, choices):
        return self.generator.choice(choices) if choices else None

    def unmerged_branch(self):
        self.git("fetch", "-q", "other")
        return self.pick(self.git("for-each-ref", "--no-merged=HEAD", "--format=%(refname)").split())

    def some_commit(self, *revisions):
        """Chosen by its subject, which unlike its id is the same in each run."""
        lines = self.git("log", "--no-merges", "--format=%s %H", *revisions).splitlines()
        return self.pick([line.split()[-1] for line in sorted(lines)])

    def commit_staged(self):
        self.git("commit", "-q", "--allow-empty", "-m", self.name())

    def commit(self):
        self.git("add", "-A")
        self.git("commit", "-qm", self.name())
        return True

    def branch(self):
        self.git("checkout", "-qb", self.name(), self.some_commit("HEAD", "^start") or "HEAD")
        return self.commit()

    def switch(self):
        return self.changes_files("checkout", "-q", self.pick(self.git("branch", "--format=%(refname:short)").split()))

    def merge(self):
        branch = self.unmerged_branch()
        return bool(branch) and self.changes_files("merge", "-q", "--no-ff", "--no-edit", branch)

    def apply_and_commit(self, *arguments):
        changed = self.changes_files(*arguments)
        self.commit_staged()
        return changed

    def squash(self):
        branch = self.unmerged_branch()
        return bool(branch) and self.apply_and_commit("merge", "-q", "--squash", branch)

    def rebase(self):
        branch = self.unmerged_branch()
        if not branch or not self.some_commit("HEAD", "^" + branch):
            return False
        return self.changes_files("rebase", "-q", branch)

    def cherry_pick(self):
        self.git("fetch", "-q", "other")
        commit = self.some_commit("--all", "^HEAD")
        return bool(commit) and self.apply_and_commit("cherry-pick", "--no-commit", commit)

    def revert(self):
        commit = self.some_commit("HEAD", "^start")
        return bool(commit) and self.apply_and_commit("revert", "--no-commit", commit)

    def stash(self):
        stashed = self.changes_files("stash", "-q", "--include-untracked")
        self.write()
        return stashed and self.changes_files("stash", "pop", "-q")

    def reset(self):
        return self.changes_files("reset", "-q", "--hard", self.some_commit("HEAD", "^start") or "HEAD")

    def clean(self):
        return self.changes_files("clean", self.generator.choice(["-qfd", "-qfdx"]))

    def missing(self):
        entries = json.dumps(self.world.do("show", what="1900-01-01..2999-01-01"))
        tasks = self.world.do("task list", all=True)["tasks"]
        stories = json.dumps([self.world.do("task show", id=task["id"]) for task in tasks])
        return [text for text in self.acknowledged if text not in entries + stories]

    def restore(self):
        if not self.missing():
            return False
        assert "restore" in findings(self.world)
        self.world.do("restore")
        return self.commit()


def play_random_history(world, seed):
    generator = random.Random(seed)
    give_history(world)
    world.commit()
    world.git("tag", "start")
    theirs = clone_of(world)
    world.git("remote", "add", "other", theirs.folder)
    theirs.git("remote", "rename", "origin", "other")
    team = [Teammate(world, generator), Teammate(theirs, generator)]
    done = Counter()
    for _ in range(300):
        wanted = [name for name in Teammate.OPERATIONS if done[name] < 2]
        if not wanted and any(teammate.summaries for teammate in team):
            return team
        teammate = generator.choice(team)
        teammate.write()
        operation = generator.choice([*wanted, "commit", "branch"])
        done[operation] += getattr(teammate, operation)()
    pytest.fail(f"some operations never had an effect: {done}")


@pytest.mark.parametrize("seed", seeds(2))
def test_random_git_operations_cause_no_conflict_and_lose_no_write(shared, seed):
    for teammate in play_random_history(shared, seed):
        if teammate.missing():
            follow_the_doctor(teammate.world)
        assert teammate.missing() == []
