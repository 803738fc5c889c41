"""Parsing of CSV and Parquet logs into columns in SI units, with notes on skipped data."""

import csv
import io
import re
import reprlib
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from sf3d_jax.errors import InputError
from sf3d_jax.workflows.identify.columns import (
    LABEL_COLUMNS,
    LogColumn,
    is_unit,
    normalize_unit,
    parse_column_header,
)
from sf3d_jax.workflows.identify.segments import COMMAND_COLUMNS

MAX_BYTES, MAX_ROWS = 100 << 20, 1_000_000
MAX_PREAMBLE_LINES = 100  # number of lines searched for the header
MISSING_VALUE_TOKENS = {"", "nan", "na", "n/a", "#n/a", "null", "none", "-"}
NUMBER_PATTERN = re.compile(r"[+-]?(\d+[.,]?\d*|[.,]\d+)(e[+-]?\d+)?", re.ASCII)
THOUSANDS_PATTERN = re.compile(r"[+-]?[1-9]\d{0,2},\d{3}")  # ambiguous: decimal or thousands


@dataclass
class LogTable:
    source: str
    row_label: str  # "line" or "row", for error messages
    row_numbers: Sequence[int]  # [row], 1-based position in the file
    columns: dict[str, np.ndarray] = field(default_factory=dict)  # floats (NaN if missing) or text
    notes: list[str] = field(default_factory=list)
    # First occurrence of each separator: ".", ",", "?" (ambiguous comma) or "" (none).
    decimal_separators: dict[str, str] = field(default_factory=dict)

    def raise_row_error(self, row: Any, message: str) -> NoReturn:
        raise InputError(f"{self.source}: {self.row_label} {self.row_numbers[row]}: {message}")

    def add_column(self, header: str, cells: Any, unit: str = "") -> None:
        """Parse `cells` and store them in SI units, or add a note if `header` is unknown."""
        if (column := parse_column_header(header)) is None:
            if header.strip() or any(cells):
                self.notes.append(f"ignored the column {reprlib.repr(header)}")
        elif column.name in self.columns:
            raise InputError(f"{self.source}: duplicate column {column.name}; remove one")
        elif column.name in LABEL_COLUMNS:
            self.columns[column.name] = np.array([_normalize_label(cell) for cell in cells])
        else:
            if unit and column.unit not in ("", unit):
                raise InputError(
                    f"{self.source}: {column.header!r} conflicts with the unit {unit!r}"
                )
            column = column._replace(unit=unit or column.unit)
            factor = column.get_si_factor(self.source)
            if not isinstance(cells, np.ndarray):
                cells = np.array(
                    [self._parse_number(row, cell, column) for row, cell in enumerate(cells)]
                )
            if (is_too_large := np.abs(cells * factor) > 1e12).any():
                self.raise_row_error(
                    is_too_large.argmax(),
                    f"{column.header} is {cells[is_too_large][0]:g}; the maximum magnitude is 1e12",
                )
            self.columns[column.name] = cells * factor

    def _parse_number(self, row: int, cell: str, column: LogColumn) -> float:
        text = cell.strip().lower().replace("\N{MINUS SIGN}", "-")
        if text in MISSING_VALUE_TOKENS:
            return np.nan
        is_percent = text.endswith("%") and column.name in COMMAND_COLUMNS
        text = text[:-1].strip() if is_percent else text
        if not NUMBER_PATTERN.fullmatch(text):
            self.raise_row_error(
                row,
                f"{column.header} is {reprlib.repr(cell)}; expected a number "
                "without a unit, date or thousands separator",
            )
        separator = "." if "." in text else "" if "," not in text else ","
        separator = "?" if separator == "," and THOUSANDS_PATTERN.fullmatch(text) else separator
        if separator not in self.decimal_separators:
            self.decimal_separators[separator] = (
                f"{text!r} in {self.row_label} {self.row_numbers[row]}"
            )
        value = float(text.replace(",", "."))
        return value * 0.01 / column.get_si_factor(self.source) if is_percent else value

    def check_decimal_separators(self) -> None:
        """Raise `InputError` if a comma or point could be a thousands separator."""
        separators = self.decimal_separators
        comma = separators.get(",") or separators.get("?")
        if comma and ("." in separators or "," not in separators):
            conflict = f" and {separators['.']}" if "." in separators else ""
            raise InputError(
                f"{self.source}: ambiguous decimal separator in {comma}{conflict}; "
                "use a single decimal separator and no thousands separator"
            )


def _normalize_label(cell: str) -> str:
    """Normalize the Unicode form and whitespace of `cell`."""
    return " ".join(unicodedata.normalize("NFKC", cell).split())[:200]


def read_log_table(path: Path) -> LogTable:
    try:
        if not path.is_file():
            raise InputError(f"{path}: is not a file; pass a CSV or Parquet log")
        if path.stat().st_size > MAX_BYTES:
            raise InputError(
                f"{path}: exceeds the size limit of {MAX_BYTES >> 20} MiB; split the log"
            )
        table = (
            _read_parquet(path) if path.suffix.lower() in (".parquet", ".pq") else _read_csv(path)
        )
    except UnicodeDecodeError:
        raise InputError(f"{path}: is not UTF-8 text; save it as CSV UTF-8") from None
    except (OSError, pa.ArrowException, csv.Error) as error:
        cause = getattr(error, "strerror", None) or str(error).splitlines()[0]
        raise InputError(f"{path}: cannot be read: {cause}") from None
    table.check_decimal_separators()
    return table


def _check_row_count(path: Path, row_count: int) -> None:
    if not 2 <= row_count <= MAX_ROWS:
        count_text = row_count if row_count < 2 else "more"
        raise InputError(
            f"{path}: a log must have from 2 to {MAX_ROWS:,} rows of data, got {count_text}"
        )


def _read_parquet(path: Path) -> LogTable:
    file = pq.ParquetFile(path)
    _check_row_count(path, file.metadata.num_rows)
    table = LogTable(str(path), "row", range(1, file.metadata.num_rows + 1))
    content = file.read()
    for header, cells in zip(content.column_names, content.columns, strict=True):
        column = parse_column_header(header)
        data_type = cells.type
        if column is None:
            table.add_column(header, ())
        elif pa.types.is_timestamp(data_type) or pa.types.is_duration(data_type):
            timestamps = cells.to_numpy()
            table.add_column(header, (timestamps - timestamps[0]) / np.timedelta64(1, "s"), "s")
        elif column.name not in LABEL_COLUMNS and (
            pa.types.is_floating(data_type) or pa.types.is_integer(data_type)
        ):
            table.add_column(header, cells.to_numpy().astype(float))
        else:
            table.add_column(header, [cell or "" for cell in cells.cast(pa.string()).to_pylist()])
    return table


def _read_csv(path: Path) -> LogTable:
    text = io.StringIO(path.read_text("utf-8-sig"))
    header_index, delimiter = _find_header(path, list(islice(text, MAX_PREAMBLE_LINES)))
    text.seek(0)
    preamble_lines = [line for line in islice(text, header_index) if line.strip(",;\t| \n")]
    reader = csv.reader(text, delimiter=delimiter, skipinitialspace=True)
    headers = next(reader)
    rows, line_numbers = [], []
    for row in reader:
        if any(cell.strip() for cell in row):
            rows.append(row + [""] * (len(headers) - len(row)))
            line_numbers.append(header_index + reader.line_num)
        if len(rows) > MAX_ROWS + 1:
            break
    units = [""] * len(headers)
    if rows and _is_unit_row(rows[0]):
        units = [normalize_unit(cell) for cell in rows[0]]
        rows, line_numbers = rows[1:], line_numbers[1:]
    _check_row_count(path, len(rows))

    table = LogTable(str(path), "line", line_numbers)
    if preamble_lines:
        table.notes.append(f"skipped {len(preamble_lines)} line(s) above the header")
    for index, row in enumerate(rows):
        if any(cell.strip() for cell in row[len(headers) :]):
            hint = "; with decimal commas, separate cells by semicolons" if delimiter == "," else ""
            table.raise_row_error(index, f"has {len(row)} cells but {len(headers)} headers{hint}")
    for header, unit, *cells in zip(headers, units, *rows, strict=False):
        table.add_column(header, cells, unit)
    return table


def _is_unit_row(row: list[str]) -> bool:
    return any(map(is_unit, row)) and not any(
        NUMBER_PATTERN.fullmatch(cell.strip()) for cell in row
    )


def _find_header(path: Path, lines: list[str]) -> tuple[int, str]:
    """Return the line index and delimiter that maximize the number of known headers."""

    def count_known_headers(candidate: tuple[int, str]) -> int:
        headers = next(
            csv.reader([lines[candidate[0]]], delimiter=candidate[1], skipinitialspace=True)
        )
        return len({column.name for header in headers if (column := parse_column_header(header))})

    candidates = [(index, delimiter) for index in range(len(lines)) for delimiter in ",;\t|"]
    if (
        not candidates
        or count_known_headers(best_candidate := max(candidates, key=count_known_headers)) < 2
    ):
        raise InputError(
            f"{path}: no header in the first {MAX_PREAMBLE_LINES} lines; expected columns time, "
            "throttle, brake, steering and measurements, delimited by commas, semicolons or tabs"
        )
    return best_candidate
