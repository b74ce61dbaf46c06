"""Every cell's second moments, and its ridge system for every penalty."""
