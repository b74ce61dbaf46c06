"""scikit-learn estimators over the solvers, for torch, NumPy and CuPy arrays."""
