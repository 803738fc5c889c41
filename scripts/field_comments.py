"""A Griffe extension that documents a pytree field by its trailing comment (shape and unit)."""

from typing import Any

import griffe


def escape_markdown(text: str) -> str:
    """Escape the Markdown syntax of plain `text`, except inside its code spans."""
    escapes = str.maketrans({"[": r"\[", "*": r"\*", "$": r"\$", "<": "&lt;"})
    parts = text.split("`")
    parts[::2] = [part.translate(escapes) for part in parts[::2]]
    return "`".join(parts)


class FieldComments(griffe.Extension):
    """Use an attribute's trailing comment as its docstring, unless it has one."""

    def on_attribute_instance(self, *, attr: griffe.Attribute, **_: Any) -> None:
        comments = [line.partition("  # ")[2] for line in attr.lines]
        text = " ".join(comments).partition("type: ignore")[0].strip()
        if text and attr.docstring is None:
            attr.docstring = griffe.Docstring(escape_markdown(text), parent=attr)
