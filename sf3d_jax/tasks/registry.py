"""The task registry, and the creation of a prepared task definition from a parsed config."""

import copy
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from sf3d_jax.core.config.base import suggest_name
from sf3d_jax.core.hashing import compute_tree_digest
from sf3d_jax.core.plugins import import_object, is_import_path, wrap_user_errors
from sf3d_jax.core.registry import Registry
from sf3d_jax.errors import InputError
from sf3d_jax.sim.road.road_points import Sight
from sf3d_jax.tasks.config.evaluation import LANE_CLOSURE, EvaluationConfig
from sf3d_jax.tasks.definition import TaskDefinition
from sf3d_jax.tasks.description import TaskDescription

if TYPE_CHECKING:
    from sf3d_jax.tasks.scenarios.template import Template

type TaskInput = str | TaskDefinition | type[TaskDefinition] | Template

ALL_TASKS = "all"
PROBE_WORLD_COUNT = 64  # a setting that is sampled per world may leave a few worlds unchanged
TASKS = Registry[TaskDefinition | type[TaskDefinition]](
    "task", {LANE_CLOSURE: "sf3d_jax.tasks.lane_closure.definition:LaneClosureDefinition"}
)
"""The registry of task definitions, by the name that `--task` selects."""


def load_tasks() -> dict[str, TaskDefinition]:
    """Import and return all tasks that have a name: the registered ones, then the templates."""
    from sf3d_jax.tasks.scenarios.registry import TEMPLATES

    templates = {name: template for name, template in TEMPLATES.items() if name not in TASKS}
    return {name: _instantiate_task(entry) for name, entry in {**TASKS, **templates}.items()}


def get_task_name(task: TaskInput | None) -> str | None:
    """Return the name under which a run stores `task`. For an object, this is its import path."""
    if task is None or isinstance(task, str):
        return task
    task_class = task if isinstance(task, type) else type(task)
    return f"{task_class.__module__}:{getattr(task, 'name', task_class.__qualname__)}"


def load_task(task: TaskInput) -> TaskDefinition:
    """Return an unprepared definition. `module:name` runs code, so it must come from the user."""
    if isinstance(task, str) and task in TASKS:
        return _instantiate_task(TASKS[task])
    if task == ALL_TASKS:
        raise InputError("task: 'all' is valid only as the `task` argument or --task of eval")
    if isinstance(task, str) and not is_import_path(task):
        if task not in (tasks := load_tasks()):
            raise InputError(f"unknown task {task!r}; {suggest_name(task, tasks)}")
        return tasks[task]
    with wrap_user_errors(str(get_task_name(task)), "task"):
        return _instantiate_task(import_object(task) if isinstance(task, str) else task)


def create_task(
    config: EvaluationConfig, sights: Iterable[Sight] = (), task: TaskInput | None = None
) -> TaskDefinition:
    """Return the definition of `task` (default: the task of `config`), prepared for `config`.

    `config` may come from a stored manifest, so only `task` can cause an import of user code.
    """
    if task is not None and config.task is None and task != LANE_CLOSURE:
        raise InputError(f"task: this run used {config.display_name}, not {get_task_name(task)!r}")
    if config.scene:
        definition = _create_scene_file_task(config.scene.file)
    elif task is None and is_import_path(config.task or ""):
        raise InputError(f"task: to run the code {config.task!r}, pass it to replay as --task")
    else:
        definition = load_task(task or config.task or LANE_CLOSURE)
    if config.task is None:
        definition.prepare_run(config, sights)
        return definition
    unprepared_definition, sights = copy.copy(definition), tuple(sights)
    with wrap_user_errors(config.task, "task"):
        definition.prepare_run(config, sights)
        _check_task_attribute(definition)
        for key, baseline_config in _build_baseline_configs(config).items():
            baseline = copy.copy(unprepared_definition)
            try:
                baseline.prepare_run(baseline_config, sights)
            except InputError:  # the task rejects the default value, so it reads the setting
                continue
            if _compute_input_fingerprint(baseline) == _compute_input_fingerprint(definition):
                raise InputError(f"{key}: has no effect on this task's scenes or rules; omit it")
    return definition


def describe_task(config: EvaluationConfig) -> TaskDescription:
    """Return the report metadata of the task of `config`. Only registered tasks are imported."""
    name = config.task or LANE_CLOSURE
    definition = TASKS[name] if name in TASKS and not config.scene else TaskDefinition
    return definition.build_description(config)


def sample_scene_file(config: EvaluationConfig) -> EvaluationConfig:
    """Run `config.scene.file` if it is a Scenic program, and replace it with its saved scenes."""
    if config.scene is None:
        return config
    from sf3d_jax.formats import scenic  # imports the file readers

    if not scenic.is_scenic(config.scene.file):
        return config
    seeds = range(config.seed, config.seed + (config.scene.count or config.worlds))
    directory = str(scenic.sample_to_cache_directory(config.scene.file, seeds))
    return config.resolve_fields({}, scene=config.scene.model_copy(update={"file": directory}))


def _check_task_attribute(definition: TaskDefinition) -> None:
    task = getattr(definition, "task", None)
    is_leaf = jax.tree_util.treedef_is_leaf(jax.tree.structure(task)) and jax.tree.leaves(task)
    if is_leaf or not (hasattr(task, "init") and hasattr(task, "judge")):
        raise InputError(
            "`task` must be an instance of a flax.struct.PyTreeNode with `init` and `judge`, "
            f"such as sf3d_jax.GoalTask(), not {task!r}"
        )


def _build_baseline_configs(config: EvaluationConfig) -> dict[str, EvaluationConfig]:
    """Map each non-default setting that only the task reads to `config` with it reset."""
    default = EvaluationConfig()
    updates: dict[str, dict[str, Any]] = {}
    if config.vehicle.to_resolved_dict() != default.vehicle.to_resolved_dict():
        updates["vehicle"] = {"vehicle": default.vehicle}
    if config.protocol != default.protocol:
        updates["protocol"] = {"protocol": default.protocol}
    if config.traffic.headways != default.traffic.headways:
        traffic = config.traffic.model_copy(update={"headways": default.traffic.headways})
        updates["traffic.headways"] = {"traffic": traffic}
    return {key: config.model_copy(update=update) for key, update in updates.items()}


def _compute_input_fingerprint(definition: TaskDefinition) -> tuple[Any, str]:
    """Return the structure and digest of the rules and of `PROBE_WORLD_COUNT` scenes."""
    inputs = definition.task, definition.build_scene(np.arange(PROBE_WORLD_COUNT))
    return jax.tree.structure(inputs), compute_tree_digest(inputs)


def _create_scene_file_task(file: str) -> TaskDefinition:
    from sf3d_jax.formats.loader import is_openscenario  # imports the file readers
    from sf3d_jax.tasks.maps.definition import MapDefinition
    from sf3d_jax.tasks.openscenario.definition import OpenScenarioDefinition

    return OpenScenarioDefinition() if is_openscenario(file) else MapDefinition()


def _instantiate_task(entry: Any) -> TaskDefinition:
    if isinstance(entry, type) and issubclass(entry, TaskDefinition):
        return entry()
    if isinstance(entry, TaskDefinition):
        return copy.copy(entry)
    from sf3d_jax.tasks.scenarios.definition import TemplateDefinition
    from sf3d_jax.tasks.scenarios.template import Template

    if isinstance(entry, Template):
        return TemplateDefinition(entry)
    raise InputError(f"expected an sf3d_jax.TaskDefinition or Template, not {type(entry).__name__}")
