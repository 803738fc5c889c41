"""Generate the API reference from the package's exports, and the CLI reference from its app."""

import functools
import re
from collections.abc import Iterator
from typing import Any

import griffe
import typer

import sf3d_jax
from scripts.field_comments import escape_markdown
from sf3d_jax import script
from sf3d_jax.adapters.gym import DriveEnv, DriveVectorEnv
from sf3d_jax.adapters.zoo import DriveParallelEnv
from sf3d_jax.cli.main import app
from sf3d_jax.cluster import together
from sf3d_jax.control.policy import concentrations
from sf3d_jax.control.scenery import Scenery
from sf3d_jax.errors import ClusterError
from sf3d_jax.formats.source import Lane, Source, Track
from sf3d_jax.learn.rewards import RewardContext
from sf3d_jax.learn.surfaces import Surfaces
from sf3d_jax.metrics.task import worst_failure
from sf3d_jax.sim.physics.tire import ContactPatch
from sf3d_jax.sim.scripting.actions import Action
from sf3d_jax.sim.scripting.setpoint import Setpoint
from sf3d_jax.sim.scripting.state import ScriptContext
from sf3d_jax.sim.scripting.triggers import Quantity, Trigger

# An export belongs to the topic with the longest prefix of its module path below `sf3d_jax`.
TOPIC_PREFIXES = {
    "Evaluation": "workflows",
    "Simulation": "sim",
    "Tasks": "tasks",
    "Controllers": "control sim.controller sim.observation sim.sensors",
    "Vehicles": "sim.physics tasks.config",
    "Roads and surfaces": "sim.road",
    "Metrics": "metrics sim.safety sim.outcome",
    "Reinforcement learning": "learn workflows.train",
    "Maps and files": "formats tasks.maps workflows.inspect workflows.export",
    "Scenarios": "tasks.scenarios sim.scripting workflows.generate workflows.sweep",
    "Failure search": "workflows.search workflows.adversary",
    "Scenario library": "workflows.library workflows.regression",
    "Driving logs": "workflows.identify workflows.mine workflows.clone",
    "Probes": "workflows.probes",
    "Performance": "execution workflows.benchmark",
    "Utilities and errors": "core errors",
}
SUBMODULE_OBJECTS = (
    *(DriveEnv, DriveVectorEnv, DriveParallelEnv, Surfaces, concentrations, Scenery),
    *(Source, Lane, Track, worst_failure, ClusterError),
    *(RewardContext, ContactPatch, Quantity, Trigger, Action, ScriptContext, Setpoint),
)


@functools.cache
def load_package() -> griffe.Object | griffe.Alias:
    """Parse the package's source, including the exports of `__init__.pyi`."""
    return griffe.load(sf3d_jax.__name__, search_paths=["."])


def get_topic(export_name: str) -> str:
    path = load_package()[export_name].canonical_path.removeprefix("sf3d_jax.")
    matches = [
        (len(prefix), topic)
        for topic, prefixes in TOPIC_PREFIXES.items()
        for prefix in prefixes.split()
        if path.startswith(f"{prefix}.")
    ]
    if not matches:
        raise ValueError(f"TOPIC_PREFIXES has no prefix for the export {path}")
    return max(matches)[1]


def render_api_reference() -> str:
    sections: dict[str, list[str]] = {topic: [] for topic in TOPIC_PREFIXES}
    for name in sorted(sf3d_jax.__all__, key=lambda name: (name[0].isupper(), name)):
        sections[get_topic(name)].append(f"sf3d_jax.{name}")
    sections["Triggers and actions"] = [f"{script.__name__}.{name}" for name in script.__all__]
    sections["Names in submodules"] = [
        f"sf3d_jax.cluster.{together.__name__}",
        *(f"{member.__module__}.{member.__name__}" for member in SUBMODULE_OBJECTS),
    ]
    blocks = []
    for topic, paths in sections.items():
        blocks += [f"## {topic}", *(f"::: {path}" for path in paths)]
    return "\n\n".join(blocks)


def format_table(header: list[str], rows: list[list[str]]) -> str:
    """Return a Markdown table, with line breaks removed and pipes escaped in each cell."""
    lines = (
        " | ".join(" ".join(cell.split()).replace("|", r"\|") for cell in row)
        for row in [header, ["---"] * len(header), *rows]
    )
    return "\n".join(f"| {line} |" for line in lines)


def format_parameter_usage(usage: str) -> str:
    """Return `usage` as one code span for each flag, without an argument's `<type>` suffix."""
    usage = re.sub(r"(?<=[A-Z\].]) <.*>$", "", usage).replace("|", ",")
    return ", ".join(f"`{flag}`" for flag in usage.split(" / "))


def render_command(command: Any, path: list[str]) -> Iterator[str]:
    """Yield the Markdown blocks of `command`, which is invoked as `path`, and its subcommands."""
    context = typer.Context(command)
    usage_line = " ".join([*path, *command.collect_usage_pieces(context)])
    usage_line = usage_line.replace("[[", "[").replace("]]", "]")  # a metavar that has brackets
    yield f"{'#' * max(len(path), 2)} {' '.join(path)}"
    yield escape_markdown(command.help or "")
    yield f"```text\n{usage_line}\n```"
    records = filter(None, (parameter.get_help_record(context) for parameter in command.params))
    rows = [[format_parameter_usage(usage), escape_markdown(text)] for usage, text in records]
    if rows:
        yield format_table(["Argument or option", "Description"], rows)
    if command.epilog:
        yield f"```text\n{command.epilog}\n```"
    for name, subcommand in getattr(command, "commands", {}).items():
        if not subcommand.hidden:
            yield from render_command(subcommand, [*path, name])


def render_cli_reference() -> str:
    return "\n\n".join(render_command(typer.main.get_command(app), ["sf3d"]))
