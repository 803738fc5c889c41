"""Print the goal tables of docs/benchmarks/paper-reproduction.md from goal_training.py's runs."""

import dataclasses
import sys
from pathlib import Path

import numpy as np
from goal_training import SEEDS

import sf3d_jax as sf3d

WORLD_COUNT, WORLDS_PER_REAL_MAP = 500, 32  # in total on the held-out maps, and per real map
WATER_DEPTHS = (0, 0.5, 5, 12)  # mm


def print_row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def format_outcomes(trial: object, mask: np.ndarray) -> list[str]:
    outcome = trial.outcome
    failure_masks = (
        outcome.failure == kind for kind in (sf3d.Failure.COLLISION, sf3d.Failure.OFF_ROAD)
    )
    outcome_masks = [outcome.passed, *failure_masks, outcome.censored]
    return [
        f"{mask.sum():,}",
        *(f"{outcome_mask[mask].mean():.3f}" for outcome_mask in outcome_masks),
    ]


def summarize_seeds(
    name: str, pool: sf3d.Pool, water_depth: float = 0, is_blinded: bool = False
) -> list[str]:
    """Format the mean and range over seeds of success rate, mean peak DRAC and speed."""
    means = []
    for seed in SEEDS:
        policy = sf3d.load_policy(f"runs/{name}-s{seed}")
        trial = sf3d.drive_to_goals(sf3d.Blind(policy) if is_blinded else policy, pool, water_depth)
        metrics = trial.outcome.passed, trial.peak_drac, trial.outcome.mean_speed
        means.append([metric[trial.agents].mean() for metric in metrics])
    return [
        f"{column.mean():.{digit_count}f} "
        f"({column.min():.{digit_count}f} to {column.max():.{digit_count}f})"
        for column, digit_count in zip(np.transpose(means), (3, 2, 1), strict=True)
    ]


sf3d.tune()
builtin_policy = sf3d.load_policy("goal-s0")
recipe = sf3d.load_recipe("goal")
wheel_pool = recipe.build_pool("test", WORLD_COUNT)
vehicle = wheel_pool.scene.vehicle.replace(bicycle=True)
bicycle_pool = wheel_pool.replace(scene=wheel_pool.scene.replace(vehicle=vehicle))

trial = sf3d.drive_to_goals(builtin_policy, wheel_pool)
layouts = np.array(wheel_pool.map_families)[wheel_pool.condition.raster_index]
for layout in dict.fromkeys(wheel_pool.map_families):
    print_row(f"`{layout}`", *format_outcomes(trial, trial.agents & (layouts == layout)))
print_row("all", *format_outcomes(trial, trial.agents))

for name, training_model in (("goal", "wheels"), ("bicycle", "bicycle")):
    for test_model, pool in (("wheels", wheel_pool), ("bicycle", bicycle_pool)):
        print_row(training_model, test_model, *summarize_seeds(name, pool))

for water_depth in WATER_DEPTHS:
    for name, is_blinded in (("aware", False), ("aware", True), ("blind", False), ("goal", False)):
        label = f"`{name}`, blinded" if is_blinded else f"`{name}`"
        print_row(
            f"{water_depth:g}", label, *summarize_seeds(name, wheel_pool, water_depth, is_blinded)
        )

default_vehicle_pool = wheel_pool.replace(scene=wheel_pool.scene.replace(vehicle=sf3d.Vehicle()))
for name, water_depth in (("goal", 0), ("bicycle", 0), ("goal", 5), ("aware", 5), ("blind", 5)):
    print_row(
        f"`{name}`", f"{water_depth:g}", *summarize_seeds(name, default_vehicle_pool, water_depth)
    )

sources = []
for path in sorted(Path(sys.argv[1]).rglob("*")) if sys.argv[1:] else ():
    for source in sf3d.read_sources(path) if path.suffix in (".xodr", ".xml") else ():
        map_source = dataclasses.replace(source, tracks=())
        try:
            sf3d.Maps([map_source], vehicles=1, trip=recipe.maps.trip)
            sources.append(map_source)
        except sf3d.InputError as error:
            print(error)
if sources:
    real_pool = sf3d.Pool.of(
        sources, casts=WORLDS_PER_REAL_MAP * len(sources), vehicle=recipe.vehicle.build_vehicle()
    )
    trial = sf3d.drive_to_goals(builtin_policy, real_pool)
    for index, source in enumerate(sources):
        print_row(
            source.name,
            *format_outcomes(
                trial, trial.agents & (np.array(real_pool.condition.raster_index) == index)
            ),
        )
    print_row("all", *format_outcomes(trial, trial.agents))
