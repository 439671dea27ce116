"""The source's shape, the manual's truth, and the ways of installing."""

import ast
import re
import shutil
import subprocess
import sys

import pytest
from support import COMMAND, PROGRAM, ROOT, SCRIPT

import vardemem

SOURCE, README = SCRIPT.read_text("utf-8"), (ROOT / "README.md").read_text("utf-8")
SECTIONS = [
    (SOURCE.count("\n", 0, match.start()), match[1])
    for match in re.finditer(r"# ={50,}\n# ([^:\n]+).*\n# ={50,}", SOURCE)
]


def test_a_section_uses_only_the_sections_above_it():
    def section(node):
        return sum(line < node.lineno for line, _ in SECTIONS)

    statements, defined = ast.parse(SOURCE).body, {}
    for node in statements:
        targets = getattr(node, "targets", [getattr(node, "target", None)])
        names = (
            [node.name]
            if hasattr(node, "name")
            else [
                name.id for target in filter(None, targets) for name in ast.walk(target) if isinstance(name, ast.Name)
            ]
        )
        assert not defined.keys() & set(names), names
        defined.update(dict.fromkeys(names, section(node)))
    for statement in statements:
        nodes = list(ast.walk(statement))
        local = {node.arg for node in nodes if isinstance(node, ast.arg)} | {
            node.name for node in nodes if isinstance(node, ast.FunctionDef)
        }
        local |= {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
        used = {node.id for node in nodes if isinstance(node, ast.Name)} - local
        assert [name for name in used if defined.get(name, 0) > section(statement)] == [], statement.lineno


def test_the_opening_map_names_every_section_in_order():
    listed = [
        name
        for line in vardemem.__doc__.partition("Sections")[2].split("\n")[1:]
        for name in line[12:].strip(" ,").split(", ")
    ]
    assert list(filter(None, listed)) == [name for _, name in SECTIONS]


@pytest.mark.skipif(sys.version_info < (3, 10), reason="needs the list of standard modules")
def test_only_the_standard_library_is_imported():
    nodes = list(ast.walk(ast.parse(SOURCE)))
    modules = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    modules += [node.module for node in nodes if isinstance(node, ast.ImportFrom)]
    assert {module.partition(".")[0] for module in modules} <= sys.stdlib_module_names


def test_every_command_setting_and_field_is_documented():
    names = [
        *vardemem.OPERATIONS,
        "hook",
        *vardemem.SETTINGS,
        *vardemem.UPDATE_KEYS,
        *vardemem.TASK_FIELDS,
        *vardemem.RELATIONS,
    ]
    assert [name for name in names if f"`{name}`" not in README] == []


def test_every_link_in_the_manual_leads_somewhere():
    pages = [ROOT / "README.md", *(ROOT / folder / "README.md" for folder in ("hooks", "examples", "tests/bench"))]
    links = [page.parent / link for page in pages for link in re.findall(r"]\(([^)#]+)", page.read_text("utf-8"))]
    assert links
    assert [link for link in links if not link.exists()] == []


def test_the_manuals_examples_run_and_print_what_it_says(world):
    (world.home / "vardemem").symlink_to(COMMAND)
    examples = re.findall(r"(?m)^\$ (.*)\n((?:[^$`].*\n)*)", README)
    assert len(examples) > 5
    for command, expected in examples:
        done = world.shell(command, env={"PATH": f"{world.home}:{world.env['PATH']}"})
        assert re.fullmatch(re.escape(expected).replace(r"\.\.\.", ".*"), done.stdout, re.DOTALL), (command, done)
    rule, entry = re.findall(r"(?s)```markdown\n(.*?)```", README)
    assert vardemem.parse_rule("workspace", "staging.md", rule)["tags"] == ["db", "deploy"]
    assert vardemem.format_entry(vardemem.DayFile("2027-01-01", entry).entries[0]) == "\n" + entry


@pytest.mark.parametrize(
    "script, shown",
    [
        ("demo.py", ["| Moved the staging database", "ago) Search slowed at noon"]),
        ("round_trip.py", ["TASK-002 [todo, high]"]),
    ],
)
@pytest.mark.long
def test_the_example_scripts_run_and_touch_no_store(world, script, shown):
    output = world.cli(program=[sys.executable, ROOT / "examples" / script], env={"VARDEMEM_DIR": "typo"}).stdout
    assert [text for text in shown if text not in output] == []
    assert not (world.home / ".local").exists()


@pytest.mark.parametrize("kind", ["wheel", "git URL"])
@pytest.mark.long
def test_the_command_works_once_installed(world, tmp_path, kind):
    source, venv = world.at(tmp_path / "source").make_repository(), tmp_path / "venv"
    for name in ("vardemem.py", "pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source.folder)
    source.commit()
    subprocess.run([PROGRAM[0], "-m", "venv", "--without-pip", venv], check=True)
    pip, target = [PROGRAM[0], "-m", "pip", "--quiet"], f"git+file://{source.folder}"
    if kind == "wheel":
        subprocess.run([*pip, "wheel", "--wheel-dir", tmp_path, source.folder], check=True)
        (target,) = tmp_path.glob("*.whl")
    subprocess.run([*pip, "--python", venv / "bin/python", "install", target], check=True)
    done = world.shell(
        "vardemem install && vardemem add Installed && vardemem hello && vardemem doctor",
        env={"PATH": f"{venv}/bin:/usr/bin:/bin"},
    )
    assert done.returncode == 0
    assert "| Installed" in done.stdout
    assert "\nvardemem add - <<" in done.stdout


def test_sql_stays_in_the_sections_that_own_the_index():
    owners = {"Search text", "Indexing", "The index file", "Look-ups", "Task look-ups", "Queries", "Ranking", "Search"}
    sql = re.compile(r"\bSELECT\b|\bindex\.(rows|value|entries|stream|db)\b|ROWS_PER_DAY")
    lines = [number for number, line in enumerate(SOURCE.split("\n")) if sql.search(line)]
    users = {SECTIONS[sum(start < line for start, _ in SECTIONS) - 1][1] for line in lines}
    assert users - owners == {"Checking records"}  # which has a temporary database of its own
