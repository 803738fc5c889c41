"""Logging of per-update training metrics to `metrics.csv` and TensorBoard."""

import csv
import dataclasses
import io
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from sf3d_jax.core.storage import translate_write_errors, write_file_atomically
from sf3d_jax.errors import InputError, require_extra
from sf3d_jax.learn.metrics import UpdateMetrics
from sf3d_jax.workflows.train.checkpoints import TrainingProgress

METRICS_FILENAME, TENSORBOARD_DIRECTORY = "metrics.csv", "tensorboard"

MetricsRow = dict[str, float]


def build_metrics_row(progress: TrainingProgress, metrics: UpdateMetrics) -> MetricsRow:
    episode_counts = {
        "episodes": metrics.episode_count,
        "failures": sum(metrics.failure_counts.values()),
    }
    terms = {f"reward_{name}": value for name, value in metrics.reward_terms.items()}
    means = {"reward": metrics.reward, **terms, **metrics.losses}
    return {
        **dataclasses.asdict(progress),
        "seconds": round(progress.seconds, 3),
        **{name: int(count) for name, count in (episode_counts | metrics.failure_counts).items()},
        **{name: float(f"{mean:.6g}") for name, mean in means.items()},
    }


def read_metrics_rows(directory: Path) -> list[MetricsRow]:
    path = directory / METRICS_FILENAME
    try:
        lines = path.read_text("utf-8-sig").splitlines(keepends=True) if path.exists() else []
        complete_lines = (
            line for line in lines if line.endswith("\n")
        )  # skip a truncated last line
        rows = [{name: float(row[name]) for name in row} for row in csv.DictReader(complete_lines)]
        if rows and "update" not in rows[0]:
            raise ValueError("column 'update' is missing")
        return rows
    except (OSError, ValueError, TypeError, csv.Error) as error:
        raise InputError(f"{path}: is corrupt ({error}); delete it to resume without it") from None


def require_tensorboard() -> None:
    with require_extra("tensorboard", "tensorboard"):
        import tensorboardX  # noqa: F401


class MetricsLog:
    """An append-only metrics log. Opening it drops the rows after the checkpoint `progress`."""

    def __init__(self, directory: Path, progress: TrainingProgress, tensorboard: bool) -> None:
        self.path = directory / METRICS_FILENAME
        self.rows = [
            row for row in read_metrics_rows(directory) if row["update"] <= progress.update
        ]
        write_file_atomically(self.path, _format_csv(self.rows, header=True))
        self._writer: Any = None
        if tensorboard:
            from tensorboardX import SummaryWriter

            self._writer = SummaryWriter(
                directory / TENSORBOARD_DIRECTORY, purge_step=progress.decisions + 1
            )

    def append_row(self, row: MetricsRow) -> None:
        if self.rows and list(row) != list(self.rows[0]):
            differing_names = ", ".join(sorted(row.keys() ^ self.rows[0].keys())) or "their order"
            raise InputError(
                f"{self.path}: its columns differ from this run's; move or delete it "
                f"(mismatch: {differing_names[:200]})"
            )
        with translate_write_errors(self.path), self.path.open("a", encoding="utf-8") as file:
            file.write(_format_csv([row], header=not self.rows))
        self.rows.append(row)
        if self._writer:
            for name, value in row.items():
                self._writer.add_scalar(name, value, row["decisions"])

    def close(self) -> None:
        if self._writer:
            self._writer.close()


def _format_csv(rows: list[MetricsRow], header: bool) -> str:
    lines: list[Iterable[str]] = [rows[0]] if header and rows else []
    lines += [(f"{value:.15g}" for value in row.values()) for row in rows]
    csv_buffer = io.StringIO()
    csv.writer(csv_buffer, lineterminator="\n").writerows(lines)
    return csv_buffer.getvalue()
