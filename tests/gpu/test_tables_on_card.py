"""A table's study on a card gives what it gives on the host."""

import pandas
from studies import assert_same_scores
from tiny_models import sample_sentences, tiny_model, tiny_tokenizer
from torch.testing import assert_close

from lingprobe import extract, probe


def test_transfer_directions_scores_and_activations():
    texts = [own.text[:30] for own in sample_sentences()[:90]]
    rows = pandas.DataFrame({"text": texts, "label": [len(own.split()) > 5 for own in texts], "size": range(90)})
    pair, options = (tiny_model("gpt2"), tiny_tokenizer()), {"layers": [1], "l2": 1, "resamples": 0, "backend": "torch"}
    columns = {"label_column": "label", "target_column": "size", "transfer": rows[60:]}
    card, host = (probe(pair, rows[:60], **columns, **options, device=device) for device in ("cuda", "cpu"))
    assert_same_scores(card.table, host.table, within=0.02)
    assert_close(*(own.probes.direction(1, "label").vector for own in (card, host)), atol=1e-3, rtol=0)
    scores = (
        host.probes.apply(texts[:3], model=pair, device=device).label_score.tolist() for device in ("cuda", "cpu")
    )
    assert_close(*scores, atol=1e-3, rtol=0)
    assert_close(*(extract(pair, texts[:9], device=device).heads for device in ("cuda", "cpu")), atol=1e-3, rtol=0)
