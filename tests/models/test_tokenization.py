"""Special tokens, byte tokens, and words that the tokenizer does not keep apart."""

import struct

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tiny_corpora import line
from tiny_models import piece_tokenizer, tiny_model, tiny_tokenizer
from tokenizers import normalizers
from transformers import AutoConfig, AutoTokenizer

from lingprobe import Steerer, probe
from lingprobe.data.sentence import whole_text
from lingprobe.decoding.model import open_causal_model
from lingprobe.models.loading import open_model
from lingprobe.models.tokenization import decode, encode, special_tokens, tokens_with_offsets
from lingprobe.steering.classifier import text_states

BYTES = piece_tokenizer(["a"], byte_fallback=True)


def test_the_start_token():
    chat = tiny_tokenizer(bos_token="<|im_start|>", eos_token="<|im_start|>")
    assert special_tokens(chat, True, models_start=1) == ([0], [])
    assert special_tokens(tiny_tokenizer("bert"), causal=True) == ([2], [])
    assert special_tokens(tiny_tokenizer("bert"), causal=False) == ([2], [3])
    adds_none = piece_tokenizer(["a"], start=None)
    assert [special_tokens(adds_none, True, named)[0] for named in (1, 3, None)] == [[1], [2], [2]]
    model = tiny_model("llama", bos_token_id=1)
    assert open_causal_model((model, adds_none), None, None, "torch").contexts(["a"]) == [[1, 3]]
    assert read_as(model, adds_none, "a") == [[1, 3]]


def test_a_chat_model_does_not_start_with_a_turn(hub):
    name = hub("HuggingFaceTB/SmolLM2-135M-Instruct")
    tokenizer, named = AutoTokenizer.from_pretrained(name), AutoConfig.from_pretrained(name).bos_token_id
    assert tokenizer.decode(special_tokens(tokenizer, True, named)[0]) == "<|endoftext|>"


def read_as(model, tokenizer, text):
    encoded = encode([whole_text(text)], tokenizer, open_model((model, tokenizer)).spec, "mean")
    return [window.token_ids for window in encoded.windows]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("a <turn> a </s>", [1, 3, 4, 3, 2]),
        ("<turn> a", [4, 3]),
        ("<s> a", [1, 3]),
        ("<unk> a", [1, 0, 3]),
        ("z a", [1, 0, 3]),
    ],
)
def test_a_string_keeps_its_markers_and_gets_one_opening_token(text, expected):
    model, tokenizer = tiny_model("llama"), piece_tokenizer(["a"], extra_special_tokens=["<turn>"])
    causal = open_causal_model((model, tokenizer), None, None, "torch")
    assert read_as(model, tokenizer, text) == causal.contexts([text]) == [expected]
    assert text_states(causal, [text]).equal(causal.decoder.mean_states([expected]))


def test_later_windows_of_a_text_that_opens_itself_get_the_start_token():
    tokenizer = piece_tokenizer(["a"], extra_special_tokens=["<turn>"])
    assert [own[0] for own in read_as(tiny_model("llama"), tokenizer, "<turn>" + " a" * 200)] == [4, 1, 1]


def test_an_encoder_always_has_one_first_token():
    model, tokenizer = tiny_model("bert"), tiny_tokenizer("bert")
    assert read_as(model, tokenizer, "[CLS] a") == read_as(model, tokenizer, "a") == [tokenizer.encode("a")]
    assert read_as(model, tokenizer, "[SEP] a") == [tokenizer.encode("[SEP] a")]


def test_the_callers_tokenizer_keeps_its_settings(treebank):
    model, tokenizer = tiny_model("gpt2"), tiny_tokenizer()
    backend = tokenizer.backend_tokenizer
    backend.enable_truncation(4, direction="left")
    backend.enable_padding(length=6)
    before = backend.to_str(), backend.encode_special_tokens
    report = probe((model, tokenizer), *treebank, "depth", layers=[0], l2=1, resamples=0)
    Steerer(model, tokenizer, backend="torch").check("The river", [["boat"]])
    assert (backend.to_str(), backend.encode_special_tokens) == before
    assert report.table.train_rows[0] > 2000


@given(st.lists(st.sampled_from([*"aé☃🧊".encode(), 0xFF, None]), max_size=12))
def test_a_broken_character_spoils_no_other(drawn):
    tokens = ["a" if byte is None else f"<0x{byte:02X}>" for byte in [*"☃".encode(), *drawn]]
    expected = bytes(ord("a") if byte is None else byte for byte in drawn).decode(errors="replace")
    assert decode(BYTES, BYTES.convert_tokens_to_ids(tokens)) == "☃" + expected


@given(st.text("aé☃🧊 ", min_size=1))
def test_a_byte_token_covers_its_own_character_alone(text):
    (tokens,) = tokens_with_offsets(BYTES, [text], markup=False)
    assert tokens.offsets == [(at, at + 1) for at, own in enumerate(text) if own != " " for _ in own.encode()]


def deleting(byte):
    """SentencePiece's compiled normaliser with one rule, as a double-array trie."""
    trie = [0] * 1024
    trie[0], trie[256 ^ byte], trie[512] = 256 << 10, byte | 1 << 8 | (256 ^ byte ^ 512) << 10, 1 << 31
    return normalizers.Precompiled(struct.pack("<1025I", 4 * len(trie), *trie) + b"\0")


@given(st.text("ab \x02", max_size=10).map(lambda text: f"\x02{text}"))
def test_deleted_characters_move_no_token(text):
    tokenizer = piece_tokenizer("ab")
    tokenizer.backend_tokenizer.normalizer = deleting(0x02)
    (tokens,) = tokens_with_offsets(tokenizer, [text], markup=False)
    assert [start for start, _ in tokens.offsets] == [at for at, own in enumerate(text) if own in "ab"]


def study(tmp_path, pieces):
    """The tags follow from the forms, and no space parts the words."""
    path, sentences = tmp_path / "bank.conllu", []
    for first in "猫鳥魚馬":
        for second in "猫鳥魚馬":
            words = zip([first, "が", second, "を", "見"], "NPNPV", [5, 1, 5, 3, 0], strict=True)
            rows = [line(n, form, head, tag) for n, (form, tag, head) in enumerate(words, 1)]
            sentences.append("".join(rows).replace("_\n", "SpaceAfter=No\n"))
    path.write_text("\n".join(sentences), encoding="utf-8")
    options = {"layers": [1], "heads": False, "l2": 1e-3, "resamples": 0, "epochs": 50}
    report = probe((tiny_model("gpt2"), piece_tokenizer(pieces)), path, path, "pos,depth,structure", **options)
    return report, report.table.query("condition == 'ceiling'").set_index("task").value.to_dict()


def test_words_that_share_a_token_are_counted_and_cap_the_scores(tmp_path):
    report, ceilings = study(tmp_path, [*"猫鳥魚馬がを見", *(f"{noun}が" for noun in "猫鳥魚馬")])
    # The first two words have depths 1 and 2, and are each missed by a half; the depths' variance is 0.56.
    assert ceilings == pytest.approx({"pos": 0.8, "depth": 1 - 0.1 / 0.56, "structure": 1})
    assert report.table.query("task == 'pos' and layer == 1").value.iloc[0] == pytest.approx(0.8)
    assert "Words that share a token with a neighbour: 64" in report.notes
    assert "16 of 16 test sentences also occur in training, which can raise the scores" in report.notes
    # を and 見 are no edge, but as one point they are always joined.
    assert study(tmp_path, [*"猫鳥魚馬がを見", "を見"])[1]["structure"] == 0.75
    assert study(tmp_path, "猫鳥魚馬がを見")[1] == {}


def test_unknown_words_are_counted(tmp_path):
    report, ceilings = study(tmp_path, "猫鳥魚馬を")
    assert any(note.endswith("unknown token: 64") for note in report.notes)
    assert ceilings["pos"] == 1
    assert any("without it the best is pos 0.800" in note for note in report.notes)
