"""TFRecord reader. Each frame contains a length, its checksum, a record and the record checksum.

The `tfrecord` package verifies neither checksum and allocates whatever length it reads, so a
corrupt or non-TFRecord file would exhaust memory or yield incorrect values.
"""

from collections.abc import Iterator
from itertools import count
from pathlib import Path

import google_crc32c

from sf3d_jax.errors import InputError

MAX_RECORD_BYTES = 100_000_000
RECORD_HEADER_BYTES = 12


def _compute_masked_crc(content: bytes) -> bytes:
    crc = google_crc32c.value(content)
    return ((((crc >> 15) | (crc << 17)) + 0xA282EAD8) & 0xFFFFFFFF).to_bytes(4, "little")


def is_tfrecord(header: bytes) -> bool:
    return header[8:RECORD_HEADER_BYTES] == _compute_masked_crc(header[:8])


def read_records(path: Path) -> Iterator[tuple[str, bytes]]:
    """Yield (location for error messages, record bytes) for each record in `path`."""
    with path.open("rb") as file:
        for record_number in count(1):
            location = f"{path}, record {record_number}"
            if not (header := file.read(RECORD_HEADER_BYTES)):
                return
            if len(header) < RECORD_HEADER_BYTES:
                raise InputError(f"{location}: is truncated")
            if not is_tfrecord(header):
                raise InputError(f"{location}: is corrupt (length checksum mismatch)")
            if (record_size := int.from_bytes(header[:8], "little")) > MAX_RECORD_BYTES:
                raise InputError(
                    f"{location}: has {record_size / 1e6:.1f} MB, "
                    f"over the {MAX_RECORD_BYTES / 1e6:.0f} MB limit"
                )
            record = file.read(record_size)
            checksum = file.read(4)
            if len(checksum) < 4:
                raise InputError(f"{location}: is truncated")
            if checksum != _compute_masked_crc(record):
                raise InputError(f"{location}: is corrupt (data checksum mismatch)")
            yield location, record
