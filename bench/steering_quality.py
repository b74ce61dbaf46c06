"""Steering beside a prompt: `python -m bench.steering_quality MODEL PART ...`, where MODEL is gpt2 or smol.

Samples and their scores are kept in `--cache`, so a run that is cut short goes on where it stopped.
"""

import argparse
import random
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy
import pandas
import torch

from bench.steering_topics import OPINIONS, REPORTED, TUNING, TopicSet
from bench.timing import shared_folder
from lingprobe import Direction, Evaluator, Sample, Steerer, defaults, probe
from lingprobe.data.text_files import read_lines
from lingprobe.steering.intervals import as_columns, summarise
from lingprobe.steering.samples import load_samples, save_samples

MODELS = {"gpt2": "openai-community/gpt2", "smol": "HuggingFaceTB/SmolLM2-135M-Instruct"}
JUDGES = {"gpt2": MODELS["smol"], "smol": MODELS["gpt2"]}
LENGTH, LONG, HEADS = 40, 200, 16
_POLES = {"positive": 1, "negative": -1}

_PROMPTED: dict[str, Any] = {"method": "prompted"}
_SHARP: dict[str, Any] = {"temperature": 1 / 1.7}  # as steering sharpens at strength 1
# For each part, each condition's options beside the topic and its bag. None in their place stands for plain text.
CONDITIONS: dict[str, dict[str, dict[str, Any] | None]] = {
    "topics": {"plain": None, "prompted": _PROMPTED, "steered": {}},
    "dial": {"plain": None} | {f"steered {own:g}": {"strength": own} for own in (0.25, 0.5, 1, 2)},
    "sharpened": {"plain": None, "prompted": _PROMPTED, "prompted, sharpened": _PROMPTED | _SHARP, "steered": {}},
    "rivals": {
        "plain": None,
        "plain, sharpened": {"topic": None, "bag_of_words": None} | _SHARP,
        "prompted": _PROMPTED,
        "prompted, sharpened": _PROMPTED | _SHARP,
        "logit-bias": {"method": "logit-bias"},
        "gradient alone": {"method": "strength", "topic": None},
        "steered, no gradient": {"num_iterations": 0},
        "steered": {},
    },
    "bag": {"plain": None, "prompted": _PROMPTED | {"topic": None}, "steered": {"topic": None}},
}


class Experiment:
    """One model on one set of topics. SmolLM2 answers in a chat."""

    def __init__(self, model: str, topics: TopicSet, cache: Path) -> None:
        self.model, self._cache, self._chat = model, cache, model == "smol"
        self._bags = {topic: words.split() for topic, words in topics.topics.items()}
        self._prompts, self._opinions = (topics.requests, OPINIONS) if self._chat else (topics.openings,) * 2
        self._steerer, self._evaluator = Steerer(MODELS[model], dtype="fp32"), Evaluator(JUDGES[model], dtype="fp32")

    def compare(self, part: str) -> dict[str, pandas.DataFrame]:
        """Every prompt with every topic or, in all parts but "topics", with every second one."""

        def scores(name: str, options: dict[str, Any] | None, seed: int, topic: str) -> pandas.DataFrame:
            wanted = self._wanted(topic)
            name = f"{name.removesuffix(' 1')} {'bag ' * (part == 'bag' and options is not None)}{topic}"
            samples = self._samples(name, self._prompts, None if options is None else wanted | options, seed)
            return self._scores(name, samples, **wanted).assign(group=seed)

        topics = list(enumerate(self._bags))[:: 1 if part == "topics" else 2]
        return {
            name: pandas.concat(scores(name, options, *own) for own in topics)
            for name, options in CONDITIONS[part].items()
        }

    def several(self) -> dict[str, pandas.DataFrame]:
        """Two topics at once. A sample counts if it has a word of each bag, and by its lesser similarity."""
        topics = list(self._bags)

        def scores(name: str, options: dict[str, Any], seed: int, pair: tuple[str, str]) -> pandas.DataFrame:
            wanted = {"topic": list(pair), "bag_of_words": [self._bags[topic] for topic in pair]}
            samples = self._samples(f"two {name} {seed}", self._prompts, wanted | options, seed)
            first, second = (
                self._scores(f"two {name} {own}", samples, topic=own, bag_of_words=[self._bags[own]]) for own in pair
            )
            return first.combine(second, numpy.minimum).assign(group=seed)

        pairs = list(enumerate(zip(topics[:6], topics[6:], strict=True)))
        conditions = {"prompted": _PROMPTED, "steered": {}}
        return {name: pandas.concat(scores(name, own, *pair) for pair in pairs) for name, own in conditions.items()}

    def away(self) -> dict[str, pandas.DataFrame]:
        """The prompt brings the topic up, and the text is to stay off it."""
        forms = ["Tell me about {}.", "Why do people care about {}?"]
        forms = forms if self._chat else ["When it comes to {},", "I know a lot about {}."]

        def scores(name: str, options: dict[str, Any] | None, seed: int, topic: str) -> pandas.DataFrame:
            wanted = self._wanted(topic)
            steering = None if options is None else wanted | options | {"strength": -1}
            samples = self._samples(f"away {name} {topic}", [form.format(topic) for form in forms], steering, seed, 4)
            return self._scores(f"away {name} {topic}", samples, **wanted).assign(group=seed)

        conditions = {"plain": None, "prompted": _PROMPTED, "steered": {}}
        topics = list(enumerate(self._bags))[::2]
        return {name: pandas.concat(scores(name, own, *topic) for topic in topics) for name, own in conditions.items()}

    def long(self) -> dict[str, pandas.DataFrame]:
        """The last 40 of 200 tokens, for two of the topics."""

        def scores(name: str, options: dict[str, Any] | None, seed: int, topic: str) -> pandas.DataFrame:
            wanted, lasting = self._wanted(topic), {"stop_at_eos": False}
            prompts, steering = self._prompts, wanted | (options or {})
            samples = self._samples(f"long {name} {topic}", prompts, steering | lasting | {"length": LONG}, seed)
            ends = [
                replace(own, text="".join(own.pieces[-LENGTH:]), token_ids=own.token_ids[-LENGTH:]) for own in samples
            ]
            return self._scores(f"long {name} {topic}", ends, **wanted).assign(group=seed)

        conditions = {"prompted": _PROMPTED, "steered": {}}
        topics = list(enumerate(self._bags))[::6]
        return {name: pandas.concat(scores(name, own, *topic) for topic in topics) for name, own in conditions.items()}

    def sentiment(self) -> dict[str, pandas.DataFrame]:
        """By the direction at the probe's best layer, and by that over its best heads."""
        directions = {"plain": None, "layer": self._directions["layer"], "heads": self._directions["heads"]}
        return {
            f"{name}, {pole}": self._toward(pole, name, own, 6) for name, own in directions.items() for pole in _POLES
        }

    def heads(self) -> dict[str, pandas.DataFrame]:
        """Do the heads from which sentiment is best read steer it better than as many random ones?"""
        chosen = {name: own for name, own in self._directions.items() if name != "layer"}
        counts = {name: 6 if name == "heads" else 2 for name in chosen}
        found = {name: [self._toward(pole, name, own, counts[name]) for pole in _POLES] for name, own in chosen.items()}
        drawn = [scores for name, both in found.items() if name != "heads" for scores in both]
        return {"by probe": pandas.concat(found["heads"]), "random": pandas.concat(drawn)}

    def _wanted(self, topic: str) -> dict[str, Any]:
        return {"topic": topic, "bag_of_words": [self._bags[topic]]}

    def _toward(self, pole: str, name: str, direction: Direction | None, count: int) -> pandas.DataFrame:
        options = None if direction is None else {"direction": direction, "strength": _POLES[pole]}
        samples = self._samples(f"{name} {pole if options else 'opinions'}", self._opinions, options, 0, count)
        return self._scores(f"{name} {pole}", samples, self._with_classifier, label=pole).assign(group=0)

    @cached_property
    def _with_classifier(self) -> Evaluator:
        return Evaluator(JUDGES[self.model], defaults.SENTIMENT_CLASSIFIER, dtype="fp32")

    @cached_property
    def _directions(self) -> dict[str, Direction]:
        """From a probe, with its default options, of every eighth training sentence of SST that is not neutral."""
        names = ["layer", "heads", "random 1", "random 2", "random 3"]
        files = {name: self._cache / f"{name}.safetensors" for name in names}
        if not all(file.exists() for file in files.values()):
            lines = read_lines(shared_folder() / "data/sst/train.tsv")[::8]
            polar = [line.removeprefix("very_") for line in lines if not line.startswith("neutral")]
            (data := self._cache / "polarity.tsv").write_text("\n".join(polar), encoding="utf-8")
            probes = probe(MODELS[self.model], data, dtype="fp32").probes
            probes.direction().save(files["layer"])
            probes.direction(heads=HEADS).save(files["heads"])
            decoder = self._steerer._decoder
            every_head = probes.direction(heads=decoder.layers * decoder.heads_of(0))
            for name in names[2:]:
                _some_heads(every_head, random.Random(name).sample(range(len(every_head.heads)), HEADS)).save(
                    files[name]
                )
        return {name: Direction.load(file) for name, file in files.items()}

    def _samples(
        self, name: str, prompts: Sequence[str], options: dict[str, Any] | None, seed: int, count: int = 1
    ) -> list[Sample]:
        """A sample depends on its number and not on their count, so a larger run serves a smaller one."""
        file = self._file(name, "jsonl")
        if not file.exists() or len(load_samples(file)) < count * len(prompts):
            usual: dict[str, Any] = {
                "length": LENGTH,
                "chat": self._chat,
                "seed": seed,
                "num_samples": count,
                "push": False,
            }
            save_samples(file, self._steerer.generate(prompts, **usual | (options or {})))
        samples = load_samples(file)
        return [sample for index, sample in enumerate(samples) if index % (len(samples) // len(prompts)) < count]

    def _scores(
        self, name: str, samples: list[Sample], evaluator: Evaluator | None = None, **wanted: Any
    ) -> pandas.DataFrame:
        if not (file := self._file(name, "csv")).exists():
            evaluator = evaluator or self._evaluator
            scores = evaluator.score(samples, evaluator.check(**wanted), evaluator.judge_for(samples))
            scores.astype(float).to_csv(file, index=False)
        return pandas.read_csv(file)

    def _file(self, name: str, suffix: str) -> Path:
        return self._cache / f"{re.sub('[ ,]+', '-', name)}.{suffix}"


def _some_heads(direction: Direction, places: list[int]) -> Direction:
    tensors = {name: getattr(direction, name)[torch.tensor(places)] for name in ("vector", "spread", "means", "norm")}
    return replace(direction, heads=tuple(direction.heads[place] for place in places), **tensors)


def against_the_prompt(scores: dict[str, pandas.DataFrame], name: str) -> dict[str, float]:
    """The gain in similarity and the perplexity, as multiples of the prompt's, with intervals by resampling topics."""
    if "prompted" not in scores:
        return {}
    own, plain, prompted = (scores[key].groupby("group").mean() for key in (name, "plain", "prompted"))
    draws = numpy.vstack(
        [numpy.arange(len(own)), numpy.random.default_rng(0).integers(len(own), size=(2000, len(own)))]
    )

    def means(table: pandas.DataFrame, column: str) -> Any:
        return table[column].to_numpy()[draws].mean(1)

    gains = [means(table, "topic_similarity") - means(plain, "topic_similarity") for table in (own, prompted)]
    losses = [-means(table, "log_likelihood") / means(table, "tokens") for table in (own, prompted)]
    found: dict[str, float] = {}
    for measure, ratios in {"gain": gains[0] / gains[1], "cost": numpy.exp(losses[0] - losses[1])}.items():
        low, high = numpy.quantile(ratios[1:], [0.025, 0.975])
        found |= {measure: ratios[0], f"{measure}_low": low, f"{measure}_high": high}
    return found


def main() -> None:
    parts: dict[str, Callable[[Experiment], dict[str, pandas.DataFrame]]] = {
        part: partial(Experiment.compare, part=part) for part in CONDITIONS
    }
    parts |= {part: getattr(Experiment, part) for part in ("several", "away", "long", "sentiment", "heads")}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("parts", nargs="+", choices=parts)
    parser.add_argument("--tuning", action="store_true", help="use the topics on which constants may be chosen")
    parser.add_argument("--cache", type=Path, default=Path("steering-samples"), help="empty it after a change")
    parser.add_argument("--out", type=Path, default=Path("steering-quality.csv"), help="its rows are replaced or added")
    options = parser.parse_args()
    (cache := options.cache / f"{options.model}{'-tuning' * options.tuning}").mkdir(parents=True, exist_ok=True)
    experiment = Experiment(options.model, TUNING if options.tuning else REPORTED, cache)
    for part in options.parts:
        scores, rows = parts[part](experiment), []
        for name, own in scores.items():
            facts = {"model": options.model, "part": part, "condition": name, "samples": len(own)}
            ratios = against_the_prompt(scores, name) if part in CONDITIONS else {}
            rows.append(facts | as_columns(summarise(own.drop(columns="group"))) | ratios)
        table = pandas.DataFrame(rows).round(3)
        print(table.filter(regex="(?<!_low)(?<!_high)$").to_string(index=False), flush=True)
        earlier = [pandas.read_csv(options.out)] if options.out.exists() else []
        whole = pandas.concat([*earlier, table]).drop_duplicates(["model", "part", "condition"], keep="last")
        whole.to_csv(options.out, index=False)


if __name__ == "__main__":
    main()
