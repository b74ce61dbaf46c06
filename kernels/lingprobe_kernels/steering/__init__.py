"""The loss on the next token's logits, and the gradient step that it leads to on the KV cache."""
