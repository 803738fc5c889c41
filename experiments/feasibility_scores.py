"""Compare the sign of each feasibility score with the result of the escape search.

For docs/benchmarks/validation.md. States are sampled 0.1 to 2.5 s before IDM's crashes in random
scenarios of three templates.
"""

import numpy as np
from scipy import stats

import sf3d_jax as sf3d
from sf3d_jax.tasks.scenarios import sampling
from sf3d_jax.workflows.adversary.avoidability import compute_feasibility_scores
from sf3d_jax.workflows.adversary.escape_search import EscapeSearch

ROADS = {"dry": 1.0, "ice": 0.2}
# More critical than the defaults, which produce no crashes on the dry road.
TEMPLATES = {
    "encounter": {},
    "following": {
        "gap": [2, 30],
        "braking": [5, 12],
        "speed_difference": [-12, 0],
        "others": "kinematic",
    },
    "sharp-cut-in": {"gap": [1, 15], "speed_difference": [-10, 0], "weather": "clear"},
}
STATE_COUNT, SAMPLE_COUNT, SEED = 300, 4096, 0


def classify_states(
    sweep: sf3d.Sweep, escape_search: EscapeSearch, friction: float
) -> dict[str, np.ndarray]:
    """Return whether each state is avoidable according to the escape search and each score."""
    values = sampling.sample_random(
        sweep.space.with_overrides({"friction": friction}), SAMPLE_COUNT, SEED
    )
    metrics = sweep.run(values)
    crash_indices = np.flatnonzero(metrics.failure == sf3d.Failure.COLLISION)[:STATE_COUNT]
    values = sampling.take_values(values, crash_indices)
    crash_times = metrics.failure_tick[crash_indices] / 60
    lead_times = np.random.default_rng(SEED).uniform(0.2, 2.5, len(crash_times))
    frame_indices = np.ceil((crash_times - lead_times) * 10).clip(0)
    scores = sweep.film(values, 0, compute_feasibility_scores)[1]
    labels = {
        name: score[frame_indices.astype(int), np.arange(len(crash_times))] >= -1e-6
        for name, score in scores.items()
    }
    return labels | {
        "check": escape_search.find_escapes(
            values, 0, crash_times, crash_times - frame_indices / 10
        ).is_found
    }


def print_row(label: str, labels: dict[str, np.ndarray]) -> None:
    expected_labels = labels["check"]
    cells = [label, str(len(labels["check"])), f"{labels['check'].mean():.2f}"]
    for name in ("margin", "published"):
        is_correct = labels[name] == expected_labels
        low, high = stats.binomtest(int(is_correct.sum()), len(is_correct)).proportion_ci(
            method="wilson"
        )
        cells.append(f"{is_correct.mean():.2f} ({low:.2f} to {high:.2f})")
        cells.append(
            f"{np.mean(labels[name] & ~expected_labels):.2f}, "
            f"{np.mean(~labels[name] & expected_labels):.2f}"
        )
    print("|", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    sf3d.tune()
    labels_by_road = {road: [] for road in ROADS}
    for template, parameters in TEMPLATES.items():
        sweep = sf3d.Sweep({"template": template, "parameters": parameters | {"water": 0}})
        escape_search = EscapeSearch(sweep)
        for road, friction in ROADS.items():
            labels_by_road[road].append(classify_states(sweep, escape_search, friction))
            print_row(f"{template}, {road}", labels_by_road[road][-1])
    for road, template_labels in labels_by_road.items():
        print_row(
            f"all, {road}",
            {
                name: np.concatenate([part[name] for part in template_labels])
                for name in template_labels[0]
            },
        )
