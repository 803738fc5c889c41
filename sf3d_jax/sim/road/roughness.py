"""Random road roughness according to the ISO 8608 classes."""

from functools import cache

import jax.numpy as jnp
import numpy as np
from jax import Array

from sf3d_jax.core.geometry.vectors import Vec2
from sf3d_jax.sim.road.grid import Grid

# Height amplitude relative to class A.
ROUGHNESS_CLASS_SCALES = {name: 2.0**index for index, name in enumerate("abcdefgh")}
CLASS_A_SPECTRAL_DENSITY = 16e-6  # m³, the spectral density of height at 0.1 cycles per meter
MIN_WAVELENGTH = 0.8  # m; the road is sampled once per tick, and unsprung mass is not modeled
ROUGHNESS_PERIOD, ROUGHNESS_GRID_SPACING = 128.0, 0.25  # m


def sample_roughness(point: Vec2) -> tuple[Array, Vec2]:
    """Return the height and gradient at `point` of a class A surface, periodic in x and y."""
    corner = jnp.full((), -2 * ROUGHNESS_GRID_SPACING)
    grid = Grid.from_constant(0.0).replace(
        values=jnp.asarray(_generate_heights()),
        origin=Vec2(corner, corner),
        spacing=ROUGHNESS_GRID_SPACING,
    )
    return grid.sample_value(Vec2(point.x % ROUGHNESS_PERIOD, point.y % ROUGHNESS_PERIOD))


@cache
def _generate_heights() -> np.ndarray:
    """Generate an isotropic field whose 1D spectral density is proportional to 1 / frequency²."""
    node_count = round(ROUGHNESS_PERIOD / ROUGHNESS_GRID_SPACING)
    freq_x, freq_y = np.meshgrid(*[np.fft.fftfreq(node_count, ROUGHNESS_GRID_SPACING)] * 2)
    frequency = np.hypot(freq_x, freq_y)
    is_in_band = (frequency > 0) & (frequency <= 1 / MIN_WAVELENGTH)
    density_scale = is_in_band * CLASS_A_SPECTRAL_DENSITY * 0.1**2
    density = density_scale / (4 * np.maximum(frequency, 1 / ROUGHNESS_PERIOD) ** 3)
    # The spline's frequency response, which the spectrum compensates for.
    smoothing = (
        np.sinc(freq_x * ROUGHNESS_GRID_SPACING) * np.sinc(freq_y * ROUGHNESS_GRID_SPACING)
    ) ** 3
    # The `RandomState` stream is stable across NumPy versions.
    noise = np.fft.fft2(np.random.RandomState(8608).standard_normal((node_count, node_count)))
    spectrum = noise / np.abs(noise) * np.sqrt(density) / ROUGHNESS_PERIOD / smoothing
    return np.pad(np.fft.ifft2(spectrum, norm="forward").real, 2, "wrap")
