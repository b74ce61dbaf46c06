"""A slot-stack model's own validation sequences, as annotated rows."""

import inspect
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from typing import NamedTuple

from lingprobe.corpus.annotator import Annotator
from lingprobe.corpus.sentence import Sentence, first_copies
from lingprobe.errors import InputError
from lingprobe.models.byte_tokenizer import ByteTokenizer
from lingprobe.models.encoding import EncodedText, Frame, places_in
from lingprobe.models.model_file import require_names, running
from lingprobe.models.slot_stack import SlotStack
from lingprobe.models.tokenization import Tokens

_SHORTEST_TEXT = 20
_TRIES_PER_SEQUENCE = 20


class Shards(NamedTuple):
    text: EncodedText
    row_counts: list[int]  # of each sequence
    repeated: int  # sequences that were left out because they came before, as when the loader starts over


def read_shards(stack: SlotStack, tokenizer: ByteTokenizer, count: int, annotator: Annotator, pool: str) -> Shards:
    decoded = ((ids, *tokenizer.decode(ids)) for ids in islice(_sequences(stack), count * _TRIES_PER_SEQUENCE))
    usable = list(islice((item for item in decoded if len(item[1].strip()) >= _SHORTEST_TEXT), count))
    if len(usable) < count:
        raise InputError(f"{stack.path}: only {len(usable)} of ShardLoader's sequences spell enough text to annotate")
    distinct = list({tuple(item[0]): item for item in usable}.values())
    if len(distinct) < 2:
        raise InputError(f"{stack.path}: ShardLoader gives one sequence again and again, which leaves none to test on")
    annotated = list(annotator.annotate([text for _, text, _ in distinct]))
    copies = first_copies(sentence.text for sentences in annotated for _, sentence in sentences)
    encoded, row_counts, first_sentence = EncodedText(), [], 0
    for (ids, text, offsets), sentences in zip(distinct, annotated, strict=True):
        words, places = [], []
        for number, (start, sentence) in enumerate(sentences, first_sentence):
            words += [replace(word, start=start + word.start, end=start + word.end) for word in sentence.words]
            places += places_in(sentence, number, copies[number])
        before, first_sentence = len(encoded.sources), first_sentence + len(sentences)
        encoded.add(Sentence(text, words), places, Tokens(ids, offsets), Frame([], [], len(ids), causal=True), pool)
        row_counts.append(len(encoded.sources) - before)
    return Shards(encoded, row_counts, count - len(distinct))


def _sequences(stack: SlotStack) -> Iterator[list[int]]:
    file = stack.file
    require_names(stack.path, file, "the file", ("ShardLoader", "DATA_DIR", "MICRO_BATCH"))
    require_names(stack.path, file.ShardLoader, "ShardLoader", ("reset", "next_batch"))
    # A loader that can insert tokens for training must leave the text as it is.
    options = {"insert_p": 0.0} if "insert_p" in inspect.signature(file.ShardLoader).parameters else {}
    device = str(stack.device) if isinstance(getattr(file, "device", None), str) else stack.device
    with running(stack.path, f"reading the val shards in {file.DATA_DIR}"):
        loader = file.ShardLoader(file.DATA_DIR, "val", file.MICRO_BATCH, file.SEQ_LEN, **options)
        loader.reset()
        while len(token_ids := loader.next_batch(device)[0]):
            yield from token_ids.tolist()
