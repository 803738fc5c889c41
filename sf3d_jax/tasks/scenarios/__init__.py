"""Scenario families: parameter spaces and the functions that map them to scenes and roads."""
