"""The adversary curriculum: reward weights for each stage, and the ranking of episodes."""

from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Field
from scipy.special import ndtr

from sf3d_jax.core.config.base import CASE_INSENSITIVE, MAX_SEED, Settings
from sf3d_jax.sim.physics.step import TICK_RATE
from sf3d_jax.sim.scripting.profile_actions import PLAN_DECISION_TICKS
from sf3d_jax.workflows.adversary.environment import EpisodeRecord, RewardWeights
from sf3d_jax.workflows.adversary.escape_search import DEFAULT_LEAD_TIME

_NORMAL_CDF = ndtr(np.linspace(-1.8, 0, 8))
FEASIBILITY_THRESHOLDS = tuple(
    np.round(0.35 * (_NORMAL_CDF - _NORMAL_CDF[0]) / (0.5 - _NORMAL_CDF[0]), 2).tolist()
)
CRASH_SEEKING_WEIGHTS = RewardWeights(crash=1.0, proximity=0.5, smoothness_penalty=0.05)
WARMUP_FRACTION = 0.3  # fraction of the budget in which the risk predictor is trained
ROAD_VARIANT_COUNT = 8  # per start, if `choose_road` is set


class CurriculumConfig(Settings):
    """Settings of adversary training."""

    method: Annotated[Literal["scenepilot", "adversary"], CASE_INSENSITIVE] = "scenepilot"
    """`scenepilot` trades risk against feasibility; `adversary` only maximizes crashes."""
    budget: int = Field(100_000, ge=100, le=1_000_000)
    """Number of training episodes."""
    seed: int = Field(0, ge=0, le=MAX_SEED)
    """Random seed."""
    score: Annotated[Literal["margin", "published"], CASE_INSENSITIVE] = "margin"
    """Feasibility score: the grip-aware `margin`, or ScenePilot's `published` score."""
    crash_reward: float = Field(1.0, ge=0, le=100)
    """Weight of the crash reward after the warm-up; the published method uses 0."""
    choose_road: bool = False
    """Whether to select among several road variants of each start."""
    lead: float = Field(DEFAULT_LEAD_TIME, gt=0, le=10)
    """Time before a crash at which the crash should still be avoidable, in s."""
    cycles: int = Field(1, ge=1, le=10)
    """Number of passes through the feasibility thresholds."""

    @property
    def stages(self) -> list[tuple[int | None, float]]:
        """The threshold index (None for the warm-up) and final episode count of each stage."""
        level_indices = [*range(len(FEASIBILITY_THRESHOLDS))] * self.cycles
        end_episode_counts = self.budget * np.linspace(WARMUP_FRACTION, 1, len(level_indices) + 1)
        return list(zip([None, *level_indices], end_episode_counts.tolist(), strict=True))

    @property
    def road_variant_count(self) -> int:
        return ROAD_VARIANT_COUNT if self.choose_road else 1

    def rank_episodes(self, records: EpisodeRecord) -> np.ndarray:
        """Return a score per episode; `scenepilot` ranks crashes by their minimum feasibility."""
        if self.method == "adversary":
            return np.asarray(records.episode_return)
        min_feasibility = self.compute_min_feasibility(
            records.feasibility_scores, records.crash_tick
        )
        squashed_return = np.tanh(records.episode_return / 10)
        return np.where(records.crash_tick >= 0, 3 + min_feasibility, squashed_return)

    def compute_min_feasibility(self, scores: Any, crash_tick: Any) -> np.ndarray:
        """Return the minimum of `scores` `[decision, episode]` up to `lead` s before the crash."""
        last_decision = np.ceil((crash_tick - self.lead * TICK_RATE) / PLAN_DECISION_TICKS).clip(0)
        return np.where(np.arange(len(scores))[:, None] <= last_decision, scores, 1.0).min(0)

    def select_start_indices(
        self, records: EpisodeRecord, start_count: int, stage: int
    ) -> np.ndarray:
        """Return the start indices to sample in `stage`, by successive halving.

        Every second stage keeps the half of each start's road variants with the highest mean score.
        """
        mean_scores = np.bincount(records.start_index, self.rank_episodes(records), start_count)
        mean_scores = mean_scores / np.bincount(records.start_index, minlength=start_count).clip(1)
        variant_count = self.road_variant_count
        ranked_variants = np.argsort(-mean_scores.reshape(-1, variant_count), axis=1, kind="stable")
        selected_variants = ranked_variants[
            :, np.arange(variant_count) % max(variant_count >> stage // 2, 1)
        ]
        return (selected_variants + np.arange(0, start_count, variant_count)[:, None]).reshape(-1)

    def get_reward_weights(self, level: int | None) -> RewardWeights:
        if level is None or self.method == "adversary":
            return CRASH_SEEKING_WEIGHTS
        threshold = FEASIBILITY_THRESHOLDS[level]
        return RewardWeights(
            crash=self.crash_reward, predicted_risk=1.0, feasibility_threshold=threshold
        )
