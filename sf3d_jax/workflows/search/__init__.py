"""Failure search and failure probability estimation over a template's parameters."""
