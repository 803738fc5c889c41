"""Stored evaluation results and their paired comparison."""
