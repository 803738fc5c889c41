"""Colors, Matplotlib settings and label helpers shared by all figures."""

from collections.abc import Iterable
from typing import Any

TEXT_COLOR, MUTED_COLOR, GRID_COLOR = "#1d2733", "#8793a0", "#edf0f3"
# The Okabe-Ito colorblind-safe palette.
SERIES_COLORS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")
OUTCOME_COLORS = {
    "passed": "#b9d4e6",
    "censored": "#9a9a9a",
    "collision": "#d55e00",
    "incursion": "#e69f00",
    "off_road": "#009e73",
    "rollover": "#cc79a7",
    "fault": "#000000",
}
SIGNAL_COLORS = ("#566372", "#009e73", "#f0b400", "#d01c1c")  # dark, green, amber and red
ASPHALT_COLOR, ICE_COLOR = "#e4e7ea", "#7cc4ef"
LANE_COLORS = {"driving": ASPHALT_COLOR, "paved": "#eef0f2", "other": "#f3f1e7"}
RC_PARAMS: dict[Any, Any] = {
    "font.size": 9,
    "text.parse_math": False,  # labels contain user-supplied names
    "text.usetex": False,
    "svg.fonttype": "none",
    "svg.hashsalt": "sf3d",
    "pdf.fonttype": 42,  # publishers reject the default, Type 3
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": MUTED_COLOR,
    "text.color": TEXT_COLOR,
}
MAX_LABEL_LENGTH = 32


def truncate_label(name: str) -> str:
    """Elide the middle of a long `name`, since names often differ only in a prefix or suffix."""
    half_length = MAX_LABEL_LENGTH // 2
    return (
        name if len(name) <= MAX_LABEL_LENGTH else f"{name[:half_length]}…{name[1 - half_length :]}"
    )


def build_unique_labels(names: Iterable[str]) -> list[str]:
    """Truncate `names`, and number the labels if truncation produces duplicates."""
    labels = list(map(truncate_label, names))
    numbered_labels = [f"{label_number}: {label}" for label_number, label in enumerate(labels, 1)]
    return labels if len(set(labels)) == len(labels) else numbered_labels
