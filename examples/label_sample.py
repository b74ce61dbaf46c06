"""Build lingprobe/data/sample.conllu from the text in examples/sample_text.

Each text file is one genre, with one sentence per line and a blank line between documents.
The labels are spaCy's predictions, so they contain errors, and the dependency relations follow
spaCy's English scheme (dobj, pobj, prep), not Universal Dependencies.

Needs spaCy and its en_core_web_sm pipeline. Run as: python examples/label_sample.py
"""

import re
from collections.abc import Iterator
from pathlib import Path

import spacy
from spacy.language import Language
from spacy.tokens import Doc, Token

EXAMPLES = Path(__file__).resolve().parent
TEXT_DIR = EXAMPLES / "sample_text"
OUTPUT = EXAMPLES.parent / "lingprobe" / "data" / "sample.conllu"
PIPELINE = "en_core_web_sm"


def read_documents() -> Iterator[tuple[str, list[str]]]:
    """Yield each document's id and sentences, with whitespace normalised."""
    for path in sorted(TEXT_DIR.glob("*.txt")):
        blocks = re.split(r"\n\s*\n", path.read_text(encoding="utf-8").strip())
        for number, block in enumerate(blocks, 1):
            yield f"{path.stem}-{number}", [" ".join(line.split()) for line in block.splitlines()]


def as_one_sentence(nlp: Language, text: str) -> Doc:
    """Tokenise text and preset its boundaries, so that the parser cannot split it."""
    doc = nlp.make_doc(text)
    for token in doc:
        token.is_sent_start = token.i == 0
    return doc


def format_token(token: Token) -> str:
    """Return the token's ten CoNLL-U columns."""
    is_root = token.head.i == token.i
    is_last = token.i == len(token.doc) - 1
    columns = [
        str(token.i + 1),
        token.text,
        token.lemma_,
        token.pos_,
        token.tag_,
        "|".join(sorted(token.morph, key=str.lower)),
        "0" if is_root else str(token.head.i + 1),
        "root" if is_root else token.dep_,
        "",
        "" if token.whitespace_ or is_last else "SpaceAfter=No",
    ]
    return "\t".join(column or "_" for column in columns)


def main() -> None:
    nlp = spacy.load(PIPELINE, exclude=["ner"])
    source = f"text written by a language model; model-labelled by spaCy {PIPELINE} {nlp.meta['version']}"
    lines: list[str] = []
    for doc_id, sentences in read_documents():
        is_first = not lines
        lines.append(f"# newdoc id = {doc_id}")
        if is_first:
            lines.append(f"# source = {source}")
        for number, doc in enumerate(nlp.pipe(as_one_sentence(nlp, text) for text in sentences), 1):
            if sum(token.head.i == token.i for token in doc) != 1:
                raise ValueError(f"{doc_id}, sentence {number}: expected exactly one root in {doc.text!r}")
            lines += [f"# sent_id = {doc_id}-{number}", f"# text = {doc.text}", *map(format_token, doc), ""]
    if not lines:
        raise FileNotFoundError(f"no text files in {TEXT_DIR}")
    OUTPUT.parent.mkdir(parents=True, exist_ok=True)
    OUTPUT.write_text("\n".join(lines) + "\n", encoding="utf-8", newline="\n")


if __name__ == "__main__":
    main()
