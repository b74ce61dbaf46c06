"""PPLM: generation steered by gradient steps on the key/value cache."""
