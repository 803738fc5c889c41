"""Export of Arrow tables as JSON, CSV or Parquet."""

import datetime
import decimal
import io
import json
import math
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet

from sf3d_jax.core.config.base import expand_path
from sf3d_jax.core.storage import write_new_file
from sf3d_jax.errors import InputError


def to_json_value(value: Any) -> Any:
    """Convert `value` to JSON-compatible data. Non-finite numbers become None."""
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, dict):
        return {key: to_json_value(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [to_json_value(item) for item in value]
    if isinstance(value, decimal.Decimal):  # such as a sum of integers
        return int(value) if value == value.to_integral() else float(value)
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    return value if value is None or isinstance(value, str | int) else str(value)


def to_json_rows(table: pa.Table) -> list[dict[str, Any]]:
    return to_json_value(table.to_pylist())


def _write_csv(table: pa.Table, file: IO[bytes]) -> None:
    """Write CSV with nested values as JSON, prefixing formula-like text with an apostrophe."""

    def escape_column(column: pa.ChunkedArray) -> pa.ChunkedArray:
        if pa.types.is_dictionary(column.type):
            column = column.cast(column.type.value_type)
        if pa.types.is_nested(column.type) or column.type == pa.month_day_nano_interval():
            cells = to_json_value(column.to_pylist())
            json_strings = [
                cell if cell is None else json.dumps(cell, ensure_ascii=False) for cell in cells
            ]
            return pa.array(json_strings, pa.string())
        if pa.types.is_binary(column.type):
            column = pa.array(to_json_value(column.to_pylist()), pa.string())
        if pa.types.is_string(column.type):
            return pc.replace_substring_regex(column, r"^(\s*[=+\-@])", r"'\1", max_replacements=1)
        return column

    column_names = escape_column(pa.array(table.column_names)).to_pylist()
    columns = [escape_column(column) for column in table.columns]
    pyarrow.csv.write_csv(pa.table(columns, column_names), file)


WRITERS_BY_SUFFIX: dict[str, Callable[[pa.Table, IO[bytes]], Any]] = {
    ".csv": _write_csv,
    ".parquet": pyarrow.parquet.write_table,
    ".json": lambda table, file: file.write(json.dumps(to_json_rows(table)).encode()),
}


def save_rows(table: pa.Table, out: str | Path) -> Path:
    """Write `table` to the new file `out`, whose suffix selects the format; return its path."""
    path = expand_path(out)
    content = io.BytesIO()
    if path.suffix.lower() not in WRITERS_BY_SUFFIX:
        raise InputError(f"out: must end in {', '.join(WRITERS_BY_SUFFIX)}, got {path.name!r}")
    try:
        WRITERS_BY_SUFFIX[path.suffix.lower()](table, content)
    except pa.ArrowException as error:
        raise InputError(
            f"{path}: unsupported column type ({error}); cast the column to text"
        ) from None
    write_new_file(path, content.getvalue())
    return path
