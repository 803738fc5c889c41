"""The weather probe: tire friction on a wet road."""

from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
from pydantic import Field

from sf3d_jax.core.config.base import Settings
from sf3d_jax.errors import InputError
from sf3d_jax.sim.road.weather import (
    PAVEMENT_TYPES,
    REFERENCE_SLIP_RATIO,
    TEXTURE_DEPTHS,
    TEXTURE_GAINS,
    compute_rain_film_depth,
    wet_friction,
)
from sf3d_jax.tasks.config.condition import RainRate, SurfaceKind, WaterDepth

MAX_SPEED = 100  # m/s


class _WeatherProbeSettings(Settings):
    speed: float = Field(ge=0, le=MAX_SPEED)
    """Vehicle speed in m/s."""
    surface: SurfaceKind
    """Pavement type."""
    water_mm: WaterDepth | None = None
    """Water film depth in mm."""
    rain: RainRate | None = None
    """Rain rate in mm/h."""
    slip: float = Field(gt=0, le=1)
    """Slip ratio."""


@dataclass(frozen=True)
class WeatherProbeResult:
    surface: str
    water_mm: float
    speed: float  # m/s
    slip: float
    mu: float  # friction coefficient from the wet friction model
    factor: float  # ratio of wet to dry friction; a wet condition applies its value at slip 0.15
    hydroplaning_speed: float | None  # m/s, lowest speed with zero friction; None if over 100


def probe_weather(
    speed: float,
    water_mm: float | None = None,
    surface: str = "ac",
    rain: float | None = None,
    slip: float = REFERENCE_SLIP_RATIO,
) -> WeatherProbeResult:
    """Compute the friction on a wet road. Set exactly one of `water_mm` and `rain`.

    Args:
        speed: Vehicle speed in m/s.
        water_mm: Water film depth in mm.
        surface: Pavement type.
        rain: Rain rate in mm/h.
        slip: Slip ratio.

    Returns:
        The friction, its ratio to dry friction and the hydroplaning speed.

    Raises:
        InputError: If an argument is invalid.
    """
    settings = _WeatherProbeSettings.parse(
        {"speed": speed, "surface": surface, "water_mm": water_mm, "rain": rain, "slip": slip}
    )
    if (settings.water_mm is None) == (settings.rain is None):
        raise InputError("exactly one of --water-mm and --rain must be set")
    depth_mm = settings.water_mm or 1000 * compute_rain_film_depth(settings.rain or 0.0)
    pavement_index = PAVEMENT_TYPES.index(settings.surface)
    speeds = np.linspace(0, MAX_SPEED, 100 * MAX_SPEED + 1)
    wet_mu, dry_mu = np.asarray(
        wet_friction(
            jnp.array([[depth_mm / 1000], [0.0]]),
            jnp.asarray(np.r_[settings.speed, speeds]),
            TEXTURE_GAINS[pavement_index],
            TEXTURE_DEPTHS[pavement_index],
            settings.slip,
        ),
        float,
    )
    hydroplaning_speed = min(speeds[wet_mu[1:] == 0].round(2).tolist(), default=None)
    mu = float(wet_mu[0])
    friction_ratio = float(min(wet_mu[0] / dry_mu[0], 1))
    return WeatherProbeResult(
        settings.surface,
        depth_mm,
        settings.speed,
        settings.slip,
        mu,
        friction_ratio,
        hydroplaning_speed,
    )
