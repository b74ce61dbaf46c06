"""GELU's tanh form, with the slope that a backward pass needs."""
