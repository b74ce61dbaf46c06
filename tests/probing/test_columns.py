"""Tables from end to end, against plain transformers and scikit-learn."""

import io
import random
import shlex

import numpy
import pandas
import pytest
import torch
from rich.console import Console
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.metrics import roc_auc_score, roc_curve
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from studies import assert_same_scores, saved_table, watch_reading
from tiny_models import tiny_model, tiny_tokenizer
from torch.testing import assert_close

from lingprobe import Direction, InputError, Probes, SoftmaxProbe, extract, probe, train_head
from lingprobe.cli.main import main
from lingprobe.data.conllu import read_conllu
from lingprobe.data.tables import Columns
from lingprobe.models.loading import open_model
from lingprobe.probing.sets import Sets
from lingprobe.probing.statistics import Bootstrap
from lingprobe.report.report import command_parts, picture_name

L2, WORDS = 0.1, ["the", "of", "and", "to", "in", "that", "was", "for", "with", "she", "they", "from", "have", "this"]
QUICK = {"l2": L2, "resamples": 0, "heads": False, "backend": "torch", "device": "cpu"}
TEMPLATE = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content | trim }}<|endoftext|>\n{% endfor %}"


def statements(count, seed, flip=False):
    """A noisy mark tells the label."""
    draw, rows = random.Random(seed), []
    for number in range(count):
        words, label = draw.choices(WORDS, k=draw.randint(3, 6)), number % 2
        marked = label if draw.random() < 0.9 else 1 - label
        row = {"statement": " ".join([*words, *["it", "not"][marked : marked + 1] * 2]), "label": label ^ flip}
        rows.append(
            row
            | {"size": len(words) + draw.random(), "pair": number // 2, "split": "test" if number % 8 < 2 else "train"}
        )
    return pandas.DataFrame(rows)


DATA, FLIPPED = statements(160, 0), statements(60, 1, flip=True)
TRAINS = (DATA.split == "train").to_numpy()


@pytest.fixture(scope="module")
def pair():
    return tiny_model("llama"), tiny_tokenizer(chat_template=TEMPLATE, extra_special_tokens=["<|im_start|>"])


@torch.no_grad()
def plain_states(pair, token_ids):
    """Of layer 1."""
    return pair[0](torch.tensor([token_ids]), output_hidden_states=True).hidden_states[1][0]


def plain(pair, texts):
    return numpy.stack([plain_states(pair, [0, *pair[1].encode(text)])[1:].mean(0).double() for text in texts])


@pytest.fixture(scope="module")
def report(pair):
    columns = {"label_column": "label", "target_column": "size", "group_column": "pair", "split_column": "split"}
    return probe(pair, DATA, transfer={"flipped": FLIPPED}, **columns, **QUICK | {"heads": True, "resamples": 100})


def value(report, condition, metric, task="label", column="value"):
    rows = report.table[report.table["head"].isna() & (report.table.layer.fillna(1) == 1)]
    return rows.set_index(["task", "condition", "metric"]).loc[(task, condition, metric), column]


def test_the_scores_are_scikit_learns(pair, report):
    x, y, other = plain(pair, DATA.statement), DATA.label.to_numpy(), plain(pair, FLIPPED.statement)
    fitted = make_pipeline(StandardScaler(), LogisticRegression(C=2 / (TRAINS.sum() * L2))).fit(x[TRAINS], y[TRAINS])
    means = numpy.stack([x[TRAINS & (y == label)].mean(0) for label in (0, 1)])
    words = make_pipeline(TfidfVectorizer(ngram_range=(1, 2)), LogisticRegression())
    expected = {
        "probe": (y[~TRAINS], fitted.decision_function(x[~TRAINS])),
        "mean-difference": (y[~TRAINS], (x[~TRAINS] - means.mean(0)) @ (means[1] - means[0])),
        "tf-idf": (y[~TRAINS], words.fit(DATA.statement[TRAINS], y[TRAINS]).decision_function(DATA.statement[~TRAINS])),
        "transfer:flipped": (FLIPPED.label, fitted.decision_function(other)),
    }
    for condition, (truth, scores) in expected.items():
        assert value(report, condition, "auroc") == pytest.approx(roc_auc_score(truth, scores), abs=0.005)
        assert value(report, condition, "accuracy") == pytest.approx(((scores > 0) == truth).mean(), abs=0.005)
        assert value(report, condition, "auroc", column="test_rows") == len(truth)
    ridge = make_pipeline(StandardScaler(), Ridge(TRAINS.sum() * L2)).fit(x[TRAINS], DATA["size"][TRAINS])
    assert value(report, "transfer:flipped", "r2", "target:size") == pytest.approx(
        ridge.score(other, FLIPPED["size"]), abs=1e-4
    )
    applied = report.probes.apply(data=FLIPPED, layer=1, model=pair, device="cpu")
    assert applied.label_score.to_numpy() == pytest.approx(fitted.predict_proba(other)[:, 1], abs=0.01)
    assert not report.table.duplicated(list(report.table)[:5]).any()


@pytest.mark.parametrize("rows", [7, 450])
def test_each_resample_of_the_roc_is_a_weighted_one(rows):
    draw, bootstrap = torch.Generator().manual_seed(0), Bootstrap(rows // 2 + 1, 5, 0)
    truth, groups = torch.arange(rows) % 3 - 1, torch.arange(rows) // 2  # -1 is a class that training lacked
    scores = (torch.randn(rows, 2, generator=draw) + truth[:, None]).round(decimals=1)
    areas, recalls = bootstrap.roc(scores, truth, groups)
    for number, weights in enumerate(bootstrap.sums(torch.eye(rows), groups) * (truth >= 0)):
        if len(truth[weights > 0].unique()) < 2:
            assert torch.cat([areas[number], recalls[number]]).isnan().all()
            continue
        arguments = truth[weights > 0], scores[weights > 0, 1]
        alarms, found, _ = roc_curve(*arguments, sample_weight=weights[weights > 0], drop_intermediate=False)
        assert float(areas[number, 1]) == pytest.approx(roc_auc_score(*arguments, sample_weight=weights[weights > 0]))
        assert float(recalls[number, 1]) == pytest.approx(found[alarms <= 0.01].max())


def test_below_chance_is_called_that_everywhere(report):
    matrix = report.transfer(layer=1, task="label")
    assert matrix.to_dict("index") == {
        "data": {"data": value(report, "probe", "auroc"), "flipped": value(report, "transfer:flipped", "auroc")}
    }
    assert [value(report, own, "auroc", column="below_chance") for own in ("probe", "transfer:flipped")] == [
        False,
        True,
    ]
    report.show(Console(file=(printed := io.StringIO()), width=100))
    assert all("below chance" in own for own in (printed.getvalue(), report._repr_html_(), " ".join(report.notes)))
    assert list(report.transfer().index) == ["label", "target:size"]


def test_directions(pair, report, tmp_path):
    report.probes.save(tmp_path / "probes")
    probes, found = Probes.load(tmp_path / "probes"), extract(pair, DATA[TRAINS], layers=[1, 2], device="cpu")
    y = torch.tensor(found.rows.label.to_numpy()) == 1

    def check(direction, x, part=()):
        along = x @ direction.vector[part]
        expected = (
            along.std(correction=0),
            torch.stack([along[~y].mean(), along[y].mean()]),
            x.square().sum(1).mean().sqrt(),
        )
        assert_close(
            (direction.spread[part], direction.means[part], direction.norm[part]), expected, atol=1e-4, rtol=1e-4
        )
        assert direction.means[part].diff() > 0
        return torch.nn.functional.normalize(x[y].mean(0) - x[~y].mean(0), dim=0)

    x, direction, logistic = found.layers[:, 0], probes.direction(1, "label"), probes.direction(1, "label", "logistic")
    assert_close(direction.vector, check(direction, x), atol=1e-4, rtol=0)
    check(logistic, x)
    scaler, fitted = make_pipeline(StandardScaler(), LogisticRegression(C=2 / (len(y) * L2))).fit(x.double(), y)
    weights = fitted.coef_[0] / scaler.scale_
    assert logistic.vector.numpy() @ weights / numpy.linalg.norm(weights) == pytest.approx(1, abs=1e-3)
    over_heads = probes.direction(task="label", heads=3)
    assert list(over_heads.heads) == list(report.best_heads("label")[["layer", "head"]].head(3).itertuples(index=False))
    for place, (layer, head) in enumerate(over_heads.heads):
        assert_close(
            over_heads.vector[place], check(over_heads, found.heads[:, layer - 1, head - 1], place), atol=1e-4, rtol=0
        )
    assert numpy.corrcoef(x @ probes.direction(1, "target:size", "ridge").vector, found.rows["size"])[0, 1] > 0.3
    with pytest.raises(InputError, match="--task: label, target:size"):
        probes.direction()


def test_several_sets_share_one_pass_and_their_groups_sides(pair, monkeypatch):
    sets, read = (
        {"a": DATA.assign(odd=DATA.pair % 2), "b": FLIPPED.assign(odd=FLIPPED.pair % 2)},
        watch_reading(monkeypatch),
    )
    options = QUICK | {"group_column": "pair", "layers": [1], "resamples": 100}
    both = probe(pair, sets, label_column=["label", "odd"], **options)
    assert len(read) == 2  # a chunk of training rows, and one of test rows
    assert list(both.table.task.unique()) == ["label:label@a", "label:odd@a", "label:label@b", "label:odd@b"]
    assert not any("both sides" in note for note in both.notes)
    assert value(both, "transfer:b", "auroc", "label:label@a", "test_rows") == value(
        both, "probe", "auroc", "label:label@b", "test_rows"
    )
    matrix = both.transfer(task="label:label")
    assert (matrix > 0.5).to_dict("list") == {"a": [True, False], "b": [False, True]}
    alone = probe(pair, DATA, **options)
    for column in "value", "ci_low", "p_value":
        assert value(both, "probe", "accuracy", "label:label@a", column) == value(
            alone, "probe", "accuracy", column=column
        )


def test_groups_keep_pairs_together(pair):
    words = [" ".join(random.Random(number).choices(WORDS, k=3)) for number in range(20)]
    rows = [{"text": f"{text} {end}", "label": end, "pair": text} for text in words for end in ("it", "not")]
    found = probe(pair, rows, group_column="pair", layers=[0], **QUICK)
    assert value(found, "majority", "accuracy") == 0.5
    assert value(found, "majority", "accuracy", column="test_rows") == 10


CHAT = [
    {"role": "user", "content": "user"},
    {"role": "assistant", "content": " she was\n"},
    {"role": "user", "content": "she was"},
    {"role": "assistant", "content": "from this"},
    {"role": "user", "content": "a <|endoftext|> b"},
]


@pytest.mark.parametrize("pool", ["mean", "last", "first"])
@pytest.mark.parametrize("role", ["last", "assistant", "user", "all"])
def test_a_chat_is_pooled_by_role(pair, role, pool):
    token_ids, chosen, encode = [], [], pair[1].encode
    for message in CHAT:
        token_ids += encode(f"<|im_start|>{message['role']}\n")
        content = encode(message["content"].strip(), split_special_tokens=True)
        if role == message["role"] or (role == "last" and message is CHAT[-1]):
            chosen += range(len(token_ids), len(token_ids) + len(content))
        token_ids += content + encode("<|endoftext|>\n")
    states = plain_states(pair, token_ids)[chosen or slice(None)]
    found = extract(pair, [CHAT, CHAT[:2]], layers=[1], role=role, pool=pool, device="cpu")
    assert_close(found.layers[0, 0], {"mean": states.mean(0), "last": states[-1], "first": states[0]}[pool])


def chats(frame):
    turns = ([{"role": "user", "content": own}, {"role": "assistant", "content": "and"}] for own in frame.statement)
    return [{"messages": own, "label": label} for own, label in zip(turns, frame.label, strict=True)]


def test_chats_are_probed_applied_and_trained_on(pair):
    rows = chats(DATA.head(60))
    found = probe(pair, rows, role="user", layers=[1], ablate="1,1", **QUICK)
    scores = [
        found.probes.apply(rows[0]["messages"], layer=0, model=pair, role=role).label_score[0]
        for role in (None, "user", "last")
    ]
    assert scores[0] == scores[1] != scores[2]
    assert train_head(pair, rows, l2=L2, backend="torch").classes == {"0": 0, "1": 1}
    texts = [row["messages"][0]["content"] for row in rows]
    opening = pair[1].encode("<|im_start|>user\n")
    states = (pair[0].model(torch.tensor([opening + pair[1].encode(text)]))[0][0, len(opening) :] for text in texts)
    states, head = torch.stack([own.mean(0).detach() for own in states]), train_head(pair, rows, role="user", l2=L2)
    expected = SoftmaxProbe(L2).fit(states, [row["label"] for row in rows]).predict_proba(states)
    assert_close((states @ head.weight.T + head.bias).softmax(1), expected, rtol=0, atol=5e-3)
    with pytest.raises(InputError, match=r"data, row \d+: .*no chat template.*--text-column"):
        probe((pair[0], tiny_tokenizer()), rows, **QUICK)


def test_word_labels(pair):
    rows = [
        {"tokens": own.split(), "tags": ["B-X" if word == "she" else "O" for word in own.split()]}
        for own in DATA.statement
    ]
    found = probe(pair, rows[:80], label_column="tags", transfer=rows[80:], layers=[0], **QUICK | {"l2": 1e-3})
    assert found.transfer().to_numpy().min() > 0.99
    assert found.probes.apply("and she was", model=pair).label.tolist() == ["O", "B-X", "O"]
    words = extract(pair, rows[:2], layers=[0], heads=False).rows
    assert words.tokens.tolist() == rows[0]["tokens"] + rows[1]["tokens"]


def test_extract_reads_a_treebank(pair, treebank):
    found = extract(pair, treebank[1], layers=[0], heads=False)
    words = [word for own in read_conllu(treebank[1]) for word in own.words]
    assert (found.rows.upos.tolist(), len(found.layers)) == ([word.upos for word in words], len(words))


def test_extract_keeps_the_order_within_any_memory(pair, tmp_path, monkeypatch):
    DATA.to_csv(path := tmp_path / "a.csv", index=False)
    found = extract(pair, path, layers=[2, 1], cache=tmp_path / "cache", device="cpu")
    assert (found.layer_numbers, found.layers.shape, found.heads.shape) == ([2, 1], (160, 2, 24), (160, 2, 4, 6))
    assert_close(found.layers[:, 1], torch.tensor(plain(pair, DATA.statement)).float())
    pandas.testing.assert_frame_equal(found.rows, DATA)
    read = watch_reading(monkeypatch)
    monkeypatch.setattr("lingprobe.activations.extraction.free_bytes", lambda device: 0)
    mapped = extract(pair, DATA.statement, layers=[2, 1], cache=tmp_path / "cache", device="cpu")
    assert (read, torch.equal(mapped.heads, found.heads)) == ([], True)
    assert extract(pair, ["a"], site="mlp", heads=False).layers.shape == (1, 2, 40)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (
            {"transfer": FLIPPED.assign(label=FLIPPED.label * 2)},
            "transfer, row 0: .*0, 2, but data has 0, 1.*--label-column",
        ),
        ({"label_column": "size"}, "160 different labels.*--target-column"),
        ({"group_column": "town"}, "no column 'town' for --group-column"),
        ({"role": "user"}, "--role is for lists of messages"),
        ({"role": "judge"}, "unknown role"),
        ({"test": DATA, "split_column": "split"}, "give one"),
    ],
)
def test_bad_input_is_refused_before_the_model_loads(options, message):
    with pytest.raises(InputError, match=message):
        probe("no such model", DATA, **options)


def test_the_commands_and_the_pages_own(tiny_folder, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    named = {"label": "is it <b>/x"}
    DATA.rename(columns=named).to_csv("a.csv", index=False)
    FLIPPED.rename(columns=named).to_parquet("b.parquet")
    columns = {"label_column": [named["label"]], "target_column": "size", "group_column": "pair"}
    found = probe(tiny_folder, "a.csv", transfer={"<i>": "b.parquet"}, layers=[2], **columns, **QUICK)
    assert "<b>/x" not in found._repr_html_()
    assert main([*shlex.split(" ".join(command_parts(found.settings)))[1:], "--out", "out"]) == 0
    assert "Transfer: label, AUROC" in capsys.readouterr().out
    assert_same_scores(saved_table(tmp_path / "out"), found.table)
    assert main(["direction", "out", "--task", "label", "--layer", "2", "--out", "d.safetensors"]) == 0
    assert_close(Direction.load("d.safetensors").vector, found.probes.direction(2, "label").vector)
    assert len({picture_name(f"label:{name}") for name in ("a/b", "a b", "a_b")} - {"label-a/b.png"}) == 3


def test_a_rare_class_is_on_both_sides(pair):
    rare = Sets(DATA.assign(label=DATA.index < 2), None, None, Columns(), ["label"])
    for seed in range(5):
        own = rare.dataset(open_model(pair, "cpu"), "last", seed).columns["label"]
        assert [sum(own.labels[row] == ["True"] for row in side) for side in (own.train, own.test)] == [1, 1]


def test_sets_keep_copies_on_one_side_whatever_their_case(pair):
    sets = {"plain": DATA, "loud": DATA.assign(statement=DATA.statement.str.upper())[::-1]}
    assert not Sets(sets, None, None, Columns(), ["label"]).dataset(open_model(pair, "cpu"), "last", 0).notes


def test_numbers_written_another_way_in_another_set_are_refused(pair):
    data, other = (FLIPPED.assign(label=FLIPPED.label.map(own.__getitem__)) for own in (["0", "1"], ["0.0", "1.0"]))
    with pytest.raises(InputError, match="write each class the same way"):
        probe(pair, data, other, layers=1, **QUICK)


def test_each_formats_spelling_of_a_truth_value_is_one_class(pair):
    own, others = [False, True], ["FALSE", "TRUE"]
    data, other = (FLIPPED.assign(label=FLIPPED.label.map(names.__getitem__)) for names in (own, others))
    transfer = {"same": data, "other": other.to_dict("list"), "lone": other[other.label == others[1]]}
    found = probe(pair, data, transfer=transfer, layers=1, **QUICK)
    assert found.transfer().at["data", "same"] == found.transfer().at["data", "other"] > 0.5
    assert "label has no AUROC or recall where a class is missing: lone" in found.notes


def test_scores_join_the_frame_that_they_came_from(pair):
    probes, mixed = probe(pair, DATA, layers=numpy.int64(1), **QUICK).probes, DATA[::-7]
    expected = probes.apply(data=DATA, model=pair).label_score[mixed.index]
    for found in probes.apply(data=mixed, model=pair), probes.apply(mixed.statement, model=pair):
        pandas.testing.assert_series_equal(found.label_score, expected, atol=1e-4)


def test_a_head_refuses_sets_whose_labels_differ():
    with pytest.raises(InputError, match="data2, row 0: the column 'label' has the labels False, True, but data1"):
        train_head("no such model", [DATA, FLIPPED.astype({"label": bool})])
