"""Validation of a run on maps, and warnings about deviations from its config."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from sf3d_jax.errors import InputError
from sf3d_jax.formats.diagnostics import merge_count_notes
from sf3d_jax.sim.physics.step import TICK_RATE
from sf3d_jax.tasks.config.evaluation import EvaluationConfig
from sf3d_jax.tasks.maps.builder import Maps
from sf3d_jax.tasks.maps.spawning import ActorSpec

MAX_LISTED_IGNORED = 8  # kinds of ignored features that a warning lists


def validate_map_run(config: EvaluationConfig, maps: Maps) -> list[str]:
    """Return the warnings of a run. Raise `InputError` if a world has no vehicle to test."""
    seeds = range(config.seed, config.seed + config.worlds)
    world_counts = Counter(seed % len(maps) for seed in seeds)
    specs_by_map = {
        index: maps.get_actor_specs(config.seed + (index - config.seed) % len(maps))
        for index in world_counts
    }
    for index, specs in specs_by_map.items():
        _check_tested_vehicles(config, specs, maps.maps[index].source.name)
    ignored_features = merge_count_notes(road_map.ignored_features for road_map in maps.maps)
    notes = [
        *iter_ignored_notes(ignored_features),
        *_iter_recording_notes(config, specs_by_map.values()),
    ]
    if config.worlds < len(maps):
        notes.append(f"Only {config.worlds} of the {len(maps)} scenes ran, one in each world.")
    if any(
        world_count > 1 and not maps.is_seeded[index] for index, world_count in world_counts.items()
    ):
        notes.append(
            "All worlds of a recording have the same initial state, so confidence intervals are "
            "too narrow."
        )
    spawned_specs = (
        maps.get_actor_specs(seed) for seed in seeds if maps.is_seeded[seed % len(maps)]
    )
    spawn_counts = [sum(spec.is_dynamic for spec in specs) for specs in spawned_specs]
    if spawn_counts and (min_count := min(spawn_counts)) < config.traffic.vehicles:
        if config.mixed and max(config.mixed.vehicles or [0]) >= min_count:
            raise InputError(f"mixed.vehicles: some worlds spawn only {min_count} vehicles")
        notes.append(
            f"The lanes fit {np.mean(spawn_counts):.1f} of the {config.traffic.vehicles} "
            f"vehicles on average (minimum {min_count})."
        )
    return notes


def _check_tested_vehicles(config: EvaluationConfig, specs: Sequence[ActorSpec], name: str) -> None:
    end_tick = config.duration * TICK_RATE
    is_controlled = [spec.is_dynamic and spec.entry_tick < end_tick for spec in specs]
    if not any(is_controlled):
        raise InputError(
            f"duration: no vehicle under test enters {name} within {config.duration:g} s"
        )
    for index in (config.mixed and config.mixed.vehicles) or ():
        if index >= len(specs) or not is_controlled[index]:
            raise InputError(f"mixed.vehicles: {index} is not a moving vehicle in {name}")


def iter_ignored_notes(ignored_features: Sequence[str]) -> Iterator[str]:
    """Yield one warning that lists the `ignored_features` features, if there are any."""
    if ignored_features:
        omitted_count = len(ignored_features) - MAX_LISTED_IGNORED
        suffix = f", and {omitted_count} more that sf3d inspect lists" if omitted_count > 0 else ""
        yield f"Ignored in the scene: {', '.join(ignored_features[:MAX_LISTED_IGNORED])}{suffix}."


def _iter_recording_notes(
    config: EvaluationConfig, specs_by_map: Iterable[Sequence[ActorSpec]]
) -> Iterator[str]:
    pairs = [(spec, spec.recording) for specs in specs_by_map for spec in specs if spec.recording]
    if scene_count := sum(recording.is_goal_unreachable for _, recording in pairs):
        yield (
            f"In {scene_count} scene(s) the ego's goal is unreachable along the lanes and is "
            "ignored."
        )
    if scene_count := sum(recording.track.ego and not spec.is_dynamic for spec, recording in pairs):
        yield (
            f"In {scene_count} scene(s) the ego moves under 3 m forward, so it is replayed and "
            "other vehicles are tested."
        )
    if actor_count := sum(spec.entry_tick >= config.duration * TICK_RATE for spec, _ in pairs):
        yield f"{actor_count} road user(s) enter after {config.duration:g} s and are not simulated."
    if any(recording.is_controllable and not spec.is_dynamic for spec, recording in pairs):
        yield (
            "Replayed vehicles react neither to the road nor to others, and can collide with a "
            "slower ego; --recorded drive or --among assigns them a controller."
        )
