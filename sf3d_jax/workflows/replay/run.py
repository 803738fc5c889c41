"""The `replay` workflow: renders an evaluated world or stored scenario as HTML, GIF or PNG."""

import io
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import IO, Any

from sf3d_jax.core.config.base import expand_path
from sf3d_jax.core.storage import sanitize_filename, write_new_file
from sf3d_jax.core.types import ProgressCallback
from sf3d_jax.errors import InputError
from sf3d_jax.sim.controller import Controller
from sf3d_jax.tasks.registry import TaskInput
from sf3d_jax.workflows.library.library import DEFAULT_LIBRARY_PATH, Library
from sf3d_jax.workflows.library.sweep_factory import ControllerInput, TemplateOverride
from sf3d_jax.workflows.replay import animation
from sf3d_jax.workflows.replay.frames import PairedTrajectories
from sf3d_jax.workflows.replay.page import render_replay
from sf3d_jax.workflows.replay.payload import (
    ReplayPayload,
    build_replay_payload,
    select_focus_vehicle,
)
from sf3d_jax.workflows.replay.scenario_resimulation import resimulate_scenario
from sf3d_jax.workflows.replay.world_resimulation import resimulate_world
from sf3d_jax.workflows.results.results import load_results

WRITERS_BY_SUFFIX: dict[str, Callable[[ReplayPayload, IO[bytes]], Any]] = {
    ".html": lambda payload, file: file.write(render_replay(payload).encode()),
    ".gif": animation.write_gif,
    ".png": animation.write_png,
}


def replay(
    folder: str | Path,
    world: int,
    condition: str,
    *,
    controller: str | Mapping[str, Controller] | None = None,
    among: str | None = None,
    task: TaskInput | None = None,
    vehicle: int | None = None,
    out: str | Path | None = None,
    progress: ProgressCallback | None = None,
) -> Path:
    """Resimulate an evaluated world and render it together with its reference.

    Args:
        folder: Result directory.
        world: Seed of the world.
        condition: Condition name.
        controller: A controller name of the run (default: the first), or `{name: object}`.
        among: The background controller, required if it is user code.
        task: The run's task, required if it is user code.
        vehicle: Index of the vehicle that the camera follows.
        out: Output path, ending in .html, .gif or .png.
        progress: Progress callback.

    Returns:
        The path of the output file.

    Raises:
        InputError: If the result directory or an argument is invalid.
    """
    results = load_results(folder)
    _validate_arguments(out, vehicle, results.config.vehicle_count)
    pair = resimulate_world(results, world, condition, controller, progress, among, task)
    vehicle = select_focus_vehicle(pair) if vehicle is None else vehicle
    label = f"{sanitize_filename(pair.controller_name)}-{sanitize_filename(condition)}"
    default_path = expand_path(folder) / "replays" / f"{world}-{vehicle}-{label}.html"
    return _write_replay(pair, vehicle, expand_path(out) if out else default_path)


def replay_scenario(
    id: int,
    library: str | Path = DEFAULT_LIBRARY_PATH,
    *,
    version: int | None = None,
    template: TemplateOverride = None,
    controller: ControllerInput = None,
    vehicle: int | None = None,
    out: str | Path | None = None,
    progress: ProgressCallback | None = None,
) -> Path:
    """Resimulate a stored scenario and render it together with its reference road.

    Args:
        id: Scenario id.
        library: Path of the scenario library.
        version: Version of the scenario.
        template: The stored template, required if it is user code.
        controller: Defaults to the stored controller; required if that is user code.
        vehicle: Index of the vehicle that the camera follows. Defaults to the ego.
        out: Output path, ending in .html, .gif or .png.
        progress: Progress callback.

    Returns:
        The path of the output file.

    Raises:
        InputError: If the scenario does not exist or an argument is invalid.
    """
    with Library(library) as scenario_library:
        scenario = scenario_library.scenario(id, version, template=template, controller=controller)
        results = scenario_library.describe(id, scenario.version)["results"]
    sweep = scenario.sweep
    name = scenario.config.controller
    vehicle = vehicle or 0
    vehicle_count = len(sweep.build_scene(scenario.values, scenario.seeds).actors.speed)
    _validate_arguments(out, vehicle, vehicle_count)
    verdict = next((row["verdict"] for row in results if row["controller"] == name), None)
    title = f"scenario {id}, {sweep.family.name}"
    pair = resimulate_scenario(sweep, scenario.values, scenario.seed, title, verdict, progress)
    library = expand_path(library)
    filename = f"{library.stem}-{id}-v{scenario.version}-{vehicle}-{sanitize_filename(name)}.html"
    default_path = library.parent / "replays" / filename
    return _write_replay(pair, vehicle, expand_path(out) if out else default_path)


def _validate_arguments(out: str | Path | None, vehicle: int | None, vehicle_count: int) -> None:
    if out and expand_path(out).suffix.lower() not in WRITERS_BY_SUFFIX:
        raise InputError(
            f"out: must end in {', '.join(WRITERS_BY_SUFFIX)}, not {expand_path(out).name!r}"
        )
    if vehicle is not None and not 0 <= vehicle < vehicle_count:
        raise InputError(f"vehicle: must be from 0 to {vehicle_count - 1}, not {vehicle}")


def _write_replay(pair: PairedTrajectories, vehicle: int, path: Path) -> Path:
    content = io.BytesIO()
    WRITERS_BY_SUFFIX[path.suffix.lower()](build_replay_payload(pair, vehicle), content)
    write_new_file(path, content.getvalue())
    return path
