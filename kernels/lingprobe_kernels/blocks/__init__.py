"""The parts of a transformer block, for a few tokens at a time: linear maps, GELU, norms and rotary positions."""
