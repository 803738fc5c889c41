"""Report tables and their CSV, Markdown and LaTeX output, with user-supplied names escaped."""

import csv
import io
import math
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from sf3d_jax.metrics.statistics import EstimatesByStatistic, IntervalEstimate, Statistic

# A `Statistic` must be resolved before display.
TableValue = str | float | Statistic | IntervalEstimate | None
MAX_LINES_PER_PAGE = 36  # a longer LaTeX table is split
_LATEX_SYMBOL_NAMES = {
    "\\": "backslash",
    "~": "asciitilde",
    "^": "asciicircum",
    "<": "less",
    ">": "greater",
    "|": "bar",
}
_LATEX_TEMPLATE = r"""\noindent\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%%
\begin{tabular}{%s}
\toprule
%s
\midrule
%s
\bottomrule
\end{tabular}}
"""
# The braces make LaTeX typeset + and - as signs, without operator spacing.
_MATH_TRANSLATION = str.maketrans({",": "{,}", " ": "~", "+": "{+}", "-": "{-}"})


@dataclass(frozen=True)
class ReportColumn:
    title: str
    description: str = ""
    format_spec: str | None = None  # numeric format; None for a text column
    show_intervals: bool = False  # CSV output always includes intervals

    def format_lines(self, value: TableValue) -> list[str]:
        """Format `value`, its [interval over worlds] and its (interval over seeds) as lines."""
        assert not isinstance(value, Statistic), "call ReportTable.resolve_statistics first"
        if not isinstance(value, IntervalEstimate):
            return [self.format_value(value)]
        lines = [self.format_value(value.value)]
        if self.show_intervals:
            lines.append(f"[{self.format_value(value.low)}, {self.format_value(value.high)}]")
        if self.show_intervals and value.seeds:
            lines.append(
                f"({self.format_value(value.seed_low)}, {self.format_value(value.seed_high)})"
            )
        return lines

    def format_value(self, value: str | float | None) -> str:
        if value is None or isinstance(value, str):
            return value or "-"
        return format(value, re.sub(r"^\+?", r"\g<0>z", self.format_spec or "g", count=1))


@dataclass(frozen=True)
class ReportTable:
    name: str  # file name stem
    title: str
    caption: str
    columns: Sequence[ReportColumn]
    rows: Sequence[Sequence[TableValue]]

    def iter_statistics(self) -> Iterator[Statistic]:
        return (value for row in self.rows for value in row if isinstance(value, Statistic))

    def resolve_statistics(self, estimates: EstimatesByStatistic) -> ReportTable:
        """Return this table with each statistic replaced by its entry in `estimates`."""
        rows = [
            [estimates[value] if isinstance(value, Statistic) else value for value in row]
            for row in self.rows
        ]
        return replace(self, rows=rows)

    def format_cells(self) -> list[list[list[str]]]:
        """Return the formatted lines, indexed `[row][column][line]`."""
        return [
            list(map(ReportColumn.format_lines, self.columns, row, strict=True))
            for row in self.rows
        ]


def to_csv(table: ReportTable) -> str:
    """Format `table` as CSV, with unrounded values and a column per interval bound."""
    columns: list[list[str | float | None]] = []
    for column, values in zip(table.columns, zip(*table.rows, strict=True), strict=True):
        point_values = (
            value.value if isinstance(value, IntervalEstimate) else value for value in values
        )
        columns.append([column.title, *point_values])
        for bound_name in ("low", "high", "seed_low", "seed_high"):
            bounds = [getattr(value, bound_name, None) for value in values]
            if any(bound is not None for bound in bounds):
                columns.append([f"{column.title} {bound_name.replace('_', ' ')}", *bounds])

    def sanitize_value(value: str | float | None) -> str | float | None:
        if isinstance(value, str):
            return f"'{value}" if value.lstrip().startswith(("=", "+", "-", "@")) else value
        return None if value is None or math.isnan(value) else value

    csv_buffer = io.StringIO()
    writer = csv.writer(csv_buffer, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
    writer.writerows(map(sanitize_value, row) for row in zip(*columns, strict=True))
    return csv_buffer.getvalue()


def to_markdown(table: ReportTable) -> str:
    def escape_text(text: str) -> str:
        return re.sub(r"[\\`*_{}\[\]<>|!~&$#@:]", r"\\\g<0>", text)

    def format_row(cells: Iterable[str]) -> str:
        return f"| {' | '.join(cells)} |\n"

    alignment_row = ("---:" if column.format_spec else "---" for column in table.columns)
    header, *body = _format_markup_rows(table, escape_text, " ".join)
    return f"{escape_text(table.caption)}\n\n" + "".join(
        map(format_row, (header, alignment_row, *body))
    )


def to_latex(table: ReportTable) -> str:
    """Format `table` as LaTeX, at most `linewidth` wide. Requires booktabs and graphicx."""

    def escape_text(text: str) -> str:
        def escape_character(match: re.Match[str]) -> str:
            symbol_name = _LATEX_SYMBOL_NAMES.get(match[0])
            return rf"\text{symbol_name}{{}}" if symbol_name else rf"\{match[0]}"

        # Without braces, LaTeX parses a leading [ or * as an argument of the line break.
        return "{" + re.sub(r"[\\~^<>|#$%&_{}]", escape_character, text).replace("--", "-{}-") + "}"

    def format_math(line: str) -> str:
        if line == "-":
            return "--"
        return "$" + line.replace("inf", r"\infty").translate(_MATH_TRANSLATION) + "$"

    def format_numbers(lines: list[str]) -> str:
        value, *intervals = map(format_math, lines)
        interval_text = "".join(rf"\\{{\scriptsize {interval}}}" for interval in intervals)
        if not interval_text:
            return value
        return rf"\begin{{tabular}}[t]{{@{{}}r@{{}}}}{value}{interval_text}\end{{tabular}}"

    header, *body = (
        " & ".join(row) + r" \\" for row in _format_markup_rows(table, escape_text, format_numbers)
    )
    max_line_count = max(len(lines) for row in table.format_cells() for lines in row)
    row_separator = "\n\\addlinespace[2pt]\n" if max_line_count > 1 else "\n"
    rows_per_page = MAX_LINES_PER_PAGE // max_line_count
    layout = "".join("r" if column.format_spec else "l" for column in table.columns)
    pages = (
        _LATEX_TEMPLATE
        % (layout, header, row_separator.join(body[start_index : start_index + rows_per_page]))
        for start_index in range(0, len(body), rows_per_page)
    )
    return f"% {table.caption}\n" + "\\par\\medskip\n".join(pages)


def _format_markup_rows(
    table: ReportTable,
    escape_text: Callable[[str], str],
    format_numbers: Callable[[list[str]], str],
) -> list[list[str]]:
    """Return the header row and the data rows of `table` as markup."""

    def format_cell(column: ReportColumn, lines: list[str]) -> str:
        return format_numbers(lines) if column.format_spec else escape_text(lines[0])

    header = [escape_text(column.title) for column in table.columns]
    return [
        header,
        *(list(map(format_cell, table.columns, row, strict=True)) for row in table.format_cells()),
    ]


TABLE_FORMATTERS = {"csv": to_csv, "md": to_markdown, "tex": to_latex}
