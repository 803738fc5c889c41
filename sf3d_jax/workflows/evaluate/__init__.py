"""Paired evaluation of controllers across road conditions."""
