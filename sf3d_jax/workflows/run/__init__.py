"""Run directories: their format, lifecycle, checkpoints and result shards."""
