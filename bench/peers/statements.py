"""Probing true and false statements as others do it. A job runs as `python -m bench.peers.statements JOB L2 FILE..`.

The first file has the columns statement, label and split, and the others serve for transfer. Nothing of lingprobe is
imported, so that a job's time is its own.
"""

import sys
from collections.abc import Sequence
from typing import Any

import numpy
import pandas
import torch

MODEL, SHOWN_LAYER = "HuggingFaceTB/SmolLM2-135M-Instruct", 20
_BATCH = 64


@torch.inference_mode()
def pooled_states(model: Any, texts: Sequence[list[int]], pooled: Sequence[Sequence[int]]) -> Any:
    """[texts, layers, width]: the mean at some positions of each. Texts of like length share a batch."""
    model.norm = torch.nn.Identity()  # a probe reads the last layer before it
    order = sorted(range(len(texts)), key=lambda row: len(texts[row]))
    found = torch.empty(len(texts), len(model.layers) + 1, model.config.hidden_size)
    for rows in (order[first : first + _BATCH] for first in range(0, len(order), _BATCH)):
        token_ids = torch.nn.utils.rnn.pad_sequence([torch.tensor(texts[row]) for row in rows], batch_first=True)
        shares = torch.zeros(token_ids.shape)
        for place, row in enumerate(rows):
            shares[place, list(pooled[row])] = 1 / len(pooled[row])
        states = model(token_ids.to(model.device), use_cache=False, output_hidden_states=True).hidden_states
        found[rows] = torch.stack([(shares.to(own)[:, None] @ own)[:, 0] for own in states], dim=1).cpu()
    return found.numpy()


def load() -> tuple[Any, Any]:
    from transformers import AutoModel, AutoTokenizer

    model = AutoModel.from_pretrained(MODEL, dtype=torch.float32).to("cuda" if torch.cuda.is_available() else "cpu")
    return model, AutoTokenizer.from_pretrained(MODEL)


def last_states(model: Any, tokenizer: Any, texts: Sequence[str]) -> Any:
    start = tokenizer.convert_tokens_to_ids("<|endoftext|>")
    token_ids = [[start, *own] for own in tokenizer(list(texts)).input_ids]
    return pooled_states(model, token_ids, [[len(own) - 1] for own in token_ids])


def logistic(states: Any, labels: Any, l2: float, tolerance: float = 1e-4) -> Any:
    from sklearn.linear_model import LogisticRegression
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    regression = LogisticRegression(C=2 / (len(labels) * l2), tol=tolerance, max_iter=5000)
    return make_pipeline(StandardScaler(), regression).fit(states, labels)


def plain(train: Any, scored: list[Any], l2: float) -> float:
    from sklearn.metrics import roc_auc_score
    from threadpoolctl import threadpool_limits

    sets, areas = [train, *scored], []
    states = last_states(*load(), pandas.concat(sets).statement.tolist())
    training, *others = numpy.split(states, numpy.cumsum(list(map(len, sets)))[:-1])
    with threadpool_limits(1):  # scikit-learn's quickest
        for layer in range(states.shape[1]):
            fitted = logistic(training[:, layer], train.label, l2)
            pairs = zip(scored, others, strict=True)
            areas.append([roc_auc_score(own.label, fitted.decision_function(x[:, layer])) for own, x in pairs])
    return areas[SHOWN_LAYER][0]


def lmprobe(train: Any, scored: list[Any], l2: float) -> float:
    """Its sweep gives each layer's accuracy. It numbers the blocks from 0, and adds no start token."""
    from lmprobe import Probe
    from sklearn.metrics import roc_auc_score

    classes = (train.statement[train.label == label].tolist() for label in (1, 0))
    options = {"dtype": "float32", "batch_size": _BATCH, "classifier_kwargs": {"C": 2 / (len(train) * l2)}}
    sweep = Probe.sweep_layers(MODEL, *classes, preprocessing="standard", **options)
    for own in scored:
        sweep.score(own.statement.tolist(), own.label.tolist())
    return roc_auc_score(scored[0].label, sweep[SHOWN_LAYER - 1].predict_proba(scored[0].statement.tolist())[:, 1])


if __name__ == "__main__":
    job, penalty, *files = sys.argv[1:]
    data, *transfer = map(pandas.read_csv, files)
    sides = data[data.split == "train"], [data[data.split == "test"], *transfer]
    print("AUROC", {"plain": plain, "lmprobe": lmprobe}[job](*sides, float(penalty)))
