"""Probes: short simulations that each measure a property of a vehicle or a road."""
