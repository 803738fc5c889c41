"""Encoding of Matplotlib figures as PNG, SVG or PDF."""

import io
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure

from sf3d_jax.errors import InputError
from sf3d_jax.workflows.plotting.style import RC_PARAMS

OMITTED_METADATA_KEYS = {
    "png": ("Software",),
    "svg": ("Date", "Creator", "Format", "Type"),
    "pdf": ("CreationDate",),
}


def get_image_format(path: Path) -> str:
    if (image_format := path.suffix.lower()[1:]) not in OMITTED_METADATA_KEYS:
        raise InputError(f"{path}: an image path must end in .{', .'.join(OMITTED_METADATA_KEYS)}")
    return image_format


def render_image(path: Path, draw_figure: Callable[[], Figure]) -> bytes:
    """Encode the figure from `draw_figure`, with `RC_PARAMS`, in the format of `path`."""
    image_format = get_image_format(path)
    with matplotlib.rc_context(RC_PARAMS):
        return encode_figure(draw_figure(), image_format, dpi=120)


def encode_figure(figure: Figure, image_format: str, **options: Any) -> bytes:
    content = io.BytesIO()
    with warnings.catch_warnings():
        if image_format == "svg":  # SVG text is rendered with the viewer's fonts
            warnings.filterwarnings("ignore", "Glyph .* missing")
        metadata = dict.fromkeys(OMITTED_METADATA_KEYS[image_format])
        figure.savefig(content, format=image_format, metadata=metadata, **options)
    return content.getvalue()
