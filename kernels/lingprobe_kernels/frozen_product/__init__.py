"""Products of a few rows with weights that never change."""
