"""Tests for merging the `Source.ignored` entries of several scenes."""

import re
from collections import Counter
from pathlib import Path

from sf3d_jax import formats
from sf3d_jax.formats.diagnostics import format_counts, merge_count_notes


def test_merging_singular_count_notes_pluralizes_the_label():
    reader_paths = [
        path for path in Path(formats.__file__).parent.rglob("*.py") if path.stem != "diagnostics"
    ]
    code = "\n".join(path.read_text("utf-8") for path in reader_paths)
    labels = set(re.findall(r'"([a-z][^"{}\n]*\(s\)[^"\n]*)"', code))
    assert "intersection(s)" in labels
    for label in labels:
        for scene_count in (1, 2, 3):
            merged_notes = merge_count_notes([format_counts(Counter([label]))] * scene_count)
            assert merged_notes == list(format_counts(Counter([label] * scene_count)))
