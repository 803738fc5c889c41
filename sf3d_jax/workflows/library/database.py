"""A DuckDB connection without external access, which translates errors to `InputError`."""

import os
import re
import reprlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import duckdb
import pyarrow as pa

from sf3d_jax.core.storage import defer_sigint, translate_write_errors
from sf3d_jax.errors import InputError

SANDBOX_CONFIG: dict[str, Any] = {
    "enable_external_access": False,  # other files, and the network
    "autoinstall_known_extensions": False,
    "autoload_known_extensions": False,
    "allow_persistent_secrets": False,
    "python_enable_replacements": False,  # which would let SQL read Python's variables
    "temp_directory": "",  # otherwise SQL could still read this directory
    "lock_configuration": True,
}

DatabaseRow = dict[str, Any]


class Database:
    def __init__(self, path: Path, write: bool, create: bool) -> None:
        self.path, self.is_writable = path, write
        if "?" in str(path.absolute()):
            raise InputError(f"{path}: DuckDB cannot open a path that contains '?'")
        if not os.path.isfile(path) and (not (write and create) or os.path.exists(path)):
            raise InputError(f"{path}: no such library; `sf3d generate` creates one")
        if write:
            with translate_write_errors(path):
                path.parent.mkdir(parents=True, exist_ok=True)
        try:
            # Use an absolute path, since DuckDB parses a name such as `md:x` as a remote address.
            self._connection = duckdb.connect(path.absolute(), not write, SANDBOX_CONFIG)
        except duckdb.Error as error:
            raise InputError(f"{path}: {_describe_open_error(error)}") from None

    def close(self) -> None:
        self._connection.close()

    def execute(self, sql: str, **values: Any) -> None:
        """Execute `sql`, binding each `$name` placeholder to its entry in `values`."""
        with self._translate_errors():
            self._connection.execute(sql, values)

    def fetch_table(self, sql: str, **values: Any) -> pa.Table:
        with self._translate_errors():
            return self._connection.sql(sql, params=values or None).to_arrow_table()

    def fetch_rows(self, sql: str, **values: Any) -> list[DatabaseRow]:
        return self.fetch_table(sql, **values).to_pylist()

    def fetch_column(self, sql: str, **values: Any) -> list[Any]:
        return self.fetch_table(sql, **values).column(0).to_pylist()

    def run_user_query(self, sql: str, values: Mapping[str, Any], source: str) -> pa.Table:
        """Run `sql` if it is a single read-only query. Error messages start with `source`."""
        if re.search("[\ud800-\udfff]", sql):
            raise InputError(f"{source}: is not UTF-8 text")
        with self._translate_errors(source):
            statements = self._connection.extract_statements(sql)
            statement_types = [statement.type for statement in statements]
            if statement_types != [duckdb.StatementType.SELECT]:
                raise InputError(
                    f"{source}: must be a single read-only query: SELECT, FROM, WITH, "
                    f"DESCRIBE, SUMMARIZE, SHOW, or PIVOT with IN; got {reprlib.repr(sql)}"
                )
            table = self._connection.sql(sql, params=dict(values) or None).to_arrow_table()
        unique_names: list[str] = []
        for name in table.column_names:  # JSON and Parquet require unique column names
            while name in unique_names:
                name += "_"
            unique_names.append(name)
        return table.rename_columns(unique_names)

    @contextmanager
    def register_table(self, name: str, table: pa.Table) -> Iterator[None]:
        """Expose `table` to SQL as `name`. Enter this context before starting a transaction."""
        self._connection.register(name, table)
        try:
            yield
        finally:
            self._connection.unregister(name)

    @contextmanager
    def transaction(self) -> Iterator[None]:
        """Commit the block's changes atomically, or roll them back if it raises."""
        if not self.is_writable:
            raise InputError(f"{self.path}: is read-only; open it with write=True")
        with defer_sigint():
            self.execute("BEGIN")
            try:
                yield
            except BaseException:
                self.execute("ROLLBACK")
                raise
            self.execute("COMMIT")

    @contextmanager
    def _translate_errors(self, source: str = "") -> Iterator[None]:
        try:
            yield
        except duckdb.PermissionException:
            raise InputError(
                f"{source or self.path}: SQL access is restricted to the library; other files, "
                "URLs and extensions are disabled"
            ) from None
        except duckdb.Error as error:
            raise InputError(f"{source or self.path}: {_format_error(error)}") from None
        except RuntimeError as error:
            if isinstance(error.__cause__, KeyboardInterrupt):
                raise KeyboardInterrupt from None
            raise


def quote_identifier(name: str) -> str:
    """Quote `name` as an SQL identifier."""
    return '"' + name.replace('"', '""') + '"'


def _describe_open_error(error: duckdb.Error) -> str:
    if isinstance(error, duckdb.ConnectionException):
        return "is already open in this process; close it first, or use that Library"
    if re.search("Could not set lock|used by another process|already open", str(error)):
        pid_match = re.search(r"PID \d+", str(error))
        return (
            f"is in use by another process{f' ({pid_match[0]})' if pid_match else ''}. "
            "A library has one writer or any number of readers; "
            "wait for that process to exit, or pass a different --library"
        )
    if isinstance(error, duckdb.PermissionException) or "not a valid DuckDB" in str(error):
        return "is not a scenario library file"
    return f"cannot be opened: {_format_error(error)}"


def _format_error(error: duckdb.Error) -> str:
    """Return DuckDB's message without the appended copy of the statement."""
    reason = " ".join(str(error).partition("\n\nLINE ")[0].split())[:500]
    # DuckDB often suggests an irrelevant system table.
    return re.sub(r'Did you mean "(pg_|sqlite_|duckdb_).*', "SHOW TABLES lists the tables.", reason)
