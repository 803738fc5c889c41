"""The process group and the worker pool, with threads in place of processes."""

import socket
import ssl
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import jax
import numpy as np
import psutil
import pyarrow as pa
import pytest

import sf3d_jax as sf3d
from helpers.process_groups import LOOPBACK, create_configs, run_block, run_blocks
from sf3d_jax.cluster import session
from sf3d_jax.cluster.credentials import ensure_credentials
from sf3d_jax.cluster.network import resolve_endpoint
from sf3d_jax.cluster.process_group import MessageKind, ProcessGroup, current_group
from sf3d_jax.cluster.transport import CHUNK_BYTES, MESSAGES_DIRECTORY
from sf3d_jax.cluster.worker_pool import WorkerPool
from sf3d_jax.errors import ClusterError, InputError
from sf3d_jax.workflows.adversary.run import find_avoidable
from sf3d_jax.workflows.generate import run as generate_run
from sf3d_jax.workflows.sweep.sweep_runner import Sweep


def compute_squares(capacity=2, item_count=11, before_call=lambda: None):
    def square_numbers(numbers):
        before_call()
        return {"squares": numbers**2, "capacity": capacity}

    pool = WorkerPool(square_numbers, capacity=capacity)
    pool.join_job(lambda: {"item_count": item_count})
    return [
        result
        for slices in pool.split_rounds(0, item_count)
        for result in pool.run_each(
            square_numbers, [[np.arange(item_count)[batch]] for batch in slices]
        )
    ]


def assert_squares(results):
    assert [number for result in results for number in result["squares"]] == [
        number * number for number in range(11)
    ]


def raise_error(error):
    raise error


def test_batches_match_process_capacities_and_only_process_0_returns(tmp_path):
    jobs = (partial(compute_squares, capacity) for capacity in (2, 4, 1))
    results, *worker_results = run_blocks(create_configs(3, tmp_path), *jobs)
    assert worker_results == [None, None]
    assert [result["capacity"] for result in results] == [2, 4, 1, 2, 4]
    assert [len(result["squares"]) for result in results] == [2, 4, 1, 2, 2]
    assert_squares(results)


def test_large_messages_round_trip_from_another_thread_and_are_deleted(tmp_path):
    values = np.random.default_rng(0).random(2 * CHUNK_BYTES // 8 + 1)

    def build_table(column):
        return pa.table({"value": column})

    def run_job():
        pool = WorkerPool(build_table)
        pool.join_job(dict)
        with ThreadPoolExecutor(1) as executor:
            tables = executor.submit(pool.run_each, build_table, [[values[:1]], [values]]).result()
        return tables[1], current_group.get().session.store.list_directory(MESSAGES_DIRECTORY)

    (table, stored_messages), _ = run_blocks(create_configs(2, tmp_path), run_job, run_job)
    assert table.equals(build_table(values))
    assert stored_messages == {}


def test_consecutive_blocks_use_one_port_even_after_a_failure(tmp_path):
    def run_script(config):
        with pytest.raises(InputError, match="differ"):
            run_block(config, partial(compute_squares, item_count=config.process_index))
        return [run_block(config, compute_squares) for _ in range(2)]

    with ThreadPoolExecutor(2) as executor:
        results, worker_results = executor.map(run_script, create_configs(2, tmp_path))
    assert worker_results == [None, None]
    assert_squares(results[0])
    assert_squares(results[1])


@pytest.mark.parametrize(
    ("faulty_job", "error_type", "message"),
    [
        (
            partial(compute_squares, item_count=12),
            InputError,
            "0 and 2 differ (item_count is 11 and 12)",
        ),
        (partial(sf3d.evaluate, "missing.yaml"), InputError, "missing.yaml"),
        (
            partial(compute_squares, before_call=partial(raise_error, ClusterError("no memory"))),
            ClusterError,
            "no memory",
        ),
        (lambda: None, InputError, "different commands"),
    ],
)
def test_an_error_in_one_process_is_raised_in_all(faulty_job, error_type, message, tmp_path):
    configs = create_configs(3, tmp_path)
    for error in run_blocks(configs, compute_squares, compute_squares, faulty_job):
        assert isinstance(error, error_type) and message in str(error)


def test_startup_timeout_error_names_the_missing_process(tmp_path):
    coordinator, worker = (
        replace(config, startup_timeout=0.1) for config in create_configs(2, tmp_path)
    )
    with pytest.raises(ClusterError, match=r"process 0 did not respond .*refused"):
        run_block(worker, compute_squares)
    with pytest.raises(ClusterError, match="process 1 of 2 did not join"):
        run_block(coordinator, compute_squares)


@pytest.mark.parametrize("config_overrides", [{"process_index": 1}, {"process_count": 4}])
def test_a_duplicate_index_or_another_process_count_stops_the_job(config_overrides, tmp_path):
    coordinator, first_worker, second_worker = create_configs(3, tmp_path)
    configs = [coordinator, replace(second_worker, **config_overrides)]
    if "process_index" in config_overrides:
        configs.append(first_worker)
    for error in run_blocks(configs, *[compute_squares] * len(configs)):
        assert isinstance(error, InputError) and "SF3D_PROCESSES=3 and a unique" in str(error)


def test_a_port_in_use_and_the_wildcard_address_are_rejected(tmp_path):
    coordinator, worker = create_configs(2, tmp_path)
    # Another job's service also sets SO_REUSEPORT.
    with socket.create_server((LOOPBACK, coordinator.coordinator_port), reuse_port=True) as server:
        with pytest.raises(InputError, match=r"cannot listen .* a free port"):
            run_block(coordinator, compute_squares)
        future = ThreadPoolExecutor(1).submit(run_block, worker, compute_squares)
        with server.accept()[0] as connection:
            connection.sendall(b"HTTP/1.1 400 Bad Request\r\n\r\n")
            with pytest.raises(ClusterError, match=r"is not an sf3d coordinator .* a free port"):
                future.result()
    with pytest.raises(InputError, match="all interfaces"):
        resolve_endpoint("0.0.0.0", coordinator.coordinator_port)


def read_server_greeting(port, client_credentials):
    """Return the first bytes that the service sends to a client that trusts any server."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname = False
    context.verify_mode = ssl.CERT_NONE
    context.set_alpn_protocols(["h2"])
    if client_credentials:
        context.load_cert_chain(client_credentials)
    try:
        with context.wrap_socket(socket.create_connection((LOOPBACK, port), 60)) as connection:
            return connection.recv(9)
    except ssl.SSLError, ConnectionError:
        return b""


def test_a_process_without_the_credentials_is_rejected_and_the_job_continues(tmp_path, capfd):
    coordinator, worker = create_configs(2, tmp_path)
    port = coordinator.coordinator_port
    unauthorized_worker = replace(worker, credentials_directory=tmp_path / "other")

    def check_rejections():
        with pytest.raises(
            InputError, match=r"credentials in .*other do not match those of process 0"
        ):
            ThreadPoolExecutor(1).submit(run_block, unauthorized_worker, compute_squares).result()
        assert read_server_greeting(port, None) == b""
        assert read_server_greeting(port, ensure_credentials(tmp_path / "other")) == b""
        assert read_server_greeting(port, ensure_credentials(tmp_path / "keys")) != b""

    with ThreadPoolExecutor(1) as executor:
        run_job = partial(compute_squares, before_call=check_rejections)
        future = executor.submit(run_block, coordinator, run_job)
        try:
            check_rejections()  # while process 0 is waiting for a process 1
        finally:
            run_block(worker, compute_squares)
    assert_squares(future.result())
    listening_addresses = {
        connection.laddr.ip.removeprefix("::ffff:")
        for connection in psutil.Process().net_connections("tcp")
        if connection.status == psutil.CONN_LISTEN and connection.laddr.port == port
    }
    assert listening_addresses == {LOOPBACK}
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("heartbeat_timeout", [60, 0.5])
def test_a_connected_worker_is_lost_only_after_the_heartbeat_timeout(
    heartbeat_timeout, tmp_path, monkeypatch
):
    monkeypatch.setattr(session, "DISCONNECTED_TIMEOUT", 0.25)
    monkeypatch.setattr(session, "HEARTBEAT_TIMEOUT", heartbeat_timeout)
    monkeypatch.setattr(session.WorkerSession, "_exchange_heartbeats", lambda _: None)
    check_semaphore = threading.Semaphore(0)
    find_lost_workers = session.CoordinatorSession._find_lost_workers
    monkeypatch.setattr(
        session.CoordinatorSession,
        "_find_lost_workers",
        lambda self: check_semaphore.release() or find_lost_workers(self),
    )

    def run_slow_worker():
        for _ in range(4):  # heartbeat intervals
            check_semaphore.acquire(timeout=60)
        return compute_squares()

    result, _ = run_blocks(create_configs(2, tmp_path), compute_squares, run_slow_worker)
    if heartbeat_timeout == 60:
        assert_squares(result)
    else:
        assert isinstance(result, ClusterError) and "process 1 was killed or is" in str(result)


def test_a_process_uses_its_gpus_unless_visible_devices_is_set(tmp_path):
    option_name = "jax_cuda_visible_devices"
    coordinator, worker = create_configs(2, tmp_path)
    try:
        for initial_value, expected in (("all", "2,3"), ("1", "1")):
            jax.config.update(option_name, initial_value)
            run_blocks([coordinator, replace(worker, gpu_indices=range(2, 4))], dict, dict)
            assert jax.config.values[option_name] == expected
    finally:
        jax.config.update(option_name, "all")


def test_workers_skip_adversary_training_before_reading_any_input(tmp_path):
    jobs = (lambda: "result", partial(find_avoidable, "missing.yaml"))
    assert run_blocks(create_configs(2, tmp_path), *jobs) == ["result", None]


@pytest.mark.slow
def test_generation_and_search_on_two_processes_match_one_process(tmp_path, monkeypatch):
    sweeps = [Sweep({"template": "obstacle", "duration": 2}, max_world_count=1) for _ in range(2)]
    monkeypatch.setattr(generate_run, "build_sweep", lambda index, *_: sweeps[index])
    responses = []
    send_message = ProcessGroup.send

    def record_responses(group, peer, kind, body=None):
        if kind is MessageKind.RESPONSE:
            responses.append(body)
        send_message(group, peer, kind, body)

    def read_rows(name):
        with sf3d.Library(tmp_path / name) as library:
            return library.query("SELECT id, fingerprint, risk, min_ttc FROM results ORDER BY id")

    monkeypatch.setattr(ProcessGroup, "send", record_responses)
    configs = create_configs(2, tmp_path)
    sf3d.generate(0, count=200, library=tmp_path / "single")
    jobs = (partial(sf3d.generate, i, count=200, library=tmp_path / "split") for i in range(2))
    assert run_blocks(configs, *jobs)[1] is None and responses
    assert len(read_rows("single")) == 200 and read_rows("split").equals(read_rows("single"))

    responses.clear()
    run_search = partial(sf3d.find_failures, method="random", budget=256, batch=256)
    findings, _ = run_blocks(configs, *(partial(run_search, sweep) for sweep in sweeps))
    assert responses and findings.runs.equals(run_search(sweeps[0]).runs)
