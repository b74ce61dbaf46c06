"""Files to sentences and words, and words to tokens."""
