"""Per-vehicle episode outcome: failure, passage and basic safety measures."""

import jax.numpy as jnp
from flax import struct
from jax import Array

from sf3d_jax.core.arrays import materialize_arrays, min_leading_axis
from sf3d_jax.sim.physics.step import TICK_SECONDS
from sf3d_jax.sim.scene.state import State, TickEvents
from sf3d_jax.sim.task import Failure, Verdict

TTC_HORIZON = 10.0  # s, the largest `min_ttc`
LOW_TTC_THRESHOLD = 1.5  # s


class Outcome(struct.PyTreeNode):
    """The result of an episode for each vehicle. Fields are `[vehicle, *batch]`.

    Measures cover only the ticks in which the vehicle is scored: up to its first failure.
    """

    failure: Array  # int, the first `Failure`
    failure_tick: Array  # int, or -1
    passage_tick: Array  # int, or -1
    complied: Array  # bool, latched once `Verdict.complied` is true in any scored tick
    scoring_ended: Array  # [*batch] bool, the task ended the scoring of the entire world
    valid_ticks: Array  # int
    distance: Array  # m, traveled in the xy plane
    min_ttc: Array  # s, at most TTC_HORIZON
    low_ttc_ticks: Array  # int, ticks with a time to collision below LOW_TTC_THRESHOLD
    min_mu: Array  # minimum friction under any wheel; infinite before the first scored tick

    @staticmethod
    def from_initial_state(state: State) -> Outcome:
        """Return an empty outcome with the shape of `state`."""
        zero_count = jnp.zeros(state.present.shape, int)
        zero = jnp.zeros_like(state.cursor.progress)
        return Outcome(
            failure=zero_count,
            failure_tick=zero_count - 1,
            passage_tick=zero_count - 1,
            complied=jnp.zeros_like(state.present),
            scoring_ended=jnp.zeros(state.tick.shape, bool),
            valid_ticks=zero_count,
            distance=zero,
            min_ttc=zero + TTC_HORIZON,
            low_ttc_ticks=zero_count,
            min_mu=zero + jnp.inf,
        )

    @property
    def valid(self) -> Array:
        """Whether the vehicle has not failed."""
        return self.failure == int(Failure.NONE)

    @property
    def passed(self) -> Array:
        """Whether the vehicle crossed the finish line while valid, regardless of later failures."""
        return self.passage_tick >= 0

    @property
    def censored(self) -> Array:
        """Whether the vehicle was scored but neither passed nor failed."""
        return self.valid & ~self.passed & (self.valid_ticks > 0)

    @property
    def strict_success(self) -> Array:
        """Whether the vehicle passed, complied and is valid, and scoring did not end early."""
        return self.passed & self.complied & self.valid & ~self.scoring_ended

    @property
    def mean_speed(self) -> Array:
        """The mean speed over the scored ticks, in m/s."""
        return self.distance / ((self.valid_ticks + (self.valid_ticks == 0)) * TICK_SECONDS)

    def get_scored_mask(self, events: TickEvents) -> Array:
        """Return which vehicles are scored in the tick that produced `events`."""
        return events.present & self.valid & ~self.scoring_ended

    def record_tick(self, state: State, events: TickEvents, verdict: Verdict) -> Outcome:
        """Return the outcome updated with the `events` and `verdict` of the tick before `state`."""
        verdict = materialize_arrays(verdict)
        is_scored = materialize_arrays(self.get_scored_mask(events))
        is_failing = is_scored & (verdict.failure != int(Failure.NONE))
        is_passing = is_scored & ~is_failing & verdict.arrived & ~self.passed
        # Contact is detected up to one tick early, but a collision must have a TTC of 0.
        ttc = jnp.where(events.contacts.collided, 0.0, events.contacts.ttc)
        speed = state.motion.velocity.xy.length()
        mu = min_leading_axis(events.road.mu)
        return Outcome(
            failure=jnp.where(is_failing, verdict.failure, self.failure),
            failure_tick=jnp.where(is_failing, state.tick, self.failure_tick),
            passage_tick=jnp.where(is_passing, state.tick, self.passage_tick),
            complied=self.complied | (is_scored & verdict.complied),
            scoring_ended=self.scoring_ended | (events.present & verdict.ends_world).any(0),
            valid_ticks=self.valid_ticks + is_scored,
            distance=self.distance + jnp.where(is_scored, speed * TICK_SECONDS, 0.0),
            min_ttc=jnp.where(is_scored, jnp.minimum(self.min_ttc, ttc), self.min_ttc),
            low_ttc_ticks=self.low_ttc_ticks + (is_scored & (ttc < LOW_TTC_THRESHOLD)),
            min_mu=jnp.where(is_scored, jnp.minimum(self.min_mu, mu), self.min_mu),
        )
