"""Multi-process jobs on the loopback interface, with one thread simulating each process."""

import socket
from concurrent.futures import ThreadPoolExecutor

from sf3d_jax.cluster import together
from sf3d_jax.cluster.environment import ProcessConfig

LOOPBACK = "127.0.0.1"


def find_free_port():
    with socket.create_server((LOOPBACK, 0)) as server:
        return server.getsockname()[1]


def create_configs(process_count, tmp_path):
    port = find_free_port()
    return [
        ProcessConfig(index, process_count, LOOPBACK, port, credentials_directory=tmp_path / "keys")
        for index in range(process_count)
    ]


def run_block(config, function):
    with together(config):
        return function()


def run_blocks(configs, *functions):
    """Run each of `functions` in a separate `together` block; return its result or exception."""
    with ThreadPoolExecutor(len(functions)) as executor:
        pairs = zip(configs, functions, strict=True)
        futures = [executor.submit(run_block, *pair) for pair in pairs]
    return [future.exception() or future.result() for future in futures]
