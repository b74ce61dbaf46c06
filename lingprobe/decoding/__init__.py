"""A causal model, one token at a time, over a cache that can take gradients. Nothing here knows of attributes."""
