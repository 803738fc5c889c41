"""The `clone` entry point, which fits a controller to logs and cross-validates it by track."""

from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from pydantic import AfterValidator, BeforeValidator, Field

from sf3d_jax.control.features import FeatureConfig
from sf3d_jax.control.policy import Policy
from sf3d_jax.control.policy_io import POLICY_FILENAME, save_policy
from sf3d_jax.core.config.base import MAX_SEED, Settings, split_names, suggest_name
from sf3d_jax.core.hashing import compute_text_digest, compute_tree_digest
from sf3d_jax.core.types import FloatArray
from sf3d_jax.errors import InputError
from sf3d_jax.execution import provenance
from sf3d_jax.formats.loader import read_sources
from sf3d_jax.formats.source import Source
from sf3d_jax.metrics.statistics import IntervalEstimate, estimate_bootstrap
from sf3d_jax.workflows.clone.demonstrations import CONTROLLER_NAMES, DemonstrationDataset
from sf3d_jax.workflows.clone.policy_fitting import (
    build_policy,
    fit_policy_parameters,
    predict_mean_acceleration,
)
from sf3d_jax.workflows.run.directory_format import RunDirectoryFormat
from sf3d_jax.workflows.run.lifecycle import open_run

SCORES_FILE = "scores.json"
CLONE_RUN_FORMAT = RunDirectoryFormat(
    "sf3d-clone", 1, "clone", (POLICY_FILENAME,), (POLICY_FILENAME, SCORES_FILE)
)
MIN_TRACKS = 5
# A track's route is its recorded path, so these features would leak its future motion.
LABEL_LEAKING_INPUTS = (
    "lateral_speed",
    "yaw_rate",
    "steering_angle",
    "offset",
    "heading_sin",
    "heading_cos",
)


def _validate_inputs(names: tuple[str, ...]) -> tuple[str, ...]:
    allowed_names = [name for name in FeatureConfig().names if name not in LABEL_LEAKING_INPUTS]
    for name in names:
        if name not in allowed_names:
            raise ValueError(f"unsupported input {name!r}; {suggest_name(name, allowed_names)}")
    return tuple(dict.fromkeys(names))


class CloneSettings(Settings):
    """The settings of `clone`."""

    folds: int = Field(5, ge=2, le=20)
    """Number of cross-validation folds."""
    seed: int = Field(0, ge=0, le=MAX_SEED)
    """Random seed of the fold assignment and training."""
    inputs: Annotated[
        tuple[str, ...],
        BeforeValidator(split_names),
        AfterValidator(_validate_inputs),
        Field(min_length=1),
    ] = ("speed", "ahead.nearness", "ahead.closeness", "ahead.speed")
    """Names of the policy's input features."""


@dataclass(frozen=True)
class CrossValidationScore:
    """A controller's errors on held-out tracks, with bootstrap intervals over tracks."""

    driver: str  # controller name
    acceleration_error: IntervalEstimate  # m/s², root mean square, open loop
    position_error: IntervalEstimate  # m, mean distance from the recorded position, closed loop
    collisions: int  # trials with a collision; other actors replay the log and cannot yield
    acceleration_over_clone: IntervalEstimate  # error minus the clone's, on the same tracks
    position_over_clone: IntervalEstimate


@dataclass(frozen=True)
class Clone:
    """The policy and cross-validation scores returned by `clone`."""

    policy: Policy  # fitted to all tracks
    scores: list[CrossValidationScore]  # of the clone, IDM and constant velocity
    tracks: int  # number of tracks used
    unused: int  # number of excluded tracks: too short, stationary or not a vehicle
    samples: int  # number of training samples
    trials: int  # number of closed-loop trials per controller
    folder: Path | None = None  # output directory

    def to_summary(self) -> dict[str, Any]:
        """Return the JSON-serializable content of `scores.json`."""
        counts = {name: getattr(self, name) for name in ("tracks", "unused", "samples", "trials")}
        scores = [asdict(score) for score in self.scores]
        return {"format_version": CLONE_RUN_FORMAT.version, **counts, "scores": scores}


def clone(
    *logs: str | Path | Source,
    out: str | Path | None = None,
    out_root: str | Path | None = None,
    progress: Callable[[int, int], None] | None = None,
    **settings: Any,
) -> Clone:
    """Fit a controller to the recorded vehicles of logs, and cross-validate it by track.

    Args:
        *logs: Log paths or loaded sources.
        out: Output directory. Nothing is written without `out` or `out_root`.
        out_root: Parent of an automatically named output directory.
        progress: Called with the completed and total trial counts.
        **settings: `folds`, `seed` and `inputs`.

    Returns:
        The policy fitted to all tracks, and its scores.

    Raises:
        InputError: If a setting is invalid or the logs have too few tracks.
    """
    clone_settings = CloneSettings.parse(settings)
    if not logs:
        raise InputError("at least one log is required")
    track_counts: dict[str, int] = {}

    def iterate_sources() -> Any:
        for log in logs:
            for source in [log] if isinstance(log, Source) else read_sources(log):
                digest = compute_tree_digest(
                    [(track.time, track.position) for track in source.tracks]
                )
                # Skip duplicates, which would leak held-out tracks into training.
                if digest not in track_counts:
                    track_counts[digest] = len(source.tracks)
                    yield source

    dataset = DemonstrationDataset(iterate_sources())
    if len(dataset) < (min_tracks := max(clone_settings.folds, MIN_TRACKS)):
        raise InputError(
            f"the logs contain {len(dataset)} vehicles that drive for 3 s or more, "
            f"but {clone_settings.folds} folds require at least {min_tracks}"
        )
    config = clone_settings.model_dump(mode="json")
    identity = {"logs": compute_text_digest(track_counts)}
    manifest = CLONE_RUN_FORMAT.build_manifest(config, identity) | {
        "versions": provenance.get_versions()
    }
    with open_run(CLONE_RUN_FORMAT, manifest, out, out_root, "clone") as active_run:
        result = _cross_validate(
            dataset,
            clone_settings,
            sum(track_counts.values()),
            progress or (lambda completed_count, total_count: None),
        )
        if active_run.directory:
            metadata = {"command": "sf3d clone", "settings": config}
            save_policy(active_run.directory / POLICY_FILENAME, result.policy, metadata)
            active_run.write_output(SCORES_FILE, result.to_summary())
    return replace(result, folder=active_run.directory)


def _cross_validate(
    dataset: DemonstrationDataset,
    clone_settings: CloneSettings,
    total_track_count: int,
    progress: Callable[[int, int], None],
) -> Clone:
    input_indices = [FeatureConfig().names.index(name) for name in clone_settings.inputs]
    samples = dataset.collect_samples(input_indices)
    fold_indices = (
        np.random.default_rng(clone_settings.seed).permutation(len(dataset)) % clone_settings.folds
    )
    fold_weights = [
        fit_policy_parameters(
            samples, np.flatnonzero(fold_indices != fold_index), clone_settings.seed
        )
        for fold_index in range(clone_settings.folds)
    ]
    predictions = np.zeros(len(samples.track_index))
    for fold_index, weights in enumerate(fold_weights):
        is_held_out = fold_indices[samples.track_index] == fold_index
        predictions[is_held_out] = np.asarray(predict_mean_acceleration(weights, samples.inputs))[
            is_held_out
        ]
    residuals = (
        np.stack(
            [predictions, samples.idm_acceleration, samples.constant_speed_acceleration], axis=1
        ).T
        - samples.recorded_acceleration
    ).T
    open_loop_sums = np.zeros((len(dataset), len(CONTROLLER_NAMES), 2))
    np.add.at(
        open_loop_sums,
        samples.track_index,
        np.stack([residuals**2, np.ones_like(residuals)], axis=-1),
    )
    closed_loop_sums = dataset.evaluate_closed_loop(
        [build_policy(weights, input_indices) for weights in fold_weights], fold_indices, progress
    )

    scores = []
    for index, controller_name in enumerate(CONTROLLER_NAMES):
        open_loop_errors = _estimate_errors(open_loop_sums, index, 0.5)
        closed_loop_errors = _estimate_errors(closed_loop_sums, index, 1.0)
        collision_count = int(closed_loop_sums[:, index, 2].sum())
        scores.append(
            CrossValidationScore(
                controller_name,
                open_loop_errors[0],
                closed_loop_errors[0],
                collision_count,
                open_loop_errors[1],
                closed_loop_errors[1],
            )
        )
    policy = build_policy(
        fit_policy_parameters(samples, np.arange(len(dataset)), clone_settings.seed), input_indices
    )
    trial_count = int(closed_loop_sums[:, 0, 3].sum())
    return Clone(
        policy,
        scores,
        len(dataset),
        total_track_count - len(dataset),
        len(samples.track_index),
        trial_count,
    )


def _estimate_errors(
    track_sums: FloatArray, controller_index: int, exponent: float
) -> tuple[IntervalEstimate, IntervalEstimate]:
    """Return a controller's error and its difference from the clone's, from (error, count) sums."""

    def compute_error(error_sums: FloatArray, index: int = controller_index) -> FloatArray:
        return (error_sums[:, index, 0] / error_sums[:, index, 1]) ** exponent

    absolute_error = estimate_bootstrap(track_sums, compute_error)
    error_difference = estimate_bootstrap(
        track_sums, lambda error_sums: compute_error(error_sums) - compute_error(error_sums, 0)
    )
    if absolute_error is None or error_difference is None:
        raise InputError(
            f"{CONTROLLER_NAMES[controller_index]}: the errors on these logs are not finite"
        )
    return absolute_error, error_difference
