"""Export scenarios of each template, run the files as `sf3d eval --scene` does, and compare.

python experiments/round_trip.py [--count N] [--road R] [--set NAME=VALUE] [TEMPLATE ...]

It prints the table of docs/benchmarks/validation.md. A template may be an .xosc file.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np

import sf3d_jax as sf3d
from sf3d_jax.tasks.config.evaluation import load_config
from sf3d_jax.tasks.scenarios.registry import TEMPLATES
from sf3d_jax.workflows.evaluate.evaluator import PairedEvaluator
from sf3d_jax.workflows.export.run import write_scenario
from sf3d_jax.workflows.sweep.sweep_runner import Sweep

ROADS = {
    "dry": {"friction": 1.0, "grade": 0.0, "water": 0.0},
    "icy": {"friction": 0.2, "grade": -6.0, "water": 1.0},
}
TOLERANCE = 0.1  # m


def simulate_file(scenario_path: Path, controller: str) -> tuple[dict[str, np.ndarray], bool]:
    """Return each entity's position per chunk (NaN if absent), and whether the ego failed."""
    evaluator = PairedEvaluator(
        load_config(scene=scenario_path, controllers=controller, conditions="reference")
    )
    executor = evaluator.executor
    seeds = np.array([evaluator.config.seed])
    worlds = evaluator.build_worlds(np.zeros(1, int), seeds)
    replicated_controller = executor.replicate_inputs(evaluator.controllers[controller])
    origin = evaluator.definition.maps.get_map(seeds[0]).origin
    frames = []
    episode = evaluator.runner.start_episodes(worlds, replicated_controller)
    while (state := executor.gather_to_host(episode.state, 1)).present.any():
        position = state.motion.position
        frames.append(
            np.where(state.present, position.x + origin[0] + 1j * (position.y + origin[1]), np.nan)
        )
        episode = evaluator.runner.advance_episodes(worlds, replicated_controller, episode, 1)
    names = [spec.name for spec in evaluator.definition.maps.get_actor_specs(seeds[0])]
    has_failed = executor.gather_to_host(episode.outcome.failure, 1)[0, 0] > 0
    return dict(zip(names, np.array(frames)[..., 0].T, strict=True)), bool(has_failed)


def compute_errors(sweep: Sweep, values: dict, seed: int, scenario_path: Path) -> tuple[float, ...]:
    """Compare a scenario with its exported and reimported `scenario_path`.

    Return the maximum position errors of the other actors, of the ego before it fails and of the
    ego throughout, then whether the ego fails and whether that verdict changed.
    """
    trajectory = sweep.film(values, seed)
    position = trajectory.state.motion.position
    has_failed = trajectory.outcome.failure[:, 0, 0] > 0
    original_positions = np.where(trajectory.state.present, position.x + 1j * position.y, np.nan)[
        ..., 0
    ].T
    frame_count = int(
        write_scenario(sweep, values, seed, scenario_path).seconds / sweep.frame_interval
    )
    reimported_positions, reimport_failed = simulate_file(scenario_path, sweep.config.controller)
    errors = np.zeros(original_positions.shape)
    for name, actual in reimported_positions.items():
        slot_index = int("0" + "".join(filter(str.isdigit, name)))
        assert len(actual) >= frame_count, (
            f"{name}: expected {frame_count} frames, got {len(actual)}"
        )
        actual, expected = (
            actual[: original_positions.shape[1]],
            original_positions[slot_index, : len(actual)],
        )
        presence_differs = np.isnan(actual) != np.isnan(expected)
        errors[slot_index, : len(actual)] = np.where(
            presence_differs, np.inf, np.nan_to_num(abs(actual - expected))
        )
    other_error = errors[1:].max()
    ego_errors = errors[0]
    return (
        other_error,
        ego_errors[~has_failed].max(),
        ego_errors.max(),
        has_failed[-1],
        has_failed[-1] != reimport_failed,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("templates", nargs="*", default=list(TEMPLATES))
    parser.add_argument("--count", type=int, default=2, help="random scenarios on each road")
    parser.add_argument("--road", action="append", choices=ROADS, help="by default both")
    parser.add_argument("--controller", default="idm")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--set", action="append", default=[], metavar="NAME=VALUE")
    arguments = parser.parse_args()
    sf3d.tune()
    print(
        "| Template | Road | Failed | Others, mm | Ego until it fails, mm | Ego, mm | Over 10 cm |"
    )
    for name in arguments.templates:
        sweep = Sweep({"template": name, "controller": arguments.controller}, max_world_count=1)
        space = sweep.space
        overrides = dict(entry.split("=") for entry in arguments.set)
        samples = np.random.default_rng(arguments.seed).random(
            (arguments.count, len(space.free_names), 1)
        )
        for road in arguments.road or ROADS:
            rows = []
            road_parameters = ROADS[road]
            for seed, unit_point in enumerate(samples):
                values = space.read(
                    space.decode_choices(space.from_unit_cube(unit_point))
                    | road_parameters
                    | overrides
                )
                with tempfile.TemporaryDirectory() as directory:
                    rows.append(
                        compute_errors(sweep, values, seed, Path(directory, "scenario.xosc"))
                    )
            *errors, failure_flags, change_flags = np.array(rows).T
            max_errors = " | ".join(f"{1000 * entry.max():.1f}" for entry in errors)
            exceeded_count = (np.max(errors, axis=0) > TOLERANCE).sum()
            note = f" {change_flags.sum():.0f} verdicts changed" if change_flags.any() else ""
            cells = f"{name} | {road} | {failure_flags.sum():.0f} | {max_errors} | {exceeded_count}"
            print(f"| {cells} |{note}", flush=True)


if __name__ == "__main__":
    main()
