"""One new token attending over a key/value cache, with gradients for a window of the cache."""
