"""The Markdown extension that inserts the generated references into the documentation site."""

import re
from typing import Any

from markdown import Extension, Markdown
from markdown.preprocessors import Preprocessor

from scripts.configuration_reference import render_configuration_reference
from scripts.interface_reference import render_api_reference, render_cli_reference

GENERATORS = {
    "api": render_api_reference,
    "cli": render_cli_reference,
    "configuration": render_configuration_reference,
}
MARKER = re.compile(r"^<!-- generated: (\w+) -->$.*", re.MULTILINE | re.DOTALL)


class ReferencePreprocessor(Preprocessor):
    """Replace a page from `<!-- generated: NAME -->` on with the output of `GENERATORS[NAME]`."""

    def run(self, lines: list[str]) -> list[str]:
        return MARKER.sub(lambda match: GENERATORS[match[1]](), "\n".join(lines)).split("\n")


class SiteExtension(Extension):
    def extendMarkdown(self, md: Markdown) -> None:
        # Priority 40 is ahead of whitespace normalization (30) and fenced code (25).
        md.preprocessors.register(ReferencePreprocessor(md), "generated_reference", 40)


def makeExtension(**options: Any) -> Extension:
    return SiteExtension(**options)
