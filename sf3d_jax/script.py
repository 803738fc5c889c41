"""Public triggers and actions for scenario templates. See docs/reference/tasks.md."""

from sf3d_jax.sim.scripting.actions import ChangeOffset, ChangeSpeed, HandOver, Place, Remove, Turn
from sf3d_jax.sim.scripting.setpoint import Shape
from sf3d_jax.sim.scripting.triggers import (
    Above,
    Below,
    Finished,
    Gap,
    Headway,
    Joined,
    Progress,
    Speed,
    Time,
    TimeToCollision,
    after,
)

__all__ = [
    "Above",
    "Below",
    "ChangeOffset",
    "ChangeSpeed",
    "Finished",
    "Gap",
    "HandOver",
    "Headway",
    "Joined",
    "Place",
    "Progress",
    "Remove",
    "Shape",
    "Speed",
    "Time",
    "TimeToCollision",
    "Turn",
    "after",
]
