"""Extensions that add parameters to a scenario family: adversary actions and evasive maneuvers.

With them, an adversary's episode or an evasive maneuver of the ego is an ordinary scenario.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Protocol

import jax.numpy as jnp
from jax import Array

from sf3d_jax.core.arrays import to_leading_axis
from sf3d_jax.errors import InputError
from sf3d_jax.formats.source import Lane
from sf3d_jax.sim.physics.step import TICK_RATE
from sf3d_jax.sim.road.condition import Condition
from sf3d_jax.sim.scene.scene import Actors, Scene
from sf3d_jax.sim.scripting.actions import ChangeOffset, ChangeSpeed, DelegateControl
from sf3d_jax.sim.scripting.events import Event, Script
from sf3d_jax.sim.scripting.profile_actions import (
    PLAN_DECISION_TICKS,
    UNLIMITED_REPETITIONS,
    TrackOffsetProfile,
    TrackSpeedProfile,
)
from sf3d_jax.sim.scripting.triggers import Below, Joined, Time, after
from sf3d_jax.tasks.scenarios.parameter_space import Parameter, ParameterSpace, ParameterValues
from sf3d_jax.tasks.scenarios.task import EGO_INDEX
from sf3d_jax.tasks.scenarios.template import ScenarioFamily

ADVERSARY_INDEX = 1
MAX_SPEED_DEVIATION = 5.0  # m/s, of the adversary's target speed from its nominal speed
MAX_ADVERSARY_DECISIONS = 150
POST_CRASH_DURATION = 3.0  # s after the crash time during which an escape must avoid failure
DISABLED_ESCAPE_TIME = 1e5  # s, later than the end of any scenario


class FamilyExtension(Protocol):
    """Additional parameters for a scenario family, and the script events that apply them."""

    @property
    def name(self) -> str: ...

    @property
    def extra_duration(self) -> float: ...

    @property
    def parameters(self) -> dict[str, Parameter]: ...

    def build_script(self, scene: Scene, values: ParameterValues) -> Script: ...


def get_nominal_speed(actors: Actors) -> Array:
    """Return the adversary's desired speed (m/s), or its initial speed if it has none."""
    return (actors.speed if actors.desired_speed is None else actors.desired_speed)[ADVERSARY_INDEX]


def compute_target_speed(nominal_speed: Array, action: Array) -> Array:
    """Map `action` in [-1, 1] to a target speed (m/s) around `nominal_speed`."""
    return nominal_speed + jnp.minimum(nominal_speed, MAX_SPEED_DEVIATION) * action


@dataclass(frozen=True)
class AdversaryExtension:
    """Gives actor 1 a new target speed and lateral offset every 0.4 s, holding the last pair."""

    duration: float
    name = "adversary"
    extra_duration = 0.0

    @property
    def decision_count(self) -> int:
        decision_count = math.ceil(self.duration * TICK_RATE / PLAN_DECISION_TICKS - 1e-6)
        if decision_count > MAX_ADVERSARY_DECISIONS:
            raise InputError(
                f"duration: must be at most 60 s with an adversary, not {self.duration:g}"
            )
        return decision_count

    @property
    def action_parameter_names(self) -> list[list[str]]:
        """The names of the speed actions (`go_*`) and of the lateral actions (`veer_*`)."""
        return [
            [f"{kind}_{step:03d}" for step in range(self.decision_count)] for kind in ("go", "veer")
        ]

    @property
    def parameters(self) -> dict[str, Parameter]:
        action = Parameter.number(0, "", "normalized adversary action", (-1, 1))
        return {
            "adversary": Parameter.choice(("off", "on"), "whether it controls actor 1", "on"),
            "swerve": Parameter.number(0, "m", "maximum lateral offset of the adversary", (0, 10)),
        } | {name: action for names in self.action_parameter_names for name in names}

    def build_script(self, scene: Scene, values: ParameterValues) -> Script:
        plan = jnp.array(
            [[values[name] for name in names] for names in self.action_parameter_names]
        )
        return self.build_script_from_plan(scene, values, plan)

    def build_script_from_plan(self, scene: Scene, values: ParameterValues, plan: Array) -> Script:
        """Build the script from `plan`, `[2, decision, *batch]`, instead of action parameters."""
        actors = scene.actors
        script = _get_script(scene)
        if len(actors.speed) < 2:
            raise InputError(
                "an adversary controls the second actor, but the scenario has only one"
            )
        decision_ticks = to_leading_axis(
            jnp.arange(self.decision_count) * PLAN_DECISION_TICKS, scene.key
        )
        nominal_speed = get_nominal_speed(actors)
        cursor = scene.routes.paths.project_point(actors.route, actors.position, actors.progress)
        repetition_count = UNLIMITED_REPETITIONS * values["adversary"]
        offsets = cursor.offset[ADVERSARY_INDEX] + values["swerve"] * plan[1]
        offset_action = TrackOffsetProfile(ADVERSARY_INDEX, offsets, decision_ticks)
        speeds = compute_target_speed(nominal_speed, plan[0])
        events = (
            Event(
                None,
                (TrackSpeedProfile(ADVERSARY_INDEX, speeds, decision_ticks),),
                repetition_count,
            ),
            Event(None, (offset_action,), repetition_count * (values["swerve"] > 0)),
        )
        return script.replace(events=(*script.events, *events))


@dataclass(frozen=True)
class EscapeExtension:
    """A scripted evasive maneuver that overrides the ego's controller from `escape_at`.

    The ego keeps its full vehicle dynamics, so tire friction limits the maneuver.
    """

    name = "escape"
    extra_duration = POST_CRASH_DURATION
    parameters: dict[str, Parameter] = field(
        default_factory=lambda: {
            "escape_at": Parameter.number(
                DISABLED_ESCAPE_TIME, "s", "start time of the maneuver", (0, DISABLED_ESCAPE_TIME)
            ),
            "escape_until": Parameter.number(
                DISABLED_ESCAPE_TIME, "s", "end time of the scenario", (0, DISABLED_ESCAPE_TIME)
            ),
            "escape_acceleration": Parameter.number(0, "m/s²", "target acceleration", (-50, 50)),
            "escape_delay": Parameter.number(0, "s", "delay before the speed changes", (0, 60)),
            "escape_offset": Parameter.number(0, "m", "target offset left of the route", (-20, 20)),
            "escape_seconds": Parameter.number(1, "s", "duration of the offset change", (0.1, 60)),
        }
    )

    def build_script(self, scene: Scene, values: ParameterValues) -> Script:
        script = _get_script(scene)
        acceleration = values["escape_acceleration"]
        offset_action = ChangeOffset(EGO_INDEX, values["escape_offset"], values["escape_seconds"])
        hold_action = ChangeSpeed(EGO_INDEX, 0.0, relative_to=EGO_INDEX)
        target_speed = jnp.where(acceleration < 0, 0.0, 100.0)
        speed_action = ChangeSpeed(EGO_INDEX, target_speed, rate=acceleration)
        base_actions = (action for event in script.events for action in event.actions)
        has_delegation = any(isinstance(action, DelegateControl) for action in base_actions)
        revoke_actions = (DelegateControl(EGO_INDEX, False, False),) if has_delegation else ()
        events = (
            Event(after(values["escape_at"]), (*revoke_actions, offset_action, hold_action)),
            Event(after(values["escape_at"] + values["escape_delay"]), (speed_action,)),
        )
        # The template's stop trigger applies only until the maneuver starts.
        stop_trigger: Any = after(values["escape_until"])
        if script.stop_trigger is not None:
            is_before_escape = Below(Time(), values["escape_at"])
            stop_trigger = Joined(
                (stop_trigger, Joined((script.stop_trigger, is_before_escape))), either=True
            )
        return script.replace(events=(*script.events, *events), stop_trigger=stop_trigger)


@dataclass(frozen=True)
class ExtendedFamily:
    """The `ScenarioFamily` that results from applying `extension` to `base`."""

    base: ScenarioFamily
    extension: FamilyExtension

    @property
    def name(self) -> str:
        return f"{self.base.name}+{self.extension.name}"

    @property
    def version(self) -> str:
        return self.base.version

    @property
    def tags(self) -> tuple[str, ...]:
        return (*self.base.tags, self.extension.name)

    @property
    def duration(self) -> float:
        return self.base.duration + self.extension.extra_duration

    @property
    def is_traceable(self) -> bool:
        return self.base.is_traceable

    @cached_property
    def space(self) -> ParameterSpace:
        extra_parameters = self.extension.parameters
        space = self.base.space
        if duplicate_names := extra_parameters.keys() & space.parameters.keys():
            raise InputError(
                f"add: {self.base.name} already has a parameter {min(duplicate_names)!r}"
            )
        return ParameterSpace({**space.parameters, **extra_parameters}, space.constraints)

    def build_scene(self, values: ParameterValues, seeds: Array) -> Scene:
        scene = self.base.build_scene(self._select_base_values(values), seeds)
        return scene.replace(script=self.extension.build_script(scene, values))

    def build_condition(self, values: ParameterValues) -> Condition:
        return self.base.build_condition(self._select_base_values(values))

    def build_lanes(self, values: ParameterValues) -> tuple[Lane, ...]:
        return self.base.build_lanes(self._select_base_values(values))

    def _select_base_values(self, values: ParameterValues) -> ParameterValues:
        return {name: values[name] for name in self.base.space.parameters}


def extend_family(
    family: ScenarioFamily, extension_names: Sequence[str], duration: float | None = None
) -> ScenarioFamily:
    """Apply `extension_names` to `family`. `duration` (s) overrides the adversary's horizon."""
    if AdversaryExtension.name in extension_names:
        family = ExtendedFamily(family, AdversaryExtension(duration or family.duration))
    if EscapeExtension.name in extension_names:
        family = ExtendedFamily(family, EscapeExtension())
    return family


def _get_script(scene: Scene) -> Script:
    if scene.script is None:
        raise InputError("add: the scene has no script to extend")
    return scene.script
