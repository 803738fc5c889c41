"""Synthetic scenario library rows that require neither the simulator nor JAX."""

from dataclasses import replace

import pyarrow as pa

from sf3d_jax.workflows.library import writer
from sf3d_jax.workflows.library.identity import RunProvenance

DEFAULT_PROVENANCE = RunProvenance(
    "toy", "1", "procedural", (), False, "{}", "toy", "idm", "v1", "simulator"
)


def add_scenarios(library, gaps, provenance={}, parameters={}, min_passing_gap=10, **labels):  # noqa: B006
    """Add one scenario per value of `gaps`. It fails if its gap is below `min_passing_gap`."""
    rows = [
        {
            "seed": 0,
            "parameters": {"gap": float(gap), "kind": "cone" if gap % 2 else "car", **parameters},
            "verdict": "fail" if gap < min_passing_gap else "pass",
            "risk": float(min_passing_gap - gap),
            "road_caused": gap < min_passing_gap / 2,
            "level": 5 if gap < min_passing_gap else 1,
            "complexity": 0.0,
        }
        for gap in gaps
    ]
    table = pa.Table.from_pylist(rows)
    parsed_labels = writer.ScenarioLabels.parse(labels)
    run_provenance = replace(DEFAULT_PROVENANCE, **provenance)
    return writer.add_scenarios(library.database, run_provenance, table, parsed_labels)
