"""Linear probes for a whole grid of cells at once: the solvers, and scikit-learn estimators over them."""
