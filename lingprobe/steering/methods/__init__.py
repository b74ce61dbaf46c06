"""What is done at each token, with a file for each method. Importing this costs nothing."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple, Protocol

if TYPE_CHECKING:
    from torch import Tensor

    from lingprobe.decoding import Decoder, Step
    from lingprobe.decoding.kv_cache import KVCache, WindowGradient
    from lingprobe.steering.attributes import Attributes
    from lingprobe.steering.settings import Settings

# The values of the option `method`. Each class is imported on first use, so that `--help` does not wait for torch.
METHODS = {
    "primed": "lingprobe.steering.methods.primed:PrimedMethod",
    "pplm": "lingprobe.steering.methods.pplm:PPLMMethod",
    "strength": "lingprobe.steering.methods.strength:StrengthMethod",
    "direction": "lingprobe.steering.methods.direction:DirectionMethod",
    "prompted": "lingprobe.steering.methods.baselines:PromptedMethod",
    "logit-bias": "lingprobe.steering.methods.baselines:LogitBiasMethod",
}
BASELINES = "prompted", "logit-bias"  # no steering, but what it is compared with


class Plain(NamedTuple):
    """What the unsteered model made of the same tokens."""

    step: Step  # of the last token
    log_probabilities: Tensor  # [samples, vocabulary], of the next token
    hidden_sum: Tensor  # [samples, width], over all tokens but the last
    cache: KVCache  # including the last token


class SteeringMethod(Protocol):
    """One is made for each batch. At each token the loop calls `prepare`, `iterate`, `next_logits` and `follow`.

    Those calls are recorded once and replayed without Python. So they must keep their state in tensors that
    `__init__` made, change those in place, and read no tensor's value on the host.
    """

    # For a method that edits the cache by its gradient. The loop then runs the token again after each `iterate`.
    window: WindowGradient | None = None
    # Without it the plain model runs only if the push is wanted, and the loop calls just `adjust` and `follow`.
    reads_plain: bool = True

    def __init__(
        self, decoder: Decoder, cache: KVCache, contexts: list[list[int]], attributes: Attributes, settings: Settings
    ) -> None:
        """`cache` holds the steered rows, and `contexts` each one's tokens so far."""

    def prepare(self, plain: Plain) -> None:
        """Before a token's iterations."""
        return

    def iterate(self, steered: Step, plain: Plain) -> Tensor:
        """Each sample's loss, [samples]. If `steered` was run with `window`, it has gradients, and a step is due."""
        raise NotImplementedError

    def next_logits(self, steered: Step, plain: Plain) -> tuple[Tensor, Tensor | None]:
        """The logits to sample from, [samples, vocabulary], and any that the sampler is to mix in by `gm_scale`."""
        raise NotImplementedError

    def adjust(self, logits: Tensor) -> Tensor:
        """In place of `next_logits`, for a method that does not read the plain model."""
        return logits

    def follow(self, tokens: Tensor) -> None:
        """After each sample's token, [samples], is chosen."""
        return
