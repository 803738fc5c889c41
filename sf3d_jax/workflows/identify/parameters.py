"""The parameters that can be fitted, and their mapping to optimizer coordinates."""

from collections.abc import Mapping, Sequence

import jax
import numpy as np

from sf3d_jax.core.config.base import normalize_key, suggest_name
from sf3d_jax.errors import InputError
from sf3d_jax.sim.physics.validation import PARAMETER_RANGES, check_vehicle
from sf3d_jax.sim.physics.vehicle import Vehicle
from sf3d_jax.workflows.identify.simulation import pack_parameters

FRICTION_KEY = "friction"
# Cross-entropy stage groups by parameter: L (longitudinal), S (steering), F (friction).
# The last of a set of collinear parameters is fixed, so parameters that are easy to measure or
# that are only a convention come last.
PARAMETER_GROUPS = {
    "max_acceleration": "L",
    "max_braking": "L",
    "steering_lock": "S",
    FRICTION_KEY: "LF",
    "tire.cornering_stiffness": "S",
    "yaw_inertia": "S",
    "steering_rate": "S",
    "rolling_resistance": "L",
    "drag": "L",
    "front_brake_share": "L",
    "tire.slip_stiffness": "L",
    "centre_height": "S",
    "front_axle": "S",
    "rear_axle": "S",
    "tire.shape": "F",
    "tire.stiffness_saturation": "S",
    "tire.load_sensitivity": "F",
    "tire.curvature": "F",
    "front_drive_share": "L",
    "wheel_inertia": "L",
    "wheel_radius": "L",
    "top_speed": "L",
    "spring_rate": "S",
    "damper_rate": "S",
    "roll_inertia": "S",
    "pitch_inertia": "L",
    "track": "S",
    "bump_rate": "S",
    "tire.mu": "F",
    "mass": "L",
}
# These parameters can be zero, so they use linear coordinates with these scales. All others use
# logarithmic coordinates.
LINEAR_PARAMETER_SCALES = {
    **dict.fromkeys(("front_brake_share", "front_drive_share", "tire.curvature"), 1.0),
    **dict.fromkeys(("tire.load_sensitivity", "tire.stiffness_saturation"), 1.0),
    "drag": Vehicle.drag,
    "rolling_resistance": Vehicle.rolling_resistance,
}
MAX_SCALE_FACTOR = 10.0  # maximum ratio to the initial value
FRICTION_BOUNDS = (0.02, 2.5)


class FitParameterSpace:
    """Optimizer coordinates: log ratios to initial values, or scaled offsets if `is_linear`."""

    def __init__(self, vehicle: Vehicle, frictions: Mapping[str, float]) -> None:
        if vehicle.bicycle:
            raise InputError(
                "vehicle: fitting requires the four-wheel model, not the bicycle model"
            )
        leaf_names = [
            jax.tree_util.keystr(path, simple=True, separator=".")
            for path, _ in jax.tree.leaves_with_path(vehicle)
        ]
        packed_names = leaf_names + [f"{FRICTION_KEY}.{surface}" for surface in frictions]
        self.vehicle = vehicle
        self.surfaces = list(frictions)
        self.names = [
            name
            for base_name in PARAMETER_GROUPS
            for name in packed_names
            if _get_base_name(name) == base_name
        ]
        self.packed_indices = np.array([packed_names.index(name) for name in self.names])
        self.initial_packed_values = pack_parameters(vehicle, list(frictions.values()))
        self.initial_values = self.initial_packed_values[self.packed_indices]
        self.is_linear = np.isin(self.names, list(LINEAR_PARAMETER_SCALES)) | (
            self.initial_values == 0
        )
        self.linear_scales = np.array(
            [LINEAR_PARAMETER_SCALES.get(name, 1.0) for name in self.names]
        )
        self.is_friction = np.array([_get_base_name(name) == FRICTION_KEY for name in self.names])
        self.lower_bounds, self.upper_bounds = np.array(
            [self._compute_bounds(index) for index in range(len(self))]
        ).T

    def __len__(self) -> int:
        return len(self.names)

    def _compute_bounds(self, index: int) -> np.ndarray:
        initial_value = self.initial_values[index]
        name = self.names[index]
        if self.is_linear[index]:
            return np.minimum(
                (np.array(PARAMETER_RANGES[name]) - initial_value) / self.linear_scales[index],
                MAX_SCALE_FACTOR**2,
            )
        if self.is_friction[index]:
            return np.log(np.array(FRICTION_BOUNDS) / initial_value)
        allowed_ratios = np.array(PARAMETER_RANGES.get(name, (0, np.inf))) / initial_value
        return np.log(np.clip(allowed_ratios, 1 / MAX_SCALE_FACTOR, MAX_SCALE_FACTOR))

    def to_values(self, point: np.ndarray) -> np.ndarray:
        linear_values = self.initial_values + self.linear_scales * point
        factor = np.exp(point * ~self.is_linear)
        values = np.where(self.is_linear, linear_values, self.initial_values * factor)
        # Clip, since rounding can move a value outside its valid range.
        return np.clip(
            values, *np.array([PARAMETER_RANGES.get(name, (0, np.inf)) for name in self.names]).T
        )

    def compute_value_derivatives(self, point: np.ndarray) -> np.ndarray:
        """Return the derivative of each parameter value with respect to its coordinate."""
        return np.where(self.is_linear, self.linear_scales, self.to_values(point))

    def to_packed_values(self, point: np.ndarray) -> np.ndarray:
        packed_values = self.initial_packed_values.copy()
        packed_values[self.packed_indices] = self.to_values(point)
        return packed_values

    def build_model(self, point: np.ndarray) -> tuple[Vehicle, dict[str, float]]:
        values = self.to_packed_values(point).tolist()
        leaves, structure = jax.tree.flatten(self.vehicle)
        frictions = dict(zip(self.surfaces, values[len(leaves) :], strict=False))
        return jax.tree.unflatten(structure, values[: len(leaves)]), frictions

    def get_validation_error(self, point: np.ndarray) -> str | None:
        """Return the validation error of the vehicle at `point`, or None."""
        try:
            check_vehicle(self.build_model(point)[0], 1)
        except InputError as error:
            return str(error)
        return None

    def is_at_bound(self, point: np.ndarray) -> np.ndarray:
        return (point < self.lower_bounds + 1e-6) | (point > self.upper_bounds - 1e-6)

    def get_group_mask(self, group: str) -> np.ndarray:
        return np.array([group in PARAMETER_GROUPS[_get_base_name(name)] for name in self.names])

    def get_name_mask(self, names: Sequence[str], setting_name: str) -> np.ndarray:
        """Return the mask of `names`. `tire` and `friction` select their entire groups."""
        mask = np.zeros(len(self), bool)
        for requested_name in names:
            key = normalize_key(requested_name)
            matches = [key in (normalize_key(name), name.partition(".")[0]) for name in self.names]
            if not any(matches):
                hint = (
                    "it requires --tire pacejka"
                    if key in PARAMETER_GROUPS
                    else suggest_name(key, self.names)
                )
                raise InputError(
                    f"{setting_name}: {requested_name!r} is not a fittable parameter; {hint}"
                )
            mask |= matches
        return mask


def _get_base_name(name: str) -> str:
    return FRICTION_KEY if name.startswith(f"{FRICTION_KEY}.") else name
