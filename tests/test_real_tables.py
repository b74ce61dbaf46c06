"""SmolLM2 on public tables, against plain transformers and scikit-learn at the same penalty."""

import pandas
import pytest
from sklearn.linear_model import Ridge
from sklearn.metrics import roc_auc_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from bench.peers.statements import MODEL, last_states, load, logistic, pooled_states
from lingprobe import probe

pytestmark = pytest.mark.exhaustive
L2, LAYERS = 0.01, [2, 6, 10]
OPTIONS = {"layers": LAYERS, "heads": False, "l2": L2, "resamples": 0, "device": "cpu"}


@pytest.fixture(scope="module")
def plain(hub):
    hub(MODEL)
    model, tokenizer = load()
    model.layers = model.layers[: LAYERS[-1]]
    return model, tokenizer


def statements(shared, name, rows):
    table = pandas.read_csv(shared / f"data/truth/{name}.csv", nrows=rows)
    return table.assign(split=["train" if row % 8 > 1 else "test" for row in table.index])


def assert_agrees(report, task, condition, metric, expected):
    found = report.table.set_index(["task", "condition", "metric", "layer"]).value
    found = [found[task, condition, metric, layer] for layer in LAYERS]
    print(task, condition, metric, max(abs(a - b) for a, b in zip(found, expected, strict=True)))
    assert found == pytest.approx(expected, abs=0.005)


def areas(states, table, others, labels):
    trains = (table.split == "train").to_numpy()
    fits = (logistic(states[trains, layer].astype(float), table.label[trains], L2, 1e-6) for layer in LAYERS)
    return [roc_auc_score(labels, fit.decision_function(others[:, k])) for k, fit in zip(LAYERS, fits, strict=True)]


def test_truth_and_its_transfer(plain, shared):
    cities, negated = statements(shared, "cities", 400), statements(shared, "neg_cities", 200)
    report = probe(MODEL, cities, transfer={"negated": negated}, split_column="split", pool="last", **OPTIONS)
    states, others = (last_states(*plain, own.statement.tolist()) for own in (cities, negated))
    tests = (cities.split == "test").to_numpy()
    assert_agrees(report, "label", "probe", "auroc", areas(states, cities, states[tests], cities.label[tests]))
    assert_agrees(report, "label", "transfer:negated", "auroc", areas(states, cities, others, negated.label))


def test_latitude_and_longitude(plain, shared):
    places, columns = pandas.read_csv(shared / "data/places/world_place.csv")[::10], ["latitude", "longitude"]
    named = {"text_column": "name", "target_column": columns, "split_column": "is_test"}
    report = probe(MODEL, places, **named, pool="last", **OPTIONS)
    states, tests = last_states(*plain, places.name.tolist()).astype(float), places.is_test.to_numpy()
    for column in columns:
        ridge, y = make_pipeline(StandardScaler(), Ridge((~tests).sum() * L2)), places[column]
        expected = [ridge.fit(states[~tests, k], y[~tests]).score(states[tests, k], y[tests]) for k in LAYERS]
        assert_agrees(report, f"target:{column}", "probe", "r2", expected)


@pytest.mark.parametrize("role", ["assistant", "user"])
def test_chats_by_role(plain, shared, role):
    (model, tokenizer), table = plain, statements(shared, "cities", 320)
    turns = [{"user": "Tell me.", "assistant": "Yes."} | {role: text} for text in table.statement]
    chats = [
        [{"role": "system", "content": "Be brief."}, *({"role": k, "content": v} for k, v in own.items())]
        for own in turns
    ]
    report = probe(MODEL, table.assign(statement=chats), split_column="split", role=role, **OPTIONS)
    texts, pooled = [], []
    for rendered, content in zip(tokenizer.apply_chat_template(chats, tokenize=False), table.statement, strict=True):
        tokens, first = tokenizer(rendered, return_offsets_mapping=True), rendered.index(content)
        texts.append(tokens.input_ids)
        pooled.append([n for n, (a, b) in enumerate(tokens.offset_mapping) if b > first and a < first + len(content)])
    states, tests = pooled_states(model, texts, pooled), (table.split == "test").to_numpy()
    assert_agrees(report, "label", "probe", "auroc", areas(states, table, states[tests], table.label[tests]))
