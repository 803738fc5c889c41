"""Run IDM alone on seeded routes of each map in a directory, for docs/benchmarks/validation.md."""

import dataclasses
import sys
from collections import Counter
from pathlib import Path

import jax
import numpy as np

import sf3d_jax as sf3d

WORLD_COUNT, ROLLOUT_SECONDS = 128, 66
sf3d.tune()
files = [path for path in sorted(Path(sys.argv[1]).rglob("*")) if path.suffix in (".xodr", ".xml")]
drivable_sources = []
for path in files:
    for source in sf3d.read_sources(path):
        map_source = dataclasses.replace(source, tracks=())
        try:
            sf3d.Maps([map_source], vehicles=1)
            drivable_sources.append(map_source)
        except sf3d.InputError as error:
            print(error)

maps = sf3d.Maps(drivable_sources, vehicles=1)
simulate_outcome = jax.jit(
    lambda scene, road: (
        sf3d.rollout(scene, road, sf3d.IDM(), maps.task(), ROLLOUT_SECONDS)[0].outcome
    ),
    compiler_options=sf3d.compiler_options(),
)
for index, source in enumerate(drivable_sources):
    seeds = index + len(maps) * np.arange(WORLD_COUNT)
    outcome = jax.device_get(simulate_outcome(maps.scene(seeds), maps.condition(seeds)))
    failure_counts = Counter(
        sf3d.Failure(kind).name.lower() for kind in outcome.failure[~outcome.passed]
    )
    print(
        f"| {source.name} | {outcome.passed.mean():.3f} | {dict(failure_counts) or ''} |",
        flush=True,
    )
