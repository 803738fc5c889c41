"""Extraction of code blocks, shell commands, links and anchors from Markdown pages."""

import ast
import re
import shlex
from itertools import pairwise
from pathlib import Path

from markdown_it import MarkdownIt


def parse_tokens(page):
    return MarkdownIt().enable("table").parse(page.read_text("utf-8"))


def get_code_blocks(page, language):
    fences = (token for token in parse_tokens(page) if token.type == "fence")
    return [fence.content for fence in fences if fence.info == language]


def normalize_statements(code):
    """Yield each top-level statement of `code`, without comments, formatting or variable names."""
    name_fields = {ast.Name: "id", ast.arg: "arg", ast.FunctionDef: "name"}
    module = ast.parse(code)
    variable_names = {
        getattr(node, name_fields[type(node)])
        for node in ast.walk(module)
        if type(node) in name_fields and not isinstance(getattr(node, "ctx", None), ast.Load)
    }
    for statement in module.body:
        aliases = {}
        for node in ast.walk(statement):
            field = name_fields.get(type(node))
            if field and (name := getattr(node, field)) in variable_names:
                setattr(node, field, aliases.setdefault(name, f"variable_{len(aliases)}"))
        yield ast.unparse(statement)


def get_inline_tokens(page):
    return [child for token in parse_tokens(page) for child in token.children or ()]


def get_code_spans(page):
    return [token.content for token in get_inline_tokens(page) if token.type == "code_inline"]


def get_relative_links(page):
    targets = (
        token.attrs.get("href") or token.attrs.get("src") for token in get_inline_tokens(page)
    )
    return [target for target in targets if target and "://" not in target]


def get_anchors(page):
    """Return the anchors that GitHub derives from the headings of `page`."""
    token_pairs = pairwise(parse_tokens(page))
    titles = [title.content for token, title in token_pairs if token.type == "heading_open"]
    return [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles]


def parse_commands(page):
    """Yield the arguments of each call of `sf3d` in the shell blocks of `page`."""
    for line in "\n".join(get_code_blocks(page, "sh")).replace("\\\n", " ").splitlines():
        lexer = shlex.shlex(line, posix=True, punctuation_chars=True)
        lexer.whitespace_split = True
        arguments = None
        for token in [*lexer, ";"]:
            if arguments is None:
                arguments = [] if Path(token).name == "sf3d" else None
            elif set(token) <= set(lexer.punctuation_chars):
                yield arguments
                arguments = None
            else:
                arguments.append(token)
