"""The normalised gradient step on a window of the cache, for all layers and samples."""
