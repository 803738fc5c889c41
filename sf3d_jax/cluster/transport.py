"""Ordered messages between two processes, through the key-value store. Decoding runs no code."""

import io
import json
import struct
from typing import Any

from sf3d_jax.cluster.key_value_store import KeyValueStore

MESSAGES_DIRECTORY = "messages"
# Bounds the duration and the memory of one RPC. A single protobuf message holds at most 2 GiB.
CHUNK_BYTES = 4 << 20
LENGTH_PREFIX = struct.Struct("<Q")
TABLE_PLACEHOLDER = {"": "table"}
ARRAY_PLACEHOLDER = {"": "array"}


class Channel:
    """The messages between `process_index` and `peer_index`. Each is deleted once it is read."""

    def __init__(self, store: KeyValueStore, process_index: int, peer_index: int) -> None:
        self._store = store
        self._outbox = f"{MESSAGES_DIRECTORY}/{process_index}/{peer_index}"
        self._inbox = f"{MESSAGES_DIRECTORY}/{peer_index}/{process_index}"
        self._sent_count = 0
        self._received_count = 0

    def send(self, message: list[Any]) -> None:
        """Send JSON data, with NumPy arrays and Arrow tables anywhere in it."""
        payload = encode_message(message)
        key = f"{self._outbox}/{self._sent_count}"
        for offset in range(CHUNK_BYTES, len(payload), CHUNK_BYTES):
            self._store.put(f"{key}/{offset}", payload[offset : offset + CHUNK_BYTES])
        # The first chunk is stored last, so the receiver never sees a partial message.
        self._store.put(key, LENGTH_PREFIX.pack(len(payload)) + payload[:CHUNK_BYTES])
        self._sent_count += 1

    def try_receive(self) -> list[Any] | None:
        """Return the next message, or None if it has not arrived."""
        key = f"{self._inbox}/{self._received_count}"
        if (first_chunk := self._store.get(key)) is None:
            return None
        [payload_length] = LENGTH_PREFIX.unpack_from(first_chunk)
        chunks = [first_chunk[LENGTH_PREFIX.size :]]
        for offset in range(CHUNK_BYTES, payload_length, CHUNK_BYTES):
            if (chunk := self._store.get(f"{key}/{offset}")) is None:
                return None  # the job has failed, and process 0 has deleted its messages
            chunks.append(chunk)
        self._received_count += 1
        self._store.delete(key)
        return decode_message(b"".join(chunks))


def encode_message(message: list[Any]) -> bytes:
    """Return length-prefixed segments: the JSON text, then each array or table in order."""
    import numpy as np
    import pyarrow as pa

    attachments = []

    def extract_attachment(value: Any) -> dict[str, str]:
        buffer = io.BytesIO()
        is_table = isinstance(value, pa.Table)
        if is_table:
            with pa.ipc.new_stream(buffer, value.schema) as stream:
                stream.write_table(value)
        else:
            np.save(buffer, value, allow_pickle=False)
        attachments.append(buffer.getvalue())
        return TABLE_PLACEHOLDER if is_table else ARRAY_PLACEHOLDER

    text = json.dumps(message, default=extract_attachment).encode()
    segments = [text, *attachments]
    return b"".join(
        part for segment in segments for part in (LENGTH_PREFIX.pack(len(segment)), segment)
    )


def decode_message(payload: bytes) -> list[Any]:
    import numpy as np
    import pyarrow as pa

    buffer = io.BytesIO(payload)

    def read_segment() -> bytes:
        [length] = LENGTH_PREFIX.unpack(buffer.read(LENGTH_PREFIX.size))
        return buffer.read(length)

    def restore_attachment(mapping: dict[str, Any]) -> Any:
        if mapping == TABLE_PLACEHOLDER:
            return pa.ipc.open_stream(read_segment()).read_all()
        if mapping == ARRAY_PLACEHOLDER:
            return np.load(io.BytesIO(read_segment()), allow_pickle=False)
        return mapping

    return json.loads(read_segment(), object_hook=restore_attachment)
