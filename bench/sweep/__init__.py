"""Probing and steering, checked on a tiny random model of every text family in the installed transformers."""
