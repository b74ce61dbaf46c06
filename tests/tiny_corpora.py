"""Lines of CoNLL-U, and random trees."""

import random

import torch

from lingprobe.data.sentence import ROOT, Word
from lingprobe.models.tokenization import RowSource

LONGEST = 12


def line(number, form, head="_", upos="X", misc="_"):
    return f"{number}\t{form}\t_\t{upos}\t_\t_\t{head}\t_\t_\t{misc}\n"


def random_sentence(draw, length):
    """Some leaves are punctuation."""
    order = draw.sample(range(length), length)
    words = {order[0]: Word("", 0, 0, "X", 0, ROOT)}
    for position in order[1:]:
        head = draw.choice([other for other, word in words.items() if word.upos == "X"])
        words[position] = Word("", 0, 0, draw.choice(["X", "X", "X", "PUNCT"]), words[head].depth + 1, head)
    return [words[position] for position in range(length)]


def corpus(count, seed, shortest=1):
    draw = random.Random(seed)
    sentences = [random_sentence(draw, draw.randint(shortest, LONGEST)) for _ in range(count)]
    return sentences, [RowSource(w, "", i, n, words) for n, words in enumerate(sentences) for i, w in enumerate(words)]


def embedded(sentences):
    """Each edge is a step along an axis of its own, so squared distances are exactly the tree's."""
    rows = []
    for words in sentences:
        axes = torch.eye(LONGEST)[torch.randperm(LONGEST)] * torch.randn(LONGEST).sign()
        for position in range(len(words)):
            rows.append(torch.zeros(LONGEST))
            while words[position].head != ROOT:
                rows[-1] += axes[position]
                position = words[position].head
    return torch.stack(rows)
