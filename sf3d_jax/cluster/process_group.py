"""The processes of one job. They exit together, and each reports the cause of a failure."""

import os
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from enum import StrEnum, auto
from typing import Any, NoReturn

from sf3d_jax.cluster.environment import (
    PROCESS_COUNT_VARIABLE,
    ProcessConfig,
    detect_process_config,
)
from sf3d_jax.cluster.rendezvous import open_session
from sf3d_jax.cluster.session import (
    HEARTBEAT_INTERVAL,
    ExpectedError,
    JobError,
    Session,
    convert_to_failure,
)
from sf3d_jax.cluster.transport import Channel
from sf3d_jax.errors import ClusterError, InputError

MISMATCH_HINT = (
    "use the same command, inputs and versions on all processes, "
    f"or set {PROCESS_COUNT_VARIABLE}=1 to run them independently"
)

# A receiver sleeps for this fraction of the time that it has waited, within these bounds.
POLL_FRACTION = 0.05
MIN_POLL_INTERVAL = 0.0005  # s
MAX_POLL_INTERVAL = 0.05  # s
# A collective fails as soon as a peer is killed, before the heartbeats identify that peer.
ROOT_CAUSE_TIMEOUT = 5.0  # s

current_group: ContextVar[ProcessGroup | None] = ContextVar("current_group", default=None)


class MessageKind(StrEnum):
    COLLECTIVES = auto()
    JOB = auto()
    JOB_ACCEPTED = auto()
    REQUEST = auto()
    RESPONSE = auto()
    SHUTDOWN = auto()


class WorkerExit(BaseException):
    """Makes a worker skip the rest of the `together` block."""


@contextmanager
def together(config: ProcessConfig | None = None) -> Iterator[None]:
    """Distribute `evaluate`, `train`, `generate` or `find_failures` over the processes of a job.

    Each process runs the same script, as docs/guides/gpus-and-clusters.md describes. The call in
    the block returns on process 0. The workers skip the rest of the block and wait until it ends.
    With one process this has no effect.

    Args:
        config: The configuration of this process. By default it is read from the `SF3D_*` and
            SLURM environment variables.

    Raises:
        InputError: If the processes are misconfigured or run different jobs.
        ClusterError: If a process fails, does not join in time or becomes unreachable.
    """
    config = config or detect_process_config()
    if config.process_count == 1 or current_group.get():
        yield
        return
    if config.gpu_indices:
        _restrict_visible_gpus(config.gpu_indices)
    group = ProcessGroup(open_session(config))
    token = current_group.set(group)
    try:
        with suppress(WorkerExit):
            yield
        group.finish_job()
    except BaseException as error:
        if isinstance(error, SystemExit) and not error.code:
            group.finish_job()
        else:
            group.report_error(error)
        raise
    finally:
        current_group.reset(token)
        group.close()


def exit_if_worker() -> None:
    """Raise `WorkerExit` on a worker, so that only process 0 runs the rest of the block."""
    if (group := current_group.get()) and not group.config.is_coordinator:
        raise WorkerExit


def _restrict_visible_gpus(gpu_indices: range) -> None:
    """Restrict JAX to `gpu_indices`, since it preallocates memory on every visible GPU."""
    import jax

    if jax.config.values["jax_cuda_visible_devices"] == "all":
        jax.config.update("jax_cuda_visible_devices", ",".join(map(str, gpu_indices)))


class ProcessGroup:
    """A star topology: process 0 has a channel to each worker, used by one thread at a time."""

    def __init__(self, session: Session) -> None:
        self.session = session
        self.config = config = session.config
        self.peers = range(1, config.process_count) if config.is_coordinator else range(1)
        self.has_job = False
        self._channels = {
            peer: Channel(session.store, config.process_index, peer) for peer in self.peers
        }
        self._shutdown_collectives: Callable[[], None] | None = None
        self._failure: JobError | None = None  # as seen by the monitor thread
        self._has_failed = threading.Event()
        self._is_closing = threading.Event()
        self._exit_lock = threading.Lock()
        self._monitor_thread = threading.Thread(target=self._monitor_peers, daemon=True)
        self._monitor_thread.start()

    @property
    def is_closed(self) -> bool:
        return self._is_closing.is_set()

    def send(self, peer: int, kind: MessageKind, body: Any = None) -> None:
        with self._raise_on_failure():
            self._channels[peer].send([kind, body])

    def receive(self, peer: int, *expected_kinds: MessageKind) -> tuple[MessageKind, Any]:
        """Wait for the next message from `peer`, and return its kind and body."""
        start_time = time.monotonic()
        while True:
            with self._raise_on_failure():
                if (message := self._channels[peer].try_receive()) is not None:
                    break
            interval = POLL_FRACTION * (time.monotonic() - start_time)
            self._has_failed.wait(min(max(interval, MIN_POLL_INTERVAL), MAX_POLL_INTERVAL))
        kind, body = message
        if kind not in expected_kinds:
            raise InputError(f"the processes run different commands; {MISMATCH_HINT}")
        return MessageKind(kind), body

    def enable_collectives(self, shutdown_collectives: Callable[[], None]) -> None:
        """Exit the process on any later failure, since no exception can interrupt a collective."""
        self._shutdown_collectives = shutdown_collectives
        if self._failure:
            raise self._failure

    def finish_job(self) -> None:
        if self.config.is_coordinator:
            # The results are complete, so a worker that was lost meanwhile is not an error.
            for channel in self._channels.values():
                channel.send([MessageKind.SHUTDOWN, None])
        elif not self.has_job:
            self.send(0, MessageKind.SHUTDOWN)  # process 0 may be waiting for a JOB message
            self.receive(0, MessageKind.SHUTDOWN)
        if self._shutdown_collectives:
            self._shutdown_collectives()
            self._shutdown_collectives = None

    def report_error(self, error: BaseException) -> None:
        """Stop all processes because this one raised `error`."""
        failure = convert_to_failure(error, self.config.process_index)
        if not self._shutdown_collectives:
            self.session.publish_failure(failure)
            return
        if _needs_traceback(error):
            self._has_failed.wait(ROOT_CAUSE_TIMEOUT)
        if self._failure:
            self._exit_process(self._failure)
        # A ClusterError names the lost process already.
        self._exit_process(error if isinstance(error, ClusterError) else failure, cause=error)

    def close(self) -> None:
        self._is_closing.set()
        self._monitor_thread.join()
        self.session.close()

    @contextmanager
    def _raise_on_failure(self) -> Iterator[None]:
        """Raise the job's failure, in preference to the connection error that follows from it."""
        if self._failure:
            raise self._failure
        try:
            yield
        except ClusterError as error:
            raise self._failure or error from None

    def _monitor_peers(self) -> None:
        while not self._is_closing.wait(HEARTBEAT_INTERVAL):
            if failure := self.session.poll_failure():
                self._failure = failure
                self._has_failed.set()
                if self._shutdown_collectives:
                    self._exit_process(failure)
                if not self.config.is_coordinator:
                    self.session.close()  # so that process 0 does not wait for the current tile
                return

    def _exit_process(self, failure: JobError, cause: BaseException | None = None) -> NoReturn:
        """Skip the exit handlers, in which JAX would wait for the lost peers and then abort."""
        with self._exit_lock:
            self.session.publish_failure(failure)
            self.session.close()
            sys.stdout.flush()
            if _needs_traceback(cause):
                traceback.print_exception(cause)
            restore_cursor = "\r\x1b[K\x1b[?25h" if os.isatty(2) else ""  # after a progress bar
            os.write(2, f"{restore_cursor}sf3d: error: {failure}\n".encode())
            if isinstance(cause, KeyboardInterrupt):
                os._exit(130)
            os._exit(2 if isinstance(failure, InputError) else 1)


def _needs_traceback(error: BaseException | None) -> bool:
    return isinstance(error, Exception) and not isinstance(error, ExpectedError)
