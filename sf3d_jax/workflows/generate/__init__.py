"""The `generate` workflow: sample, simulate and store scenarios."""
