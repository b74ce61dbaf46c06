"""The operations on raw features: standardising them for a softmax fit, and applying fitted probes to them."""
