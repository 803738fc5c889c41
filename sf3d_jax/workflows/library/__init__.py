"""The scenario library: one DuckDB file of scenarios, their results, and suites of them."""

from sf3d_jax.workflows.library.library import DEFAULT_LIBRARY_PATH, Library
from sf3d_jax.workflows.library.table_export import save_rows

__all__ = ["DEFAULT_LIBRARY_PATH", "Library", "save_rows"]
