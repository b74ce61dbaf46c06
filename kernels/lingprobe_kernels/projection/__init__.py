"""Linear probes applied to activations."""
