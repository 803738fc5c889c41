"""Simulation of OpenSCENARIO files, as evaluation tasks and as scenario families."""
