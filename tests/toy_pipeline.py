"""A spaCy pipeline with rules in place of weights, for tests that must run with nothing downloaded."""

import spacy
from spacy.tokens import Doc

TAGS = ("NOUN", "VERB", "ADJ", "ADP")


@spacy.Language.component("toy_parser")
def toy_parser(doc):
    """Each sentence is a binary tree. A word's tag follows from its length, or after "the" is NOUN."""
    heads = [token.sent.start + max(token.i - token.sent.start - 1, 0) // 2 for token in doc]
    tags = ["NOUN" if doc[token.i - 1].lower_ == "the" else TAGS[(len(token) + token.i % 2) % 4] for token in doc]
    return Doc(
        doc.vocab,
        words=[token.text for token in doc],
        spaces=[bool(token.whitespace_) for token in doc],
        pos=tags,
        tags=[tag.lower() for tag in tags],
        morphs=[f"Number={'Plur' if token.text.endswith('s') else 'Sing'}" for token in doc],
        heads=heads,
        deps=["ROOT" if head == token.i else "dep" for token, head in zip(doc, heads, strict=True)],
    )


def save_toy_pipeline(folder):
    pipeline = spacy.blank("en")
    pipeline.add_pipe("sentencizer")
    pipeline.add_pipe("toy_parser")
    pipeline.to_disk(folder)
    return folder
