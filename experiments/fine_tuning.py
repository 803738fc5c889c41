"""Measure whether fine-tuning on adversarial scenarios generalizes to held-out routes.

    python experiments/fine_tuning.py OUT TRAINING_DIRECTORY

For docs/benchmarks/paper-reproduction.md. Training runs are stored in OUT, so the command resumes.
"""

import argparse
from pathlib import Path

import numpy as np
from scipy import stats

import sf3d_jax as sf3d
from sf3d_jax.tasks.scenarios import sampling
from sf3d_jax.workflows.adversary.checkpointing import train_with_checkpoints
from sf3d_jax.workflows.adversary.curriculum import FEASIBILITY_THRESHOLDS, CurriculumConfig
from sf3d_jax.workflows.adversary.training import AdversaryTrainer

TRAINING_ROUTES, HELD_OUT_ROUTES = (
    {"route": {"values": list(range(8))}},
    {"route": {"values": [8, 9]}},
)
TRAINING_STEP_COUNT, BUDGET, TRIAL_COUNT = 4_000_000, 12_000, 256


def build_held_out_sweep(controller: Path) -> sf3d.Sweep:
    config = {"template": "encounter", "parameters": HELD_OUT_ROUTES, "add": "adversary"}
    return sf3d.Sweep(config | {"controller": str(controller)})


def train_adversary(sweep: sf3d.Sweep, seed: int) -> sf3d.Adversary:
    """Train a new adversary on the held-out routes."""
    starts = sampling.sample_sobol(sweep.space, 160, seed)
    return train_with_checkpoints(
        AdversaryTrainer(sweep, starts, 0, CurriculumConfig(budget=BUDGET, seed=seed)), None
    )


def compute_crash_rates(adversary: sf3d.Adversary, sweep: sf3d.Sweep) -> np.ndarray:
    """Return each start's crash rate over the closed-loop policies of all thresholds."""
    starts = sampling.sample_random(sweep.space, TRIAL_COUNT, 1000)
    scenarios = (
        adversary.play(sweep, starts, 0, level) for level in range(len(FEASIBILITY_THRESHOLDS))
    )
    return np.mean(
        [sweep.run(values).failure == sf3d.Failure.COLLISION for values in scenarios], axis=0
    )


def evaluate_success(sweep: sf3d.Sweep, **fixed_parameters: float) -> np.ndarray:
    space = sweep.space.with_overrides({"adversary": "off"} | fixed_parameters)
    return sweep.run(sampling.sample_random(space, 8 * TRIAL_COUNT, 1000)).passed


def format_interval(values: np.ndarray) -> str:
    half_width = stats.t.ppf(0.975, len(values) - 1) * stats.sem(values)
    return f"{values.mean():.3f} ± {half_width:.3f}"


def main(out: Path, base: Path, seeds: list[int], steps: int) -> None:
    base_sweep = build_held_out_sweep(base)
    nominal_parameters = {"pace": 0, "second_pace": 0, "third_pace": 0}
    print("| Seed | Ego | Held-out adversary | New adversary | Nominal traffic | Random traffic |")
    for seed in seeds:
        adversary_directory = out / f"adversary-{seed}"
        sf3d.find_avoidable(
            parameters=TRAINING_ROUTES,
            controller=str(base),
            budget=2 * BUDGET,
            seed=seed,
            starts=640,
            out=adversary_directory,
        )
        ego_sweeps = {"base": base_sweep}
        # The control trains for the same number of steps on unmodified template scenarios.
        for name, scenarios in (("control", {}), ("fine-tuned", {"found": adversary_directory})):
            training_directory = out / f"{name}-{seed}"
            recipe = {"preset": "town", "scenarios": {"parameters": TRAINING_ROUTES} | scenarios}
            sf3d.train(recipe, out=training_directory, seed=seed, steps=steps, parent=str(base))
            ego_sweeps[name] = build_held_out_sweep(training_directory)
        held_out_adversary = train_adversary(base_sweep, seed + 1000)
        for name, ego_sweep in ego_sweeps.items():
            retrained_adversary = (
                held_out_adversary if name == "base" else train_adversary(ego_sweep, seed + 2000)
            )
            rates = (
                compute_crash_rates(held_out_adversary, ego_sweep),
                compute_crash_rates(retrained_adversary, ego_sweep),
                evaluate_success(ego_sweep, **nominal_parameters),
                evaluate_success(ego_sweep),
            )
            print("|", " | ".join([str(seed), name, *map(format_interval, rates)]), "|", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("base", type=Path)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--steps", type=int, default=TRAINING_STEP_COUNT)
    sf3d.tune()
    main(**vars(parser.parse_args()))
