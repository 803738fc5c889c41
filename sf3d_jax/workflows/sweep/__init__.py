"""Batched simulation of a scenario family over parameter values."""
