"""Defaults that both the Python API and `--help` state. Importing them costs nothing."""

MODEL = "openai-community/gpt2"
STEERED_MODEL = "openai-community/gpt2-medium"
TASKS = ("pos", "pos-ambiguous", "depth", "identity")
POOL = "last"
AMBIG_MIN = 0.15
MAX_ITER = 10_000
