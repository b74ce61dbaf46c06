"""Steps sized by what they should achieve, in units that mean the same for any model and attribute.

The gradient says, to first order, what a step will do. So each step is made just long enough to raise a bag's
log-probability by so many nats, or a classifier's score by so many of its standard deviations.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from lingprobe.decoding import Decoder, Step
from lingprobe.decoding.kv_cache import KVCache
from lingprobe.steering.attributes import Attributes
from lingprobe.steering.methods import Plain
from lingprobe.steering.methods.pplm import CacheGradientMethod
from lingprobe.steering.settings import Settings
from lingprobe_kernels import widest_float

# At strength 1, found by trial on the measures of bench/steering_quality.py.
# A bag's pressure is the nats that a step adds. It climbs by a factor for every token without one of its entries.
_FIRST_CLIMB, _EASED_CLIMB = 1.06, 1.02
_MAX_PRESSURE, _AVOIDING_PRESSURE = 5.0, 3.0
_FINISHING_PRESSURE = 5.0
_WORTH_OF_AN_ENTRY = 5.0  # nats of divergence, for each unit of pressure
_BAG_BUDGET, _HEAD_BUDGET = 0.1, 0.2  # nats of divergence that any token may have
_HEAD_LIFT = 8.0  # standard deviations
_NO_GRADIENT = 2e-15  # `kv_step` adds half of this to every norm
_MAX_STEP = 30.0  # in units of the cache's own spread

_CANDIDATES = 128  # tokens on which a mixture of the steered and the plain model is judged
_SHARES = 33  # mixtures tried
_PREFERENCE = 0.02  # nats, for the steered model over the plain one where nothing else decides


class Schedule(NamedTuple):
    first: float  # a bag's pressure at the start
    eased: float  # and after one of its entries
    related: float  # that of related words at the start
    head_upkeep: float  # the share of a head's missing lift that each step after the first makes up


class StrengthMethod(CacheGradientMethod):
    schedule = Schedule(first=0.7, eased=0.3, related=0.3, head_upkeep=0.04)

    def __init__(
        self, decoder: Decoder, cache: KVCache, contexts: list[list[int]], attributes: Attributes, settings: Settings
    ) -> None:
        super().__init__(decoder, cache, contexts, attributes, settings)
        calibration = attributes.calibration
        assert calibration is not None
        self._strength = abs(settings.strength or 0.0)
        self._rule.scales.mul_(calibration.cache_scales)
        self._pressure = torch.full_like(self._tracker.bags.emphasis, self.schedule.first)
        self._climb = torch.full_like(self._pressure, _FIRST_CLIMB)
        self._signs = torch.ones_like(self._pressure[0])
        self._pressure[:, : attributes.related] = self.schedule.related
        self._climb[:, : attributes.related] = _EASED_CLIMB
        if attributes.avoid_last:
            self._pressure[:, -1], self._climb[:, -1], self._signs[-1] = _AVOIDING_PRESSURE, 1, -1
        self._direction = None if attributes.classifier is None else _unit_direction(attributes, calibration.states)
        self._first_length = cache.lengths.clamp_min(1)  # an empty cache cannot take a step
        sought = len(attributes.bags) > attributes.avoid_last
        self._budget = self._strength * (_BAG_BUDGET * sought + _HEAD_BUDGET * (self._direction is not None))

    def prepare(self, plain: Plain) -> None:
        if self._attributes.bags:
            under_way, unused = self._tracker.weigh_for_variety(plain.log_probabilities)
            pressure = self._pressure * unused.sqrt()
            # An entry that was begun under pressure is pressed to its end.
            self._tracker.bags.emphasis.copy_(pressure + _FINISHING_PRESSURE * under_way * pressure.clamp_max(1))

    def follow(self, tokens: Tensor) -> None:
        used = self._tracker.follow(tokens)
        self._climb.masked_fill_(used, _EASED_CLIMB)
        self._pressure.mul_(self._climb).clamp_max_(_MAX_PRESSURE).masked_fill_(used, self.schedule.eased)

    def iterate(self, steered: Step, plain: Plain) -> Tensor:
        loss, drop = torch.zeros_like(self.norms[0]), torch.zeros_like(self.norms[0])
        outputs, gradients = [], []
        if self._attributes.bags or self._settings.kl_scale:
            loss, gradient = self._logit_loss(steered, plain)
            outputs, gradients = [steered.logits], [gradient]
            # Half the gradient's sum is the pressure that is still unmet: none for an avoided word that is unlikely.
            drop += self._strength * (torch.linalg.vector_norm(gradient, 1, dim=1) / 2).square()
        if self._direction is not None:
            hidden, lengths = steered.hidden.detach(), self._cache.lengths
            loss += self._attributes.class_loss((plain.hidden_sum + hidden) / plain.cache.lengths[:, None])
            missing = self._strength * _HEAD_LIFT - ((hidden - plain.step.hidden) * self._direction).sum(1)
            lift = missing.clamp_min(0) * torch.where(lengths == self._first_length, 1.0, self.schedule.head_upkeep)
            outputs.append(steered.hidden)
            gradients.append(-lift[:, None] * self._direction)
            drop += lift.square()
        if steered.logits.requires_grad:
            self.window.fill(outputs, gradients)
            self._step_down_by(drop / self._settings.num_iterations)
        return loss

    def next_logits(self, steered: Step, plain: Plain) -> tuple[Tensor, Tensor | None]:
        rewards = self._rewards(plain.log_probabilities) if self._attributes.bags else None
        arguments = steered.logits, plain.step.logits, plain.log_probabilities
        return fuse_within_budget(*arguments, rewards, self._budget, self._settings.gm_scale), None

    def _rewards(self, logits: Tensor) -> Tensor:
        """In the shape of `logits`: the nats of divergence that each token is worth, by the bags' pressures."""
        worth = self._tracker.bags.emphasis * self._signs * self._strength * _WORTH_OF_AN_ENTRY
        return self._tracker.per_token(worth, logits)

    def _step_down_by(self, drop: Tensor) -> None:
        """A step of the size that, to first order, lowers each sample's loss by `drop`, [samples]."""
        self._rule.stepsizes.zero_()
        self._step()  # only measures the norms
        # Of each layer's step, at a size of 1.
        lengths = self.norms.to(widest_float(drop.device)) ** (1 - self._settings.gamma)
        lengths *= self.norms > _NO_GRADIENT  # such a layer does not move, however small its norm
        sizes = torch.minimum(drop / (lengths * self.norms).sum(0), _MAX_STEP / lengths.norm(dim=0))
        self._rule.stepsizes.copy_(sizes.clamp_max(torch.finfo(torch.float32).max).nan_to_num(0.0))
        self._step()


def _unit_direction(attributes: Attributes, states: Tensor) -> Tensor:
    """Of the class's logit over the mean of all logits, scaled to a standard deviation of 1 on ordinary text."""
    assert attributes.classifier is not None
    with torch.enable_grad():
        state = states[:1].clone().requires_grad_()
        logits = attributes.classifier(state)[0]
        direction = torch.autograd.grad(logits[attributes.class_index] - logits.mean(), state)[0][0]
    direction = direction.to(widest_float(states.device))
    return (direction / (states.to(direction.dtype) @ direction).std()).nan_to_num(0.0, 0.0, 0.0).float()


def fuse_within_budget(
    steered: Tensor, plain: Tensor, log_plain: Tensor, rewards: Tensor | None, budget: float, most: float
) -> Tensor:
    """Logits at the share, from 0 to `most`, with the best expected reward less the divergence beyond `budget`.

    So a token departs far from the plain model only where that is likely to yield a word of the bag.
    """
    log_steered = steered.log_softmax(1)
    tokens = torch.maximum(log_steered, log_plain).topk(min(_CANDIDATES, plain.shape[1])).indices
    shift = log_steered.sub_(log_plain)
    base, lifts = log_plain.gather(1, tokens).log_softmax(1)[:, None], shift.gather(1, tokens)
    shares = torch.linspace(0, most, _SHARES, device=plain.device)
    fused = (base + shares[:, None] * lifts[:, None]).log_softmax(2)  # [samples, shares, candidates]
    probabilities = fused.clamp_min(-50).exp()
    # Past a share of 1 the preference turns, so that only a reward can carry it there.
    merits = -_PREFERENCE * (shares - 1).abs() - ((probabilities * (fused - base)).sum(2) - budget).clamp_min(0)
    if rewards is not None:
        merits += (probabilities * rewards.gather(1, tokens)[:, None]).sum(2)
    share = shares[merits.argmax(1, keepdim=True)]
    # Tokens that were not weighed are not extrapolated.
    return shift.mul_(share.clamp_max(1)).scatter_(1, tokens, share * lifts).add_(plain)
