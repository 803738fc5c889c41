"""Safety measures, sampled at 10 Hz and accumulated while each vehicle is scored."""

import jax.numpy as jnp
from flax import struct
from jax import Array

from sf3d_jax.core.arrays import apply_if_any, materialize_arrays, to_leading_axis
from sf3d_jax.core.geometry.neighbors import NeighborList
from sf3d_jax.sim import surrogate_measures
from sf3d_jax.sim.outcome import LOW_TTC_THRESHOLD, Outcome
from sf3d_jax.sim.physics.vehicle import Vehicle
from sf3d_jax.sim.scene.state import State, TickEvents

SAMPLE_PERIOD_TICKS = 6
EXPOSURE_LAG_SAMPLES = range(10, 21)  # the lag window: 1 to 2 s earlier
MIN_MOVING_SPEED = 1.0  # m/s
NOT_CROSSED = -1.0


class HazardExposure(struct.PyTreeNode):
    """Time at risk, classified by the state in the lag window. Fields are `[vehicle, *batch]`.

    Updates stop when a vehicle passes or fails, so the properties describe its final sample.
    """

    motion_history: Array  # int; bit k: the vehicle was moving k samples ago
    excess_history: Array  # int; bit k: DRAC exceeded the braking capacity
    low_ttc_history: Array  # int; bit k: the time to collision was below LOW_TTC_THRESHOLD
    at_risk_sample_count: Array  # int, samples with `is_at_risk`
    exposed_sample_count: Array  # int, samples with `is_exposed`
    clear_sample_count: Array  # int, samples with `is_clear`
    clear_exposed_sample_count: Array  # int, samples with both `is_clear` and `is_exposed`

    @property
    def is_at_risk(self) -> Array:
        """Whether the vehicle moved in the lag window. A stationary vehicle cannot be exposed."""
        return _is_set_in_lag_window(self.motion_history)

    @property
    def is_exposed(self) -> Array:
        """Whether the vehicle is at risk and DRAC exceeded braking capacity in the lag window."""
        return self.is_at_risk & _is_set_in_lag_window(self.excess_history)

    @property
    def is_clear(self) -> Array:
        """Whether the vehicle is at risk and had no low time to collision in the lag window."""
        return self.is_at_risk & ~_is_set_in_lag_window(self.low_ttc_history)

    def record_sample(
        self, is_active: Array, is_moving: Array, has_excess: Array, has_low_ttc: Array
    ) -> HazardExposure:
        def push_bit(history: Array, bit: Array) -> Array:
            return jnp.where(
                is_active, (2 * history + bit) & (2**EXPOSURE_LAG_SAMPLES.stop - 1), history
            )

        updated_exposure = self.replace(
            motion_history=push_bit(self.motion_history, is_moving),
            excess_history=push_bit(self.excess_history, has_excess),
            low_ttc_history=push_bit(self.low_ttc_history, has_low_ttc),
        )
        return updated_exposure.replace(
            at_risk_sample_count=self.at_risk_sample_count
            + (is_active & updated_exposure.is_at_risk),
            exposed_sample_count=self.exposed_sample_count
            + (is_active & updated_exposure.is_exposed),
            clear_sample_count=self.clear_sample_count + (is_active & updated_exposure.is_clear),
            clear_exposed_sample_count=self.clear_exposed_sample_count
            + (is_active & updated_exposure.is_clear & updated_exposure.is_exposed),
        )


def _is_set_in_lag_window(history: Array) -> Array:
    return history & (2**EXPOSURE_LAG_SAMPLES.stop - 2**EXPOSURE_LAG_SAMPLES.start) != 0


class GateCrossings(struct.PyTreeNode):
    """The speed of each vehicle at its first crossing of each gate of a task."""

    gate_speeds: Array  # [gate, vehicle, *batch] m/s, or NOT_CROSSED
    previous_station: Array  # [vehicle, *batch] m, at the last sample; infinite before the first
    previous_speed: Array  # [vehicle, *batch] m/s, at the last sample

    def record_sample(self, gates: Array, station: Array, speed: Array) -> GateCrossings:
        gates = to_leading_axis(gates, station)
        is_crossing = (
            (self.gate_speeds == NOT_CROSSED) & (self.previous_station < gates) & (gates <= station)
        )
        fraction = (station - gates) / jnp.where(is_crossing, station - self.previous_station, 1.0)
        speeds = jnp.where(
            is_crossing, speed + (self.previous_speed - speed) * fraction, self.gate_speeds
        )
        return GateCrossings(speeds, station, speed)


class Safety(struct.PyTreeNode):
    """Accumulated surrogate safety measures. Fields are `[vehicle, *batch]`."""

    sample_count: Array  # int
    max_drac: Array  # m/s², maximum deceleration rate to avoid a crash (DRAC)
    min_headway: Array  # s, at most MAX_HEADWAY
    peak_friction_use: Array  # maximum tire force as a fraction of the friction limit
    total_friction_use: Array  # sum of that fraction over all samples
    excess_sample_count: Array  # int, samples in which DRAC exceeded the braking capacity
    exposure: HazardExposure
    crossings: GateCrossings | None  # if the task has gates

    @staticmethod
    def from_initial_state(state: State, gates: Array | None) -> Safety:
        """Return empty measures with the shape of `state`, for the task's `gates` (m), if any."""
        zero_count, zero = (
            jnp.zeros(state.present.shape, int),
            jnp.zeros_like(state.cursor.progress),
        )
        crossings = None
        if gates is not None:
            crossings = GateCrossings(
                jnp.stack([zero + NOT_CROSSED] * len(gates)), zero + jnp.inf, zero
            )
        return Safety(
            sample_count=zero_count,
            max_drac=zero,
            min_headway=zero + surrogate_measures.MAX_HEADWAY,
            peak_friction_use=zero,
            total_friction_use=zero,
            excess_sample_count=zero_count,
            exposure=HazardExposure(*[zero_count] * 7),
            crossings=crossings,
        )

    @property
    def mean_friction_use(self) -> Array:
        """The mean tire force as a fraction of the friction limit."""
        divisor = self.sample_count + (self.sample_count == 0)
        return self.total_friction_use / divisor.astype(self.total_friction_use.dtype)

    def record_tick(
        self,
        state: State,
        events: TickEvents,
        outcome: Outcome,
        vehicle: Vehicle,
        neighbors: NeighborList,
        gates: Array | None,
        station: Array | None,
        may_be_sampled: Array | bool = True,
    ) -> Safety:
        """Return the measures updated with one tick, if it is a sampling tick.

        Args:
            state: The state at the end of the tick.
            events: The events of the tick.
            outcome: The outcome including the tick.
            vehicle: The vehicle parameters.
            neighbors: The neighbor list used in the tick.
            gates: The stations of the task's gates in m, or None.
            station: The station of each vehicle in m, or None.
            may_be_sampled: False skips the computation on a GPU; valid only for unsampled ticks.
        """

        def add_sample(previous_safety: Safety) -> Safety:
            box = materialize_arrays(
                state.motion.compute_box(vehicle, state.motion.attitude.to_frame())
            )
            tangent = state.cursor.nearest.tangent
            drac = materialize_arrays(
                surrogate_measures.compute_drac(box, events.contacts.pairwise_ttc, neighbors)
            )
            headway = surrogate_measures.compute_time_headway(
                box, tangent, events.present, neighbors
            )
            friction_use = materialize_arrays(
                surrogate_measures.compute_friction_use(events.road, vehicle)
            )
            has_conflict = drac > 0
            capacity = surrogate_measures.compute_braking_capacity(events.road, vehicle)
            has_excess = materialize_arrays(has_conflict & (drac > capacity))
            speed = materialize_arrays(box.velocity.length())
            crossings = previous_safety.crossings
            if crossings is not None and gates is not None and station is not None:
                crossings = crossings.record_sample(gates, station, speed)
            has_low_ttc = events.contacts.ttc < LOW_TTC_THRESHOLD
            return Safety(
                sample_count=previous_safety.sample_count + 1,
                max_drac=jnp.maximum(previous_safety.max_drac, drac),
                min_headway=jnp.minimum(previous_safety.min_headway, headway),
                peak_friction_use=jnp.maximum(previous_safety.peak_friction_use, friction_use),
                total_friction_use=previous_safety.total_friction_use + friction_use,
                excess_sample_count=previous_safety.excess_sample_count + has_excess,
                exposure=previous_safety.exposure.record_sample(
                    ~outcome.passed, speed > MIN_MOVING_SPEED, has_excess, has_low_ttc
                ),
                crossings=crossings,
            )

        is_due = (state.tick % SAMPLE_PERIOD_TICKS == 1) & outcome.get_scored_mask(events)
        return apply_if_any(
            materialize_arrays(is_due), add_sample, self, gpu_predicate=may_be_sampled
        )
