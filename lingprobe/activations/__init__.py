"""Activations kept between the forward pass and the fits: in memory, on disk, and among ranks."""
