"""Defaults that both the Python API and `--help` state. Importing them costs nothing."""

MODEL = "openai-community/gpt2"
STEERED_MODEL = "openai-community/gpt2-medium"
HEADS = ("sentiment", "clickbait")
JUDGES = ("HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2-medium")
EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
SENTIMENT_CLASSIFIER = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
TOP_HEADS = 16
TASKS = ("pos", "pos-ambiguous", "depth", "identity")
POOL = "last"
TEXT_TASK = "label"  # stands for every column that a table is probed for
TEXT_POOL = "mean"
ROLE = "last"
SETS = ("capitals", "negated-capitals", "elements")
SITE = "residual"
AMBIG_MIN = 0.15
SPACY_MODEL = "en_core_web_sm"
SEQUENCES = 64
RESAMPLES = 1000
CONTROLS = ("selectivity", "code-length", "random-weights", "random-projection")
MAX_ITER = 10_000
