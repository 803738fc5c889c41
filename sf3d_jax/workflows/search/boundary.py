"""A two-parameter slice of a scenario space that shows failures and their attribution."""

import textwrap
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from matplotlib.axis import Axis
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from sf3d_jax.core.types import FloatArray, IntArray
from sf3d_jax.errors import InputError
from sf3d_jax.formats.diagnostics import prefix_input_errors
from sf3d_jax.tasks.scenarios.batches import to_reference_road
from sf3d_jax.tasks.scenarios.common_parameters import ROAD_PARAMETERS
from sf3d_jax.tasks.scenarios.metrics import VERDICT_NAMES
from sf3d_jax.tasks.scenarios.parameter_space import Parameter, ParameterSpace, ParameterValues
from sf3d_jax.workflows.plotting.style import (
    GRID_COLOR,
    OUTCOME_COLORS,
    SERIES_COLORS,
    TEXT_COLOR,
    truncate_label,
)
from sf3d_jax.workflows.sweep.sweep_runner import Sweep

GRID_RESOLUTION = 40  # grid points per continuous axis
TAIL_PROBABILITY = 1e-5  # probability mass excluded at each end of an axis
REGION_COLORS = {
    "passes": "#ffffff",
    "borderline": OUTCOME_COLORS["passed"],
    "also fails on the reference road": "#5b6672",
    "road-caused failure": SERIES_COLORS[1],
    "violates a constraint": GRID_COLOR,
}
ROAD_CAUSED_REGION, INFEASIBLE_REGION = len(VERDICT_NAMES), len(VERDICT_NAMES) + 1


@dataclass(frozen=True)
class FailureBoundary:
    """Verdicts on a grid of two parameters, with all others fixed at a base scenario."""

    space: ParameterSpace
    axis_names: tuple[str, ...]  # horizontal, vertical
    axis_values: tuple[FloatArray, ...]  # grid coordinates per axis
    region_indices: IntArray  # [row, column], index into REGION_COLORS
    base_values: ParameterValues  # values of all parameters at the base scenario

    @staticmethod
    def from_sweep(
        sweep: Sweep, base_values: ParameterValues, seed: int, names: Sequence[str]
    ) -> FailureBoundary:
        space = sweep.space
        axis_values = tuple(
            _compute_axis_values(space.parameters[name], base_values[name]) for name in names
        )
        grids = np.meshgrid(*axis_values)
        values = {name: np.full(grids[0].shape, value) for name, value in base_values.items()}
        values |= {
            name: value.astype(values[name].dtype) for name, value in zip(names, grids, strict=True)
        }
        regions = np.full(grids[0].shape, INFEASIBLE_REGION)

        def select_values(mask: np.ndarray) -> ParameterValues:
            return {name: value[mask] for name, value in values.items()}

        if (is_feasible := space.compute_violation(values) <= 0).any():
            regions[is_feasible] = sweep.run(select_values(is_feasible), seed).verdict_index
        if (is_failure := regions == VERDICT_NAMES.index("fail")).any():
            fails_on_reference = sweep.run(
                to_reference_road(select_values(is_failure)), seed
            ).failed
            regions[is_failure] = np.where(
                fails_on_reference, regions[is_failure], ROAD_CAUSED_REGION
            )
        return FailureBoundary(space, tuple(names), axis_values, regions, base_values)

    def build_figure(self, title: str) -> Figure:
        figure = Figure((6.4, 5.2), layout="constrained")
        axes = figure.subplots()
        cell_edges, base_point = zip(
            *map(self._configure_axis, (axes.xaxis, axes.yaxis), (0, 1), strict=True), strict=True
        )
        colormap = ListedColormap(list(REGION_COLORS.values()))
        axes.pcolormesh(
            *cell_edges, self.region_indices, cmap=colormap, vmin=0, vmax=len(REGION_COLORS) - 1
        )
        axes.plot(
            *base_point, "o", label=title, zorder=3, mfc="white", mec=TEXT_COLOR, clip_on=False
        )
        handles = [
            Patch(facecolor=color, edgecolor=TEXT_COLOR, linewidth=0.4, label=label)
            for index, (label, color) in enumerate(REGION_COLORS.items())
            if index != INFEASIBLE_REGION or (self.region_indices == index).any()
        ]
        figure.legend(
            handles=[*handles, *axes.lines], loc="outside lower center", ncols=3, frameon=False
        )
        axes.set_title(
            textwrap.fill(self._format_fixed_values(), 84, max_lines=4), fontsize=9, loc="left"
        )
        return figure

    def _format_fixed_values(self) -> str:
        decoded_values = self.space.decode_choices(self.base_values)
        labels = []
        for name in (name for name in self.space.free_names if name not in self.axis_names):
            parameter = self.space.parameters[name]
            value = decoded_values[name] if parameter.choices else f"{decoded_values[name]:.3g}"
            labels.append(
                f"{name} {value} {parameter.unit}".strip().replace(" ", "\N{NO-BREAK SPACE}")
            )
        return f"Fixed: {', '.join(labels)}" if labels else ""

    def _configure_axis(self, axis: Axis, index: int) -> tuple[FloatArray, float]:
        """Label `axis`; return its cell edges and the base scenario's coordinate."""
        name = self.axis_names[index]
        ticks = self.axis_values[index]
        parameter = self.space.parameters[name]
        value = self.base_values[name]
        axis.set_label_text(", ".join(filter(None, (truncate_label(name), parameter.unit))))
        if parameter.distribution.values is None:
            if parameter.distribution.log:
                axis.axes.set(**{f"{'xy'[index]}scale": "log"})
            return np.concatenate([ticks[:1], (ticks[1:] + ticks[:-1]) / 2, ticks[-1:]]), value
        labels = [
            parameter.choices[int(tick)] if parameter.choices else f"{tick:g}" for tick in ticks
        ]
        step = 1 + len(ticks) // 12
        axis.set_ticks(range(0, len(ticks), step), list(map(truncate_label, labels[::step])))
        return np.arange(len(ticks) + 1) - 0.5, np.abs(ticks - value).argmin()


def parse_axis_names(space: ParameterSpace, requested_names: Sequence[str]) -> list[str]:
    with prefix_input_errors("boundary"):
        names = list(map(space.resolve_name, requested_names))
    if fixed_names := [name for name in names if name not in space.free_names]:
        raise InputError(
            f"boundary: {fixed_names[0]} is fixed; free parameters: {', '.join(space.free_names)}"
        )
    if len(set(names)) < len(names):
        raise InputError(f"boundary: duplicate parameter {names[0]}")
    return names


def select_axes(
    space: ParameterSpace, requested_names: Sequence[str], z_scores: FloatArray
) -> list[str]:
    """Extend `requested_names` to two axes.

    Prefer one road parameter and one non-road parameter. Within each group, friction ranks first,
    then continuous before discrete parameters, then the highest z-score.
    """

    def compute_priority(name: str) -> tuple[bool, bool, float]:
        is_continuous = space.parameters[name].distribution.values is None
        return name == "friction", is_continuous, z_scores[space.free_names.index(name)]

    names = list(requested_names)
    while len(names) < 2:
        remaining_names = [name for name in space.free_names if name not in names]
        needs_road_axis = not any(name in ROAD_PARAMETERS for name in names)
        names.append(
            max(
                remaining_names,
                key=lambda name: (
                    (name in ROAD_PARAMETERS) == needs_road_axis,
                    *compute_priority(name),
                ),
            )
        )
    return names


def _compute_axis_values(parameter: Parameter, value: float) -> FloatArray:
    distribution = parameter.distribution
    if distribution.values is not None:
        values = np.sort(distribution.values)
        return values[
            np.linspace(0, len(values) - 1, min(GRID_RESOLUTION, len(values))).round().astype(int)
        ]
    low, high = distribution.compute_quantile([TAIL_PROBABILITY, 1 - TAIL_PROBABILITY])
    bounds = min(low, value), max(high, value)
    if distribution.log:
        return np.geomspace(*bounds, GRID_RESOLUTION)
    return np.linspace(*bounds, GRID_RESOLUTION)
