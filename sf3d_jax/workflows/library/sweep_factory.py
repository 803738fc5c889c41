"""Construction of sweeps from settings or stored scenarios, and their run provenance."""

import dataclasses
import functools
import json
import os
import reprlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from sf3d_jax import __version__
from sf3d_jax.control.registry import is_user_controller
from sf3d_jax.core.config.base import expand_path
from sf3d_jax.core.config.yaml import ConfigInput
from sf3d_jax.core.hashing import compute_text_digest, compute_tree_digest
from sf3d_jax.core.plugins import is_import_path
from sf3d_jax.core.protocols import implements_protocol
from sf3d_jax.core.stored_keys import format_program
from sf3d_jax.errors import InputError
from sf3d_jax.execution import provenance
from sf3d_jax.sim.controller import Controller
from sf3d_jax.sim.physics.presets import VEHICLES
from sf3d_jax.sim.physics.vehicle import Vehicle
from sf3d_jax.tasks.config.vehicle import resolve_single_vehicle
from sf3d_jax.tasks.scenarios.parameter_space import ParameterValues
from sf3d_jax.tasks.scenarios.registry import TEMPLATES, resolve_family
from sf3d_jax.tasks.scenarios.template import ImportedFamily, ScenarioFamily, Template
from sf3d_jax.workflows.library import records
from sf3d_jax.workflows.library.database import Database, DatabaseRow
from sf3d_jax.workflows.library.identity import RunProvenance
from sf3d_jax.workflows.sweep.config import SweepConfig, load_sweep_config
from sf3d_jax.workflows.sweep.sweep_runner import Sweep

TEMPLATE_MODULE_NAME = "jit_scene"  # part of every stored template digest

ControllerInput = str | Mapping[str, Controller] | None  # a name, or {name: controller}
TemplateOverride = str | Template | None
TemplateInput = ConfigInput | SweepConfig | Template  # a template's name, a YAML file, or its keys


@dataclass(frozen=True)
class StoredScenario:
    """A restored scenario, which `sweep.pair(values, seeds)` simulates."""

    id: int
    version: int
    sweep: Sweep
    values: ParameterValues  # of length 1
    seed: int

    @property
    def config(self) -> SweepConfig:
        return self.sweep.config

    @property
    def seeds(self) -> np.ndarray:
        return np.array([self.seed])


@functools.lru_cache(maxsize=1)
def get_run_provenance(sweep: Sweep) -> RunProvenance:
    family, base_family, config = sweep.family, sweep.base_family, sweep.config
    is_user_code = isinstance(base_family, Template) and not _is_built_in(base_family, config)
    vehicle = config.vehicle.to_resolved_dict()
    settings = config.model_dump(exclude={"vehicle"}) | {"vehicle": vehicle}
    if not isinstance(base_family, Template) and os.path.exists(
        file := expand_path(config.template)
    ):
        settings["template"] = os.path.abspath(file)
    environment = provenance.get_numerical_environment()
    precision_suffix = " in float64" if environment["float64"] else ""
    simulator_components = [
        f"sf3d-jax {__version__} ({environment['source_digest']})",
        f"jaxlib {environment['jaxlib']}",
        f"{environment['device']}{precision_suffix}",
    ]
    if is_user_code:  # a code edit invalidates results even if `version` is unchanged
        simulator_components.append(f"template {_compute_template_digest(sweep)}")
    duration = float(config.duration or family.duration)
    world_fields = [family.name, family.version, is_user_code, settings["vehicle"], duration]
    return RunProvenance(
        template=family.name,
        template_version=family.version,
        map_name=_get_map_name(base_family),
        tags=tuple(family.tags),
        is_user_code=is_user_code,
        settings_json=json.dumps(settings, default=_to_json_data),
        world_json=json.dumps(world_fields, sort_keys=True),
        controller=config.controller,
        controller_version=sweep.controller_digest,
        simulator="; ".join(simulator_components),
    )


def _get_map_name(family: ScenarioFamily) -> str:
    if implements_protocol(family, ImportedFamily):
        return family.map
    return "procedural" if isinstance(family, Template) else family.name


def _is_built_in(template: Template, config: SweepConfig) -> bool:
    """Return whether `template` equals the built-in template of the same name."""
    if template.name not in TEMPLATES.builtins:
        return False
    return template == resolve_family(template.name, resolve_single_vehicle(config.vehicle))


def _to_json_data(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else value.model_dump(exclude_none=True)


def _compute_template_digest(sweep: Sweep) -> str:
    space, tile_size = sweep.family.space, sweep.executor.tile_size
    inputs = space.get_median_values(tile_size), np.zeros(tile_size, int)
    program = format_program(jax.jit(sweep.family.build_scene).lower(*inputs), TEMPLATE_MODULE_NAME)
    return compute_text_digest([program, compute_tree_digest(sweep.build_scene(*inputs))])


def build_sweep(
    template: TemplateInput,
    overrides: Mapping[str, Any],
    constraints: Iterable[str],
    controller: ControllerInput,
) -> Sweep:
    template_object = template if isinstance(template, Template) else None
    source = {"template": template.name} if isinstance(template, Template) else template
    config = resolve_sweep_config(source, overrides, constraints)
    return build_sweep_from_config(config, template_object, controller)


def resolve_sweep_config(
    source: ConfigInput | SweepConfig, overrides: Mapping[str, Any], constraints: Iterable[str]
) -> SweepConfig:
    """Load `source`, apply `overrides` to its keys, and append `constraints`."""
    config = load_sweep_config(source, **overrides)
    extra_constraints = (constraints,) if isinstance(constraints, str) else tuple(constraints)
    return load_sweep_config(config, constraints=config.constraints + extra_constraints)


def build_sweep_from_config(
    config: SweepConfig, template: TemplateOverride, controller: ControllerInput
) -> Sweep:
    """Build a sweep from `config`; `template` and `controller` override it unless None."""
    overrides = {}
    controller_object = None
    family = None
    if isinstance(controller, Mapping):
        if len(controller) != 1:
            raise InputError(
                "controller: expected a name or a mapping with exactly one entry, "
                f"got {len(controller)} entries"
            )
        [(controller, controller_object)] = controller.items()
    if controller is not None:
        overrides["controller"] = controller
    if isinstance(template, Template):
        vehicle = resolve_single_vehicle(config.vehicle)
        is_default_vehicle = vehicle == Vehicle()
        family = template if is_default_vehicle else dataclasses.replace(template, vehicle=vehicle)
    elif template is not None:
        overrides["template"] = template
    settings = config.model_dump(exclude_unset=True) | overrides
    return Sweep(SweepConfig.parse(settings), controller_object, family)


def restore_scenario(
    database: Database,
    id: int,
    version: int | None,
    template: TemplateOverride,
    controller: ControllerInput,
    require_same_version: bool = True,
) -> StoredScenario:
    row = records.read_scenario_version(database, id, version)
    config = parse_stored_config(records.read_setup(database, row["setup"]), template, controller)
    sweep = build_sweep_from_config(config, template, controller)
    check_template_matches(sweep, row, require_same_version)
    values = sweep.space.read(records.read_parameters(database, row))
    return StoredScenario(row["id"], row["version"], sweep, values, row["seed"])


def parse_stored_config(
    setup_row: DatabaseRow, template: TemplateOverride, controller: ControllerInput
) -> SweepConfig:
    """Parse a `setups` row. Raise `InputError` if it needs user code that was not passed."""
    try:
        config = SweepConfig.parse(json.loads(setup_row["settings"]), "the stored setup")
    except json.JSONDecodeError, TypeError, RecursionError:
        raise InputError("the stored setup is not valid JSON; the library is corrupt") from None
    if template is None and (setup_row["own_code"] or is_import_path(config.template)):
        raise InputError(f"template: pass --template to run the user code {config.template!r}")
    if controller is None:
        check_not_user_controller(config.controller)
    if not set(config.vehicle.preset) <= VEHICLES.keys():
        raise InputError(
            "the stored setup references a vehicle file; the library is corrupt "
            f"(vehicle.preset is {reprlib.repr(config.vehicle.preset)})"
        )
    return config


def check_not_user_controller(stored_controller: str) -> None:
    if is_user_controller(stored_controller):
        raise InputError(
            f"controller: pass --controller to run the user code {stored_controller!r}"
        )


def check_template_matches(
    sweep: Sweep, row: DatabaseRow, require_same_version: bool = True
) -> None:
    """Raise `InputError` if the template name of `sweep` differs from `row`'s.

    A different template version raises only if `require_same_version` is true.
    """
    family = sweep.family
    if family.name != row["template"]:
        raise InputError(
            f"template: scenario {row['id']} uses template {row['template']!r}, not {family.name!r}"
        )
    if require_same_version and family.version != row["template_version"]:
        raise InputError(
            f"scenario {row['id']} uses version {row['template_version']} of {family.name!r}, "
            f"whose current version is {family.version}; "
            f"`sf3d library edit {row['id']}` migrates it"
        )
