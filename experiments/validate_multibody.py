"""Fit the vehicle to an external multi-body model, and validate it on held-out maneuvers.

Prints a table of docs/benchmarks/validation.md and plots docs/images/multibody.png. Requires
commonroad-vehicle-models. Run it from the repository root; it caches its logs in results/:
python experiments/validate_multibody.py
"""

from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import matplotlib
import multibody
import numpy as np
import pyarrow.parquet as pq
from matplotlib.figure import Figure
from matplotlib.ticker import FormatStrFormatter

import sf3d_jax as sf3d
from sf3d_jax.workflows.identify.segments import CHANNELS, LogSegment
from sf3d_jax.workflows.identify.simulation import replay_windows
from sf3d_jax.workflows.identify.synthetic_log import to_arrow_table
from sf3d_jax.workflows.identify.windows import split_into_windows
from sf3d_jax.workflows.plotting.style import MUTED_COLOR, RC_PARAMS, SERIES_COLORS, TEXT_COLOR

LOG_DIRECTORY = Path("results/multibody")
ACCELERATION_BINS = (0, 0.3, 0.6, 0.7, 0.8, np.inf)  # g
MAX_ACCELERATION, TARGET_ERROR = 0.6, 5.0  # g, and percent
PLOT_LIMIT = 1.2  # g; the reference exceeds it only in a spin or rollover
SCORED_CHANNELS = ("yaw_rate", "speed")


class ReplayScore(NamedTuple):
    run: LogSegment
    peak: float  # g
    prediction: dict[str, np.ndarray]
    error: dict[str, float]  # percent: the RMS of the difference over the RMS of the reference


def ensure_log(name: str, cases: list[multibody.ManeuverCase]) -> Path:
    path = LOG_DIRECTORY / f"{name}.parquet"
    if not path.exists():
        LOG_DIRECTORY.mkdir(parents=True, exist_ok=True)
        pq.write_table(to_arrow_table([multibody.simulate_maneuver(case) for case in cases]), path)
    return path


def compute_peak_acceleration(segment: LogSegment) -> float:
    """Return the reference's maximum horizontal acceleration over 0.25 s, in g."""
    forward_speed, lateral_speed, yaw_rate = (
        segment.measurements[name] for name in ("speed", "lateral_speed", "yaw_rate")
    )
    forward_rate = segment.compute_rate("speed", 0.25)
    lateral_rate = segment.compute_rate("lateral_speed", 0.25)
    return float(
        np.hypot(
            forward_rate - yaw_rate * lateral_speed, lateral_rate + yaw_rate * forward_speed
        ).max()
        / multibody.GRAVITY
    )


def score_runs(vehicle: sf3d.Vehicle, mu: float, segments: list[LogSegment]) -> list[ReplayScore]:
    """Score open-loop replays of `segments`, which use only the initial speed and the commands."""
    windows = split_into_windows(segments, ["dry"], np.inf)
    predictions = replay_windows(
        vehicle, [mu], windows.replace(observer_gain=0 * windows.observer_gain)
    )
    scores = []
    for index, segment in enumerate(segments):
        prediction = {
            name: predictions[: len(segment.time), CHANNELS.index(name), index]
            for name in SCORED_CHANNELS
        }
        error = {
            name: 100 * np.linalg.norm(prediction[name] - reference) / np.linalg.norm(reference)
            for name in SCORED_CHANNELS
            for reference in [segment.measurements[name]]
        }
        scores.append(ReplayScore(segment, compute_peak_acceleration(segment), prediction, error))
    return scores


def print_table(title: str, scores: list[ReplayScore]) -> None:
    print(f"\n{title}: peak g | runs | within 5% | yaw rate median, worst | speed median, worst")
    for low, high in pairwise(ACCELERATION_BINS):
        errors = np.array([[*score.error.values()] for score in scores if low < score.peak <= high])
        if len(errors):
            cells = " | ".join(
                f"{np.median(column):.2f}%, {column.max():.2f}%" for column in errors.T
            )
            print(
                f"{low}-{high} | {len(errors)} | {(errors.max(1) <= TARGET_ERROR).sum()} | {cells}"
            )
    in_range_errors = np.array(
        [[*score.error.values()] for score in scores if score.peak <= MAX_ACCELERATION]
    )
    print(
        f"  RMS over all runs up to {MAX_ACCELERATION} g: "
        f"{np.sqrt((in_range_errors**2).mean(0)).round(2)}%"
    )
    for score in scores:
        if score.peak <= MAX_ACCELERATION and max(score.error.values()) > TARGET_ERROR:
            label = f"{score.run.name} (peak {score.peak:.2f} g)"
            print(f"  above target: {label}: {score.error['yaw_rate']:.1f}%")


def plot_scores(scores: list[ReplayScore]) -> Figure:
    figure = Figure((10, 5.6), layout="constrained")
    top_figure, bottom_figure = figure.subfigures(2)
    for axes, name in zip(top_figure.subplots(1, 2), SCORED_CHANNELS, strict=True):
        for shape, color in zip(list(multibody.SHAPES)[5:], SERIES_COLORS, strict=False):
            points = [
                (score.peak, score.error[name])
                for score in scores
                if score.run.name.startswith(shape)
            ]
            peaks, errors = np.array(points).T
            axes.scatter(np.minimum(peaks, PLOT_LIMIT), errors, s=12, color=color, label=shape)
        axes.axhline(TARGET_ERROR, color=MUTED_COLOR, linewidth=0.8)
        axes.axvline(MAX_ACCELERATION, color=MUTED_COLOR, linewidth=0.8)
        label = f"RMS error in {name.replace('_', ' ')}, %"
        axes.set(yscale="log", xlabel=f"peak acceleration, g, cut at {PLOT_LIMIT}", ylabel=label)
        axes.yaxis.set_major_formatter(FormatStrFormatter("%g"))
    top_figure.legend(*axes.get_legend_handles_labels(), loc="outside upper center", ncols=6)

    ranked_scores = sorted(scores, key=lambda score: score.error["yaw_rate"])
    in_range_scores = [score for score in ranked_scores if score.peak <= MAX_ACCELERATION]
    out_of_range_scores = [score for score in ranked_scores if score.peak > ACCELERATION_BINS[-2]]
    examples = {
        "Median up to 0.6 g": in_range_scores[len(in_range_scores) // 2],
        "Worst up to 0.6 g": in_range_scores[-1],
        "Median above 0.8 g": out_of_range_scores[len(out_of_range_scores) // 2],
    }
    for axes, (title, score) in zip(bottom_figure.subplots(1, 3), examples.items(), strict=True):
        axes.plot(
            score.run.time, score.run.measurements["yaw_rate"], color=TEXT_COLOR, label="multi-body"
        )
        axes.plot(
            score.run.time, score.prediction["yaw_rate"], "--", color=SERIES_COLORS[1], label="ours"
        )
        name = score.run.name.rpartition(",")[0]
        axes.set_title(
            f"{title}: {score.error['yaw_rate']:.1f}%\n{name}, {score.peak:.2f} g", size=9
        )
        axes.set(xlabel="time, s", ylabel="yaw rate, rad/s")
    bottom_figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=2)
    return figure


if __name__ == "__main__":
    sf3d.tune()
    training_log = ensure_log("training", multibody.TRAINING_CASES)
    held_out_segments = sf3d.read_logs(ensure_log("held_out", multibody.HELD_OUT_CASES)).segments
    print_table("The sedan, not fitted", score_runs(sf3d.Vehicle(), 1.0, held_out_segments))
    for tire in ("linear", "pacejka"):
        fit_result = sf3d.identify(training_log, vehicle={"tire": tire})
        print(f"\n{fit_result.to_config_yaml()}")
        print_table(
            f"Fitted, {tire}",
            scores := score_runs(fit_result.vehicle, fit_result.friction["dry"], held_out_segments),
        )
    with matplotlib.rc_context(RC_PARAMS | {"legend.frameon": False}):
        plot_scores(scores).savefig("docs/images/multibody.png", dpi=90)
