"""Measure gradient accuracy against the horizon, and plot docs/images/gradient_horizon.png.

In each world, the gradient of the summed risk with respect to the closing lane's friction and
IDM's gains predicts the effect of a small perturbation, which is compared with a finite difference.
"""

import jax
import jax.numpy as jnp
import matplotlib
import numpy as np
from matplotlib.figure import Figure

import sf3d_jax as sf3d
from sf3d_jax.workflows.plotting.style import RC_PARAMS, SERIES_COLORS

WORLD_COUNT, RELATIVE_STEP = 64, 0.01
HORIZONS = (1, 2, 4, 6, 8, 12, 16, 24, 32, 48, 66)  # s
FRICTIONS = (1.0, 0.18, 0.08, 0.05)

sf3d.tune()
jax.config.update("jax_enable_x64", True)  # float32 rounding would hide the smallest changes
closure = sf3d.LaneClosure()
scene = closure.scene(np.arange(WORLD_COUNT))


def compute_cumulative_risk(perturbation: jax.Array, mu: float) -> jax.Array:
    """Return the cumulative risk `[horizon, world]` for a relative `perturbation` `[4, world]`."""
    friction_scale, acceleration_scale, slack_scale, speed_scale = 1 + perturbation
    controller = sf3d.IDM(
        acceleration=acceleration_scale,
        merge_slack=0.25 * slack_scale,
        desired_speed=17 * speed_scale,
    )
    road = closure.condition(mu * friction_scale)
    task = closure.task()
    _, risks = sf3d.rollout(
        scene,
        road,
        controller,
        task,
        HORIZONS[-1],
        lambda episode: sf3d.risk(scene, episode.state).total.sum(0),
    )
    return jnp.cumsum(risks, axis=0)[10 * np.array(HORIZONS) - 1]


@jax.jit
def compute_risk_jvp(perturbation: jax.Array, direction: jax.Array, mu: float) -> tuple:
    # Forward mode gives the same derivative as reverse mode, for all horizons in one run.
    return jax.jvp(
        lambda perturbation: compute_cumulative_risk(perturbation, mu),
        (perturbation,),
        (direction,),
    )


direction = np.random.default_rng(0).choice([-RELATIVE_STEP, RELATIVE_STEP], (4, WORLD_COUNT))
with matplotlib.rc_context(RC_PARAMS):
    figure = Figure(figsize=(8, 2.9), layout="constrained")
    accuracy_axes, magnitude_axes = figure.subplots(1, 2)
    print("| mu |", " | ".join(f"{horizon} s" for horizon in HORIZONS), "|")
    for mu, color in zip(FRICTIONS, SERIES_COLORS, strict=False):
        (lower_risk, _), (_, derivative), (upper_risk, _) = (
            jax.device_get(compute_risk_jvp(sign * direction, direction, mu)) for sign in (-1, 0, 1)
        )
        with np.errstate(divide="ignore", invalid="ignore"):
            ratio = derivative / ((upper_risk - lower_risk) / 2)
        accuracy = ((ratio > 0.5) & (ratio < 2)).mean(axis=1)
        print(
            f"| {mu:g} |", " | ".join(f"{fraction:.2f}" for fraction in accuracy), "|", flush=True
        )
        accuracy_axes.plot(HORIZONS, accuracy, "o-", color=color, markersize=3, label=f"mu {mu:g}")
        median_change, max_change = np.quantile(np.abs(derivative), [0.5, 1], axis=1)
        magnitude_axes.semilogy(HORIZONS, median_change, color=color)
        magnitude_axes.semilogy(HORIZONS, max_change, ":", color=color)
    accuracy_axes.set(
        xlabel="Horizon, s", ylabel="Worlds predicted within a factor of 2", ylim=(0, 1.03)
    )
    magnitude_axes.set(xlabel="Horizon, s", ylabel="Predicted change: median, largest")
    magnitude_axes.yaxis.set_major_formatter(lambda value, _: f"{value:.0e}")
    accuracy_axes.legend(frameon=False)
    figure.savefig("docs/images/gradient_horizon.png", dpi=110)
