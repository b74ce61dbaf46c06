"""A softmax classifier on every cell: cross-entropy with its gradient, margins, and curvature."""
