"""`sf3d replay`: resimulation and animation of stored worlds."""
