"""Installed hooks load less than the whole file. That changes nothing that they do, and they never run old code."""

import ast
import builtins
import dis
import importlib.util
import shutil
import sys
import types
from pathlib import Path

import pytest
from stand_in import Session
from support import SCRIPT, block

import vardemem

pytestmark = pytest.mark.processes

OPERATION_HELP = vardemem.OPERATIONS["hello"].help.encode()


def globals_read(code):
    names = {one.argval for one in dis.get_instructions(code) if one.opname in ("LOAD_GLOBAL", "LOAD_NAME")}
    return names.union(*(globals_read(inner) for inner in code.co_consts if isinstance(inner, types.CodeType)))


def test_the_trimmed_code_has_every_name_that_it_reads_and_no_operation():
    code = vardemem.code_for_hooks(str(SCRIPT))
    trimmed = {"__name__": "trimmed", "__file__": str(SCRIPT)}
    exec(code, trimmed)
    left_out = vars(vardemem).keys() - trimmed.keys() - {name for name in vars(builtins) if name.startswith("__")}
    assert "run_hook" in trimmed
    assert trimmed["OPERATIONS"] == {}
    assert {"hello", "Installation"} <= left_out
    assert globals_read(code) & left_out == set(), "A hook may not call an operation. Call a plain function from both."


def test_no_statement_that_hooks_need_is_dropped_for_having_no_name():
    """Such as TABLE.update(...), which no definition leads to."""
    _docstring, *statements = ast.parse(SCRIPT.read_text("utf-8")).body
    understood = (ast.Import, ast.ImportFrom, ast.If, ast.FunctionDef, ast.ClassDef, ast.AnnAssign)
    others = [ast.unparse(one) for one in statements if not isinstance(one, understood)]
    dropped = {text.partition("(")[0] for text in others if not text.partition(" = ")[0].isidentifier()}
    assert dropped == {"gc.set_threshold", "status_command"}, "Hooks would not run it. Make it a part of a definition."


@pytest.fixture
def copy(world):
    """An installed copy of the program, whose launcher shares no cache with other tests."""
    path = Path(shutil.copy(SCRIPT, world.home))
    world.cli("install", program=[sys.executable, path])
    return path


def hook_cache(world):
    (cache,) = world.home.glob(".local/share/vardemem/launch/*/for-hooks/__pycache__/*.pyc")
    return cache


@pytest.mark.long
def test_the_first_start_trims_the_cache_for_hooks_and_commands_keep_the_whole(world, copy):
    world.add("Planted entry")
    Session(world).start()
    assert OPERATION_HELP not in hook_cache(world).read_bytes()
    trimmed_at = hook_cache(world).stat().st_mtime_ns
    second = Session(world, "two").start()
    assert "Planted entry" in second.page
    second.say(block(changelog_append="From a reply"))
    second.stop()
    second.shell("vardemem add 'From the shell'")
    assert world.texts() == ["Planted entry", "From a reply", "From the shell"]
    assert hook_cache(world).stat().st_mtime_ns == trimmed_at
    (launcher,) = world.home.glob(".local/share/vardemem/launch/*/vardemem")
    assert world.shell(f"{vardemem.shell_word(str(launcher))} hook --help").stdout == world.cli("hook", "--help").stdout


@pytest.mark.long
def test_after_an_upgrade_hooks_run_the_new_code_at_once_and_trim_it_again(world, copy):
    world.add("Planted entry")
    Session(world).start()
    copy.write_text(copy.read_text("utf-8").replace("To keep this memory", "To keep this newer memory"), "utf-8")
    assert "newer memory" in Session(world, "two").start().page
    assert OPERATION_HELP not in hook_cache(world).read_bytes()
    assert "newer memory" in Session(world, "three").start().page


@pytest.fixture
def plugin(world):
    folder = world.home / "plugin"
    shutil.copytree(SCRIPT.parent / "hooks", folder / "hooks")
    shutil.copy(SCRIPT, folder)
    world.add("Planted entry")
    return folder


def plugin_page(world, plugin):
    return world.cli(program=[sys.executable, "-I", plugin / "hooks/session_start.py"], input="{}").stdout


@pytest.mark.long
def test_the_plugins_start_trims_a_cache_of_its_own_and_names_the_real_file(world, plugin):
    assert f"{plugin}/vardemem.py add" in plugin_page(world, plugin)
    (cache,) = plugin.glob("__pycache__/for-hooks/__pycache__/*.pyc")
    assert OPERATION_HELP not in cache.read_bytes()
    assert "Planted entry" in plugin_page(world, plugin)


@pytest.mark.long
def test_if_copying_made_a_file_of_the_plugins_link_the_real_file_runs_and_its_cache_stays_whole(world, plugin):
    vardemem.replace_file(str(plugin / "__pycache__/for-hooks/vardemem.py"), "raise SystemExit('An old copy ran.')")
    assert "Planted entry" in plugin_page(world, plugin)
    (cache,) = plugin.glob("__pycache__/*.pyc")
    assert OPERATION_HELP in cache.read_bytes()


@pytest.mark.long
def test_the_page_comes_where_no_cache_can_be_written(world, copy):
    world.add("Planted entry")
    (folder,) = world.home.glob(".local/share/vardemem/launch/*/for-hooks")
    (folder / "__pycache__").write_text("not a folder")
    session = Session(world).start()
    assert "Planted entry" in session.page
    assert session.told_user == ""


def test_a_hook_offers_the_launcher_that_ran_it_even_with_another_data_folder(world):
    session = Session(world)
    session.env["XDG_DATA_HOME"] = str(world.home / "elsewhere")
    session.start()
    (folder,) = world.home.glob(".local/share/vardemem/launch/*")
    assert str(folder) in Path(session.env["CLAUDE_ENV_FILE"]).read_text()


@pytest.mark.parametrize("writable, turned_off", [(False, False), (True, True)])
def test_no_time_is_spent_on_a_cache_that_cannot_be_replaced(tmp_path, monkeypatch, writable, turned_off):
    link = tmp_path / "for-hooks/vardemem.py"
    vardemem.replace_file(importlib.util.cache_from_source(str(link)), "as it was")
    monkeypatch.setattr(vardemem, "__file__", str(link))
    monkeypatch.setattr(vardemem, "is_writable", lambda folder: writable)
    monkeypatch.setattr(sys, "dont_write_bytecode", turned_off)
    monkeypatch.setattr(vardemem, "code_for_hooks", lambda path: pytest.fail("It compiled the code."))
    vardemem.trim_hook_cache()
