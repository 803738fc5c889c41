"""SceneFactory's 139 maneuvers, as command sequences that start from rest."""

from collections.abc import Iterator
from itertools import product
from typing import NamedTuple

import numpy as np

from sf3d_jax.workflows.identify.segments import LogSegment

SAMPLE_RATE = 20  # Hz; every phase spans an integer number of rows


class ManeuverPhase(NamedTuple):
    duration: float  # s
    throttle: float | np.ndarray = 0.0  # each command is a scalar or a [row] array
    brake: float | np.ndarray = 0.0
    steering: float | np.ndarray = 0.0
    surface: str = "dry"


IDLE_PHASE = ManeuverPhase(1)
STOP_PHASE = ManeuverPhase(1.5, brake=0.65)
LONG_STOP_PHASE = ManeuverPhase(2, brake=0.65)


def build_maneuvers() -> list[LogSegment]:
    """Return the maneuvers as segments with commands but no measurements.

    All are on a dry surface except the last, which also crosses wet and gravel surfaces.
    """
    return [
        _build_segment(name, phases)
        for name, phases in (*_generate_straight_maneuvers(), *_generate_steered_maneuvers())
    ]


def _generate_straight_maneuvers() -> Iterator[tuple[str, list[ManeuverPhase]]]:
    for throttle in np.arange(1, 11) / 10:
        yield (
            f"throttle {throttle:g}",
            [IDLE_PHASE, ManeuverPhase(5, throttle), IDLE_PHASE, LONG_STOP_PHASE],
        )
    for brake in np.arange(1, 6) / 5:
        yield (
            f"brake {brake:g}",
            [IDLE_PHASE, ManeuverPhase(4, 0.7), ManeuverPhase(0.5), ManeuverPhase(3, brake=brake)],
        )
    ramp = np.linspace(0, 1, 40).repeat(SAMPLE_RATE // 5)
    yield "ramp up", [IDLE_PHASE, ManeuverPhase(8, ramp), LONG_STOP_PHASE]
    yield "ramp down", [IDLE_PHASE, ManeuverPhase(8, ramp[::-1]), LONG_STOP_PHASE]


def _generate_steered_maneuvers() -> Iterator[tuple[str, list[ManeuverPhase]]]:
    for throttle, steering in product(
        (0.3, 0.5, 0.7, 0.9), _mirror_steering(0.1, 0.25, 0.5, 0.75, 1)
    ):
        step_phases = [
            ManeuverPhase(3, throttle),
            ManeuverPhase(3, throttle, steering=steering),
            ManeuverPhase(1, throttle),
        ]
        yield f"step {throttle:g} {steering:+g}", [IDLE_PHASE, *step_phases, STOP_PHASE]
    for throttle, steering in product((0.3, 0.5, 0.7), _mirror_steering(0.15, 0.3, 0.5, 0.8)):
        yield (
            f"constant {throttle:g} {steering:+g}",
            [IDLE_PHASE, ManeuverPhase(5, throttle, steering=steering), STOP_PHASE],
        )
    fraction = np.linspace(0, 1, 3 * SAMPLE_RATE)
    for throttle, steering in product((0.6, 0.8, 1), _mirror_steering(0.2, 0.4, 0.7)):
        trail_braking = ManeuverPhase(
            3, throttle * (1 - fraction), 0.8 * fraction, steering * np.minimum(2 * fraction, 1)
        )
        yield (
            f"trail {throttle:g} {steering:+g}",
            [IDLE_PHASE, ManeuverPhase(4, throttle), trail_braking, IDLE_PHASE],
        )
    sample_times = np.arange(6 * SAMPLE_RATE) / SAMPLE_RATE
    for throttle, amplitude, frequency in product(
        (0.35, 0.55, 0.8), (0.15, 0.3, 0.5), (0.25, 0.5, 1, 2)
    ):
        sine_phase = ManeuverPhase(
            6, throttle, steering=amplitude * np.sin(2 * np.pi * frequency * sample_times)
        )
        yield (
            f"sine {throttle:g} {amplitude:g} {frequency:g} Hz",
            [IDLE_PHASE, sine_phase, STOP_PHASE],
        )
    sample_times = np.arange(10 * SAMPLE_RATE) / SAMPLE_RATE
    chirp = 0.3 * np.sin(2 * np.pi * (0.1 + 0.24 * sample_times) * sample_times)
    for throttle in (0.4, 0.65, 0.9):
        yield (
            f"chirp {throttle:g}",
            [IDLE_PHASE, ManeuverPhase(10, throttle, steering=chirp), STOP_PHASE],
        )
    swerve_phases = [
        ManeuverPhase(2, 0.55, 0, 0.24, "wet"),
        ManeuverPhase(2, 0.55, 0, -0.24, "gravel"),
    ]
    yield (
        "surfaces",
        [
            ManeuverPhase(1, 0.2),
            ManeuverPhase(3.5, 0.65),
            *swerve_phases,
            ManeuverPhase(1.5, 0, 0.6, 0, "gravel"),
        ],
    )


def _mirror_steering(*magnitudes: float) -> list[float]:
    return [sign * magnitude for magnitude in magnitudes for sign in (1, -1)]


def _build_segment(name: str, phases: list[ManeuverPhase]) -> LogSegment:
    def expand_field(index: int) -> np.ndarray:
        return np.concatenate(
            [np.broadcast_to(phase[index], round(phase.duration * SAMPLE_RATE)) for phase in phases]
        )

    *commands, surface = map(expand_field, range(1, len(ManeuverPhase._fields)))
    sample_times = np.arange(len(surface)) / SAMPLE_RATE
    return LogSegment(name, sample_times, np.stack(commands, axis=1), surface, {})
