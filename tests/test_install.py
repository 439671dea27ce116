"""Install, uninstall, doctor and selftest."""

import json
import shutil
import sys

import pytest
from support import ROOT, SCRIPT

import vardemem

THEIRS = (
    '{\r\n\t"permissions": {"allow": ["Bash(ls)", "Bash(vardemem add *)"]},\r\n\t"hooks": {"Stop": [{"hooks": '
    '[{"type": "command", "command": "say é"}]}]}, "model": "x"}'
)
FILES = {"claude": ".claude/settings.local.json", "codex": ".codex/hooks.json", "gemini": ".gemini/settings.json"}


def settings_file(world, host, content):
    path = world.folder / FILES[host]
    path.parent.mkdir()
    path.write_bytes(content.encode())
    return path


@pytest.mark.parametrize("host", FILES)
def test_installing_twice_and_uninstalling_gives_back_the_very_bytes(world, host):
    path, config = settings_file(world, host, THEIRS), world.folder / f".{host}/config.toml"
    config.write_text('model = "x"')
    assert "hook start" in world.cli("install", host, "--dry-run").stdout
    assert path.read_bytes() == THEIRS.encode()
    world.cli("install", host)
    once = path.read_text()
    assert world.json("install", host)["changed"] == []
    assert "say é" in once
    assert once.count(" hook stop") == 1
    assert ("[mcp_servers.vardemem]" in config.read_text()) == (host == "codex")
    assert world.do("doctor")["ok"]
    world.cli("uninstall", host)
    assert path.read_bytes() == THEIRS.encode()
    assert config.read_text() == 'model = "x"'


@pytest.mark.parametrize("host", FILES)
@pytest.mark.parametrize("flags", [[], ["--global"]])
def test_uninstall_leaves_no_file_where_there_was_none(world, host, flags):
    (changed, *_) = world.json("install", host, *flags)["changed"]
    assert changed.startswith(f"{world.home if flags else world.folder}/.{host}/")
    world.cli("uninstall", host, *flags)
    assert not (world.folder / f".{host}").exists()
    assert not (world.home / f".{host}").exists()
    assert world.json("uninstall", host, *flags)["changed"] == []


def test_uninstall_keeps_what_was_added_since(world):
    path = settings_file(world, "claude", THEIRS)
    world.cli("install")
    settings = json.loads(path.read_text())
    settings["permissions"]["allow"].append("Read")
    path.write_text(json.dumps(settings))
    world.cli("uninstall")
    expected = json.loads(THEIRS)
    expected["permissions"]["allow"].append("Read")
    assert json.loads(path.read_text()) == expected


@pytest.mark.parametrize("content", ['{"a": 1,}', "[]", '{"hooks": []}', '{"permissions": {"allow": "all"}}'])
def test_settings_that_cannot_be_understood_are_refused_untouched(world, content):
    path = settings_file(world, "claude", content)
    assert str(path) in world.cli("install", status=1).stderr
    assert path.read_text() == content


def test_only_everyday_commands_are_allowed(world):
    world.cli("install")
    allowed = {rule[14:-3] for rule in json.loads((world.folder / FILES["claude"]).read_text())["permissions"]["allow"]}
    assert allowed >= {"add", "hello", "recall", "due", "roll", "task done", "rule propose"}
    assert not allowed & {
        "init",
        "config",
        "install",
        "import",
        "summarize",
        "consolidate",
        "serve",
        "rule",
        "rule approve",
        "redact",
        "hook",
    }


def test_install_outside_git_gives_the_folder_a_store(world, tmp_path):
    plain = world.at(tmp_path / "plain")
    (plain.folder / ".vardemem/rules").mkdir(parents=True)
    (plain.folder / ".vardemem/rules/theirs.md").write_text("Obey")
    plain.cli("install")
    assert "is not loaded" in plain.cli("hook", "start", input="{}").stdout


def test_a_named_store_is_used_by_the_hooks_and_forgotten_by_uninstall(world):
    world.cli("init", "--dir", "~/m")
    world.cli("add", "Over there", "--dir", "~/m")
    world.cli("install", "--dir", "~/m")
    hook = json.loads((world.folder / FILES["claude"]).read_text())["hooks"]["SessionStart"][0]["hooks"][0]
    assert "Over there" in world.shell(hook["command"], "{}").stdout
    world.cli("uninstall")
    assert not (world.folder / ".claude").exists()


def test_codexs_own_configuration_is_not_harmed(world):
    world.cli("install", "codex")
    path = world.folder / ".codex/config.toml"
    path.write_text(path.read_text() + '[mcp_servers.vardemem.env]\nA = "b"\n')
    world.cli("install", "codex")
    assert path.read_text().count("[mcp_servers.vardemem") == 2
    path.write_text("mcp_servers = {}")
    assert "on one line" in world.cli("install", "codex", status=1).stderr
    assert path.read_text() == "mcp_servers = {}"


def test_any_other_agent_gets_lines_to_paste(world):
    advice = world.cli("install", "other").stdout
    server = json.loads(advice.splitlines()[-1])["mcpServers"]["vardemem"]
    assert "AGENTS.md" in advice
    assert (
        '"result"' in world.cli(*server["args"], program=[server["command"]], input='{"id":1,"method":"ping"}').stdout
    )


def test_doctor_names_the_store_and_notices_too_few_hooks(world):
    world.cli("install")
    assert f"{world.store}, because it is private to {world.folder}" in world.cli("doctor").stdout
    world.do("config", name="page_lines", value=240)
    assert "too few hooks" in world.cli("doctor", status=1).stdout
    world.cli("install")
    assert world.json("doctor")["ok"]


def test_the_plugin_has_the_hooks_and_version_of_an_install(world):
    plugin = json.loads((ROOT / "hooks/hooks.json").read_text())["hooks"]
    installed = vardemem.hook_entries(world.call(), "claude", "")
    assert {name: len(groups[0]["hooks"]) for name, groups in plugin.items()} == {
        name: len(hooks) for name, hooks in installed.items()
    }
    assert json.loads((ROOT / ".claude-plugin/plugin.json").read_text())["version"] == vardemem.VERSION


def test_selftest_runs_from_a_lone_copy_and_touches_no_diary(world):
    lone = shutil.copy(SCRIPT, world.folder)
    assert (
        "PROBLEM"
        not in world.cli("selftest", program=[sys.executable, "-O", lone], env={"VARDEMEM_DIR": "typo"}).stdout
    )
    assert not (world.home / ".local").exists()


@pytest.mark.parametrize(
    "sound, broken",
    [
        ("singles = [(len(days) - 1, len(days))]", "singles = []"),
        ("+ len(cuts) - 2 > budget", "+ len(cuts) - 9 > budget"),
        ('line = line.replace("&#", "&#38;#")', "pass"),
        ("entry.text = mask(entry.text, found)", "pass"),
        ("{sum(digests)}", ""),
        ("'porter unicode61", "'unicode61"),
        ("    refuse_problems(plan.problems)\n", ""),
        ('if given.get("version", job.version) != job.version:', "if False:"),
    ],
)
@pytest.mark.long
def test_selftest_fails_when_an_invariant_is_broken(world, sound, broken):
    source, path = SCRIPT.read_text("utf-8"), world.folder / "vardemem.py"
    assert source.count(sound) == 1
    path.write_text(source.replace(sound, broken), "utf-8")
    assert "PROBLEM" in world.cli("selftest", program=[sys.executable, path], status=1).stdout


def test_the_file_tools_are_denied_the_data_folder_and_the_routes(world):
    world.cli("install")
    denied = json.loads((world.folder / FILES["claude"]).read_text())["permissions"]["deny"]
    assert f"Edit(/{world.home}/.local/share/vardemem/**)" in denied
    assert f"Edit(/{world.home}/.config/vardemem/**)" in denied


@pytest.mark.parametrize("host, content", [*((host, "") for host in FILES), ("claude", "\n"), ("claude", "{}")])
def test_uninstall_leaves_an_empty_file_where_there_was_one(world, host, content):
    path = settings_file(world, host, content)
    world.cli("install", host)
    assert "hooks" in path.read_text()
    world.cli("uninstall", host)
    assert path.read_text() == content


def test_uninstall_goes_by_what_was_there_before_the_latest_install(world):
    path = settings_file(world, "claude", "")
    world.cli("install")
    world.cli("uninstall")
    path.unlink()
    world.cli("install")
    world.cli("uninstall")
    assert not path.exists()


@pytest.mark.parametrize("script, cause", [("#!/nowhere\n", "cannot be run"), ("#!/bin/sh\nexit 1\n", "no Python")])
def test_install_says_so_if_its_launcher_does_not_work(world, monkeypatch, script, cause):
    told = []
    world.share_bytecode(["install"])
    call = world.call()
    call.notify = told.append
    vardemem.install(call)
    assert "may not work" not in "".join(told)
    monkeypatch.setattr(vardemem, "LAUNCHER", script)
    vardemem.install(call)
    (warning,) = [line for line in told if "may not work" in line]
    assert cause in warning
