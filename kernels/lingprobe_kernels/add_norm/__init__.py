"""A residual addition and the norm that follows it, forward and backward."""
