"""Road, perception and driver parameters shared by all scenario templates."""

import jax.numpy as jnp

from sf3d_jax.core.arrays import Number, gather_flat
from sf3d_jax.sim.scene.perception import Perception
from sf3d_jax.tasks.scenarios.parameter_space import Parameter, ParameterValues

ROAD_PARAMETERS = {
    "friction": Parameter.number([0.2, 1.0], "", "road friction multiplier", (0.0, 2.0)),
    "grade": Parameter.number([-8, 8], "%", "road grade, positive uphill", (-40, 40)),
    "water": Parameter.number([0, 1], "mm", "water film depth on the entire road", (0, 20)),
}
REFERENCE_ROAD_VALUES = {"friction": 1.0, "grade": 0.0, "water": 0.0}

WEATHER_SENSOR_EFFECTS = {  # (sensor range in m, added noise, added dropout probability)
    "clear": (1e4, 0.0, 0.0),
    "rain": (100.0, 0.1, 0.02),
    "snow": (60.0, 0.2, 0.1),
    "fog": (30.0, 0.1, 0.05),
}
WEATHER_PARAMETER = Parameter.choice(
    tuple(WEATHER_SENSOR_EFFECTS), "degrades perception; does not affect the road surface"
)
DRIVER_PARAMETERS = {
    "weather": WEATHER_PARAMETER.with_distribution("clear"),
    "sight": Parameter.number(300, "m", "sensor range", (0, 1e4)),
    "noise": Parameter.number(0, "m, m/s", "sensor noise on position and velocity", (0, 10)),
    "dropout": Parameter.number(0, "", "probability of missing an actor for 0.1 s", (0, 1)),
    "headway": Parameter.number(1.5, "s", "desired time headway of the ego", (0.1, 10)),
    "others": Parameter.choice(
        ("kinematic", "on_tires"), "motion model of the non-ego cars", "kinematic"
    ),
}


def build_perception(
    values: ParameterValues, max_range: Number | None, has_occlusion: bool
) -> Perception:
    """Return the perception model for `values`, with the range capped at `max_range` (m)."""
    sensor_range, noise, dropout = (
        gather_flat(jnp.array(column), values["weather"])
        for column in zip(*WEATHER_SENSOR_EFFECTS.values(), strict=True)
    )
    sensor_range = jnp.minimum(sensor_range, values["sight"])
    return Perception(
        range=sensor_range if max_range is None else jnp.minimum(sensor_range, max_range),
        noise=noise + values["noise"],
        dropout=dropout + (1 - dropout) * values["dropout"],
        occlusion=has_occlusion,
    )
