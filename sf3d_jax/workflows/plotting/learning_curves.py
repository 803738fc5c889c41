"""The plot of a training run's learning curves."""

from collections.abc import Mapping, Sequence
from typing import IO

import matplotlib
import numpy as np
from matplotlib.figure import Figure

from sf3d_jax.workflows.plotting.style import OUTCOME_COLORS, RC_PARAMS, TEXT_COLOR, truncate_label

MAX_POINT_COUNT = 60  # per curve; each point is the mean of consecutive updates


def draw_learning_curves(rows: Sequence[Mapping[str, float]], file: IO[bytes]) -> None:
    """Plot `rows`, the rows of `metrics.csv`, and write the PNG to `file`."""

    def compute_means(name: str) -> np.ndarray:
        groups = np.array_split([row[name] for row in rows], min(MAX_POINT_COUNT, len(rows)))
        return np.array([group.mean() for group in groups])

    x = compute_means("decisions") / 1e6
    episode_counts = np.maximum(compute_means("episodes"), 1e-9)
    marker = "." if len(x) < 5 else ""
    with matplotlib.rc_context(RC_PARAMS | {"lines.marker": marker, "legend.frameon": False}):
        figure = Figure(figsize=(12, 6), layout="constrained")
        grid = figure.subplots(2, 3, sharex=True)
        reward_axes, term_axes, failure_axes, *metric_axes = grid.flat
        reward_axes.plot(x, compute_means("reward"), color=TEXT_COLOR)
        reward_axes.set_title("Reward per decision")
        for name in rows[0]:
            if name.startswith("reward_"):
                # The color cycle has 10 entries.
                line_style = "-" if len(term_axes.lines) < 10 else "--"
                label = truncate_label(name.removeprefix("reward_"))
                term_axes.plot(x, compute_means(name), line_style, label=label)
            if name in OUTCOME_COLORS and compute_means(name).any():
                failure_rates = compute_means(name) / episode_counts
                failure_axes.plot(x, failure_rates, color=OUTCOME_COLORS[name], label=name)
        term_axes.set_title("Reward terms")
        term_axes.legend(loc="center left", bbox_to_anchor=(1, 0.5), handlelength=1)
        failure_axes.set_title("Episode failure rate")
        for axes in (term_axes, failure_axes):
            axes.set_yscale("symlog", linthresh=1e-3)
            axes.yaxis.set_major_formatter("{x:g}")
        failure_axes.set_ylim(0, 1)
        if failure_axes.lines:
            failure_axes.legend()
        titles = {
            "value_loss": "Value loss",
            "entropy": "Entropy, nats",
            "kl": "KL divergence per update",
        }
        for axes, (name, title) in zip(metric_axes, titles.items(), strict=True):
            axes.plot(x, compute_means(name), color=TEXT_COLOR)
            axes.set(title=title, xlabel="Million decisions")
        figure.savefig(file, format="png", dpi=100)
