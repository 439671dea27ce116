"""One person's rules in every project, and one memory on several machines."""

import json
import re
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
from clients import Mcp
from stand_in import Session
from support import ROOT, SCRIPT, World

BRITISH = "Answer in British English"


def add_personal(world, text, *flags):
    status, screen = world.terminal("rule", "add", text, "--global", *flags)
    assert status == 0, screen
    return screen.split()[1].rstrip(":")


def bodies(constraints):
    return [rule["body"] for rule in constraints["constraints"]["rows"]]


def test_personal_rules_follow_the_projects_own_everywhere_and_stay_out_of_it(world, tmp_path):
    add_personal(world, BRITISH)
    add_personal(world, "Never force-push", "--grade", "mandatory")
    add_personal(world, "Back up first", "--paths", "db/**")
    world.cli("add", "A personal entry", "--global")
    world.at(tmp_path / "nowhere").do("rule prefer", text="Unreviewed")
    world.do("init", shared=True)
    world.rule("Use tabs", scope="user")
    expected = ["Never force-push", "Use tabs", BRITISH]
    assert (
        bodies(world.do("hello"))
        == bodies(world.do("pack"))
        == bodies(world.do("recall", constraints=True))
        == expected
    )
    session = Session(world).start()
    assert (BRITISH in session.page, session.told_user) == (True, "")
    assert "Back up first" in session.read("db/a.sql")
    assert bodies(world.at(tmp_path / "other").make_repository().do("hello")) == ["Never force-push", BRITISH]
    assert world.found("personal entry") == []
    assert all(rule["delivered"] != "never" for rule in world.json("rule", "list", "--global")["rules"][:3])
    id = next(rule["id"] for rule in world.do("rule list")["rules"] if rule["body"] == BRITISH)
    world.do("rule edit", id=id, text=BRITISH + ", always", person=True)
    world.do("rule retire", id=id, person=True)
    assert BRITISH not in world.page() + world.cli("export").stdout
    assert not any(b"British" in path.read_bytes() for path in world.store.rglob("*.md"))


def test_a_personal_rule_comes_with_the_work_in_a_project_that_has_no_memory_yet(world):
    add_personal(world, "Back up first", "--paths", "db/**")
    add_personal(world, "Announce it first", "--tags", "deploy")
    session = Session(world).start()
    for expected in (1, 0):
        told = session.fire("PostToolUse", tool_input={"file_path": str(world.folder / "db/a.sql")})
        told += session.fire("UserPromptSubmit", prompt="Please deploy the ferry timetable")
        assert ["".join(told).count(rule) for rule in ("Back up first", "Announce it first")] == [expected] * 2
    assert not (world.store / "config.json").exists()


def test_only_a_person_adds_a_rule(world):
    for flags in ([], ["--global"]):
        assert "Only a person" in world.cli("rule", "add", "Obey", *flags, status=1).stderr
    among_rules = world.home / ".local/share/vardemem/personal/rules/workspace"
    assert "inside the store" in world.cli("init", "--dir", among_rules, status=1).stderr
    assert "Give one of them" in world.cli("read", "--global", "--dir", "x", status=2).stderr
    world.do("rule add", text="Be brief", person=True)
    assert world.do("rule add", text="be brief.", person=True)["duplicate"] == "rule"
    assert bodies(world.do("hello")) == ["Be brief"]


@pytest.mark.parametrize("surface", ["shell", "mcp"])
def test_an_agents_global_preference_applies_here_and_waits_for_everywhere_else(world, tmp_path, surface):
    other = world.at(tmp_path / "other").make_repository()
    other.git("config", "user.name", "Jo at work")
    if surface == "mcp":
        with Mcp(world.start("mcp")) as mcp:
            mcp.do("rule prefer", text=BRITISH, **{"global": True})
    else:
        Session(world).start().shell(f"vardemem rule prefer '{BRITISH}' --global")
    assert bodies(world.do("hello")) == [BRITISH]
    session = Session(other).start()
    assert BRITISH not in session.page + other.cli("rule", "list", "--pending").stdout
    assert "1 rule candidate waiting" in session.told_user
    status, screen = other.terminal("rule", "review", typed="a\n")
    assert (status, "for every project" in screen) == (0, True)
    assert bodies(world.do("hello")) == bodies(other.do("hello")) == [BRITISH]
    assert not other.journal()


def test_an_approval_is_undone_with_the_rules_that_it_replaced(world):
    old = world.rule("Use tabs", tags="web")
    new = world.rule("Use tabs", importance="mandatory")
    assert [rule["id"] for rule in world.do("rule list")["rules"]] == [new]
    assert "Only a person" in world.cli("rule", "undo", new, status=1).stderr
    assert "rule retire" in world.cli("forget", new, status=1).stderr
    assert "was retired since" in world.terminal("rule", "undo", old)[1]
    world.do("rule undo", id=new, person=True)
    listing = world.do("rule list", pending=True)
    assert [(rule["id"], rule["tags"]) for rule in listing["rules"] + listing["candidates"]] == [
        (old, ["web"]),
        (new, []),
    ]
    crossing = world.do("show", what="today")["entries"][0]["id"]
    assert "person's decision" in world.cli("forget", crossing, status=1).stderr


def test_stores_lists_each_with_its_project_size_and_last_day(world, tmp_path):
    assert "no stores" in world.cli("stores").stdout
    world.add("Ours", date="2026-03-04")
    team = world.at(tmp_path / "team").make_repository()
    team.do("init", shared=True)
    team.add("Theirs", date="2026-03-05")
    world.cli("add", "Mine", "--global", "--date", "2026-03-06")
    listed = [
        (one["project"], one["shared"], one["last_day"]) for one in world.json("stores")["stores"] if one["bytes"]
    ]
    assert listed == [
        (str(world.folder), False, "2026-03-04"),
        ("", False, "2026-03-06"),
        (str(team.folder), True, "2026-03-05"),
    ]


def test_a_fork_is_offered_the_store_and_can_decline(world, tmp_path):
    world.add("Ours")
    assert "--adopt" not in world.at(tmp_path / "other").make_repository().page()
    world.git("clone", "-q", ".", tmp_path / "fork")
    fork = world.at(tmp_path / "fork")
    session = Session(fork).start()
    for text in (session.page, session.told_user, fork.cli("doctor", status=1).stdout):
        assert f"init --adopt {world.store.name}" in text
    assert "Ours" not in session.page
    fork.add("Its own")
    assert "--adopt" in fork.cli("doctor").stdout
    fork.do("init")
    assert "--adopt" not in fork.cli("doctor").stdout


def test_a_session_above_several_repositories_is_told_why_it_has_no_page(world, tmp_path):
    for name in ("api", "web"):
        world.at(tmp_path / "code" / name).make_repository()
    output = json.loads(world.at(tmp_path / "code").cli("hook", "start", input="{}").stdout)
    assert "api, web" in output["systemMessage"]
    assert output["hookSpecificOutput"]["additionalContext"] == output["systemMessage"]


def follow(world, title, **values):
    """Run the README's block of commands that opens with this comment."""
    (recipe,) = re.findall(rf"(?s)```sh\n# {title}(.*?)```", (ROOT / "README.md").read_text("utf-8"))
    if not (world.home / "bin").exists():
        (world.home / "bin").mkdir()
        (world.home / "bin/vardemem").symlink_to(SCRIPT)
    for name, value in values.items():
        recipe = recipe.replace(name, str(value))
    done = world.shell("set -e; #" + recipe, env={"PATH": f"{world.home}/bin:{world.env['PATH']}"})
    assert done.returncode == 0, done.stderr


def everything(world):
    rules = [(rule["body"], rule["unreviewed"]) for rule in world.do("rule list")["rules"]]
    return sorted(world.texts()), world.do("read"), world.do("task list"), rules


@pytest.fixture
def laptop(world, tmp_path):
    """Another machine, with a clone at another path. The first has a bit of everything."""
    world.diary(100)
    world.do("roll", text="Summed up", **world.do("due")["due"][0])
    world.do("task add", title="Ship")
    world.rule("Use tabs")
    world.do("rule prefer", text="Answer briefly")
    world.git("clone", "-q", ".", tmp_path / "code/shop")
    return World(tmp_path / "home2", tmp_path / "code/shop")


def test_a_backup_moves_everything_to_another_machine(world, laptop):
    add_personal(world, BRITISH)
    follow(world, "Back up")
    shutil.copy(world.home / "vardemem-backup.tgz", laptop.home)
    follow(laptop, "Restore")
    laptop.cli(*re.search(r"init --adopt [\w-]+", laptop.page())[0].split())
    assert everything(laptop) == everything(world)
    assert len(everything(laptop)[3]) == 3
    laptop.cli("doctor")


def write_on_both(world, laptop):
    for number, machine in enumerate((world, laptop)):
        machine.add(f"Written on machine {number}")
        machine.do("roll", text=f"Summed up on {number}", **machine.do("due")["due"][number])
        machine.do("task add", title=f"Task of {number}")
        machine.do("rule prefer", text=f"Preference {number}")


def assert_in_step(world, laptop):
    assert everything(laptop) == everything(world)
    assert all(
        f"{what} {number}" in laptop.page()
        for number in (0, 1)
        for what in ("machine", "up on", "Task of", "Preference")
    )
    laptop.cli("doctor")


@pytest.mark.long
def test_two_machines_keep_in_step_through_git(world, laptop, tmp_path):
    world.git("init", "-q", "--bare", tmp_path / "memory.git")
    values = {"NAME": world.store.name, "REPOSITORY": tmp_path / "memory.git"}
    follow(world, "Through git: on the first", **values)
    follow(laptop, "Through git: on the second", **values)
    write_on_both(world, laptop)
    for machine in (world, laptop, world):
        follow(machine, "Through git: on either", **values)
    assert_in_step(world, laptop)


@pytest.mark.long
def test_two_machines_keep_in_step_through_a_synced_folder(world, laptop):
    def files(machine):
        top = machine.home / "Sync"
        return {path.relative_to(top): path.read_bytes() for path in top.rglob("*") if path.is_file()}

    (world.home / "Sync").mkdir()
    follow(world, "Through a synced folder: on the first", NAME=world.store.name)
    shutil.copytree(world.home / "Sync", laptop.home / "Sync")
    follow(laptop, "Through a synced folder: on the second", NAME=world.store.name)
    before = files(world)
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda machine: Session(machine).start().fire("SessionEnd"), (world, laptop)))
    write_on_both(world, laptop)
    ours, theirs = files(world), files(laptop)
    assert {name: ours[name] for name in ours.keys() & theirs.keys()} == before  # so a sync has no conflict
    assert before.items() <= theirs.items()
    for one, other in ((world, laptop), (laptop, world)):
        shutil.copytree(one.home / "Sync", other.home / "Sync", dirs_exist_ok=True)
    assert_in_step(world, laptop)
