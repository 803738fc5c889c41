"""Train the built-in policies and copy them into the package. Repeat the command to resume."""

import shutil

import sf3d_jax as sf3d
from sf3d_jax.control.policy_io import BUILTIN_POLICY_DIRECTORY, POLICY_FILENAME

# Parent presets come before the presets that are warm-started from them.
SEED_COUNTS = {"l0": 4, "l0c": 4, "l0t": 4, "l1": 4, "l2": 1, "robust": 1, "goal": 1}

sf3d.tune()
for preset, seed_count in SEED_COUNTS.items():
    for seed in range(seed_count):
        training = sf3d.train(preset, seed=seed)
        shutil.copy(
            training.folder / POLICY_FILENAME, BUILTIN_POLICY_DIRECTORY / f"{preset}-s{seed}.npz"
        )
        print(f"{preset}-s{seed}: {training.metrics[-1]['seconds']:.0f} s of updates", flush=True)
