"""Second moments of every cell."""
