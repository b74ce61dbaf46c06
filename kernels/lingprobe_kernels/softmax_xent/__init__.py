"""Softmax cross-entropy and its gradient, for every cell."""
