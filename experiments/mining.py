"""Compute the mining and cloning results of docs/benchmarks/validation.md.

python experiments/mining.py logs DIRECTORY     # events and fitted scenarios of the NGSIM logs
python experiments/mining.py clone DIRECTORY    # the cloned policy against IDM, over five seeds
python experiments/mining.py closure DIRECTORY  # mine a run on ice, and evaluate cloned policies
python experiments/mining.py round-trip         # simulate, mine and refit templates
python experiments/mining.py scale DIRECTORY    # time and memory against log length

DIRECTORY contains CommonRoad's USA_*.xml files.
"""

import json
import sys
import time
import tracemalloc
from dataclasses import replace
from pathlib import Path

import numpy as np

import sf3d_jax

sf3d_jax.tune()

from sf3d_jax.cli import mine_views  # noqa: E402
from sf3d_jax.formats.loader import read_source  # noqa: E402
from sf3d_jax.workflows.clone.run import clone  # noqa: E402
from sf3d_jax.workflows.mine.resimulation import simulate_clips  # noqa: E402
from sf3d_jax.workflows.mine.rollout_conversion import resimulate_result_clips  # noqa: E402
from sf3d_jax.workflows.mine.run import mine  # noqa: E402
from sf3d_jax.workflows.sweep.sweep_runner import Sweep  # noqa: E402

SCENARIO_COUNT = 128  # per template
COMPARED_PARAMETERS = {
    "following": ("braking",),
    "cut-in": ("gap", "duration", "offset", "speed_difference"),
    "intersection": ("angle", "other_speed", "lead"),
    "pedestrian": ("pace", "lead"),
    "obstacle": ("offset",),
}


def list_datasets(directory: str) -> list[list[Path]]:
    return [sorted(Path(directory).glob(pattern)) for pattern in ("USA_US101*.xml", "USA_*.xml")]


def mine_logs(directory: str) -> None:
    for files in list_datasets(directory):
        print("\n", *(file.name for file in files))
        mine_views.show_mining_result(mine(*files), as_json=False)


def clone_logs(directory: str) -> None:
    for files in list_datasets(directory):
        for seed in range(5):
            print("\nseed", seed, *(file.name for file in files))
            mine_views.show_clone(clone(*files, seed=seed), as_json=False)


def mine_lane_closure(directory: str) -> None:
    results = sf3d_jax.evaluate(conditions=["mu0.08"], seed=200_000)
    mine_views.show_mining_result(mine(results), as_json=False)
    clips = resimulate_result_clips(results, {"idm": "idm"}, ["reference"], 16)
    demonstrations = {
        "NGSIM": list_datasets(directory)[1],
        "IDM": [replace(clip.source, lanes=()) for clip in clips],
    }
    for name, recorded_sources in demonstrations.items():
        clone_result = clone(*recorded_sources, folds=2 if name == "IDM" else 5)
        mine_views.show_clone(clone_result, as_json=False)
        evaluation = sf3d_jax.evaluate(controllers={name: clone_result.policy}, conditions=["mu1"])
        print(f"the clone of {name}: passage {evaluation.cell('reference').passage:.3f}")


def run_round_trip() -> None:
    for template, names in COMPARED_PARAMETERS.items():
        sweep = Sweep({"template": template}, max_world_count=SCENARIO_COUNT)
        unit_points = np.random.default_rng(1).random((len(sweep.space.free_names), SCENARIO_COUNT))
        values = sweep.space.from_unit_cube(unit_points)
        events = mine(*simulate_clips(sweep, values)).events.to_pylist()
        eligible_events = [
            event for event in events if not event["after_contact"] and event["kind"] != "departure"
        ]
        fitted_events = [event for event in eligible_events if event["verdict"]]
        reproduced_events = [event for event in fitted_events if event["rebuilt_value"] is not None]
        matching_events = {
            event["scenario"]: event
            for event in fitted_events[::-1]
            if event["template"] == template
        }.values()
        print(
            f"\n{template}: {len(eligible_events)} events, {len(fitted_events)} fitted, "
            f"{len(reproduced_events)} reproduced; {len(matching_events)} of "
            f"{len({event['scenario'] for event in fitted_events})} scenarios have this template"
        )
        # Exclude events in which the two actors have swapped roles.
        matching_events = [event for event in matching_events if event["actor"] == "0"]
        for name in names:
            errors = [
                json.loads(event["parameters"])[name] - values[name][event["world"]]
                for event in matching_events
            ]
            print(
                f"  {name}: median and 90% error {np.quantile(np.abs(errors), [0.5, 0.9]).round(2)}"
            )


def measure_scaling(directory: str) -> None:
    """Measure mining time and memory on repetitions of the US-101 log."""
    source = read_source(list_datasets(directory)[0][0])
    tracks = [track for track in source.tracks if track.motion == "recorded"]
    mine(source, scenarios=False)
    for repeat_count in (4, 40, 400):
        repeated_tracks = (
            replace(track, name=f"{track.name}-{repeat_index}", time=track.time + 12 * repeat_index)
            for repeat_index in range(repeat_count)
            for track in tracks
        )
        long_log = replace(source, tracks=tuple(repeated_tracks))
        start_time = time.process_time()
        mining_result = mine(long_log, scenarios=False)
        cpu_seconds = time.process_time() - start_time
        tracemalloc.start()
        mine(long_log, scenarios=False)
        peak_megabytes = tracemalloc.get_traced_memory()[1] / 1e6
        tracemalloc.stop()
        step_count = round(mining_result.hours * 36_000)
        event_count = len(mining_result.events)
        print(
            f"{step_count:,} steps, {event_count:,} events: "
            f"{cpu_seconds:.2f} s of CPU, {peak_megabytes:.0f} MB"
        )


if __name__ == "__main__":
    jobs = {
        "logs": mine_logs,
        "clone": clone_logs,
        "round-trip": run_round_trip,
        "scale": measure_scaling,
    }
    jobs["closure"] = mine_lane_closure
    jobs[sys.argv[1]](*sys.argv[2:])
