"""The keys under which pytree fields are stored, in checkpoints and in program digests."""

import re
from collections.abc import Iterator
from typing import Any

import jax
from jax.stages import Lowered
from jax.tree_util import GetAttrKey, KeyPath, keystr

# (class name, field name) -> stored key. A field without an entry is stored under its own name.
# Renaming a stored field requires an entry, or existing checkpoints no longer load.
STORED_KEYS: dict[tuple[str, str], str] = {
    ("Actors", "desired_speed"): "cruise",
    ("Actors", "track_index"): "track",
    ("AdversaryTrainState", "completed_stage_count"): "stage",
    ("AdversaryTrainState", "episode_records"): "played",
    ("AdversaryTrainState", "level_learners"): "levels",
    ("AdversaryTrainState", "ppo_state"): "state",
    ("Condition", "height_offsets"): "relief",
    ("Condition", "height_scale"): "height_gain",
    ("Condition", "raster_index"): "sheet",
    ("Condition", "water_depths"): "depths",
    ("EnvState", "needs_reset"): "over",
    ("EnvState", "world_sample"): "draw",
    ("Episode", "progress_history"): "trail",
    ("EpisodeRecord", "actions"): "plan",
    ("EpisodeRecord", "episode_return"): "gain",
    ("EpisodeRecord", "feasibility_scores"): "scores",
    ("EpisodeRecord", "start_index"): "start",
    ("EventState", "end_tick"): "ended",
    ("EventState", "finish_tick"): "finished",
    ("EventState", "is_complete"): "complete",
    ("EventState", "skip_tick"): "skipped",
    ("EventState", "start_count"): "count",
    ("EventState", "start_tick"): "began",
    ("EventState", "stop_tick"): "halted",
    ("EventState", "trigger_memory"): "memory",
    ("FrictionPatch", "center"): "centre",
    ("LearnerState", "budget_fraction"): "progress",
    ("LearnerState", "optimizer_state"): "optimiser",
    ("PoolSample", "condition_fields"): "surface",
    ("PoolSample", "scene_index"): "cast",
    ("PoseOverride", "is_active"): "held",
    ("PoseOverride", "pose"): "point",
    ("PoseOverride", "trajectory_parameter"): "along",
    ("ProceduralSample", "closure_station"): "closure",
    ("ProceduralSample", "family_index"): "family",
    ("ProceduralSample", "road_index"): "road",
    ("ProceduralSample", "scripted_leader"): "pacer",
    ("Ramp", "end_value"): "end",
    ("Ramp", "phase_offset"): "lead",
    ("Ramp", "start_tick"): "begun",
    ("Ramp", "start_value"): "start",
    ("RiskPredictor", "optimizer_state"): "optimiser",
    ("RiskPredictor", "parameters"): "weights",
    ("RiskPredictor", "target_parameters"): "slow",
    ("RunnerState", "env_state"): "env",
    ("ScenarioTaskState", "criticality"): "seen",
    ("ScenarioTaskState", "front_arc_length"): "front",
    ("ScenarioTaskState", "is_done"): "over",
    ("ScenarioTaskState", "previous_box"): "box",
    ("ScriptState", "event_states"): "runs",
    ("ScriptState", "setpoint"): "intent",
    ("ScriptState", "stop_state"): "stop",
    ("ScriptedLeader", "cycle_duration"): "cycle",
    ("ScriptedLeader", "high_speed"): "fast",
    ("ScriptedLeader", "low_speed"): "slow",
    ("ScriptedLeader", "max_deceleration"): "braking",
    ("Setpoint", "arc_length"): "progress",
    ("Setpoint", "controls_speed"): "paces",
    ("Setpoint", "controls_steering"): "steers",
    ("Setpoint", "is_hidden"): "hidden",
    ("Setpoint", "is_teleported"): "jumps",
    ("Setpoint", "lane_center_offset"): "lane",
    ("Setpoint", "lateral_drift"): "drift",
    ("Setpoint", "offset_ramp"): "side",
    ("Setpoint", "pose_override"): "pin",
    ("Setpoint", "relative_heading"): "bearing",
    ("Setpoint", "speed_ramp"): "speed",
    ("State", "script_state"): "story",
    ("TrainState", "runner"): "fleet",
}


def get_stored_key(node_type: type, field_name: str) -> str:
    return STORED_KEYS.get((node_type.__name__, field_name), field_name)


def flatten_with_stored_paths(tree: Any, prefix: KeyPath = ()) -> Iterator[tuple[KeyPath, Any]]:
    """Like `jax.tree.leaves_with_path`, with each field name replaced by its stored key."""
    for path, child in jax.tree.leaves_with_path(tree, is_leaf=lambda node: node is not tree):
        match path:
            case ():
                yield prefix, child
            case (GetAttrKey(name=field_name),):
                key = GetAttrKey(get_stored_key(type(tree), field_name))
                yield from flatten_with_stored_paths(child, (*prefix, key))
            case _:
                yield from flatten_with_stored_paths(child, (*prefix, *path))


def format_program(lowered_program: Lowered, module_name: str) -> str:
    """Format `lowered_program` for a stored digest, with `module_name` and stored paths.

    JAX names the module after the traced function, and each result after its pytree path.
    """
    paths = (keystr(path) for path, _ in flatten_with_stored_paths(lowered_program.out_info))
    text = re.sub(r"^module @\S+", f"module @{module_name}", lowered_program.as_text())
    return re.sub(r'(jax\.result_info = "result)[^"]*', lambda match: match[1] + next(paths), text)
