"""The key-value store of JAX's coordination service, with timeouts and Python exceptions."""

import posixpath
import threading
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path
from typing import Any

from sf3d_jax.cluster.jax_internals import connect_client
from sf3d_jax.cluster.network import Endpoint
from sf3d_jax.errors import ClusterError

RPC_TIMEOUT = 60.0  # s
RESUME_HINT = "rerun the command to resume, with any number of processes"


def create_lost_process_error(process_index: int) -> ClusterError:
    return ClusterError(f"process {process_index} was killed or is unreachable; {RESUME_HINT}")


class KeyValueStore:
    """A thread-safe client. Keys are paths, relative to `prefix` unless they start with a slash.

    After `close` or a failed call, every method raises `ClusterError`.
    """

    def __init__(self, endpoint: Endpoint, credentials_file: Path) -> None:
        self.prefix = ""
        try:
            self._client = _call_with_timeout(connect_client, endpoint, credentials_file)
        except TimeoutError:
            raise create_lost_process_error(0) from None

    def get(self, key: str) -> bytes | None:
        return self._call("key_value_try_get_bytes", key, defaults={"NOT_FOUND": None})

    def list_directory(self, directory: str) -> dict[str, bytes]:
        entries = self._call("key_value_dir_get_bytes", directory)
        return {key.rpartition("/")[2]: value for key, value in entries}

    def put(self, key: str, value: bytes) -> None:
        self._call("key_value_set_bytes", key, value, True)

    def put_if_absent(self, key: str, value: bytes) -> bool:
        """Return whether `value` was stored."""
        defaults = {"ALREADY_EXISTS": False}
        return self._call("key_value_set_bytes", key, value, False, defaults=defaults) is None

    def delete(self, key: str) -> None:
        """Delete `key` and all keys below it."""
        self._call("key_value_delete", key)

    def close(self) -> None:
        self._client = None

    def _call(
        self, method: str, key: str, *arguments: Any, defaults: dict[str, Any] | None = None
    ) -> Any:
        """Call `method` on `key`. `defaults` maps non-error gRPC status codes to results."""
        path = posixpath.join(self.prefix, key)
        if (client := self._client) is not None:
            try:
                return _call_with_timeout(getattr(client, method), path, *arguments)
            except (RuntimeError, TimeoutError) as error:
                status_code = str(error).partition(":")[0]
                if defaults and status_code in defaults:
                    return defaults[status_code]
                self.close()
        raise create_lost_process_error(0)


def _call_with_timeout(function: Callable[..., Any], *arguments: Any) -> Any:
    """Call `function` on a daemon thread, since jaxlib calls have no deadline and block Ctrl-C."""
    future: Future[Any] = Future()

    def run_function() -> None:
        try:
            future.set_result(function(*arguments))
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run_function, daemon=True).start()
    return future.result(RPC_TIMEOUT)
