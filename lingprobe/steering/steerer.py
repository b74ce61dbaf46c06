"""`Steerer`: a model, prepared once, that generates steered text."""

from __future__ import annotations

import os
import warnings
from collections import ChainMap, Counter
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch
from torch.nn import functional

from lingprobe import defaults
from lingprobe.decoding.base import ModelDecoder
from lingprobe.decoding.model import open_causal_model
from lingprobe.models.working_copy import model_state
from lingprobe.steering.attributes import (
    Attributes,
    BagEncoder,
    Calibration,
    HeadList,
    RelatedWords,
    calibrate,
    head_mask,
)
from lingprobe.steering.bags import Bag, BagSource, merged, read_bags, read_topics
from lingprobe.steering.classifier import HeadSource, head_for, open_head
from lingprobe.steering.directions import DirectionScaler, DirectionSource, read_directions
from lingprobe.steering.generation import Request, require_room_for_samples, run_requests
from lingprobe.steering.methods import BASELINES
from lingprobe.steering.prompts import Hint, Prompt, Prompts, context_of, read_prompts, transcript
from lingprobe.steering.samples import Sample, bag_scores, best
from lingprobe.steering.settings import Settings, turns_away, usual_method
from lingprobe.steering.topic_words import TopicWords
from lingprobe.utils.distributed import process_group
from lingprobe.utils.errors import InputError
from lingprobe_kernels import full_precision


class Steerer:
    """`Steerer(name or folder)`, or `Steerer(model, tokenizer)`, which leaves the model as it is, and follows it.

    With `distributed`, the ranks of a torchrun job share out the samples. All must make the same calls.
    """

    __module__ = "lingprobe"

    def __init__(
        self,
        model: Any = defaults.STEERED_MODEL,
        tokenizer: Any = None,
        *,
        device: str | torch.device | None = None,
        dtype: str | torch.dtype | None = None,
        backend: str = "auto",
        distributed: bool = False,
    ) -> None:
        self._world = process_group(distributed)
        source = model if tokenizer is None else (model, tokenizer)
        self._open = partial(open_causal_model, source, device, dtype, backend, self._world)
        self._callers_model = source[0] if isinstance(source, tuple | list) and source else None
        self._open_model()
        self.tokenizer = self._model.tokenizer

    @property
    def backend(self) -> str:
        """The back end that runs, which `auto` chose by the device and the machine."""
        return self._decoder.operations.name

    @property
    def decoder(self) -> str:
        """Either "fused", if that was seen to give the model's own logits at the last call's length, or "general"."""
        return self._in_use.kind

    @property
    def device(self) -> torch.device:
        return self._decoder.device

    @property
    def dtype(self) -> torch.dtype:
        """Of the weights that run."""
        return self._decoder.dtype

    def generate(
        self,
        prompt: Prompts = "",
        bag_of_words: BagSource | None = None,
        discrim: HeadSource | None = None,
        class_label: str | int | None = None,
        *,
        on_text: Callable[[str], None] | None = None,
        on_progress: Callable[[int], None] | None = None,
        **options: Any,
    ) -> list[Sample]:
        """Returns `num_samples` continuations of each prompt, prompt by prompt. With no attribute they are plain.

        A prompt is a text, or a chat as a list of {"role", "content"} messages.
        `topic` is free text, such as "life in the ocean", or a list of such.
        `direction` is a probe's `Direction`, its file, a (direction, weight) pair, or a list of those.
        `bag_of_words` is topics or files joined by ";", or a list of bags, each a list of words or word -> weight.
        `discrim` is an `AttributeHead`, its file or a built-in name, and `class_label` the class to steer toward.
        `options` are those two, `avoid`, `steer_heads`, `discrim_weights`, `discrim_meta`, and the fields of
        `lingprobe.steering.settings.Settings`, such as `length`, `strength` and `method`.
        `on_text` gets the first sample's text piece by piece, and `on_progress` the count of tokens just done.
        """
        streamed = ""

        def stream(text: str) -> None:
            nonlocal streamed
            if on_text and text.startswith(streamed) and text != streamed:
                on_text(text[len(streamed) :])
                streamed = text

        def watch(count: int, texts: dict[int, list[int]]) -> None:
            if on_progress:
                on_progress(count)
            if on_text and 0 in texts and job.settings.best_of == 1:
                # A token can end in the middle of a character.
                stream(self._model.continuation(job.requests[0].context, texts[0]).rstrip("\ufffd"))

        self._reopen_if_changed()
        with torch.inference_mode(False), torch.no_grad(), full_precision(self._decoder.device):
            job = self._prepare(prompt, bag_of_words, discrim, class_label, **options)
            samples = self._best_candidates(job, self._run(job, watch))
        if on_progress and (elsewhere := len(job.requests) - len(self._world.share(job.requests))):
            on_progress(elsewhere * job.settings.length)
        stream(samples[0].text)
        return samples

    def check(self, *arguments: Any, **options: Any) -> None:
        """Raise what `generate` would for these prompts, attributes and options, but generate nothing."""
        self._reopen_if_changed()
        with torch.inference_mode(False), full_precision(self._decoder.device):
            self._prepare(*arguments, **options)

    def _open_model(self) -> None:
        self._model = self._open()
        self._decoder = self._model.decoder
        self._in_use: ModelDecoder = self._decoder
        self._state = None if self._callers_model is None else model_state(self._callers_model)

    def _reopen_if_changed(self) -> None:
        """The caller may have trained, edited or hooked their model since the last call."""
        if self._callers_model is None:
            return
        if any(self._world.gather(model_state(self._callers_model) != self._state)):
            self._state = None
            for name in "_model", "_decoder", "_in_use":  # before their successors take as much memory
                vars(self).pop(name, None)
            self._drop_measurements()
            self._open_model()
        elif self._decoder.is_customised:  # a hook's own state is out of sight
            self._drop_measurements()

    def _drop_measurements(self) -> None:
        for name in "_bag_encoder", "_calibration", "_related_words", "_topic_words", "_direction_scaler":
            vars(self).pop(name, None)

    def _prepare(
        self,
        prompt: Prompts = "",
        bag_of_words: BagSource | None = None,
        discrim: HeadSource | None = None,
        class_label: str | int | None = None,
        *,
        topic: str | list[str] | None = None,
        direction: DirectionSource | None = None,
        avoid: BagSource | None = None,
        steer_heads: HeadList | None = None,
        discrim_weights: str | os.PathLike[str] | None = None,
        discrim_meta: str | os.PathLike[str] | None = None,
        **options: Any,
    ) -> _Job:
        """Check the arguments, and turn them into the model's tokens and the attributes to steer by."""
        topics, directions = read_topics(topic), read_directions(direction)
        bags, avoided = read_bags(bag_of_words), merged(read_bags(avoid))
        source, sought = open_head(discrim, discrim_weights, discrim_meta), bool(topics or bags)
        method = usual_method(options, sought, bool(avoided) or source is not None, bool(directions))
        settings, unwanted = Settings.of(options, method, sought or bool(avoided)), list(avoided)
        prompts = read_prompts(prompt, settings.chat)
        if turns_away(settings.strength, bool(directions)):
            if not sought or source is not None:
                raise InputError("a negative strength reverses a direction, a topic or a bag, but not avoid or a head")
            unwanted = [*topics, *merged(bags), *unwanted]
            topics, bags, avoided = [], [], merged([*map(self._words_of, topics), *bags, avoided])
        classifier, class_index = None, 0
        if source is not None:
            head = head_for(source, self._decoder)
            weight, bias = (part.to(self._decoder.device, copy=True) for part in (head.weight, head.bias))
            classifier, class_index = (
                partial(functional.linear, weight=weight, bias=bias),
                head.class_index(class_label),
            )
        elif class_label not in (None, -1, "-1"):  # run_pplm.py gives none as -1
            raise InputError("class_label needs an attribute head: give discrim")
        by_gradient = bool(topics or bags or avoided or classifier)
        _require_suitable_method(settings, by_gradient, bool(topics or bags or avoided), bool(classifier or directions))
        require_room_for_samples(len(prompts), settings, steered=by_gradient)
        mask = None if steer_heads is None else head_mask(steer_heads, self._decoder)
        if not by_gradient and (settings.best_of > 1 or mask is not None):
            raise InputError("best_of and steer_heads need something to steer by: a bag, words to avoid or a head")
        bags, hint = _without(bags, avoided), None
        if settings.method == "prompted":
            hint = Hint.of(topics, bags, unwanted, with_keywords=True)
        elif settings.method == "primed" and (topics or bags):
            hint = Hint.of(topics, bags, (), with_keywords=False)
        requests = self._requests(prompts, hint, settings, looks_ahead=classifier is not None)
        # One topic goes with the bags that are given. Several must each pull on their own.
        if not bags or len(topics) > 1:
            bags = bags + _without([self._words_of(own) for own in topics], avoided)
        by_strength, with_related = settings.strength is not None, settings.method == "strength"
        related = [words for bag in bags if with_related and (words := self._related_words.related(bag, avoided))]
        every_bag = [*related, *bags, avoided]
        encoded = [self._bag_encoder.encode(bag, bag is avoided, by_strength) for bag in every_bag if bag]
        attributes = Attributes(encoded, bool(avoided), classifier, class_index, mask, len(related))
        if attributes and by_strength:
            attributes = replace(attributes, calibration=self._calibration)
        if directions:
            strength = 1.0 if settings.strength is None else settings.strength
            attributes = replace(attributes, added=self._direction_scaler.vectors(directions, strength))
        if hint is not None and settings.method == "primed":
            attributes = replace(attributes, hidden_bigrams=hint.own_bigrams(self._model, prompts))
        return _Job(prompts, requests, bags, avoided, attributes, settings)

    def _words_of(self, topic: str) -> Bag:
        return self._topic_words.bag(topic)

    @cached_property
    def _topic_words(self) -> TopicWords:
        return TopicWords(self._model, self._bag_encoder)

    @cached_property
    def _direction_scaler(self) -> DirectionScaler:
        return DirectionScaler(self._model)

    @cached_property
    def _bag_encoder(self) -> BagEncoder:
        return BagEncoder(self._model)

    @cached_property
    def _calibration(self) -> Calibration:
        return calibrate(self._model)

    @cached_property
    def _related_words(self) -> RelatedWords:
        return RelatedWords(self._model, self._bag_encoder)

    def _requests(
        self, prompts: list[Prompt], hint: Hint | None, settings: Settings, looks_ahead: bool
    ) -> list[Request]:
        needed = settings.length + looks_ahead * (settings.horizon_length - 1)
        requests, counts, each = [], Counter[tuple[int, ...]](), settings.num_samples * settings.best_of
        for number, prompt in enumerate(prompts, start=1):
            context, primed = context_of(self._model, prompt), hint and context_of(self._model, prompt, hint)
            if len(context) + needed > self._decoder.context:
                raise InputError(
                    f"prompt {number} takes {len(context)} tokens, and length needs {needed} more, "
                    f"but the model's context holds {self._decoder.context}"
                )
            if primed and len(primed) + needed > self._decoder.context:
                problem = "the model's context has no room for the hidden line that names the topic; lower length"
                if settings.method == "prompted":
                    raise InputError(f"{problem}, or evaluate with --no-baselines")
                warnings.warn(f"only gradient steps steer: {problem}", stacklevel=4)
                primed = None
            # A repeated prompt goes on counting, so that it gets new samples.
            requests += [Request(context, counts[tuple(context)] + sample, primed) for sample in range(each)]
            counts[tuple(context)] += each
        self._in_use = self._decoder.for_length(max(len(request.steered_context) for request in requests) + needed)
        return requests

    def _run(self, job: _Job, watch: Callable[[int, dict[int, list[int]]], None]) -> list[Sample]:
        settings, samples = job.settings, {}
        end_tokens = self._model.end_tokens if settings.stop_at_eos else set()
        if self._world.size > 1:
            self._world.require_same(prompts=job.requests, options=settings, attributes=job.attributes.facts())
        own = self._world.share(range(len(job.requests)))

        def watch_own(count: int, texts: dict[int, list[int]]) -> None:
            watch(count, {own[place]: text for place, text in texts.items()})

        results = run_requests(
            self._in_use, self._world.share(job.requests), job.attributes, settings, end_tokens, watch_own
        )
        for place, (token_ids, loss, push) in results:
            index = own[place]
            context, prompt = (
                job.requests[index].context,
                job.prompts[index // (settings.num_samples * settings.best_of)],
            )
            text, steered = self._model.continuation(context, token_ids), bool(job.attributes)
            pieces, name = self._bag_encoder.pieces(context, token_ids, text), self._decoder.name
            messages = [] if isinstance(prompt, str) else prompt
            sample = Sample(transcript(prompt), text, token_ids, steered, loss, name, bool(messages), pieces, push)
            method = settings.chosen_method if steered else ""
            strength = float(settings.strength) if steered and settings.strength is not None else None
            samples[index] = replace(sample, method=method, strength=strength, messages=messages)
        samples = dict(ChainMap(*self._world.gather(samples)))
        return [samples[index] for index in sorted(samples)]

    def _best_candidates(self, job: _Job, candidates: list[Sample]) -> list[Sample]:
        if (count := job.settings.best_of) == 1:
            return candidates
        scores = bag_scores([sample.text for sample in candidates], job.bags, job.avoided)
        if job.attributes.classifier is not None:
            texts = [request.context + s.token_ids for request, s in zip(job.requests, candidates, strict=True)]
            losses = job.attributes.class_loss(self._decoder.mean_states(texts)).tolist()
            scores = [score - loss for score, loss in zip(scores, losses, strict=True)]
        return [best(candidates[i : i + count], scores[i : i + count]) for i in range(0, len(candidates), count)]


def _without(bags: list[Bag], avoided: Bag) -> list[Bag]:
    unwanted = {entry.casefold() for entry in avoided}
    bags = [{entry: weight for entry, weight in bag.items() if entry.casefold() not in unwanted} for bag in bags]
    if not all(bags):
        raise InputError("every word of a bag is also to be avoided")
    return bags


def _require_suitable_method(settings: Settings, by_gradient: bool, with_words: bool, with_others: bool) -> None:
    """A method that left an attribute out would seem to have steered by it."""
    method = settings.chosen_method
    if method in BASELINES and (with_others or not with_words):
        raise InputError(f"method {method} takes a topic, a bag or words to avoid, and no head or direction")
    if method == "direction" and (by_gradient or not with_others):
        raise InputError("method direction takes directions and nothing else")
    if method != "direction" and with_others and not by_gradient:
        raise InputError("a direction alone takes no steps: give strength, and neither stepsize nor method")


class _Job(NamedTuple):
    prompts: list[Prompt]
    requests: list[Request]  # prompt by prompt, and the candidates for one sample together
    bags: list[Bag]
    avoided: Bag
    attributes: Attributes
    settings: Settings
