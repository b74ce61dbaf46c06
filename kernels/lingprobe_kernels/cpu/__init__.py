"""What the Numba loops share."""
