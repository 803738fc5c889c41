"""Report pages, figures and tables, built from stored evaluation results."""
