"""The `sf3d` command line. Slow imports are deferred so that `--help` starts quickly."""
