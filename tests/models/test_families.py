"""One family of each kind, by the check that `python -m bench.sweep` runs on all of them."""

import pytest
import torch

from bench.sweep.probing import check
from bench.sweep.tiny import tiny_model, tiny_tokenizer
from lingprobe import InputError
from lingprobe.models.loading import open_model


def longer(*values):
    return pytest.param(*values, marks=pytest.mark.exhaustive)


@pytest.mark.parametrize(
    ("family", "probed"),
    [
        ("albert", "layers and heads"),  # one block, run again and again
        ("t5", "layers and heads"),
        ("gemma4_text", "layers and heads"),  # of two widths
        ("longformer", "layers and heads"),  # pads its input
        ("rwkv", "layers only: the model has no attention"),  # changes its weights, and its stream between blocks
        ("jetmoe", "layers only: the model has no linear projection of equal heads"),
        longer("gemma3n_text", "layers and heads"),  # four streams, and keys that layers share
        longer("qwen3_5", "layers and heads"),  # a hybrid in a multimodal wrapper
        longer("paligemma", "layers and heads"),  # looks ahead only without padding
        longer("kimi_linear", "layers and heads"),
        longer("xlnet", "layers only: the model has no linear projection of equal heads"),  # tokens come first
    ],
)
def test_what_is_read_is_the_models_own(family, probed):
    assert check(tiny_model(family), tiny_tokenizer()) == probed


def test_experts_run_in_fp64_and_a_model_that_cannot_says_so():
    model = tiny_model("mixtral", num_hidden_layers=2)
    assert open_model((model, tiny_tokenizer()), "cpu", "fp64").network.dtype == torch.float64
    assert model.config._experts_implementation != "eager"
    with pytest.raises(InputError, match="does not run in fp64, so try fp32"):
        open_model((tiny_model("xglm"), tiny_tokenizer()), "cpu", "fp64")


@pytest.mark.parametrize(("family", "reason"), [("funnel", "one state for each token"), ("mra", "only zeros")])
def test_what_cannot_be_read_is_refused(family, reason):
    with pytest.raises(InputError, match=f"unsupported architecture .*{reason}"):
        open_model((tiny_model(family), tiny_tokenizer()), "cpu")
