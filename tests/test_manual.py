"""The code of the current manual and of each released one. Run: pytest -m manual --dist load"""

import os
import pkgutil
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import typer
import yaml

import sf3d_jax
from helpers.markdown_pages import (
    get_anchors,
    get_code_blocks,
    get_code_spans,
    get_relative_links,
    normalize_statements,
    parse_commands,
)
from sf3d_jax.cli.main import app
from sf3d_jax.control import policy_io
from sf3d_jax.formats import properties, scene_archive
from sf3d_jax.tasks.config.evaluation import load_config
from sf3d_jax.tasks.scenarios.registry import resolve_family
from sf3d_jax.workflows.library import schema
from sf3d_jax.workflows.run.directory_format import RunDirectoryFormat
from sf3d_jax.workflows.sweep.config import load_sweep_config

pytestmark = pytest.mark.manual

ROOT = Path(__file__).parents[1]
RELEASED_MANUALS = sorted(ROOT.glob("tests/released/*/manual"))
PAGE_PATTERNS = ("*.md", "docs/**/*.md")
# The next three apply to released manuals too, so keep the entries of renamed pages and examples.
# Other commands are slow or require a user's files, and are only parsed.
QUICK_COMMANDS = re.compile(
    r"sf3d (policies|probe (brake|weather)|(inspect|probe surface) examples/|export cut-in"
    r"|generate .*--list|identify .*--(write-sample|check))"
)
PAGES_WITH_ONLY_QUICK_COMMANDS = ["extending.md"]
ITERATION_ARGUMENTS = {"analytic_policy_gradient.py": ["1"], "tune_gains.py": ["2"]}


def find_files(*patterns, manuals=(ROOT, *RELEASED_MANUALS)):
    return [path for root in manuals for pattern in patterns for path in sorted(root.glob(pattern))]


CURRENT_PAGES = find_files(*PAGE_PATTERNS, manuals=[ROOT])
ALL_PAGES = find_files(*PAGE_PATTERNS)


def parametrize_paths(paths):
    return pytest.mark.parametrize("path", paths, ids=lambda path: str(path.relative_to(ROOT)))


def get_manual_root(path):
    return next((root for root in RELEASED_MANUALS if path.is_relative_to(root)), ROOT)


def get_quick_commands(page):
    return [
        arguments
        for arguments in parse_commands(page)
        if page.name in PAGES_WITH_ONLY_QUICK_COMMANDS
        or QUICK_COMMANDS.match(shlex.join(["sf3d", *arguments]))
    ]


def get_executed_steps(path):
    """Return the set of Python statements, commands and input files that `path` executes."""
    blocks = [path.read_text("utf-8")] if path.suffix == ".py" else get_code_blocks(path, "python")
    commands = [shlex.join(arguments) for arguments in get_quick_commands(path)]
    names = re.findall(r"(?:configs|examples)/[\w./-]*\w", "\n".join([*blocks, *commands]))
    input_paths = [get_manual_root(path) / name for name in names]
    contents = [file.read_bytes() for file in input_paths if file.is_file()]
    return {*normalize_statements("\n".join(blocks)), *commands, *contents}


def select_distinct_programs(paths):
    """Keep each current program, and each released one with a step that no earlier one has."""
    selected_paths, executed_steps = [], set()
    for path in paths:
        steps = get_executed_steps(path)
        if steps and (get_manual_root(path) == ROOT or not steps <= executed_steps):
            selected_paths.append(path)
            executed_steps |= steps
    return selected_paths


def resolve_command(arguments):
    """Return the subcommand that `arguments` start with, and the remaining arguments."""
    command = typer.main.get_command(app)
    while hasattr(command, "commands") and arguments and not arguments[0].startswith("-"):
        command, arguments = command.commands[arguments[0]], arguments[1:]
    return command, list(arguments)


def load_yaml_settings(path):
    """Load `path` as a scenario setup, a recipe or a config, depending on its keys."""
    keys = yaml.safe_load(path.read_text("utf-8"))
    if "template" in keys:
        setup = load_sweep_config(path)
        resolve_family(setup.template, setup.vehicle.build_vehicle()).space.with_overrides(
            setup.parameters, setup.constraints
        )
    elif "preset" in keys:
        sf3d_jax.load_recipe(path)
    elif not (config := load_config(path)).scene:
        config.build_lane_closure()


@pytest.fixture
def run_python(path, tmp_path, fast_compile_flags):
    """Run Python in a directory that contains the configs and examples of the manual of `path`."""
    for directory in ("configs", "examples"):
        shutil.copytree(get_manual_root(path) / directory, tmp_path / directory)

    def run_process(*arguments, use_fast_compile_flags=True):
        process = subprocess.run(
            [sys.executable, *arguments],
            cwd=tmp_path,
            env=os.environ | {"XLA_FLAGS": fast_compile_flags if use_fast_compile_flags else ""},
            capture_output=True,
            encoding="utf-8",
        )
        assert process.returncode == 0, process.stderr
        assert process.stdout.strip()
        assert not re.search(r"\bnan\b", process.stdout)
        print(process.stdout)

    return run_process


@parametrize_paths(select_distinct_programs(find_files("examples/*.py")))
def test_an_example_runs(path, run_python):
    run_python(path, *ITERATION_ARGUMENTS.get(path.name, ()))


@parametrize_paths(select_distinct_programs(ALL_PAGES))
def test_snippets_and_quick_commands_run(path, run_python, tmp_path):
    script = []
    for block in get_code_blocks(path, "python"):
        if module := re.match(r"# (\w+\.py)\n", block):
            (tmp_path / module[1]).write_text(block, "utf-8")
        else:
            script.append(block)
    if script:
        code = "\n".join(['__import__("gc").set_threshold(100_000)', *script])
        # The README's snippet is compiled with a user's default flags.
        run_python("-c", code, use_fast_compile_flags=path.name != "README.md")
    for arguments in get_quick_commands(path):
        run_python("-m", "sf3d_jax", *arguments)


@parametrize_paths(ALL_PAGES)
def test_commands_parse(path):
    for arguments in parse_commands(path):
        command, remaining_arguments = resolve_command(arguments)
        options = command.make_context(command.name, remaining_arguments).params
        if command.name == "eval" and not options["config"]:
            load_config(conditions=",".join(options["conditions"] or ()) or None)


@parametrize_paths(ALL_PAGES)
def test_mentioned_commands_flags_and_names_exist(path):
    for span in get_code_spans(path):
        if re.match(r"sf3d [a-z-]", span):
            command, arguments = resolve_command(span.split()[1:])
            flags = {flag for param in command.params for flag in param.opts + param.secondary_opts}
            assert set(re.findall(r"--[a-z-]+", " ".join(arguments))) <= {*flags, "--help"}, span
    text = "\n".join([*get_code_spans(path), *get_code_blocks(path, "sh")])
    assert set(re.findall(r"\bsf3d\.(\w+)", text)) <= set(sf3d_jax.__all__)
    for qualified_name in re.findall(r"\bsf3d_jax(?:\.\w+)+", text):
        pkgutil.resolve_name(qualified_name)


@parametrize_paths(CURRENT_PAGES)
def test_mentioned_files_exist(path):
    text = "\n".join([*get_code_spans(path), *get_code_blocks(path, "sh")])
    files = re.findall(r"(?<![\w/])(?:configs|examples|experiments|sf3d_jax|tests)/[\w./-]*", text)
    assert [file for file in files if not (ROOT / file).exists()] == []


@parametrize_paths(CURRENT_PAGES)
def test_links_resolve(path):
    def has_target(link):
        file, _, anchor = link.partition("#")
        target = path.parent / file if file else path
        return target.exists() and (not anchor or anchor in get_anchors(target))

    assert [link for link in get_relative_links(path) if not has_target(link)] == []


@parametrize_paths([page for page in ALL_PAGES if get_code_blocks(page, "yaml")])
def test_yaml_blocks_load(path, tmp_path):
    for block in get_code_blocks(path, "yaml"):
        (tmp_path / "block.yaml").write_text(block, "utf-8")
        load_yaml_settings(tmp_path / "block.yaml")


@parametrize_paths(find_files("configs/**/*.yaml"))
def test_a_config_loads(path):
    load_yaml_settings(path)


def test_the_readme_links_every_page():
    linked_paths = {
        ROOT / link.partition("#")[0] for link in get_relative_links(ROOT / "README.md")
    }
    assert set(CURRENT_PAGES) - linked_paths == {ROOT / "README.md"}


def test_the_table_of_stored_formats_matches_the_code():
    for name in sf3d_jax.__all__:
        getattr(sf3d_jax, name)
    modules = [module for name, module in sys.modules.items() if name.startswith("sf3d_jax.")]
    values = [value for module in modules for value in vars(module).values()]
    formats = {
        value.name: value.version for value in values if isinstance(value, RunDirectoryFormat)
    } | {
        policy_io.POLICY_FORMAT: policy_io.POLICY_FORMAT_VERSION,
        scene_archive.FORMAT_NAME: scene_archive.FORMAT_VERSION,
        schema.FORMAT_NAME: schema.FORMAT_VERSION,
        f"{properties.PROPERTY_PREFIX}version": properties.PROPERTIES_VERSION,
    }
    page = (ROOT / "docs/reference/output-formats.md").read_text("utf-8")
    rows = re.findall(r"^\| `(.+?)` \| (\d+) \|", page, re.MULTILINE)
    assert {name: int(version) for name, version in rows} == formats
