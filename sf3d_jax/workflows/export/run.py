"""The `export` workflow: writes a scenario as OpenSCENARIO and its road as OpenDRIVE."""

import reprlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from sf3d_jax.core.config.base import MAX_SEED, expand_path
from sf3d_jax.core.storage import translate_write_errors, write_new_file
from sf3d_jax.errors import InputError
from sf3d_jax.formats.opendrive_writer import serialize_opendrive
from sf3d_jax.formats.openscenario_writer import serialize_openscenario
from sf3d_jax.formats.properties import PROPERTIES_VERSION
from sf3d_jax.sim.physics.step import TICK_RATE
from sf3d_jax.tasks.scenarios.parameter_space import ParameterValues
from sf3d_jax.workflows.export.conversion import (
    apply_surface_to_lanes,
    build_entities,
    build_scene_properties,
    iter_omitted_features,
)
from sf3d_jax.workflows.export.recording import record_scenario
from sf3d_jax.workflows.library.library import DEFAULT_LIBRARY_PATH, Library
from sf3d_jax.workflows.library.sweep_factory import (
    ControllerInput,
    TemplateInput,
    TemplateOverride,
    build_sweep,
)
from sf3d_jax.workflows.sweep.sweep_runner import Sweep


@dataclass(frozen=True)
class ExportResult:
    scenario: Path  # the .xosc file
    road: Path  # the .xodr file
    template: str
    controller: str  # the ego's controller during the recording
    parameters: dict[str, Any]
    seed: int
    actors: list[str]
    seconds: float
    left_out: list[str]  # features that the file formats cannot represent


def export(
    scenario: int | TemplateInput,
    out: str | Path,
    *,
    parameters: Mapping[str, Any] | None = None,
    seed: int | None = None,
    controller: ControllerInput = None,
    ego_trajectory: bool = False,
    library: str | Path = DEFAULT_LIBRARY_PATH,
    version: int | None = None,
    template: TemplateOverride = None,
) -> ExportResult:
    """Write a scenario as OpenSCENARIO, and its road as OpenDRIVE.

    Args:
        scenario: A scenario id in `library`, or a template, template name or sweep config, whose
            parameters default to their medians.
        out: Path of the .xosc file. The .xodr file has the same stem.
        parameters: Overrides of the parameter values.
        seed: Override of the scenario's seed.
        controller: The ego's controller while the other actors' trajectories are recorded.
        ego_trajectory: Export the ego's trajectory instead of assigning it to a controller.
        library: Path of the scenario library.
        version: Version of the stored scenario.
        template: The stored scenario's template, required if it is user code.

    Returns:
        The output paths, the exported values and the omitted features.

    Raises:
        InputError: If an argument is invalid or an output file exists with different content.
    """
    if (path := expand_path(out)).suffix.lower() != ".xosc":
        raise InputError(f"out: must end in .xosc, not {path.name!r}")
    if seed is not None and not 0 <= seed <= MAX_SEED:
        raise InputError(f"seed: must be from 0 to {MAX_SEED}, not {seed}")
    stored_values: dict[str, Any] = {}
    if isinstance(scenario, int | np.integer):
        with Library(library) as scenario_library:
            stored_scenario = scenario_library.scenario(
                int(scenario), version, template=template, controller=controller
            )
        sweep = stored_scenario.sweep
        seed = stored_scenario.seed if seed is None else seed
        stored_values = sweep.space.decode_choices(stored_scenario.values)
    elif version is not None or template is not None:
        raise InputError(
            "version and template apply only to the id of a stored scenario, "
            f"got scenario={reprlib.repr(scenario)}"
        )
    else:
        sweep = build_sweep(scenario, {}, (), controller)
    values = sweep.space.read({**stored_values, **(parameters or {})})
    return write_scenario(sweep, values, seed or 0, path, ego_trajectory)


def write_scenario(
    sweep: Sweep, values: ParameterValues, seed: int, path: Path, ego_trajectory: bool = False
) -> ExportResult:
    if shapes := {np.shape(value) for value in values.values()} - {(1,)}:
        raise InputError(
            "parameters: each must have a single value, since an export has one scenario; "
            f"got shape {max(shapes)}"
        )
    name = sweep.family.name
    road_path = path.with_suffix(".xodr")
    decoded_values = {
        key: value.item() for key, value in sweep.space.decode_choices(values).items()
    }
    recording = record_scenario(sweep, values, seed)
    entities = build_entities(recording, ego_trajectory)
    tick_count = len(recording.trajectory.x) - 1
    origin: dict[str, Any] = {
        "template": name,
        "controller": sweep.config.controller,
        "parameters": decoded_values,
    }
    properties = build_scene_properties(
        recording, version=PROPERTIES_VERSION, origin=origin, seed=seed
    )
    lanes = apply_surface_to_lanes(sweep.family.build_lanes(values), recording.condition)
    files = {
        road_path: serialize_opendrive(lanes, name),
        path: serialize_openscenario(entities, tick_count, road_path.name, name, properties),
    }
    for file, content in files.items():  # both are checked before either is written
        with translate_write_errors(file):
            if file.exists() and file.read_bytes() != content:
                raise InputError(
                    f"{file}: already exists with different content; "
                    "delete it or pass a different --out"
                )
    for file, content in files.items():
        write_new_file(file, content)
    return ExportResult(
        path,
        road_path,
        **origin,
        seed=seed,
        actors=[entity.name for entity in entities if entity.presence_intervals],
        seconds=tick_count / TICK_RATE,
        left_out=list(iter_omitted_features(recording, ego_trajectory)),
    )
