"""Failure predicates, risk and feasibility measures, and confidence intervals."""
