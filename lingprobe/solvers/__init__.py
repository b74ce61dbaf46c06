"""Probes for a whole grid of cells at once, written once over the back ends' operations."""
