"""Serialization of vehicle parameters to dicts with config keys."""

import dataclasses
from typing import Any

import numpy as np

from sf3d_jax.core.registry import Registry
from sf3d_jax.sim.physics.slip_control import SlipControl
from sf3d_jax.sim.physics.tire import LinearTire, MagicTire, Tire
from sf3d_jax.sim.physics.vehicle import Vehicle

TIRES = Registry[type[Tire]]("tire model", {"linear": LinearTire, "pacejka": MagicTire})
"""The registry of tire model classes, by the name that `vehicle.tire.model` selects."""
SLIP_CONTROL_FIELDS = ("abs", "traction_control")
NON_NUMERIC_FIELDS = ("tire", *SLIP_CONTROL_FIELDS, "bicycle")


def serialize_parameters(parameters: Any) -> Any:
    """Convert the dataclass `parameters` to config settings. Return other values unchanged."""
    if not dataclasses.is_dataclass(parameters):
        return parameters
    fields = {
        key: serialize_parameters(value)
        if key in NON_NUMERIC_FIELDS
        else np.asarray(value, float).tolist()
        for key, value in vars(parameters).items()
    }
    if isinstance(parameters, Vehicle):
        slip_controls = {name: fields[name] or False for name in SLIP_CONTROL_FIELDS}
        model = "bicycle" if fields.pop("bicycle") else "wheels"
        return {"model": model} | fields | slip_controls
    if isinstance(parameters, SlipControl):
        return fields | {"active": (np.asarray(parameters.active) > 0).tolist()}
    if not (names := [name for name, tire_type in TIRES.items() if type(parameters) is tire_type]):
        raise ValueError(
            f"the tire model {type(parameters).__name__} is not registered; "
            f"call sf3d_jax.TIRES.register(name, {type(parameters).__name__}) first"
        )
    return {"model": names[0]} | fields
