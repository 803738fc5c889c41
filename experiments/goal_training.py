"""Train the goal task's policies into runs/. Repeat the command to resume."""

import sf3d_jax as sf3d

SEEDS = range(3)
WET_SETTINGS = {"steps": 4_000_000, "surfaces": {"wet": 1, "film": (0, 12), "fixed_speed": True}}
VARIANTS = {  # the last two are warm-started from the first
    "goal": {},
    "bicycle": {"vehicle": {"model": "bicycle"}},
    "aware": WET_SETTINGS | {"inputs": {"weather": True}},
    "blind": WET_SETTINGS,
}

if __name__ == "__main__":
    sf3d.tune()
    for seed in SEEDS:
        for name, settings in VARIANTS.items():
            parent = f"runs/goal-s{seed}" if "surfaces" in settings else "none"
            training = sf3d.train(
                "goal", out=f"runs/{name}-s{seed}", seed=seed, parent=parent, **settings
            )
            scores = ", ".join(
                f"{score.surface} {score.success:.3f}" for score in training.development_scores
            )
            print(
                f"{name}-s{seed}: {training.metrics[-1]['seconds']:.0f} s of updates; {scores}",
                flush=True,
            )
