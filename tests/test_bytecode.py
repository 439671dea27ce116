"""Hooks and the commonest commands load less than the whole file. That changes no result, and no old code runs."""

import ast
import builtins
import dis
import importlib.machinery
import os
import shutil
import sys
import types
from pathlib import Path

import pytest
from stand_in import Session
from support import SCRIPT, block

import vardemem

pytestmark = pytest.mark.processes

OPERATION_HELP = vardemem.OPERATIONS["export"].help.encode()
ENTRY_POINT = "import sys\nfrom vardemem import launch\nsys.exit(launch())\n"  # as pip writes it
SAY_WHAT_IS_LOADED = "import vardemem\nprint(len(vardemem.OPERATIONS))\n"
ALL = len(vardemem.OPERATIONS)
QUICK = {"hello", "recall", "pack", "finalize", "add", "rule propose"}  # `add` calls the last


def globals_read(code):
    names = {one.argval for one in dis.get_instructions(code) if one.opname in ("LOAD_GLOBAL", "LOAD_NAME")}
    return names.union(*(globals_read(inner) for inner in code.co_consts if isinstance(inner, types.CodeType)))


@pytest.fixture(scope="module", params=[((), set()), (vardemem.QUICK_OPERATIONS, QUICK)], ids=["hooks", "quick"])
def trimming(request):
    """The code, and the operations that it should have."""
    asked, expected = request.param
    module = ast.parse(SCRIPT.read_text("utf-8"))
    return compile(vardemem.trimmed(module, asked), str(SCRIPT), "exec"), expected


def test_the_trimmed_code_has_every_name_that_it_reads_and_few_operations(trimming):
    trimmed_code, operations = trimming
    trimmed = {"__name__": "trimmed", "__file__": str(SCRIPT)}
    exec(trimmed_code, trimmed)
    left_out = vars(vardemem).keys() - trimmed.keys() - {name for name in vars(builtins) if name.startswith("__")}
    assert "run_hook" in trimmed
    assert trimmed["OPERATIONS"].keys() == operations, "Rename any local that has the name of an operation."
    assert "Installation" in left_out
    assert globals_read(trimmed_code) & left_out == set()


def test_only_the_command_line_looks_up_operations_in_the_trimmed_code(trimming):
    trimmed_code, _ = trimming
    definitions = [one for one in trimmed_code.co_consts if isinstance(one, types.CodeType)]
    readers = {one.co_name for one in definitions if "OPERATIONS" in globals_read(one)}
    for_help = {"commands_in", "overview", "show_help", "command_advice"}
    assert readers - for_help - {"Operation"} == {"split_command", "dispatch"}, "It would find only a few of them."


def test_no_statement_that_is_needed_is_dropped_for_having_no_name():
    """Such as TABLE.update(...), which no definition leads to."""
    _docstring, *statements = ast.parse(SCRIPT.read_text("utf-8")).body
    understood = (ast.Import, ast.ImportFrom, ast.If, ast.FunctionDef, ast.ClassDef, ast.AnnAssign)
    others = [ast.unparse(one) for one in statements if not isinstance(one, understood)]
    dropped = {text.partition("(")[0] for text in others if not text.partition(" = ")[0].isidentifier()}
    assert dropped == {"gc.set_threshold", "status_command"}, "Hooks would not run it. Make it a part of a definition."


class Installed:
    """A copy of the program as pip installs it, with a cache of its own."""

    def __init__(self, world):
        self.world = world
        self.folder = world.home / "installed"
        self.folder.mkdir()
        self.source = Path(shutil.copy(SCRIPT, self.folder))
        self.cache = self.folder / f"__pycache__/vardemem.{sys.implementation.cache_tag}.pyc"
        self.whole, self.quick = Path(f"{self.cache}.whole"), Path(f"{self.cache}.quick")

    def run(self, *arguments, name="vardemem", code=ENTRY_POINT):
        (self.folder / name).write_text(code)
        return self.world.cli(*arguments, program=[sys.executable, "-E", self.folder / name]).stdout

    def operations_loaded(self, *arguments, name="vardemem"):
        return int(self.run(*arguments, name=name, code=SAY_WHAT_IS_LOADED))

    def times(self):
        return [path.stat().st_mtime_ns for path in (self.cache, self.whole, self.quick)]


@pytest.fixture
def installed(world):
    installed = Installed(world)
    installed.run("add", "Planted entry")
    return installed


@pytest.mark.long
def test_after_the_first_command_only_the_quick_ones_load_less_and_all_work(world, installed):
    times = installed.times()
    assert {installed.operations_loaded(name) for name in ("hello", "add", "recall")} == {len(QUICK)}
    assert installed.operations_loaded("hook") == 0
    assert installed.operations_loaded("read") == ALL
    assert installed.operations_loaded() == ALL
    assert installed.operations_loaded("add", name="another-program") == ALL
    installed.run("add", "Second entry")
    assert world.texts() == ["Planted entry", "Second entry"]
    installed.run("add", "Never deploy on Fridays", "--type", "constraint")
    assert "Never deploy on Fridays" in installed.run("rule", "list", "--pending")
    assert "Second entry" in installed.run("hello")
    assert "Planted entry" in installed.run("recall", "planted")
    for asking in (["add", "--help"], ["hello", "-h"], ["hook", "--help"], ["help"]):
        assert installed.run(*asking) == world.cli(*asking, program=[sys.executable, SCRIPT]).stdout
    assert installed.times() == times


@pytest.mark.long
def test_after_an_upgrade_the_new_code_runs_at_once_and_is_trimmed_again(installed):
    newer = SCRIPT.read_text("utf-8").replace("To keep this memory", "To keep this newer memory")
    installed.source.write_text(newer, "utf-8")
    assert "newer memory" in installed.run("hello")
    assert installed.operations_loaded("hello") == len(QUICK)
    assert "newer memory" in installed.run("hello")


@pytest.mark.long
@pytest.mark.parametrize("part, command", [("quick", "hello"), ("whole", "read")])
@pytest.mark.parametrize("content", [None, b"", b"for another source" * 9])
def test_a_compiled_file_that_is_gone_or_for_another_source_is_made_again(installed, part, command, content):
    path = getattr(installed, part)
    header = path.read_bytes()[:16]
    path.unlink()
    if content is not None:
        path.write_bytes(content)
    assert "Planted entry" in installed.run(command)
    assert path.read_bytes().startswith(header)


@pytest.mark.long
def test_a_host_is_not_kept_waiting_for_its_tools_or_by_a_short_hook(world):
    installed = Installed(world)
    installed.run("mcp")
    installed.run("hook", "end")
    assert list(installed.cache.parent.iterdir()) == [installed.cache]
    installed.run("--version")
    assert installed.whole.exists()


@pytest.mark.long
def test_whoever_could_read_the_cache_can_read_its_parts(installed):
    installed.whole.unlink()
    installed.cache.chmod(0o644)
    installed.run("read", code="import os\nos.umask(0o077)\n" + ENTRY_POINT)
    assert [path.stat().st_mode & 0o777 for path in (installed.cache, installed.whole)] == [0o644, 0o644]


@pytest.fixture
def copy(world):
    """A copy of the program with its hooks installed, whose launcher shares no cache with other tests."""
    path = Path(shutil.copy(SCRIPT, world.home))
    world.cli("install", program=[sys.executable, path])
    return path


@pytest.mark.long
@pytest.mark.parametrize("host", ["codex", "other"])
def test_install_compiles_the_launchers_code_so_that_its_first_start_is_quick(world, host):
    world.cli("install", host, program=[sys.executable, shutil.copy(SCRIPT, world.home)])
    (cache,) = world.home.glob(".local/share/vardemem/launch/*/__pycache__")
    compiled = {path: path.stat().st_mtime_ns for path in cache.iterdir()}
    assert {path.suffix for path in compiled} == {".pyc", ".whole", ".hooks", ".quick"}
    world.cli("mcp", program=[cache.parent / "vardemem"])
    assert {path: path.stat().st_mtime_ns for path in cache.iterdir()} == compiled


@pytest.mark.long
def test_the_first_start_after_an_upgrade_trims_the_launchers_code_and_the_next_session_works(world, copy):
    world.add("Planted entry")
    copy.write_text(SCRIPT.read_text("utf-8").replace("To keep this memory", "To keep this newer memory"), "utf-8")
    Session(world).start()
    (trimmed,) = world.home.glob(".local/share/vardemem/launch/*/__pycache__/*.hooks")
    assert b"newer memory" in trimmed.read_bytes()
    assert OPERATION_HELP not in trimmed.read_bytes()
    trimmed_at = trimmed.stat().st_mtime_ns
    second = Session(world, "two").start()
    assert "Planted entry" in second.page
    second.say(block(changelog_append="From a reply"))
    second.stop()
    second.shell("vardemem add 'From the shell'")
    assert world.texts() == ["Planted entry", "From a reply", "From the shell"]
    assert trimmed.stat().st_mtime_ns == trimmed_at


@pytest.mark.long
def test_the_plugins_start_trims_its_code_and_then_needs_only_that(world):
    plugin = world.home / "plugin"
    shutil.copytree(SCRIPT.parent / "hooks", plugin / "hooks")
    shutil.copy(SCRIPT, plugin)
    world.add("Planted entry")
    start = [sys.executable, "-I", plugin / "hooks/session_start.py"]
    assert f"{plugin}/vardemem.py add" in world.cli(program=start, input="{}").stdout
    (whole,) = plugin.glob("__pycache__/*.whole")
    whole.unlink()
    assert "Planted entry" in world.cli(program=start, input="{}").stdout
    assert not whole.exists()


@pytest.mark.long
def test_the_page_comes_where_no_cache_can_be_written(world, copy):
    world.add("Planted entry")
    (folder,) = world.home.glob(".local/share/vardemem/launch/*")
    shutil.rmtree(folder / "__pycache__")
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


@pytest.mark.parametrize("obstacle", ["none", "turned off", "read-only folder", "cannot be opened"])
def test_no_time_is_spent_on_a_cache_that_cannot_be_replaced(tmp_path, monkeypatch, obstacle):
    spec = importlib.machinery.ModuleSpec("vardemem", None)
    spec.cached = str(tmp_path / "vardemem.pyc")
    if obstacle == "cannot be opened":
        os.mkdir(spec.cached)
    else:
        Path(spec.cached).write_text("as it was")
    read = []

    def read_broken_source(path):
        read.append(path)
        return "def half_written("

    monkeypatch.setattr(vardemem, "__spec__", spec)
    monkeypatch.delattr(vardemem, "chosen_code", raising=False)
    monkeypatch.setattr(vardemem, "is_writable", lambda folder: obstacle != "read-only folder")
    monkeypatch.setattr(sys, "dont_write_bytecode", obstacle == "turned off")
    monkeypatch.setattr(vardemem, "read_text", read_broken_source)
    vardemem.split_cache()
    assert len(read) == (1 if obstacle == "none" else 0)
    assert os.listdir(tmp_path) == ["vardemem.pyc"]
