"""Rendering of a replay as a self-contained HTML page."""

from dataclasses import is_dataclass
from typing import Any

import numpy as np

from sf3d_jax.workflows.plotting.templating import render_template
from sf3d_jax.workflows.replay.payload import ReplayPayload


def render_replay(payload: ReplayPayload) -> str:
    return render_template(__package__, "replay.html", payload=_convert_to_json(payload))


def _convert_to_json(value: Any) -> Any:
    """Convert records and arrays to JSON data. Arrays keep 3 decimals, and NaN becomes null."""
    if is_dataclass(value):
        value = vars(value)
    if isinstance(value, dict):
        return {key: _convert_to_json(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_convert_to_json(item) for item in value]
    if isinstance(value, np.ndarray):
        if value.dtype == bool:
            return value.astype(int).tolist()
        return np.where(np.isnan(value), np.array(None), value.astype(float).round(3)).tolist()
    return value
