"""`jax.distributed` over the processes of a job, for programs with collectives."""

import os

import jax

from sf3d_jax.cluster import jax_internals, network
from sf3d_jax.cluster.credentials import get_mtls_options
from sf3d_jax.cluster.process_group import MessageKind, ProcessGroup, current_group
from sf3d_jax.errors import InputError

# JAX aborts the process on this timeout. The process group detects a lost peer much earlier.
JAX_HEARTBEAT_TIMEOUT = 3600  # s


def initialize_distributed() -> bool:
    """Within `together`, make `jax.devices()` span all processes. Return whether it does."""
    if (group := current_group.get()) is None:
        return False
    if jax_internals.is_backend_initialized():
        raise InputError("multi-process training must start before the JAX backend is initialized")
    source_address = network.find_source_address(group.session.endpoint)
    if "NCCL_SOCKET_IFNAME" not in os.environ:
        # "=" selects this interface only, instead of all whose names start with it.
        os.environ["NCCL_SOCKET_IFNAME"] = f"={network.find_interface(source_address)}"
    jax.config.update("jax_enable_preemption_service", False)  # it would intercept SIGTERM
    jax.config.update("jax_check_proxy_envs", False)  # the coordinator bypasses the proxy already
    if not group.config.is_coordinator and jax.config.values["jax_logging_level"] == "NOTSET":
        # JAX's warnings about a lost process 0 would obscure the process group's one-line error.
        jax.config.update("jax_logging_level", "ERROR")
    endpoint = _negotiate_endpoint(group)
    group.enable_collectives(jax.distributed.shutdown)
    jax.distributed.initialize(
        str(endpoint),
        group.config.process_count,
        group.config.process_index,
        cluster_detection_method="deactivate",
        coordinator_bind_address=str(endpoint),
        heartbeat_timeout_seconds=JAX_HEARTBEAT_TIMEOUT,
        **get_mtls_options(group.session.credentials_file),
    )
    jax_internals.bind_cpu_collectives(source_address)
    jax.devices()  # exchanges the topology now, while all processes are at this point
    return True


def _negotiate_endpoint(group: ProcessGroup) -> network.Endpoint:
    """Wait for all processes, and return a free port at the coordinator's address."""
    address = group.session.endpoint.address
    if not group.config.is_coordinator:
        group.send(0, MessageKind.COLLECTIVES)
        _, port = group.receive(0, MessageKind.COLLECTIVES)
        return network.Endpoint(address, port)
    for worker in group.peers:
        group.receive(worker, MessageKind.COLLECTIVES)
    endpoint = network.find_free_endpoint(network.Endpoint(address, 0))
    for worker in group.peers:
        group.send(worker, MessageKind.COLLECTIVES, endpoint.port)
    return endpoint
