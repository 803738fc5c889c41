"""Startup: process 0 announces a session on its coordination service, and the workers register."""

import ipaddress
import json
import ssl
import time
import uuid
from contextlib import suppress
from functools import cache
from pathlib import Path

from sf3d_jax.cluster import network
from sf3d_jax.cluster.credentials import ensure_credentials
from sf3d_jax.cluster.environment import (
    COORDINATOR_VARIABLE,
    CREDENTIALS_VARIABLE,
    PROCESS_COUNT_VARIABLE,
    PROCESS_INDEX_VARIABLE,
    STARTUP_TIMEOUT_VARIABLE,
    ProcessConfig,
)
from sf3d_jax.cluster.jax_internals import start_service
from sf3d_jax.cluster.key_value_store import KeyValueStore
from sf3d_jax.cluster.session import CoordinatorSession, Session, WorkerSession, convert_to_failure
from sf3d_jax.errors import ClusterError, InputError

ANNOUNCEMENT_KEY = "/announcement"  # exists only while process 0 waits for workers
RETRY_INTERVAL = 0.05  # s
TIMEOUT_HINT = (
    f"start that process, increase {STARTUP_TIMEOUT_VARIABLE}, "
    f"or set {PROCESS_COUNT_VARIABLE}=1 for a single-process job"
)


def open_session(config: ProcessConfig) -> Session:
    """Join the job, and wait until all processes have joined."""
    credentials_file = ensure_credentials(config.credentials_directory)
    if config.is_coordinator:
        return _host_session(config, credentials_file)
    return _join_session(config, credentials_file)


@cache
def _ensure_service(host: str, port: int, credentials_file: Path) -> network.Endpoint:
    """Start the service once per process: a restart would abort workers that connect early."""
    try:
        endpoint = network.find_free_endpoint(network.resolve_endpoint(host, port))
    except OSError as error:
        raise InputError(
            f"process 0 cannot listen at {host}:{port} ({error.strerror}); set "
            f"{COORDINATOR_VARIABLE} to an address of its machine and a free port"
        ) from None
    start_service(endpoint, credentials_file)
    return endpoint


def _host_session(config: ProcessConfig, credentials_file: Path) -> Session:
    endpoint = _ensure_service(config.coordinator_host, config.coordinator_port, credentials_file)
    store = KeyValueStore(endpoint, credentials_file)
    store.prefix = f"sessions/{uuid.uuid4()}"
    session = CoordinatorSession(config, endpoint, credentials_file, store)
    announcement = {"prefix": store.prefix, "process_count": config.process_count}
    try:
        store.put(ANNOUNCEMENT_KEY, json.dumps(announcement).encode())
        try:
            _wait_for_workers(session)
        finally:
            store.delete(ANNOUNCEMENT_KEY)
    except BaseException as error:
        session.publish_failure(convert_to_failure(error, config.process_index))
        session.close()
        raise
    return session


def _wait_for_workers(session: CoordinatorSession) -> None:
    config = session.config
    deadline = time.monotonic() + config.startup_timeout
    while missing_indices := set(range(1, config.process_count)) - session.read_heartbeats().keys():
        is_withdrawn = session.store.get(ANNOUNCEMENT_KEY) is None  # by a misconfigured worker
        if is_withdrawn or time.monotonic() > deadline:
            raise session.read_failure() or ClusterError(
                f"process {min(missing_indices)} of {config.process_count} did not join at "
                f"{session.endpoint} within {config.startup_timeout} s; {TIMEOUT_HINT}"
                f"{_explain_loopback_address(config, session.endpoint)}"
            )
        time.sleep(RETRY_INTERVAL)


def _explain_loopback_address(config: ProcessConfig, endpoint: network.Endpoint) -> str:
    """Return a hint if the coordinator's host name resolves to loopback, as /etc/hosts may do."""
    is_host_name = config.coordinator_host != endpoint.address
    if not (is_host_name and ipaddress.ip_address(endpoint.address).is_loopback):
        return ""
    return (
        f". Other machines cannot reach {config.coordinator_host}, which resolves to a loopback "
        f"address here; set {COORDINATOR_VARIABLE} to an IP address"
    )


def _join_session(config: ProcessConfig, credentials_file: Path) -> Session:
    endpoint, store, payload = _wait_for_announcement(config, credentials_file)
    announcement = json.loads(payload)
    store.prefix = announcement["prefix"]
    session = WorkerSession(config, endpoint, credentials_file, store)
    if config.process_count == announcement["process_count"] and session.register_worker():
        # Otherwise a block that ends early would be followed by one that joins this session again.
        while store.get(ANNOUNCEMENT_KEY) == payload:
            time.sleep(RETRY_INTERVAL)
        return session
    error = InputError(
        f"a worker joined as process {config.process_index} of {config.process_count}; each "
        f"process requires {PROCESS_COUNT_VARIABLE}={announcement['process_count']} and a unique "
        f"{PROCESS_INDEX_VARIABLE}"
    )
    session.publish_failure(error)
    with suppress(ClusterError):
        store.delete(ANNOUNCEMENT_KEY)
    store.close()
    raise error


def _wait_for_announcement(
    config: ProcessConfig, credentials_file: Path
) -> tuple[network.Endpoint, KeyValueStore, bytes]:
    host, port = config.coordinator_host, config.coordinator_port
    deadline = time.monotonic() + config.startup_timeout
    while True:
        try:
            endpoint = network.resolve_endpoint(host, port)
            network.verify_coordinator(endpoint, credentials_file, config.startup_timeout)
            store = KeyValueStore(endpoint, credentials_file)
            while (payload := store.get(ANNOUNCEMENT_KEY)) is None and time.monotonic() < deadline:
                time.sleep(RETRY_INTERVAL)
            if payload is not None:
                return endpoint, store, payload
            store.close()
            reason = "its job is full or has ended"
        except ssl.SSLCertVerificationError:
            raise InputError(
                f"process {config.process_index} cannot join {host}:{port}: the credentials in "
                f"{credentials_file.parent} do not match those of process 0; copy that directory "
                f"from the machine of process 0, or set {CREDENTIALS_VARIABLE} to a copy of it"
            ) from None
        except OSError as error:
            if type(error) is ssl.SSLError:  # a protocol error; its subclasses are disconnects
                raise ClusterError(
                    f"the server at {host}:{port} is not an sf3d coordinator ({error.reason}); "
                    f"set {COORDINATOR_VARIABLE} to a free port"
                ) from None
            reason = error.strerror or str(error)
        except ClusterError:  # the process 0 of an earlier command has exited
            reason = "it has exited"
        if time.monotonic() >= deadline:
            raise ClusterError(
                f"process 0 did not respond at {host}:{port} within {config.startup_timeout} s "
                f"({reason}); {TIMEOUT_HINT}. If another program uses the port, set "
                f"{COORDINATOR_VARIABLE} to a free port"
            )
        time.sleep(RETRY_INTERVAL)
