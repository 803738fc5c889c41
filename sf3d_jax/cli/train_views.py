"""Progress status and console output of `sf3d train`."""

import shlex
from dataclasses import asdict

from typer import echo

from sf3d_jax.cli.console import print_json, print_table
from sf3d_jax.workflows.train.metrics_log import MetricsRow
from sf3d_jax.workflows.train.run import Training

RECENT_UPDATE_COUNT = 20  # window of the metrics in the progress bar


def get_progress_status(rows: list[MetricsRow], budget: int) -> tuple[float, int, str]:
    """Return the completed decisions, `budget` and a note with the recent metrics in `rows`."""
    if not rows:
        return 0, budget, ""
    recent_rows, last_row = rows[-RECENT_UPDATE_COUNT:], rows[-1]
    episode_count, failure_count, total_reward = (
        sum(row[name] for row in recent_rows) for name in ("episodes", "failures", "reward")
    )
    note = (
        f"reward {total_reward / len(recent_rows):.3f}  "
        f"failed {failure_count / max(episode_count, 1):.1%}  "
        f"{last_row['decisions'] / max(last_row['seconds'], 1e-3) / 1e3:.0f}k/s"
    )
    return min(last_row["decisions"], budget), budget, note


def show_training(training: Training, as_json: bool) -> None:
    if training.reused:
        echo(f"sf3d: {training.folder} already contains this finished run", err=True)
    if as_json:
        scores = [asdict(score) for score in training.development_scores]
        return print_json(
            {"folder": str(training.folder), "decisions": training.decisions, "development": scores}
        )
    echo(f"Trained on {training.decisions:,} decisions.\n")
    if training.development_scores:
        print_table(
            ["Development set", "Success", "Failure", "Speed m/s"],
            (
                [
                    score.surface,
                    f"{score.success:.3f}",
                    f"{score.failure:.3f}",
                    f"{score.mean_speed:.1f}",
                ]
                for score in training.development_scores
            ),
        )
        echo()
    echo(f"Policy, metrics.csv and curves.png: {training.folder}")
    command = f"sf3d eval --controller {shlex.quote(str(training.folder))}"
    scene_flags = " --scene FILE --trip 60" if training.policy.sight else ""
    echo(f"Evaluate it with: {command}{scene_flags}")
    echo("Evaluation defaults to the sedan; pass this run's vehicle flags or keys to override.")
