"""Fitting an attribute head on SST with GPT-2, against scikit-learn: `python -m bench.train_head`."""

from functools import partial

import torch
from sklearn.linear_model import LogisticRegressionCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from bench.timing import machine, shared_folder, timed
from lingprobe.corpus.labelled import read_labelled
from lingprobe.models.causal_model import open_causal_model
from lingprobe.steering.head_fitting import fit_head
from lingprobe.steering.head_training import text_states


def main() -> None:
    training, testing = (read_labelled(shared_folder() / f"data/sst/{part}.tsv") for part in ("train", "test"))
    model = open_causal_model("openai-community/gpt2", "cpu", None, "torch")
    states = text_states(model, [row.text for row in training + testing])
    compare(states, [row.label for row in training + testing], len(training))


def compare(states: torch.Tensor, labels: list[str], training_rows: int) -> None:
    print(machine(states.device))
    numbers = torch.tensor([sorted(set(labels)).index(label) for label in labels])
    train, test = ((states[rows], numbers[rows]) for rows in (slice(training_rows), slice(training_rows, None)))
    fit_head(train[0][:100], train[1][:100], numbers[:100], l2=1)  # loads the compiled code
    rival = make_pipeline(StandardScaler(), LogisticRegressionCV())
    print("| Method | Seconds to fit | Test accuracy |\n|---|---|---|")
    for name, fit in {
        "lingprobe": partial(fit_head, groups=torch.arange(training_rows)),
        "LogisticRegressionCV": rival.fit,
    }.items():
        seconds, fitted = timed(partial(fit, *train))
        print(f"| {name} | {seconds:.1f} | {fitted.score(*test):.4f} |", flush=True)


if __name__ == "__main__":
    main()
