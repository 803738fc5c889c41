"""The private JAX names that `cluster` uses. Each is imported only when it is called.

`jax.distributed.initialize` must precede all other use of JAX, works once per process, and aborts
the process when a peer is missing or lost. Messages therefore use its coordination service
directly, as a key-value store behind mutual TLS, with JAX's own failure handling disabled.
"""

import atexit
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from sf3d_jax.cluster.credentials import get_mtls_options
from sf3d_jax.cluster.network import Endpoint, bypass_proxy

STDOUT_DESCRIPTOR = 1
STDERR_DESCRIPTOR = 2
UNLIMITED_TIMEOUT = 10**9  # s


def start_service(endpoint: Endpoint, credentials_file: Path) -> None:
    """Run a coordination service at `endpoint` until this process exits.

    All clients register as its single recoverable task, so none waits at its startup barrier.
    """
    from jax._src.lib import _jax

    with suppress_output(STDERR_DESCRIPTOR):  # a warning that recoverable tasks are experimental
        service = _jax.get_distributed_runtime_service(
            str(endpoint),
            num_nodes=1,
            heartbeat_timeout=UNLIMITED_TIMEOUT,
            recoverable=True,
            **get_mtls_options(credentials_file),
        )
    atexit.register(service.shutdown)


def connect_client(endpoint: Endpoint, credentials_file: Path) -> Any:
    """Return a client of the service at `endpoint`. Block until the service responds.

    Only its non-blocking key-value methods work. They raise if the service is unreachable, but
    abort the process if another service has replaced it, so a client must not outlive an error.
    """
    from jax._src.lib import _jax

    bypass_proxy(endpoint)
    client = _jax.get_distributed_runtime_client(
        str(endpoint),
        node_id=0,
        init_timeout=UNLIMITED_TIMEOUT,
        shutdown_on_destruction=False,
        **get_mtls_options(credentials_file),
    )
    client.connect()
    # With shutdown_on_destruction=False this sends nothing and keeps the channel. It stops the
    # heartbeat thread and the error polling, which abort the process when the service is lost.
    client.shutdown()
    return client


def is_backend_initialized() -> bool:
    from jax._src import xla_bridge

    return xla_bridge.backends_are_initialized()


def bind_cpu_collectives(address: str) -> None:
    """Make Gloo listen at `address`, instead of the address of this machine's host name."""
    from jax._src import distributed, xla_bridge
    from jax._src.lib import _jax
    from jax.extend.backend import register_backend_factory

    client = distributed.global_state.client
    assert client is not None, "jax.distributed.initialize must be called first"
    collectives = _jax.make_gloo_tcp_collectives(client, hostname=address)
    create_client = partial(xla_bridge.make_cpu_client, collectives)
    register_backend_factory("cpu", create_client, fail_quietly=False)


@contextmanager
def suppress_output(descriptor: int) -> Iterator[None]:
    """Discard what jaxlib's native code writes to the file `descriptor`."""
    sys.stdout.flush()
    sys.stderr.flush()
    with open(os.dup(descriptor), "wb") as original_file, open(os.devnull, "wb") as null_device:
        os.dup2(null_device.fileno(), descriptor)
        try:
            yield
        finally:
            os.dup2(original_file.fileno(), descriptor)
