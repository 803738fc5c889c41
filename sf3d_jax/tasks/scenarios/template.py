"""Scenario templates, which map parameter values to actors and events, and their protocols."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Protocol

import jax.numpy as jnp
import numpy as np
from jax import Array

from sf3d_jax.core.arrays import Number, gather_flat, seeds_to_keys
from sf3d_jax.core.config.base import suggest_name
from sf3d_jax.errors import InputError
from sf3d_jax.formats.source import Lane
from sf3d_jax.sim.physics.vehicle import Vehicle
from sf3d_jax.sim.road.condition import Condition
from sf3d_jax.sim.road.weather import Water
from sf3d_jax.sim.scene.actor_kinds import ACTOR_DIMENSIONS, ACTOR_KINDS
from sf3d_jax.sim.scene.scene import Actors, Scene
from sf3d_jax.sim.scene.signals import Signal
from sf3d_jax.sim.scripting.events import Event, Script
from sf3d_jax.sim.scripting.triggers import Trigger
from sf3d_jax.tasks.scenarios.common_parameters import (
    DRIVER_PARAMETERS,
    ROAD_PARAMETERS,
    build_perception,
)
from sf3d_jax.tasks.scenarios.layout import Layout
from sf3d_jax.tasks.scenarios.parameter_space import Parameter, ParameterSpace, ParameterValues

MAX_EXIT_TICK = 2**30  # the exit tick of an actor that never leaves


class ScenarioFamily(Protocol):
    """Parameterized scenarios that share one compiled program. Actor 0 is the ego.

    `values` has a `[*batch]` array for each parameter of `space`, including `ROAD_PARAMETERS`.
    """

    @property
    def name(self) -> str: ...

    @property
    def version(self) -> str:
        """Changes whenever the same parameter values would produce a different scenario."""

    @property
    def tags(self) -> tuple[str, ...]: ...

    @property
    def space(self) -> ParameterSpace: ...

    @property
    def duration(self) -> float: ...

    @property
    def is_traceable(self) -> bool:
        """Whether `build_scene` and `build_condition` work under `jit` and `grad`."""

    def build_scene(self, values: ParameterValues, seeds: Array) -> Scene:
        """Build the scene for `values`. It must not depend on the road parameters."""

    def build_condition(self, values: ParameterValues) -> Condition: ...

    def build_lanes(self, values: ParameterValues) -> tuple[Lane, ...]:
        """Build one scenario's lanes for the reference condition, in scene coordinates."""


class ImportedFamily(Protocol):
    """The additional members of a scenario family that is read from a file."""

    map: str  # the names of its road networks
    notes: list[str]  # warnings about the file's content

    def compute_durations(self, values: ParameterValues) -> np.ndarray:
        """Return the duration (s) that each scenario requires, which may exceed `duration`."""


@dataclass(frozen=True)
class Actor:
    """The initial state of one actor in a `Scenario`. Fields are scalars or `[*batch]` arrays.

    Attributes:
        progress: Arc length along the route (m) of the ego's front, or of another actor's center.
        offset: Lateral offset from the route (m, positive to the left).
        speed: Initial speed (m/s).
        bearing: Heading relative to the route (rad).
        kind: One of car, van, truck, motorcycle, cyclist, pedestrian, cone, barrier and cargo,
            or an index into `ACTOR_KINDS`.
        route: Index of a route of the template's `Layout`.
        present: False omits the actor from the scenario.
        hidden: Whether the actor is absent until a `Place` action spawns it.
        on_tires: Whether the actor uses the ego's vehicle model with full dynamics, instead of
            moving kinematically. Always true for the ego.
        scripted: Whether the script drives the actor, instead of the controller. None means
            False for the ego and True for all other actors.
        cruise: The controller's desired speed (m/s). The default is `speed`.
        goal: Arc length along the route (m) at which the ego passes and the scenario ends.
    """

    progress: Number = 0.0
    offset: Number = 0.0
    speed: Number = 0.0
    bearing: Number = 0.0
    kind: str | Array = "car"
    route: Array | int = 0
    present: Array | bool = True
    hidden: Array | bool = False
    on_tires: Array | bool = False
    scripted: bool | None = None
    cruise: Number | None = None
    goal: Number = np.inf


@dataclass(frozen=True)
class Scenario:
    """The actors and script of a scenario, as returned by a `Template`'s `build` function.

    Attributes:
        actors: From 1 to 64 actors. The first is the ego.
        events: Scripted events, which refer to actors and to other events by index.
        signals: Traffic signals.
        stop: Trigger that ends the scenario early.
        sensor_range: Additional limit on the sensor range (m), measured from the ego's front to
            another actor's center.
        junction: The x (m) and heading (rad) of a crossing road, used for rendering and export.
    """

    actors: Sequence[Actor]
    events: Sequence[Event] = ()
    signals: Sequence[Signal] = ()
    stop: Trigger | None = None
    sensor_range: Number | None = None
    junction: tuple[Number, Number] | None = None


@dataclass(frozen=True)
class Template:
    """A scenario family defined by parameters and a function that builds a `Scenario` from them.

    Attributes:
        name: Name of the template in results and libraries.
        parameters: Parameters by name. The common road and driver parameters are added, unless
            they are redefined here.
        build: Maps `[*batch]` parameter values to a `Scenario`. It is traced, so it must use
            `jax.numpy` and must not branch on a value. It does not receive the road parameters,
            so a scenario and its reference differ only in the road surface.
        layout: Road layout.
        duration: Default duration of a scenario (s).
        version: Change it whenever the same values would produce a different scenario.
        tags: Tags that its scenarios receive in a library.
        vehicle: The ego vehicle.
    """

    name: str
    parameters: Mapping[str, Parameter]
    build: Callable[[ParameterValues], Scenario]
    layout: Layout = field(default_factory=Layout)
    duration: float = 10.0
    version: str = "1"
    tags: tuple[str, ...] = ()
    vehicle: Vehicle = field(default_factory=Vehicle)
    is_traceable = True

    def __hash__(self) -> int:
        return hash(self.name)

    @cached_property
    def space(self) -> ParameterSpace:
        """The space of `parameters`, followed by the common road and driver parameters."""
        parameters = dict(self.parameters)
        for name, parameter in (ROAD_PARAMETERS | DRIVER_PARAMETERS).items():
            parameters.setdefault(name, parameter)
        return ParameterSpace(parameters)

    def build_scenario(self, values: ParameterValues) -> Scenario:
        """Call `build` without the road parameters.

        Args:
            values: A `[*batch]` array for each parameter of `space`.

        Returns:
            The result of `build`.
        """
        return self.build({name: values[name] for name in values if name not in ROAD_PARAMETERS})

    def build_scene(self, values: ParameterValues, seeds: Any) -> Scene:
        """Build a batch of scenes.

        Args:
            values: A `[*batch]` array for each parameter of `space`.
            seeds: `[*batch]` integer random seeds.

        Returns:
            A scene with one world per seed. It does not depend on the road parameters.

        Raises:
            InputError: If the scenario does not have 1 to 64 actors, has an unknown actor kind,
                or has an actor, event or route index that is out of range.
        """
        seeds = jnp.asarray(seeds)
        scenario = self.build_scenario(values)
        actor_specs = [
            _resolve_actor(actor, index == 0) for index, actor in enumerate(scenario.actors)
        ]
        route_count = len(self.layout.offset_routes) + len(self.layout.polyline_routes) + 1
        _validate_scenario(scenario, route_count)

        def stack_field(name: str, dtype: type = float) -> Array:
            arrays = (jnp.asarray(getattr(actor, name), dtype) for actor in actor_specs)
            return jnp.stack([jnp.broadcast_to(array, seeds.shape) for array in arrays])

        kind_indices = stack_field("kind", int)
        route_indices = stack_field("route", int)
        routes = self.layout.routes
        is_moving_car = (kind_indices == ACTOR_KINDS.index("car")) & (stack_field("speed") != 0)
        is_made_dynamic = is_moving_car & (values["others"] == 1) & ~stack_field("on_tires", bool)
        is_dynamic = stack_field("on_tires", bool) | is_made_dynamic
        size_tables = zip(("length", "width", "height"), *ACTOR_DIMENSIONS.values(), strict=True)
        dimensions = {
            name: jnp.where(
                is_dynamic, getattr(self.vehicle, name), gather_flat(jnp.array(sizes), kind_indices)
            )
            for name, *sizes in size_tables
        }
        half_length = self.vehicle.length / 2
        # A leading car that takes the ego's dimensions is shifted so that its gap is preserved.
        is_leader = is_made_dynamic & (stack_field("bearing") == 0) & (stack_field("progress") > 0)
        progress = stack_field("progress").at[0].add(-half_length)
        progress = progress + is_leader * (half_length - ACTOR_DIMENSIONS["car"][0] / 2)
        max_range = None if scenario.sensor_range is None else scenario.sensor_range + half_length
        point = routes.paths.sample_point(route_indices, progress)
        actors = Actors(
            route=route_indices,
            progress=progress,
            position=point.position + point.tangent.rotate_left() * stack_field("offset"),
            heading=point.tangent.angle() + stack_field("bearing"),
            speed=stack_field("speed"),
            headway=jnp.broadcast_to(values["headway"], route_indices.shape).astype(float),
            dynamic=is_dynamic,
            leaves=jnp.where(stack_field("present", bool), MAX_EXIT_TICK, 0),
            desired_speed=jnp.maximum(stack_field("cruise"), 0.1),
            kind=kind_indices,
            goal=stack_field("goal"),
        )
        return Scene(
            routes,
            actors,
            self.vehicle.replace(**dimensions),
            seeds_to_keys(seeds),
            script=Script(
                stack_field("scripted", bool),
                tuple(scenario.events),
                scenario.stop,
                stack_field("hidden", bool),
            ),
            signals=tuple(scenario.signals),
            perception=build_perception(values, max_range, has_occlusion=len(actor_specs) > 2),
        )

    def build_condition(self, values: ParameterValues) -> Condition:
        """Build the road condition from the road parameters.

        Args:
            values: `[*batch]` arrays that include `friction`, `grade` (%) and `water` (mm).

        Returns:
            A planar road with a uniform water film.
        """
        road = Condition.plane(values["friction"], values["grade"] / 100)
        return road.replace(water=Water.on(film=values["water"] / 1000))

    def build_lanes(self, values: ParameterValues) -> tuple[Lane, ...]:
        """Build the lane geometry of one scenario, for rendering and export.

        Args:
            values: A `[*batch]` array for each parameter of `space`. The first scenario is used.

        Returns:
            The lanes, in scene coordinates.
        """
        scenario = self.build_scenario(values)
        fields = scenario.actors[0].route, *(scenario.junction or ())
        route_index, *junction = (np.ravel(array)[0] for array in fields)
        return self.layout.build_lanes(int(route_index), *junction)


def get_kind_index(kind: str) -> int:
    if kind not in ACTOR_KINDS:
        raise InputError(f"unknown kind of actor {kind!r}; {suggest_name(kind, ACTOR_KINDS)}")
    return ACTOR_KINDS.index(kind)


def _resolve_actor(actor: Actor, is_ego: bool) -> Actor:
    """Return `actor` with its defaults filled in and its `kind` as an index."""
    return replace(
        actor,
        kind=jnp.asarray(get_kind_index(actor.kind) if isinstance(actor.kind, str) else actor.kind),
        on_tires=is_ego or actor.on_tires,
        scripted=not is_ego if actor.scripted is None else actor.scripted,
        cruise=actor.speed if actor.cruise is None else actor.cruise,
    )


def _validate_scenario(scenario: Scenario, route_count: int) -> None:
    """Check the actor count and all indices, because JAX silently clamps an out-of-range index."""

    def check_indices(record: Any) -> None:
        if isinstance(record, list | tuple):
            for item in record:
                check_indices(item)
        for name, value in getattr(record, "__dict__", {}).items():
            item_count = len(scenario.events if name in ("since", "event") else scenario.actors)
            item_count = route_count if name == "route" else item_count
            is_index = name in ("actor", "other", "relative_to", "since", "event", "route")
            if is_index and isinstance(value, int) and not 0 <= value < item_count:
                raise InputError(
                    f"{type(record).__name__}.{name}: must be from 0 to {item_count - 1}, "
                    f"not {value}"
                )
            if hasattr(value, "__dataclass_fields__") or isinstance(value, list | tuple):
                check_indices(value)

    if not 1 <= len(scenario.actors) <= 64:
        raise InputError(f"a scenario must have 1 to 64 actors, not {len(scenario.actors)}")
    check_indices(scenario)
