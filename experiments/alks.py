"""Validate the 15 UN R157 scenarios, dry and on ice, against closed-form values.

Usage: python experiments/alks.py DIRECTORY [NUMBER...], as in `alks.py alks/ 4_4_1`. Prints the
tables of docs/benchmarks/validation.md, and exits with 1 if a time or position error exceeds its
tolerance or a variant count differs from the expected count.

The closed forms assume a constant ego speed, so each file also runs with a cruise controller.
"""

import itertools
import math
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from lxml import etree
from scipy.integrate import cumulative_trapezoid

import sf3d_jax as sf3d
from sf3d_jax.execution.backend import Backend
from sf3d_jax.execution.executor import BatchExecutor
from sf3d_jax.execution.host_loop import EpisodeRunner
from sf3d_jax.formats.opendrive.network import RoadNetwork
from sf3d_jax.formats.xml import read_xml
from sf3d_jax.tasks.config.evaluation import load_config
from sf3d_jax.tasks.registry import create_task

ICE_CONDITION = "mu0.1"
TIME_TOLERANCE, POSITION_TOLERANCE = 0.06, 0.15  # s and m
EGO_SPEED, LANE_Y = 60 / 3.6, {-3: -4.5, -4: -8.0, -5: -11.5}  # m/s, and lane center y in m
FRONT_OFFSET, REAR_OFFSET = 3.9, 1.1  # m from a car's reference point to its ends
# Distance in m from the reference point to the bounding box center.
CENTER_OFFSETS = {"car": 1.4, "truck": 7.0, "bus": 4.0, "motorbike": 0.4, "pedestrian": 0.15}
TIMES = np.arange(0, 100, 0.001)  # s


class SwitchableController(struct.PyTreeNode):
    """Selects IDM or constant-speed control at run time, so both share one compiled program."""

    holds_speed: bool
    period = 1

    def init(self, observation: object, key: object) -> None:
        return None

    def act(
        self, observation: sf3d.Observation, memory: None, key: jax.Array
    ) -> tuple[sf3d.Command, None]:
        (command, _) = sf3d.IDM().act(observation, None, key)
        car = observation.ego.vehicle
        speed = observation.ego.speed
        cruise_acceleration = (
            3 * (EGO_SPEED - speed) + 9.81 * car.rolling_resistance + car.drag / car.mass * speed**2
        )
        return command.replace(
            acceleration=jnp.where(self.holds_speed, cruise_acceleration, command.acceleration)
        ), None


def compute_swerve(start_time: float, duration: float, distance: float) -> np.ndarray:
    return distance * (1 - np.cos(np.pi * np.clip((TIMES - start_time) / duration, 0, 1))) / 2


def compute_path(x: float, y: object, speed: object = 0.0) -> np.ndarray:
    """Return a reference point's path as x + iy; `speed` includes the lateral component."""
    y = y + 0 * TIMES
    forward_speed = np.sqrt(np.maximum(np.square(speed) - np.gradient(y, TIMES) ** 2, 0))
    return x + cumulative_trapezoid(forward_speed, TIMES, initial=0) + 1j * y


def build_cut_in(gap: float, lateral_speed: float) -> tuple:
    speed_difference, duration = 20 / 3.6, math.pi / 2 * 3.5 / lateral_speed
    start_time = 10 - (FRONT_OFFSET + REAR_OFFSET) / speed_difference
    car_path = compute_path(
        5 + gap + 10 * speed_difference,
        LANE_Y[-5] + compute_swerve(start_time, duration, 3.5),
        EGO_SPEED - speed_difference,
    )
    return [start_time], start_time + duration + 10, [("car", car_path)]


def build_expected_results() -> dict[str, tuple]:
    """Return each scenario's event start times, stop time and non-ego actor paths."""
    lead_x = 5 + FRONT_OFFSET + 2 * EGO_SPEED + REAR_OFFSET
    lane_y = LANE_Y[-4]
    pedestrian, bus = ("pedestrian", compute_path(500, lane_y)), ("bus", compute_path(515, lane_y))

    swerve_duration = math.pi * math.sqrt(1.5 / (2 * 0.3))
    swerve_times = [10, 15 + swerve_duration, 15 + 2 * swerve_duration, 20 + 3 * swerve_duration]
    lateral_offsets = sum(
        map(
            compute_swerve, swerve_times, [swerve_duration] * 4, [1.5, -1.5, -1.5, 1.5], strict=True
        )
    )

    crossing_time = (500 - 0.25 - 5 - FRONT_OFFSET) / EGO_SPEED - 5 / (5 / 3.6)
    crossing_path = 500 + 1j * (lane_y - 5 + np.maximum(TIMES - crossing_time, 0) * 5 / 3.6)

    varying_speeds = np.interp(
        TIMES, [10, 15, 25, 35], [EGO_SPEED, EGO_SPEED + 5, EGO_SPEED + 5, EGO_SPEED - 5]
    )
    braking_speeds = np.interp(TIMES, [10, 10 + EGO_SPEED / 9.81], [EGO_SPEED, 0])

    cut_out_time = (500 - 50 - lead_x - FRONT_OFFSET) / EGO_SPEED
    cut_out = (
        "car",
        compute_path(
            lead_x, lane_y + compute_swerve(cut_out_time, math.pi / 2 * 3.5 / 2, 3.5), EGO_SPEED
        ),
    )

    approach_y = lane_y - 7 + compute_swerve(10, math.pi * math.sqrt(5.25 / (2 * 0.1)), 5.25)
    return {
        "4_1_1": ([], 300, []),
        "4_1_2": (
            swerve_times,
            50,
            [("car", compute_path(lead_x, lane_y + lateral_offsets, EGO_SPEED))],
        ),
        "4_1_3": ([], 300, [("truck", None)]),
        "4_2_1": ([], 40, [pedestrian]),
        "4_2_2": ([], 40, [("pedestrian", compute_path(500, lane_y - 1.5))]),
        "4_2_3": ([crossing_time], 40, [("pedestrian", crossing_path)]),
        "4_2_4": ([], 40, [pedestrian, bus]),
        "4_3_1": (
            [10, 25],
            55,
            [("car", compute_path(lead_x - 0.4 * EGO_SPEED, lane_y, varying_speeds))],
        ),
        "4_3_2": (
            [10],
            20 + EGO_SPEED / 9.81,
            [("car", compute_path(lead_x, lane_y, braking_speeds))],
        ),
        "4_4_1": build_cut_in(30, 2),
        "4_4_2": build_cut_in(10, 3),
        "4_5_1": ([cut_out_time], 40, [pedestrian, cut_out]),
        "4_5_2": ([cut_out_time], 40, [pedestrian, bus, cut_out]),
        "4_6_1": ([], 40, [("pedestrian", compute_path(500, lane_y - 5.25))]),
        "4_6_2": ([10], 40, [("motorbike", compute_path(5, approach_y, EGO_SPEED))]),
    }


def compute_side_vehicle_path(scenario_path: Path, sample_times: np.ndarray) -> np.ndarray:
    """Return the path at t = -5 m, whose length exceeds s by 5 m per radian of heading."""
    roads = RoadNetwork(
        read_xml(scenario_path.parent / "road_networks/alks_road_different_curvatures.xodr")
    ).roads
    s = np.arange(5, 5100, 0.05)
    points, heading = roads["0"].compute_pose(s, 0 * s - 5)
    return np.interp(
        EGO_SPEED * sample_times, s - 5 + 5 * np.unwrap(heading), points[:, 0] + 1j * points[:, 1]
    )


def check_scenario(
    scenario_path: Path, start_times: list[float], stop_time: float, actors: list
) -> bool:
    definition = create_task(load_config(scene=scenario_path, conditions=[ICE_CONDITION]))
    executor = BatchExecutor(Backend.detect().shrink_to_fit(2))
    runner = EpisodeRunner(executor, definition.task, safety=True)
    seeds = np.full(2, definition.config.seed)
    worlds = (
        executor.build_tiles(definition.build_mixed_scene, seeds),
        executor.build_tiles(definition.build_conditions, np.arange(2), seeds),
    )

    scene = worlds[0]

    def simulate_scenario(holds_speed: bool) -> tuple:
        controller = executor.replicate_inputs(SwitchableController(holds_speed))
        episode = runner.start_episodes(worlds, controller)
        frames = []
        for _ in range(int(definition.config.duration)):
            motion = episode.state.motion
            frames.append(executor.gather_to_host((motion.position, motion.attitude), 2))
            episode = runner.advance_episodes(worlds, controller, episode, 10)
        trajectory = jax.tree.map(lambda *fields: np.stack(fields), *frames[: int(stop_time)])
        return executor.gather_to_host(episode, 2), trajectory

    final_episode, (position, attitude) = simulate_scenario(True)
    script_state, events = final_episode.state.script_state, scene.script.events
    moves_actor = [any(action.actor for action in event.actions) for event in events]
    start_ticks = [
        event_state.start_tick
        for event_state, event, is_move in zip(
            script_state.event_states, events, moves_actor, strict=True
        )
        if is_move and not moves_actor[event.parent_index]
    ]
    time_error = np.abs(
        np.array([*start_ticks, script_state.stop_state.start_tick]).T / 60
        - [*start_times, stop_time]
    ).max()
    sample_times = np.arange(int(stop_time))
    forward_axis = attitude.to_frame().forward
    position_error = 0.0
    centers = position.x + 1j * position.y + complex(*definition.maps.maps[0].origin[:2])
    for index, (kind, expected_path) in enumerate(actors, 1):
        points = (centers - CENTER_OFFSETS[kind] * (forward_axis.x + 1j * forward_axis.y))[
            :, index
        ].T
        expected_points = (
            compute_side_vehicle_path(scenario_path, sample_times)
            if expected_path is None
            else np.interp(sample_times, TIMES, expected_path)
        )
        position_error = max(position_error, float(np.abs(points - expected_points).max()))

    outcome = simulate_scenario(False)[0].outcome
    outcomes = [
        f"{sf3d.Failure(kind).name.lower().replace('_', ' the ')} at {tick / 60:.1f} s"
        if kind
        else "passes"
        if passed
        else "unfinished"
        for kind, tick, passed in zip(
            outcome.failure[0], outcome.failure_tick[0], outcome.passed[0], strict=True
        )
    ]
    name = scenario_path.stem[14:].removesuffix("_template").replace("_", ".", 2).replace("_", " ")
    formatted_times = ", ".join(f"{value:.2f}" for value in start_times)
    print(
        f"| {name} | {formatted_times} | {stop_time:.2f} | "
        f"{time_error:.3f} | {position_error:.3f} | "
        f"{' | '.join(outcomes)} |",
        flush=True,
    )
    return bool(time_error < TIME_TOLERANCE and position_error < POSITION_TOLERANCE)


def count_variants(variation_path: Path) -> tuple[int, int]:
    """Return the number of combinations, and the number that satisfy the constraints."""
    axes = []
    for axis in etree.parse(variation_path).iterfind(".//Deterministic/*"):
        name = axis.get("parameterName")
        range_element = axis.find(".//Range")
        if range_element is not None:
            low = float(range_element.get("lowerLimit"))
            high = float(range_element.get("upperLimit"))
            values = np.arange(low, high + 1e-9, float(range_element.getparent().get("stepWidth")))
            axes.append([{name: value} for value in values])
        else:
            axes.append([{} for _ in axis.iter("Element", "ParameterValueSet")])

    def is_allowed(rows: tuple[dict, ...]) -> bool:
        values = {name.split("_", 1)[1]: value for row in rows for name, value in row.items()}
        speed = values.get("InitSpeed_Ve0_kph", 60) + values.get("RelativeInitSpeed_Ve0_Vo0_kph", 0)
        return (
            values.get("LaneChange_MaxLateralVelocity_Vy_mps", 0) < speed / 3.6
            and values.get("Init_LateralOffset_m", 0) > -1.75
            and values.get("Deceleration_Rate_mps2", 0) < 10
        )

    return math.prod(map(len, axes)), sum(map(is_allowed, itertools.product(*axes)))


def main(directory: Path, scenario_numbers: list[str]) -> bool:
    check_results = []
    expected_results = build_expected_results()
    print(
        "| Scenario | Events, s | Stop, s | Time error, s | Position error, m | "
        "IDM, dry | IDM, ice |"
    )
    for scenario_number in scenario_numbers or expected_results:
        [file] = directory.rglob(f"*_{scenario_number}_*template.xosc")
        check_results.append(check_scenario(file, *expected_results[scenario_number]))
    print("\n| Variation | Combinations | Meet the constraints | Found |")
    for file in () if scenario_numbers else sorted(directory.rglob("*_variation*.xosc")):
        (total_count, allowed_count) = count_variants(file)
        variant_count = sf3d.inspect_scene(file).variants
        print(
            f"| {file.stem[14:]} | {total_count} | {allowed_count} | {variant_count} |", flush=True
        )
        check_results.append(variant_count == allowed_count)
    return all(check_results)


if __name__ == "__main__":
    sf3d.tune()
    sys.exit(not main(Path(sys.argv[1]), sys.argv[2:]))
