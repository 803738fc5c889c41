"""The state of one `together` block in the key-value store: heartbeats and the first failure."""

import json
import threading
import time
from abc import ABC, abstractmethod
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from sf3d_jax.cluster.environment import ProcessConfig
from sf3d_jax.cluster.key_value_store import RESUME_HINT, KeyValueStore, create_lost_process_error
from sf3d_jax.cluster.network import Endpoint, count_connections
from sf3d_jax.cluster.transport import MESSAGES_DIRECTORY
from sf3d_jax.errors import ClusterError, DivergenceError, InputError

FAILURE_KEY = "failure"
HEARTBEATS_DIRECTORY = "heartbeats"
FINAL_HEARTBEAT = b"closed"

HEARTBEAT_INTERVAL = 0.25  # s
# A worker also misses heartbeats while native code holds its GIL, so only a closed connection
# justifies the short timeout.
DISCONNECTED_TIMEOUT = 1.0  # s
HEARTBEAT_TIMEOUT = 60.0  # s

JobError = InputError | ClusterError
ExpectedError = JobError | DivergenceError  # reported without a traceback


def convert_to_failure(error: BaseException, process_index: int) -> JobError:
    """Return the exception that the other processes raise after `process_index` raised `error`."""
    if isinstance(error, KeyboardInterrupt):
        return ClusterError(f"process {process_index} was interrupted; {RESUME_HINT}")
    failure_type = InputError if isinstance(error, InputError) else ClusterError
    description = str(error) if isinstance(error, ExpectedError) else repr(error)
    return failure_type(f"process {process_index} stopped: {description}")


@dataclass
class Session(ABC):
    """A session whose keys are in `store`, with the coordinator at the resolved `endpoint`."""

    config: ProcessConfig
    endpoint: Endpoint
    credentials_file: Path
    store: KeyValueStore
    _lock: threading.Lock = field(default_factory=threading.Lock, init=False)

    def publish_failure(self, failure: JobError) -> None:
        """Report `failure` to all processes, unless an earlier one is reported already."""
        record = {"is_input_error": isinstance(failure, InputError), "message": str(failure)}
        with suppress(ClusterError):  # then every process detects the loss of process 0
            self.store.put_if_absent(FAILURE_KEY, json.dumps(record).encode())

    def read_failure(self) -> JobError | None:
        if (payload := self.store.get(FAILURE_KEY)) is None:
            return None
        record = json.loads(payload)
        return (InputError if record["is_input_error"] else ClusterError)(record["message"])

    def poll_failure(self) -> JobError | None:
        """Send or check heartbeats, and return the job's failure. Call once per interval."""
        try:
            with self._lock:
                self._exchange_heartbeats()
                return self.read_failure()
        except ClusterError as error:
            return error

    def close(self) -> None:
        """Leave the session. Further calls have no effect."""
        with self._lock, suppress(ClusterError):
            try:
                self._leave_session()
            finally:
                self.store.close()

    @abstractmethod
    def _exchange_heartbeats(self) -> None: ...

    @abstractmethod
    def _leave_session(self) -> None: ...


class WorkerSession(Session):
    """A worker's session. Any successful call counts as a heartbeat of process 0.

    The service responds even while process 0 holds its GIL.
    """

    def register_worker(self) -> bool:
        """Send the first heartbeat. Return False if another worker has this process index."""
        return self.store.put_if_absent(self._heartbeat_key, b"0")

    @property
    def _heartbeat_key(self) -> str:
        return f"{HEARTBEATS_DIRECTORY}/{self.config.process_index}"

    def _exchange_heartbeats(self) -> None:
        self.store.put(self._heartbeat_key, str(time.monotonic_ns()).encode())

    def _leave_session(self) -> None:
        self.store.put(self._heartbeat_key, FINAL_HEARTBEAT)


@dataclass
class CoordinatorSession(Session):
    """Tracks the heartbeats of the workers that have not left the session."""

    _last_heartbeats: dict[int, bytes] = field(default_factory=dict, init=False)
    # Counting intervals, not elapsed time, ignores periods in which this process is suspended.
    _missed_counts: Counter[int] = field(default_factory=Counter, init=False)

    def read_heartbeats(self) -> dict[int, bytes]:
        """Return the latest heartbeat of each registered worker, by process index."""
        entries = self.store.list_directory(HEARTBEATS_DIRECTORY)
        return {int(name): heartbeat for name, heartbeat in entries.items()}

    def _exchange_heartbeats(self) -> None:
        self._count_missed_heartbeats()
        if lost_workers := self._find_lost_workers():
            self.publish_failure(create_lost_process_error(lost_workers[0]))

    def _leave_session(self) -> None:
        """Wait until every live worker has read the outcome, since the service may exit next."""
        self._count_missed_heartbeats()
        while self._missed_counts.keys() - self._find_lost_workers():
            time.sleep(HEARTBEAT_INTERVAL)
            self._count_missed_heartbeats()
        self.store.delete(MESSAGES_DIRECTORY)

    def _count_missed_heartbeats(self) -> None:
        heartbeats = self.read_heartbeats()
        for index, heartbeat in heartbeats.items():
            if heartbeat == FINAL_HEARTBEAT:
                del self._missed_counts[index]
            elif heartbeat == self._last_heartbeats.get(index):
                self._missed_counts[index] += 1
            else:
                self._missed_counts[index] = 0
        self._last_heartbeats = heartbeats

    def _find_lost_workers(self) -> list[int]:
        """Return the indices of the workers that have timed out, oldest heartbeat first."""
        heartbeat_ages = {
            index: missed_count * HEARTBEAT_INTERVAL
            for index, missed_count in self._missed_counts.most_common()
            if missed_count * HEARTBEAT_INTERVAL >= DISCONNECTED_TIMEOUT
        }
        # Each process has one connection, this one included. Zero means that none can be listed.
        if heartbeat_ages and 0 < count_connections(self.endpoint) <= len(self._missed_counts):
            return list(heartbeat_ages)
        return [index for index, age in heartbeat_ages.items() if age >= HEARTBEAT_TIMEOUT]
