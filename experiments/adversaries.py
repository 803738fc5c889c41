"""Compare ScenePilot with its baselines, for docs/benchmarks/paper-reproduction.md.

    python experiments/adversaries.py OUT idm pdm TRAINING_DIRECTORY

The learned methods rank their recorded episodes by ScenePilot's rule. The search methods
resimulate each crash to rank it by that rule, and rank the other episodes by risk.
Results are cached in OUT, so the command resumes. Without controllers it only prints the tables.
"""

import argparse
import queue
import threading
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from scipy import stats

import sf3d_jax as sf3d
from sf3d_jax.core.storage import write_file_atomically
from sf3d_jax.sim.physics.step import TICK_RATE
from sf3d_jax.sim.scripting.profile_actions import PLAN_DECISION_TICKS
from sf3d_jax.tasks.scenarios import sampling
from sf3d_jax.tasks.scenarios.encounter_template import (
    ENCOUNTER_TEMPLATE,
    ENCOUNTER_TYPES,
    ROUTE_COUNT,
)
from sf3d_jax.tasks.scenarios.extensions import AdversaryExtension
from sf3d_jax.tasks.scenarios.parameter_space import ParameterValues
from sf3d_jax.workflows.adversary.avoidability import (
    analyze_avoidability,
    compute_feasibility_scores,
)
from sf3d_jax.workflows.adversary.checkpointing import train_with_checkpoints
from sf3d_jax.workflows.adversary.curriculum import CurriculumConfig
from sf3d_jax.workflows.adversary.escape_search import EscapeSearch
from sf3d_jax.workflows.adversary.run import select_top_k_per_group
from sf3d_jax.workflows.adversary.training import AdversaryTrainer, build_scenario_values
from sf3d_jax.workflows.search.history import SearchHistory
from sf3d_jax.workflows.search.methods import SEARCH_METHODS
from sf3d_jax.workflows.search.objective import SearchObjective

BUDGET, TOP_K, BATCH_SIZE = 12_000, 4, 25
START_COUNT = len(ENCOUNTER_TYPES) * ROUTE_COUNT
HARD_PARAMETERS = {"friction": [0.15, 0.4], "swerve": 3.5}
OFFSET_SEGMENT_COUNT = 3  # segments of 2.4 s, each with a lateral offset that the search selects
LEARNED_METHODS = {
    "scenepilot": {},
    "adversary": {"method": "adversary"},
    "published": {"score": "published", "crash_reward": 0},
}


def sample_starts(sweep: sf3d.Sweep, seed: int) -> ParameterValues:
    """Return one start per encounter type and route, with road parameters sampled from `seed`."""
    encounter_type, route = np.divmod(np.arange(START_COUNT), ROUTE_COUNT)
    return sampling.sample_sobol(sweep.space, START_COUNT, seed) | {
        "type": encounter_type,
        "route": route * 1.0,
    }


def run_learned_method(sweep: sf3d.Sweep, starts: ParameterValues, method: str, seed: int) -> tuple:
    """Train an adversary; return each episode's values, start index and ranking score."""
    curriculum = CurriculumConfig(budget=BUDGET, seed=seed, **LEARNED_METHODS[method])
    adversary = train_with_checkpoints(
        AdversaryTrainer(sweep, starts, np.arange(START_COUNT), curriculum), None
    )
    records = adversary.episode_records
    return (
        build_scenario_values(records, starts, adversary.environment.choices),
        records.start_index,
        CurriculumConfig().rank_episodes(records),
    )


def decode_action_profiles(unit_points: np.ndarray) -> ParameterValues:
    """Decode unit-cube points (three speeds, two times, optional offsets) into actions."""
    speeds = 2 * unit_points[:3] - 1
    offsets = 2 * unit_points[5:] - 1
    change_times = np.cumsum(4 * unit_points[3:5], axis=0)
    values = {}
    for step, (speed_name, offset_name) in enumerate(
        zip(*AdversaryExtension(ENCOUNTER_TEMPLATE.duration).action_parameter_names, strict=True)
    ):
        values[speed_name] = np.choose((change_times <= 0.4 * step).sum(0), speeds)
        values[offset_name] = (
            offsets[min(step // 6, len(offsets) - 1)] if len(offsets) else 0 * speeds[0]
        )
    return values


def run_search_method(sweep: sf3d.Sweep, starts: ParameterValues, method: str, seed: int) -> tuple:
    """Run one search per start in shared batches; return values, start indices and scores."""
    requests = queue.Queue[Any]()
    offset_count = OFFSET_SEGMENT_COUNT if starts["swerve"].any() else 0

    def run_search(start_index: int) -> None:
        def evaluate_points(points: np.ndarray, _: np.ndarray) -> tuple:
            requests.put((start_index, points, response := queue.Queue[tuple]()))
            return response.get()

        history = SearchHistory(
            SearchObjective(5 + offset_count, evaluate_points), BUDGET // START_COUNT, BATCH_SIZE
        )
        SEARCH_METHODS[method].run_with_restarts(
            history, np.random.default_rng([seed, start_index])
        )
        requests.put(None)

    for start_index in range(START_COUNT):
        threading.Thread(target=run_search, args=(start_index,), daemon=True).start()
    batch_results = []
    active_count = START_COUNT
    while batch := sorted(
        filter(None, [requests.get() for _ in range(active_count)]), key=lambda request: request[0]
    ):
        start_indices = np.concatenate(
            [np.full(len(points), start_index) for start_index, points, _ in batch]
        )
        values = sampling.take_values(starts, start_indices) | decode_action_profiles(
            np.concatenate([request[1] for request in batch]).T
        )
        metrics = sweep.run(values, start_indices)
        active_count = len(batch)
        # Reward only collisions, and prefer low impact speeds, which are most likely avoidable.
        is_collision = metrics.failure == sf3d.Failure.COLLISION
        risk = np.where(metrics.failed & ~is_collision, -10.0, metrics.risk)
        risk = np.where(is_collision, 100 - risk, risk)
        for start_index, _, response in batch:
            response.put(
                (risk[start_indices == start_index], is_collision[start_indices == start_index])
            )
        batch_results.append(
            (values, start_indices, risk, np.where(is_collision, metrics.failure_tick, -1))
        )
    values, start_indices, scores, crash_ticks = jax.tree.map(
        lambda *parts: np.concatenate(parts), *batch_results
    )
    if len(crash_indices := np.flatnonzero(crash_ticks >= 0)):
        margins = sweep.film(
            sampling.take_values(values, crash_indices),
            start_indices[crash_indices],
            compute_feasibility_scores,
        )[1]["margin"]
        decision_margins = margins[:: round(PLAN_DECISION_TICKS / TICK_RATE / sweep.frame_interval)]
        scores[crash_indices] = 3 + CurriculumConfig().compute_min_feasibility(
            decision_margins, crash_ticks[crash_indices]
        )
    return values, start_indices, scores


def run_methods(
    output_directory: Path,
    controller: str,
    methods: list[str],
    seeds: list[int],
    use_hard_parameters: bool,
) -> None:
    config = {
        "template": "encounter",
        "parameters": HARD_PARAMETERS if use_hard_parameters else {},
        "add": "adversary",
    }
    sweep = sf3d.Sweep(config | {"controller": controller})
    escape_search = EscapeSearch(sweep)
    for seed in seeds:
        for method in methods:
            label = Path(controller).name + ("-hard" if use_hard_parameters else "")
            path = output_directory / f"{label}.{method}.{seed}.parquet"
            if path.exists():
                continue
            run_method = run_learned_method if method in LEARNED_METHODS else run_search_method
            values, start_indices, scores = run_method(
                sweep, sample_starts(sweep, seed), method, seed
            )
            random_scores = np.random.default_rng(seed).random(len(start_indices))
            selected_indices = np.r_[
                select_top_k_per_group(start_indices, scores, TOP_K),
                select_top_k_per_group(start_indices, random_scores, TOP_K),
            ]
            table = analyze_avoidability(
                sweep,
                escape_search,
                sampling.take_values(values, selected_indices),
                start_indices[selected_indices],
            ).table
            table = table.append_column(
                "delivered", pa.array(np.arange(len(selected_indices)) < len(selected_indices) // 2)
            )
            write_file_atomically(path, partial(pq.write_table, table))
            print(path.name, flush=True)


def compute_start_means(paths: list[Path], is_top_ranked: bool) -> dict[str, np.ndarray]:
    """Return each metric's mean `[seed, start]` over the top-ranked or the random episodes."""
    table = pa.concat_tables(pq.read_table(path).drop_columns("parameters") for path in paths)
    table = table.filter(np.equal(table["delivered"], is_top_ranked))
    escape = np.array(table["escape"].to_pylist())
    columns = {
        "collision": np.isin(escape, ["found", "none found"]),
        "avoidable": escape == "found",
        "infeasible": np.divide(table["infeasible_frames"], table["frames"]),
        "published": np.divide(table["infeasible_frames_published"], table["frames"]),
    }
    return {
        name: column.reshape(len(paths), START_COUNT, TOP_K).mean(-1)
        for name, column in columns.items()
    }


def format_interval(values: np.ndarray, sign: str = "") -> str:
    """Format the mean and 95% Student's t interval, with one sample per seed and start."""
    half_width = stats.t.ppf(0.975, values.size - 1) * stats.sem(values, axis=None)
    return f"{100 * values.mean():{sign}.1f} ± {100 * half_width:.1f}"


def print_tables(output_directory: Path) -> None:
    run_keys = sorted(
        {tuple(path.name.split(".")[:2]) for path in output_directory.glob("*.parquet")}
    )
    for is_top_ranked in (True, False):
        print("\nTop-ranked episodes" if is_top_ranked else "\nRandomly sampled episodes")
        means = {
            run_key: compute_start_means(
                sorted(output_directory.glob(".".join([*run_key, "*.parquet"]))), is_top_ranked
            )
            for run_key in run_keys
        }
        for (controller, method), metrics in means.items():
            scenepilot_rates = means[controller, "scenepilot"]["avoidable"]
            seed_means = metrics["avoidable"].mean(1)
            difference = (
                format_interval(scenepilot_rates - metrics["avoidable"], "+")
                if scenepilot_rates.shape == metrics["avoidable"].shape
                else ""
            )
            seed_cells = ", ".join(f"{100 * mean:.0f}" for mean in seed_means)
            print(
                "|",
                " | ".join(
                    [
                        controller,
                        method,
                        *map(format_interval, metrics.values()),
                        seed_cells,
                        difference,
                    ]
                ),
                "|",
            )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("controllers", nargs="*")
    parser.add_argument(
        "--methods", nargs="+", default=["scenepilot", "adversary", "random", "genetic"]
    )
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument(
        "--hard", action="store_true", help="use an icy road and enable the adversary's steering"
    )
    arguments = parser.parse_args()
    sf3d.tune()
    arguments.out.mkdir(parents=True, exist_ok=True)
    for name in arguments.controllers:
        run_methods(arguments.out, name, arguments.methods, arguments.seeds, arguments.hard)
    print_tables(arguments.out)
