"""Exception types for invalid input, missing dependencies and failed jobs."""

from collections.abc import Iterator
from contextlib import contextmanager


class InputError(ValueError):
    """A setting, file or directory is invalid. The message names it and the allowed values."""


class MissingExtraError(InputError, ImportError):
    """An optional package is not installed. The message contains the install command."""


class DivergenceError(RuntimeError):
    """Training diverged to non-finite values. The last valid checkpoint is preserved."""


class ClusterError(RuntimeError):
    """Another process of the job exited or never connected. Stored results are preserved."""


def format_install_command(extra: str) -> str:
    return f'pip install "sf3d-jax[{extra}]"'


@contextmanager
def require_extra(extra: str, feature: object) -> Iterator[None]:
    """Convert a failed import into a `MissingExtraError` that names `feature` and `extra`."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise MissingExtraError(
            f"{feature}: needs the package {error.name}; run: {format_install_command(extra)}"
        ) from None
