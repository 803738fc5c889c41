"""Parameter presets for four vehicle classes. The values are typical, not of a specific model."""

from sf3d_jax.sim.physics.tire import LinearTire
from sf3d_jax.sim.physics.vehicle import Vehicle

FRONT_DRIVE_SHARES = {"rear": 0.0, "front": 1.0, "all": 0.5}  # front axle torque fraction
_PRESET_PARAMETERS = {
    # suv, van, truck
    "mass": (2100, 2800, 8000),
    "roll_inertia": (950, 1700, 8500),
    "pitch_inertia": (3900, 7500, 34_000),
    "yaw_inertia": (4200, 7800, 35_000),
    "length": (4.8, 5.9, 7.5),
    "width": (1.95, 2.0, 2.4),
    "height": (1.75, 2.6, 3.3),
    "clearance": (0.22, 0.22, 0.35),
    "centre_height": (0.7, 0.95, 1.3),
    "front_axle": (1.35, 1.7, 2.05),
    "rear_axle": (1.5, 1.95, 2.25),
    "track": (1.66, 1.72, 1.95),
    "wheel_radius": (0.37, 0.36, 0.45),
    "wheel_inertia": (1.9, 2.0, 9.0),
    "spring_rate": (52_000, 90_000, 300_000),
    "damper_rate": (5000, 7000, 22_000),
    "bump_rate": (480_000, 600_000, 1_800_000),
    "max_acceleration": (4.0, 2.5, 1.5),
    "max_braking": (7.5, 7.0, 5.5),
    "front_drive_share": (0.5, 1, 0),
    "front_brake_share": (0.68, 0.7, 0.68),
    "top_speed": (55, 42, 28),
    "steering_rate": (1.4, 1.2, 0.8),
    "drag": (0.6, 1.0, 2.8),
    "rolling_resistance": (0.013, 0.012, 0.008),
}
_PRESET_TIRES = (
    LinearTire(90_000.0, 72_000.0, 1.0),
    LinearTire(110_000.0, 85_000.0, 0.95),
    LinearTire(260_000.0, 160_000.0, 0.8),
)
VEHICLES = {"sedan": Vehicle()} | {
    name: Vehicle(tire=_PRESET_TIRES[index]).replace(
        **{key: float(row[index]) for key, row in _PRESET_PARAMETERS.items()}
    )
    for index, name in enumerate(("suv", "van", "truck"))
}
"""The vehicle presets, by the name that `--vehicle` selects."""
