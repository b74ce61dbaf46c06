"""The bag-of-words and KL losses, and their gradient with respect to the logits."""
