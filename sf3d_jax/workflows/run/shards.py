"""Result shards: the Parquet files from which an interrupted evaluation resumes."""

from functools import partial
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from sf3d_jax.core.storage import translate_write_errors, write_file_atomically

SHARD_DIRECTORY = "parts"


def save_shard(directory: Path, shard: pa.Table) -> None:
    shard_directory = directory / SHARD_DIRECTORY
    with translate_write_errors(shard_directory):
        shard_directory.mkdir(exist_ok=True)
    # Compression, dictionaries and statistics would more than double this temporary write's time.
    write_table = partial(
        pq.write_table,
        shard,
        compression="none",
        use_dictionary=False,
        write_statistics=False,
        write_page_checksum=True,
    )
    write_file_atomically(shard_directory / f"{shard['job'][0].as_py():09d}.parquet", write_table)


def load_shards(directory: Path) -> list[pa.Table]:
    """Load the contiguous shards in `directory` from job 0; jobs after a gap are rerun."""
    shards = []
    next_job_index = 0
    while True:
        path = directory / SHARD_DIRECTORY / f"{next_job_index:09d}.parquet"
        try:
            shards.append(pq.read_table(path, page_checksum_verification=True))
        except OSError, pa.ArrowInvalid:
            return shards
        next_job_index = shards[-1]["job"][-1].as_py() + 1
