"""Per-scenario results: safety metrics, risk, verdict and criticality level."""

from typing import Any

import jax.numpy as jnp
import numpy as np
import pyarrow as pa
from flax import struct

from sf3d_jax.sim.episode import Episode
from sf3d_jax.sim.outcome import LOW_TTC_THRESHOLD
from sf3d_jax.sim.physics.step import TICK_RATE
from sf3d_jax.sim.task import Failure
from sf3d_jax.tasks.scenarios.task import EGO_INDEX

FAILURE_NAMES = tuple(
    "red_light" if kind == Failure.INCURSION else kind.name.lower() for kind in Failure
)
VERDICT_NAMES = ("pass", "borderline", "fail")
REACTION_TIME = 1.0  # s
CRITICALITY_LEVEL_COUNT = 5


class ScenarioMetrics(struct.PyTreeNode):
    """The ego's results in each scenario. Every field has shape `[*batch]`."""

    failure: Any  # int, a `Failure`
    failure_tick: Any  # int, -1 without a failure
    passed: Any  # bool, whether the ego reached its goal, if it has one
    risk: Any  # `impact_speed` (m/s) after a failure, otherwise the negated safety margin (s)
    min_ttc: Any  # s, minimum time to collision
    min_distance: Any  # m, minimum distance to another body
    max_drac: Any  # m/s², maximum deceleration rate to avoid a crash (DRAC)
    rss_ratio: Any  # minimum ratio of the gap to a leader to the RSS safe distance
    impact_speed: Any  # m/s, relative speed in a collision, or the ego's speed in other failures
    mean_speed: Any  # m/s

    @staticmethod
    def from_episode(episode: Episode) -> ScenarioMetrics:
        outcome = episode.outcome
        criticality = episode.task_memory.criticality
        return ScenarioMetrics(
            failure=outcome.failure[EGO_INDEX],
            failure_tick=outcome.failure_tick[EGO_INDEX],
            passed=outcome.passed[EGO_INDEX],
            risk=jnp.where(outcome.valid[EGO_INDEX], -criticality.margin, criticality.impact_speed),
            min_ttc=outcome.min_ttc[EGO_INDEX],
            min_distance=criticality.min_distance,
            max_drac=criticality.max_drac,
            rss_ratio=criticality.rss_ratio,
            impact_speed=criticality.impact_speed,
            mean_speed=outcome.mean_speed[EGO_INDEX],
        )

    @property
    def failed(self) -> Any:
        return self.failure != int(Failure.NONE)

    @property
    def verdict_index(self) -> Any:
        """The index of the verdict in `VERDICT_NAMES`."""
        return np.where(self.failed, 2, self.risk > -LOW_TTC_THRESHOLD)

    @property
    def complexity(self) -> Any:
        """A weighted sum of metrics, each scaled from 0 (safe) to 1 (critical); 1 on failure."""
        terms = (
            (0.3, 1 - self.min_ttc / 6),
            (0.2, 1 - self.min_distance / 5),
            (0.2, self.max_drac / 8),
            (0.15, 1 - (self.min_ttc - REACTION_TIME) / 2),
            (0.15, 1 - self.rss_ratio),
        )
        weighted_sum = sum(weight * np.clip(term, 0, 1) for weight, term in terms)
        return np.where(self.failed, 1.0, weighted_sum)

    def to_columns(self) -> dict[str, pa.Array]:
        has_no_failure = ~self.failed
        complexity = self.complexity.astype(np.float32)
        criticality_level = np.minimum(
            1 + complexity * CRITICALITY_LEVEL_COUNT, CRITICALITY_LEVEL_COUNT
        )
        metric_names = ("risk", "min_ttc", "min_distance", "max_drac", "rss_ratio", "mean_speed")
        return {
            "verdict": pa.array(VERDICT_NAMES).take(self.verdict_index),
            "failure": pa.array(FAILURE_NAMES).take(pa.array(self.failure, mask=has_no_failure)),
            "failure_time": pa.array(self.failure_tick / TICK_RATE, mask=has_no_failure),
            "impact_speed": pa.array(self.impact_speed, mask=has_no_failure),
            **{name: pa.array(getattr(self, name)) for name in metric_names},
            "reaction_margin": pa.array(self.min_ttc - REACTION_TIME),
            "complexity": pa.array(complexity),
            "level": pa.array(criticality_level.astype(np.int8)),
        }
