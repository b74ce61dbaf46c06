"""An iteration of preconditioned L-BFGS for every cell, around the evaluation of the loss."""
