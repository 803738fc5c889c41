"""Error messages and ignored-element counts shared by the file readers."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import chain
from pathlib import Path

import numpy as np

from sf3d_jax.errors import InputError

SUPPORTED_FORMATS = (
    "OpenDRIVE, CommonRoad, Waymo Open Motion records, GPUDrive or Nocturne JSON, "
    "GeoScenario, Lanelet2, saved scenes, and OpenSCENARIO if the file is passed directly"
)
# Matches the end of the noun in, e.g., "link to a missing lane". Saved scenes store no "(s)".
_NOUN_END = re.compile(r",|$| (?:of|to|on|past|after|inside|between|with|without|that|other than) ")


class UnsupportedFormatError(InputError):
    """The file format is unsupported, as opposed to a malformed file of a supported format."""

    def __init__(self, path: Path, reason: str) -> None:
        super().__init__(f"{path}: {reason}; the supported formats are {SUPPORTED_FORMATS}")


@contextmanager
def prefix_input_errors(location: object) -> Iterator[None]:
    """Prefix the message of any `InputError` raised in the context with `location`."""
    try:
        # Suppress overflow warnings: source validation reports out-of-range values later.
        with np.errstate(all="ignore"):
            yield
    except InputError as error:
        raise InputError(f"{location}: {error}") from None


def format_counts(counts: Counter[str]) -> tuple[str, ...]:
    """Format `counts` as `Source.ignored` entries; "(s)" in a key marks the plural suffix."""
    return tuple(
        f"{count} {label.replace('(s)', '' if count == 1 else 's')}"
        for label, count in sorted(counts.items())
        if count
    )


def get_file_size_error(path: Path, max_bytes: int) -> str:
    """Return an error message if `path` exceeds `max_bytes` bytes, otherwise an empty string."""
    byte_count = path.stat().st_size
    return (
        f"has {byte_count / 1e6:.1f} MB, over the {max_bytes / 1e6:.0f} MB limit"
        if byte_count > max_bytes
        else ""
    )


def merge_count_notes(scene_notes: Iterable[Iterable[str]]) -> list[str]:
    """Merge the per-scene entries of `scene_notes`, summing the counts of each label."""
    count_by_label = dict[str, tuple[int, str]]()
    for entry in chain.from_iterable(scene_notes):
        count_text, _, label = entry.partition(" ")
        count, label = (int(count_text), label) if count_text.isdecimal() else (0, entry)
        singular_key = re.sub(r"s\b", "", label)
        previous_count, plural_label = count_by_label.get(singular_key, (0, ""))
        if previous_count == count == 1:
            plural_label = _NOUN_END.sub(r"s\g<0>", label, count=1)
        count_by_label[singular_key] = previous_count + count, max(label, plural_label, key=len)
    return [f"{count} {label}" if count else label for count, label in count_by_label.values()]
