"""The `train` workflow: a checkpointed PPO run that resumes bit-exactly after an interruption."""

import dataclasses
import math
import shlex
import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np

from sf3d_jax.cluster.jax_distributed import initialize_distributed
from sf3d_jax.control.policy import Policy
from sf3d_jax.control.policy_io import POLICY_FILENAME, load_policy, read_policy_file, save_policy
from sf3d_jax.core.config.base import expand_path
from sf3d_jax.core.config.yaml import ConfigInput
from sf3d_jax.core.hashing import compute_tree_digest
from sf3d_jax.core.storage import defer_sigint, write_file_atomically
from sf3d_jax.errors import DivergenceError, InputError
from sf3d_jax.execution import provenance
from sf3d_jax.learn.development import DevelopmentScore, develop
from sf3d_jax.learn.goal_evaluation import compute_goal_scores
from sf3d_jax.learn.ppo import PPO, TrainState
from sf3d_jax.learn.recipe import TrainingRecipe, load_recipe
from sf3d_jax.learn.scene_pool import Pool
from sf3d_jax.workflows.plotting.learning_curves import draw_learning_curves
from sf3d_jax.workflows.run.directory_format import MANIFEST_FILE, RunDirectoryFormat
from sf3d_jax.workflows.run.lifecycle import open_run
from sf3d_jax.workflows.train.checkpoints import (
    CHECKPOINT_DIRECTORY,
    METADATA_FILENAME,
    CheckpointManager,
    TrainingProgress,
)
from sf3d_jax.workflows.train.distributed import DistributedLearner
from sf3d_jax.workflows.train.metrics_log import (
    MetricsLog,
    MetricsRow,
    build_metrics_row,
    read_metrics_rows,
    require_tensorboard,
)

CURVES_FILENAME = "curves.png"
TRAINING_FORMAT = RunDirectoryFormat(
    "sf3d-training",
    1,
    "training",
    (f"{CHECKPOINT_DIRECTORY}/*/{METADATA_FILENAME}", POLICY_FILENAME),
    (POLICY_FILENAME,),
)
MAX_KL = 5.0  # nats per update; typical values are near 0.01

# Receives the metrics rows so far and the decision budget.
TrainingProgressCallback = Callable[[list[MetricsRow], int], None]


@dataclass(frozen=True)
class Training:
    """The result of `train`.

    Attributes:
        policy: The trained policy.
        folder: The run directory.
        decisions: Number of agent decisions trained on.
        development_scores: Final evaluation on the development set, one score per surface.
        metrics: One row per update, as in `metrics.csv`.
        reused: Whether the directory already contained the completed run, so nothing was trained.
    """

    policy: Policy
    folder: Path
    decisions: int
    development_scores: list[DevelopmentScore]
    metrics: list[MetricsRow]
    reused: bool


def train(
    recipe: ConfigInput = "l0",
    *,
    out: str | Path | None = None,
    progress: TrainingProgressCallback | None = None,
    tensorboard: bool = False,
    checkpoint_every: float = 30.0,
    **settings: Any,
) -> Training:
    """Train a policy with PPO, or resume from the latest checkpoint in `out`.

    Args:
        recipe: A preset name, a YAML file or a mapping.
        out: The run directory. The default is `runs/NAME-sSEED`.
        progress: Called after each update with all metrics rows and the decision budget.
        tensorboard: Also write TensorBoard event files.
        checkpoint_every: Interval between checkpoints (s).
        **settings: Overrides of recipe keys.

    Returns:
        The policy, its development scores and the training metrics.

    Raises:
        InputError: A setting is invalid, or `out` contains a different run or a corrupt checkpoint.
        DivergenceError: A reward, loss or weight is not finite, or an update's KL exceeds 5.
    """
    is_distributed = initialize_distributed()
    config = load_recipe(recipe, **settings)
    name = Path(recipe).stem if isinstance(recipe, str | Path) else config.preset
    directory = Path("runs", f"{name}-s{config.seed}") if out is None else expand_path(out)
    if not checkpoint_every >= 0:
        raise InputError(f"checkpoint_every: must be at least 0 seconds, not {checkpoint_every}")
    if tensorboard:
        require_tensorboard()
    config = _resolve_batch(config, directory)
    parent = None if config.parent_name is None else _load_parent(config.parent_name)
    ppo = config.algorithm()
    identity = {
        "inputs": config.inputs.names,
        "parent_digest": parent and compute_tree_digest(parent),
    }
    development_pool = None
    if config.scenarios is not None:
        identity["scenes_digest"] = compute_tree_digest(ppo.env.worlds)
    if config.inputs.goal is not None:
        # The recipe identifies procedural maps, whose digest depends on the processor's rounding.
        if config.maps.files is not None:
            identity["scenes_digest"] = compute_tree_digest(ppo.env.worlds)
        if config.development_worlds:  # load early, to reject an invalid file before training
            development_pool = config.build_pool("development", config.development_worlds)
    resolved_config = config.to_resolved_dict()
    del resolved_config["parent"]  # a policy has several names, so `parent_digest` identifies it
    manifest = TRAINING_FORMAT.build_manifest(resolved_config, identity) | {
        "parent": config.parent_name,
        "versions": provenance.get_versions(),
        "device": provenance.get_device_name(),
    }
    initialize_state = jax.jit(PPO.init)
    init_args = ppo, jax.random.key(config.seed), parent
    learner = DistributedLearner(ppo, initialize_state.eval_shape(*init_args), is_distributed)
    with open_run(TRAINING_FORMAT, manifest, directory, workers=learner.workers) as run:
        if not run.was_complete:
            trainer = _Trainer(
                config, learner, directory, initialize_state(*init_args), tensorboard
            )
            with closing(trainer.metrics_log):
                trainer.run_training_loop(progress, checkpoint_every)
            trainer.evaluate_and_save_policy(development_pool)
        policy, metadata = read_policy_file(directory)
        try:
            scores = [DevelopmentScore(**score) for score in metadata.made_by["development"]]
            decision_count = metadata.made_by["decisions"]
        except KeyError, TypeError:
            raise InputError(
                f"{directory / POLICY_FILENAME}: was not written by this run; "
                "move or delete it, and repeat the command"
            ) from None
        return Training(
            policy,
            directory,
            decision_count,
            scores,
            read_metrics_rows(directory),
            run.was_complete,
        )


def _resolve_batch(recipe: TrainingRecipe, output_directory: Path) -> TrainingRecipe:
    """Apply the batch defaults of the stored run if there is one, else those of this platform."""
    if (output_directory / MANIFEST_FILE).is_file():
        stored_ppo_config = TRAINING_FORMAT.read_manifest(output_directory)["config"].get("ppo")
        for candidate in map(recipe.resolve_batch_defaults, ("cpu", "gpu")):
            if candidate.to_resolved_dict()["ppo"] == stored_ppo_config:
                return candidate
    return recipe.resolve_batch_defaults(jax.default_backend())


def _load_parent(name: str) -> Policy:
    try:
        return load_policy(name)
    except InputError as error:
        raise InputError(f"parent: {error} (pass --from POLICY or --from none)") from None


class _Trainer:
    """The training loop, with checkpointing, logging and divergence detection."""

    def __init__(
        self,
        recipe: TrainingRecipe,
        learner: DistributedLearner,
        directory: Path,
        initial_state: TrainState,
        tensorboard: bool,
    ) -> None:
        self.recipe = recipe
        self.learner = learner
        self.directory = directory
        self.checkpoints = CheckpointManager(directory)
        self.initial_state, self.progress = self.checkpoints.restore_state(initial_state)
        self.metrics_log = MetricsLog(directory, self.progress, tensorboard)

    def run_training_loop(
        self, progress: TrainingProgressCallback | None, checkpoint_every: float
    ) -> None:
        progress = progress or (lambda rows, budget: None)
        progress(self.metrics_log.rows, self.recipe.steps)
        self.learner.broadcast_state(self.progress.update, self.initial_state)
        last_save_time = time.monotonic()
        try:
            while self.progress.decisions < self.recipe.steps:
                self._run_update()
                progress(self.metrics_log.rows, self.recipe.steps)
                if time.monotonic() - last_save_time >= checkpoint_every:
                    self._save_checkpoint()
                    last_save_time = time.monotonic()
        except (KeyboardInterrupt, DivergenceError) as error:
            # An interrupt can leave other processes inside an update.
            if isinstance(error, DivergenceError) or not self.learner.is_distributed:
                self._save_checkpoint()
            raise
        self._save_checkpoint()

    def evaluate_and_save_policy(self, development_pool: Pool | None) -> None:
        if development_pool is not None:
            return self._save_policy(compute_goal_scores(self._get_policy(), development_pool))
        world_count = self.recipe.development_worlds
        # Development worlds have a fixed vehicle count, so all use the recipe's first vehicle.
        vehicle = self.recipe.vehicle.build_vehicle().select_vehicle(0)
        self._save_policy(
            develop(self._get_policy(), world_count, vehicle=vehicle) if world_count else []
        )

    def _run_update(self) -> None:
        previous_progress = self.progress
        start_time = time.perf_counter()
        metrics, weights = self.learner.run_update(previous_progress.update)
        progress = TrainingProgress(
            previous_progress.update + 1,
            previous_progress.decisions + int(metrics.decision_count),
            previous_progress.seconds + time.perf_counter() - start_time,
        )
        row = build_metrics_row(progress, metrics)
        if reason := _detect_divergence(row, weights):
            raise DivergenceError(
                f"training diverged in update {progress.update}: {reason}. {self.directory} has "
                f"the checkpoint and policy of update {previous_progress.update}. "
                "Lower ppo.learning_rate or check the rewards, and restart in a new directory "
                f"with --from {self.directory}"
            )
        self.metrics_log.append_row(row)
        self.progress = progress

    def _get_policy(self) -> Policy:
        return self.learner.get_policy(self.progress.update)

    @defer_sigint()
    def _save_checkpoint(self) -> None:
        self.checkpoints.save_state(self.learner.gather_state(self.progress.update), self.progress)
        self._save_policy([])
        if self.metrics_log.rows:
            write_file_atomically(
                self.directory / CURVES_FILENAME,
                partial(draw_learning_curves, self.metrics_log.rows),
            )

    def _save_policy(self, scores: list[DevelopmentScore]) -> None:
        origin = {
            "command": _format_command(self.recipe),
            "decisions": self.progress.decisions,
            "recipe": self.recipe.to_resolved_dict(),
            "development": [dataclasses.asdict(score) for score in scores],
        }
        save_policy(self.directory / POLICY_FILENAME, self._get_policy(), origin)


def _detect_divergence(row: MetricsRow, weights: Any) -> str | None:
    nonfinite_names = [name for name, value in row.items() if not math.isfinite(value)]
    if terms := [name for name in nonfinite_names if name.startswith("reward_")]:
        return f"{terms[0]} is not finite"
    if nonfinite_names:
        return f"{nonfinite_names[0]} is not finite"
    if not all(np.isfinite(layer).all() for layer in jax.tree.leaves(weights)):
        return "the weights are not finite"
    return f"the KL divergence is {row['kl']:.3g}" if row["kl"] > MAX_KL else None


def _format_command(recipe: TrainingRecipe) -> str:
    """Return the command that reproduces the run. `CONFIG` denotes a stored custom recipe."""
    flags = {"seed": recipe.seed, "steps": recipe.steps, "parent": recipe.parent}
    is_preset = load_recipe({"preset": recipe.preset}, **flags) == recipe
    arguments = ["sf3d", "train", recipe.preset if is_preset else "CONFIG"]
    arguments += ["--seed", str(recipe.seed), "--steps", str(recipe.steps)]
    return shlex.join([*arguments, "--from", recipe.parent_name or "none"])
