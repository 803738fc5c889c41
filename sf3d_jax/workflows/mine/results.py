"""The event table and summaries returned by `mine`."""

from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sf3d_jax.workflows.mine.clustering import CLUSTER_FEATURES
from sf3d_jax.workflows.mine.events import EVENT_UNITS, EventThresholds
from sf3d_jax.workflows.run.directory_format import RunDirectoryFormat

EVENTS_FILE, SUMMARY_FILE, FIGURE_FILE = OUTPUT_FILES = (
    "events.parquet",
    "summary.json",
    "events.png",
)
MINING_RUN_FORMAT = RunDirectoryFormat("sf3d-events", 1, "mining", OUTPUT_FILES, OUTPUT_FILES)


@dataclass(frozen=True)
class Mined:
    """The events, thresholds and input statistics returned by `mine`."""

    events: pa.Table  # docs/reference/output-formats.md describes the columns
    limits: EventThresholds  # detection thresholds
    scenes: int  # scene count
    tracks: int  # track count
    hours: float  # total duration of all tracks
    notes: list[str]  # counts of data that could not be measured
    ignored: list[str]  # file content that the parsers do not support
    folder: Path | None = None  # output directory
    library: Path | None = None  # library file, if scenarios were stored

    def summarize_kinds(self) -> list[dict[str, Any]]:
        """Summarize the events by kind.

        Returns:
            One dict per kind with its threshold (`limit`) and `unit`; the counts of detected
            (`events`), resimulated (`rebuilt`) and reproduced (`recurring`) events; and the median
            absolute error of the reproduced peak values (`median_miss`).
        """
        rows = []
        for kind, unit in EVENT_UNITS.items():
            subset = self.events.filter(pc.field("kind") == kind)
            reproduced_events = subset.filter(pc.field("rebuilt_value").is_valid())
            errors = pc.abs(
                pc.subtract(reproduced_events["rebuilt_value"], reproduced_events["value"])
            )
            rows.append(
                {"kind": kind, "limit": getattr(self.limits, kind), "unit": unit}
                | {"events": len(subset), "rebuilt": len(subset) - subset["verdict"].null_count}
                | {"recurring": len(reproduced_events), "median_miss": _compute_median(errors)}
            )
        return rows

    def summarize_clusters(self) -> list[dict[str, Any]]:
        """Summarize the events by cluster.

        Returns:
            One dict per cluster, by descending size, with its event count, most frequent kind and
            median features.
        """
        aggregations = [(name, "list") for name in ("kind", *CLUSTER_FEATURES)]
        groups = self.events.group_by("cluster", use_threads=False).aggregate(aggregations)
        return [
            {"cluster": row["cluster"], "events": len(row["kind_list"])}
            | {"kind": Counter(row["kind_list"]).most_common(1)[0][0]}
            | {
                name: _compute_median(pa.array(row[f"{name}_list"], pa.float64()))
                for name in CLUSTER_FEATURES
            }
            for row in groups.drop_null().sort_by("cluster").to_pylist()
        ]

    def summarize_templates(self) -> list[dict[str, Any]]:
        """Summarize the simulated scenarios by template.

        Returns:
            One dict per template with its counts of scenarios, failures and road-caused failures,
            and the median path error in m.
        """
        simulated_events = self.events.filter(pc.field("verdict").is_valid())
        first_indices = np.unique(simulated_events["scenario"].to_numpy(), return_index=True)[1]
        scenarios = simulated_events.take(first_indices)
        rows = []
        for template in sorted(pc.unique(scenarios["template"]).to_pylist()):
            subset = scenarios.filter(pc.field("template") == template)
            rows.append(
                {"template": template, "scenarios": len(subset)}
                | {"failed": subset["verdict"].to_pylist().count("fail")}
                | {"road_caused": pc.sum(subset["road_caused"]).as_py()}
                | {"median_path_error": _compute_median(subset["path_error"])}
            )
        return rows

    def to_summary(self) -> dict[str, Any]:
        """Return the JSON-serializable content of `summary.json`."""
        return {
            "format_version": MINING_RUN_FORMAT.version,
            **{name: getattr(self, name) for name in ("scenes", "tracks", "hours", "notes")},
            "ignored": self.ignored,
            "events": len(self.events),
            "kinds": self.summarize_kinds(),
            "clusters": self.summarize_clusters(),
            "outliers": pc.sum(self.events["outlier"], min_count=0).as_py(),
            "templates": self.summarize_templates(),
            "unfit": dict(Counter(self.events["unfit"].drop_null().to_pylist()).most_common()),
        }


def _compute_median(values: Any) -> float | None:
    return pc.quantile(values, 0.5)[0].as_py()
