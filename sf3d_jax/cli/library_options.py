"""Options and option parsers shared by the scenario library commands."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from sf3d_jax.cli.console import enter_command_context
from sf3d_jax.cli.options import create_option
from sf3d_jax.errors import InputError

if TYPE_CHECKING:
    from sf3d_jax.workflows.library import Library

DEFAULT_LIBRARY_PATH = Path("scenarios.duckdb")

LibraryOption = Annotated[Path, create_option("FILE", "The scenario library.", "--library")]
ScenarioIdArgument = Annotated[int, typer.Argument(metavar="ID", help="A stored scenario.")]
VersionOption = Annotated[
    int | None, create_option("N", "An earlier version. The default is the latest.")
]
UserTemplateOption = Annotated[
    str | None,
    create_option(
        "T",
        "Import path of the stored template. User code runs only if it is named here.",
        "--template",
    ),
]
EgoControllerOption = Annotated[
    str | None,
    create_option(
        "C",
        "Ego controller: 'idm', 'idm-grip', 'pdm', a policy, or package.module:factory. "
        "User code runs only if it is named here.",
        "--controller",
    ),
]
NewTagsOption = Annotated[
    list[str] | None, create_option("TAG", "Tag to add. Repeatable.", "--tag")
]
NoteOption = Annotated[str | None, create_option("TEXT", "A description.")]
OutputFileOption = Annotated[
    Path | None, create_option("FILE", "Write all rows to a .csv, .parquet or .json file.", "--out")
]
RowLimitOption = Annotated[
    int, typer.Option("--rows", metavar="N", min=0, help="Maximum number of table rows.")
]

DistributionsOption = Annotated[
    list[str] | None,
    create_option(
        "NAME=VALUE",
        "A parameter's value, range or list, as in 'gap=12', 'friction=0.1..0.5' or "
        "'weather=rain,fog', or 'grade={-6,0,6}' for numbers. Repeatable.",
        "--set",
    ),
]
ConstraintsOption = Annotated[
    list[str] | None,
    create_option(
        "TEST", "A constraint such as 'gap > 0.5 * speed'. Repeat to require all.", "--constraint"
    ),
]

DurationOption = Annotated[
    float | None, create_option("S", "Duration in seconds. The default is the template's.")
]

# Scenario filters.
IdFilter = Annotated[list[int] | None, create_option("ID", "Filter by id. Repeatable.", "--id")]
TemplateFilter = Annotated[str | None, create_option("T", "Filter by template.", "--template")]
SourceFilter = Annotated[
    str | None,
    create_option(
        "S", "Filter by source: 'rule', 'mined', 'adversarial' or 'authored'.", "--source"
    ),
]
TagFilter = Annotated[
    list[str] | None, create_option("TAG", "Filter by tag. Repeat to require all.", "--tag")
]
LevelFilter = Annotated[
    list[str] | None,
    create_option("L", "Filter by level, 'L1' to 'L5'. Repeat to match any.", "--level"),
]
WhereFilter = Annotated[
    list[str] | None,
    create_option(
        "TEST",
        "A parameter or measure, as in 'friction<0.3' or 'gap=10..20'. Repeat to require all.",
    ),
]
TextFilter = Annotated[
    str | None, create_option("WORDS", "Full-text filter on the template, tags, note or choices.")
]
SuiteFilter = Annotated[str | None, create_option("NAME", "Filter by suite.", "--suite")]
ControllerFilter = Annotated[
    str | None, create_option("C", "Filter by the result's controller.", "--controller")
]
VerdictFilter = Annotated[
    str | None,
    create_option("V", "Filter by verdict: 'pass', 'borderline' or 'fail'.", "--verdict"),
]
RoadCausedFilter = Annotated[
    bool | None,
    typer.Option(
        "--road-caused/--not-road-caused",
        help="Whether the scenario fails on its road but not on the reference.",
        show_default=False,
    ),
]
ReplaceOption = Annotated[bool, typer.Option("--replace", help="Replace a suite of that name.")]


@contextmanager
def open_library(path: Path, write: bool = False, activity: str = "Reading") -> Iterator[Library]:
    """Open an existing library for a command that does not simulate, without importing JAX."""
    with enter_command_context(activity, configure_backend=False):
        from sf3d_jax.workflows.library import Library

        with Library(path, write=write, create=False) as library:
            yield library


def parse_assignments(flag: str, arguments: list[str] | None) -> dict[str, str]:
    """Parse the `NAME=VALUE` `arguments` of `flag`, rejecting duplicate names."""
    assignments: dict[str, str] = {}
    for text in arguments or ():
        name, _, value = (part.strip() for part in text.partition("="))
        if not (name and value):
            raise InputError(f"{flag}: expected NAME=VALUE, got {text!r}")
        if name in assignments:
            raise InputError(f"{flag}: duplicate name {name!r}")
        assignments[name] = value
    return assignments


def parse_distributions(arguments: list[str] | None) -> dict[str, Any]:
    """Parse `--set` `arguments` into their YAML form. A list of numbers has braces: `{1,5}`."""
    from sf3d_jax.core.config.base import split_names

    def parse_distribution(text: str) -> Any:
        if text.startswith("{") and text.endswith("}"):
            return {"values": split_names(text[1:-1])}
        if "," in text and re.fullmatch(r"[-+.,\d\s\[\]]+", text):
            raise InputError(
                "--set: expected a number (1.5), a range (1..5) or a list ('{1,5}'), "
                f"got {text!r}"
            )
        bounds = re.fullmatch(r"([-+.\de]+?)\s*\.\.\s*([-+.\de]+)", text)
        return list(bounds.groups()) if bounds else text

    return {
        name: parse_distribution(text)
        for name, text in parse_assignments("--set", arguments).items()
    }


def extract_filters(arguments: dict[str, Any]) -> dict[str, Any]:
    """Return the non-empty command `arguments` that are fields of `ScenarioFilter`."""
    from sf3d_jax.workflows.library.queries import ScenarioFilter

    filters = {name: arguments.get(name) for name in ScenarioFilter.model_fields}
    return {name: value for name, value in filters.items() if value not in (None, [])}
