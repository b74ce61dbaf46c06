"""The benchmark's strongest steering peer takes the published steps."""

import torch
from tiny_steering import PROMPT, WORDS, bag_ids, token_ids, trained_looking

from bench.peers.batched_pplm import batched_samples
from bench.peers.published_pplm import published_sample
from lingprobe.steering.settings import Settings


def test_batching_changes_no_token_and_no_loss():
    model, context, bag = trained_looking("gpt2").requires_grad_(False), token_ids(PROMPT), bag_ids(WORDS)
    settings = Settings(length=6, num_samples=2, stepsize=0.03, window_length=5, sample=False)
    tokens, losses = batched_samples(model, context, bag, settings)
    expected_tokens, expected_losses = published_sample(model, context, [bag], None, settings)
    assert tokens.tolist() == [expected_tokens] * 2
    torch.testing.assert_close(losses, torch.tensor([expected_losses] * 2), rtol=0, atol=1e-3)
