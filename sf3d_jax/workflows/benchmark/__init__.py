"""`sf3d bench`: throughput of evaluation and training."""
