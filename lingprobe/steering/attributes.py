"""What a generation is steered by."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from lingprobe.steering.calibration import Calibration
from lingprobe.steering.spelling import Spelling


@dataclass(frozen=True)
class Attributes:
    bags: list[list[Spelling]]
    avoid_last: bool = False  # the last bag holds the words to avoid
    classifier: Callable[[Tensor], Tensor] | None = None  # mean hidden state -> class logits
    class_index: int = 0
    head_mask: Tensor | None = None  # [layers, kv heads]: 1 where the cache may change
    related: int = 0  # how many of the first bags hold words that are only related to those asked for
    calibration: Calibration | None = None  # if `strength` sizes the steps

    def __bool__(self) -> bool:
        return bool(self.bags) or self.classifier is not None

    def facts(self) -> object:
        """Plain values that are equal where the attributes are."""
        tensors = self.head_mask, *getattr(self.classifier, "keywords", {}).values()
        return self.bags, self.avoid_last, self.class_index, [own.tolist() for own in tensors if own is not None]

    def class_loss(self, mean_states: Tensor) -> Tensor:
        assert self.classifier is not None
        return -self.classifier(mean_states).log_softmax(1)[:, self.class_index]
