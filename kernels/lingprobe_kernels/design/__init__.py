"""The standardised features that a softmax probe is fitted on."""
