"""The stop lines and light states of the traffic signals in a replay."""

from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from sf3d_jax.sim.road.path import PathTable
from sf3d_jax.workflows.replay.frames import PairedTrajectories

# Offsets from a stop line in m: real is forward, imaginary is left.
STOP_LINE_CORNERS = np.array([-1.75j, 0.8 - 1.75j, 0.8 + 1.75j, 1.75j])


@dataclass(frozen=True)
class SignalPayload:
    points: np.ndarray  # [corner, 2] m, of the stop line in the world frame
    lights: list[int]  # a `Light` for each frame


def build_signal_payload(pair: PairedTrajectories) -> list[SignalPayload]:
    if not pair.scene.signals:
        return []
    frame_times = np.arange(len(pair.trajectories[0].trajectory.x))[:, None] * pair.frame_interval

    def sample_signals(paths: PathTable, signals: Any) -> list[Any]:
        return [
            (paths.sample_point(signal.route, signal.progress), signal.get_light(frame_times))
            for signal in signals
        ]

    samples = jax.jit(sample_signals)(pair.scene.routes.paths, pair.scene.signals)
    signals = []
    for point, lights in jax.device_get(samples):
        position = point.position.x + 1j * point.position.y
        points = position + STOP_LINE_CORNERS * (point.tangent.x + 1j * point.tangent.y)
        signals.append(SignalPayload(np.c_[points.real, points.imag], lights[:, 0].tolist()))
    return signals
