"""The result of a vehicle fit, and open-loop predictions."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from sf3d_jax.sim.physics.vehicle import Vehicle
from sf3d_jax.tasks.config.vehicle import VehicleSettings
from sf3d_jax.tasks.config.vehicle_serialization import serialize_parameters
from sf3d_jax.workflows.identify.segments import CHANNELS, SENSOR_SPECS
from sf3d_jax.workflows.identify.simulation import compute_residuals, replay_windows
from sf3d_jax.workflows.identify.windows import LogWindows

FITTED, HELD = "fitted", "held"
NO_EFFECT, COMBINATION, STAND_IN = UNDETERMINED_STATUSES = "no_effect", "combination", "stand_in"


@dataclass(frozen=True)
class ParameterEstimate:
    """The estimate of one parameter.

    `status` is `fitted`, `held` (not requested), `no_effect` (the loss is insensitive to it),
    `combination` (collinear with other parameters) or `stand_in` (optimized, but it compensates
    for unidentifiable parameters). Only `fitted` and `stand_in` values can differ from `start`.
    """

    status: str
    start: float  # initial value
    value: float
    error: float | None  # the true value is within about 3 errors of `value`; None if fixed
    tied_to: list[str]  # coupled fixed parameters of an optimized one, and vice versa


@dataclass(frozen=True)
class Fit:
    """The fitted vehicle, frictions and parameter estimates returned by `identify`."""

    vehicle: Vehicle
    friction: dict[str, float]  # by surface; multiplies `vehicle.tire.mu`
    parameters: dict[str, ParameterEstimate]
    method: str  # "gradient" or "cem"
    start_loss: float  # loss at the initial parameter values
    loss: float  # about 0.9 if the residuals are pure noise
    steps: int  # simulated tick count; each tangent counts as an additional simulation
    open_loop_rms: dict[str, dict[str, float]]  # by sensor: "start" and "fitted" errors, "noise"
    log: dict[str, Any]  # summary of the input logs
    warnings: list[str]
    folder: Path | None = None  # output directory
    reused: bool = False  # whether the fit was loaded from an existing output directory

    @property
    def undetermined(self) -> list[str]:
        """Return the names of the requested parameters that are not identifiable."""
        return self.get_names_by_status(*UNDETERMINED_STATUSES)

    def get_names_by_status(self, *statuses: str) -> list[str]:
        """Select parameters by status.

        Args:
            *statuses: Any of `fitted`, `held`, `no_effect`, `combination` and `stand_in`.

        Returns:
            The names of the parameters with one of `statuses`.
        """
        return [name for name, estimate in self.parameters.items() if estimate.status in statuses]

    def to_summary(self) -> dict[str, Any]:
        """Return the JSON-serializable content of `fit.json`."""
        fields = {
            key: value for key, value in vars(self).items() if key not in ("folder", "reused")
        }
        return fields | {
            "vehicle": serialize_parameters(self.vehicle),
            "parameters": {
                name: dataclasses.asdict(estimate) for name, estimate in self.parameters.items()
            },
            "undetermined": self.undetermined,
        }

    @staticmethod
    def from_summary(summary: Mapping[str, Any]) -> Fit:
        """Deserialize a fit.

        Args:
            summary: A dict returned by `to_summary`.

        Returns:
            The fit, with `folder` set to None.
        """
        fields = {key: value for key, value in summary.items() if key != "undetermined"}
        fields["vehicle"] = VehicleSettings.parse(summary["vehicle"]).build_vehicle()
        fields["parameters"] = {
            key: ParameterEstimate(**estimate) for key, estimate in summary["parameters"].items()
        }
        return Fit(**fields)

    def to_config_yaml(self) -> str:
        """Return an `sf3d eval` config with comments on the status of each parameter."""
        fitted_names = self.get_names_by_status(FITTED)
        optimized_names = self.get_names_by_status(FITTED, STAND_IN)
        notes = {
            "Fitted by sf3d identify": [name for name in fitted_names if "friction." not in name],
            "Not identifiable, fixed at the initial value": self.get_names_by_status(
                NO_EFFECT, COMBINATION
            ),
            "Not identifiable, but adjusted to match the log": self.get_names_by_status(STAND_IN),
            "Road friction, for conditions such as mu0.5": [
                f"{surface} {mu:.3g}"
                for surface, mu in self.friction.items()
                if f"friction.{surface}" in optimized_names
            ],
        }
        notes = {key: names for key, names in notes.items() if names}
        notes_yaml = yaml.safe_dump(notes, default_flow_style=None, sort_keys=False)
        comment = "".join(f"# {line}\n" for line in notes_yaml.splitlines())
        body = yaml.safe_dump({"vehicle": serialize_parameters(self.vehicle)}, sort_keys=False)
        return f"{comment}# All other values are from the initial vehicle.\n{body}"


@dataclass(frozen=True)
class OpenLoopPrediction:
    """Predicted measurements of each window, without state correction after the burn-in."""

    windows: LogWindows
    predicted: np.ndarray  # [tick, channel, window]

    @staticmethod
    def from_vehicle(
        vehicle: Vehicle, friction: Mapping[str, float], windows: LogWindows
    ) -> OpenLoopPrediction:
        return OpenLoopPrediction(
            windows, replay_windows(vehicle, list(friction.values()), windows.to_open_loop())
        )

    def compute_squared_errors(self) -> np.ndarray:
        """Return the sums of squared residuals, `[channel, window]`."""
        residuals = compute_residuals(self.windows.measurements, self.predicted)
        return (self.windows.measurement_count * residuals**2).sum(0, dtype=float)

    def compute_rms_errors(self) -> dict[str, float]:
        channel_sums = zip(
            CHANNELS,
            self.compute_squared_errors().sum(1),
            self.windows.measurement_count.sum((0, 2)),
            strict=True,
        )
        return {
            name: float(np.sqrt(squared_error_sum / measurement_count))
            for name, squared_error_sum, measurement_count in channel_sums
            if name in SENSOR_SPECS and measurement_count
        }
