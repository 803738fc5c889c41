import csv
import io
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from sf3d_jax.metrics.statistics import IntervalEstimate
from sf3d_jax.workflows.report.tables import (
    ReportColumn,
    ReportTable,
    to_csv,
    to_latex,
    to_markdown,
)

FAMILY_ESTIMATE = IntervalEstimate(-0.25, -0.3, -1e-9, (-0.1, -0.4), -2.0, 1.5)
NAMES = st.text("ab1 <>=+-@\\`*_{}[]()|!~&$#:/.%^\"',;", min_size=1).map(str.strip).filter(bool)


def build_table(name, value=FAMILY_ESTIMATE):
    columns = [ReportColumn(name), ReportColumn("Change", "", "+.2f", True)]
    return ReportTable("t", "", "c", columns, [[name, value]])


def test_each_format_has_the_value_and_both_intervals():
    assert to_markdown(build_table("a")).endswith("| a | -0.25 [-0.30, +0.00] (-2.00, +1.50) |\n")
    assert to_csv(build_table("a")).splitlines() == [
        '"a","Change","Change low","Change high","Change seed low","Change seed high"',
        '"a",-0.25,-0.3,-1e-09,-2.0,1.5',
    ]
    assert re.findall(r"\$(.*?)\$", to_latex(build_table("a"))) == [
        "{-}0.25",
        "[{-}0.30{,}~{+}0.00]",
        "({-}2.00{,}~{+}1.50)",
    ]
    assert "{a} & -- " in to_latex(build_table("a", None))


@given(NAMES)
def test_markdown_escapes_names_so_that_they_parse_as_text(name):
    tokens = MarkdownIt().enable(["table", "strikethrough"]).parse(to_markdown(build_table(name)))
    cells = [token.children for token in tokens if token.type == "inline"][1:]
    assert len(cells) == 4
    for cell in cells[::2]:
        assert [(token.type, token.content) for token in cell] == [("text", name)]


@given(NAMES)
def test_csv_escapes_names_that_start_like_a_spreadsheet_formula(name):
    for row in csv.reader(io.StringIO(to_csv(build_table(name)))):
        assert row[0] == ("'" if name[0] in "=+-@" else "") + name


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("<b>=1+1", r"{\textless{}b\textgreater{}=1+1}"),
        (r"\input{x}%", r"{\textbackslash{}input\{x\}\%}"),
        ("[a_b]&$#^~", r"{[a\_b]\&\$\#\textasciicircum{}\textasciitilde{}}"),
    ],
)
def test_latex_escapes_special_characters_in_names(name, expected):
    assert to_latex(build_table(name)).count(expected + " & ") == 2
