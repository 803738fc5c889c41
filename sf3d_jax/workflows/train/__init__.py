"""The `train` workflow: run a training config and write its run directory."""
