"""Preprocessing of maps and recordings into scenes and road conditions."""
