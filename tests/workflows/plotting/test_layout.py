from itertools import combinations

import matplotlib
import pytest
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure

from sf3d_jax.workflows.plotting.layout import AxisLabels, add_legend, create_grid, finish_layout
from sf3d_jax.workflows.plotting.style import RC_PARAMS
from sf3d_jax.workflows.plotting.ticks import locate_ticks


@pytest.mark.parametrize("limits", [(0, 1), (-1.03, 0.03), (-0.004, 0.178), (-10, 210)])
def test_automatic_ticks_match_matplotlib(limits):
    axes = Figure().subplots()
    axes.set_xlim(limits)
    ticks = locate_ticks(axes.xaxis)
    axes.figure.draw_without_rendering()
    drawn_ticks = {label.get_position()[0]: label.get_text() for label in axes.get_xticklabels()}
    assert ticks == {x: text for x, text in drawn_ticks.items() if limits[0] <= x <= limits[1]}


def test_long_labels_and_a_large_legend_stay_inside_the_figure_without_overlap():
    with matplotlib.rc_context(RC_PARAMS):
        grid = create_grid(5.2, 2, 2, sharex="col", sharey="row")
        figure = grid[0, 0].figure
        lines = {f"{index}" + "W" * 10: grid[0, 0].plot([0, 1])[0] for index in range(14)}
        legend = add_legend(figure, lines, max_columns=5)
        rows = [AxisLabels("Automatic"), AxisLabels("Named", {0.2: "W" * 32, 0.8: "short"})]
        finish_layout(grid, legend, rows, [AxisLabels("Left"), AxisLabels("Right")])
        FigureCanvasAgg(figure).draw()
        texts = [*figure.texts, *(text for axes in grid.flat for text in axes.texts)]
        boxes = [artist.get_window_extent() for artist in (legend, *grid.flat, *texts)]
    assert "W" * 32 in [text.get_text() for text in texts]
    assert all(figure.bbox.contains(*box.min) and figure.bbox.contains(*box.max) for box in boxes)
    assert not any(box_a.overlaps(box_b) for box_a, box_b in combinations(boxes, 2))
