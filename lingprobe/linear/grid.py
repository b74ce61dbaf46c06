"""What the solvers share: their settings, the grid of features that they read, and the probes and scores they give."""

import copy
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Self

import torch
from torch import Tensor
from torch.nn.functional import pad

from lingprobe import defaults
from lingprobe.utils.devices import download_together, operations_for
from lingprobe.utils.errors import InputError
from lingprobe_kernels import HOST, Operations, centred_pieces, free_bytes, full_precision, piece_size, row_products

_CENTRE_ROWS = 3**3
_MIN_BUDGET = 2**25
_CPU_BUDGET = 2**28
GPU_SCRATCH = 3  # the most that a solver takes on a GPU, as a multiple of the activations that it is given

_ROWS_PER_PRODUCT = 1024
_MARGIN_SHARPNESS = 10.0

VALIDATION_SHARE = 0.2
TOLERANCE = 1e-4  # how far above its minimum a converged objective may be
MAX_ROUNDING_GAP = TOLERANCE / 5  # the most that rounding may cost an objective


class GramCache:
    """Lets fits to the same rows of one grid, such as those of several label columns, share their Gram matrices.

    The activations must not change while it is in use.
    """

    def __init__(self) -> None:
        self._kept: dict[int, tuple[Features, Tensor]] = {}

    def products(self, features: "Features", standardised: Tensor) -> Tensor:
        """Of each cell's standardised rows with each other. They must be left as they are."""
        place = features.values.data_ptr()
        if (found := self._kept.get(place)) and _are_same(found[0], features) and found[1].dtype == standardised.dtype:
            return found[1]
        if found or not standardised.is_cpu:  # a GPU's budget has room for one group's
            self._kept.clear()
        del found
        self._kept[place] = features, row_products(standardised)
        return self._kept[place][1]


def _are_same(first: "Features", second: "Features") -> bool:
    layouts = {(own.values.shape, own.values.stride(), own.values.dtype) for own in (first, second)}
    return len(layouts) == 1 and first.weights is second.weights and torch.equal(first.rows, second.rows)


@dataclass(frozen=True)
class SolverSettings:
    l2: float | str = "auto"
    backend: str = "auto"
    seed: int = 0
    max_iter: int = defaults.MAX_ITER
    validate: bool = False  # score each cell on held-out training rows, even where l2 is not chosen on them
    grams: GramCache | None = None

    def __post_init__(self) -> None:
        if not (self.l2 == "auto" if isinstance(self.l2, str) else _is_positive(self.l2)):
            raise InputError(f"l2 must be 'auto' or a positive number, not {self.l2!r}")
        if not (isinstance(self.max_iter, Integral) and self.max_iter > 0):
            raise InputError(f"the iteration limit must be a positive whole number, not {self.max_iter!r}")
        if not (isinstance(self.seed, Integral) and 0 <= self.seed < 2**63):
            raise InputError(f"the seed must be a whole number from 0 to 2**63 - 1, not {self.seed!r}")

    def gram(self, features: "Features", standardised: Tensor) -> Tensor:
        return row_products(standardised) if self.grams is None else self.grams.products(features, standardised)

    def fixed_penalties(self, cells: int, device: torch.device) -> Tensor | None:
        return None if self.l2 == "auto" else torch.full((cells,), float(self.l2), dtype=torch.float64, device=device)


def _is_positive(number: object) -> bool:
    return isinstance(number, Real) and 0 < float(number) < math.inf


@dataclass(frozen=True)
class Features:
    """Some rows of a grid of activations. Choosing rows or cells copies nothing."""

    values: Tensor  # [all rows, cells, width]
    rows: Tensor
    weights: Tensor | None = None  # of those rows in a fit: fp64, above 0

    @classmethod
    def of(cls, values: Tensor) -> "Features":
        return cls(values, torch.arange(len(values), device=values.device))

    @property
    def cells(self) -> int:
        return self.values.shape[1]

    @property
    def width(self) -> int:
        return self.values.shape[2]

    @property
    def dtype(self) -> torch.dtype:
        """What to compute in: 16-bit activations overflow when squared."""
        needs_fp64 = self.values.itemsize > (4 if self.values.is_floating_point() else 2)
        return torch.float64 if needs_fp64 else torch.float32

    def take(self, rows: Tensor | slice) -> "Features":
        return Features(self.values, self.rows[rows], None if self.weights is None else self.weights[rows])

    def select(self, cells: slice) -> "Features":
        return Features(self.values[:, cells], self.rows, self.weights)

    def group_size(self, bytes_per_cell: int) -> int:
        """How many cells to fit together, given the working memory that each needs."""
        if self.values.is_cuda:  # each group costs as many launches as the whole grid would
            budget = min(GPU_SCRATCH * max(self.values.nbytes, _MIN_BUDGET), free_bytes(self.values.device) // 2)
        else:
            budget = min(max(self.values.nbytes, _MIN_BUDGET), _CPU_BUDGET)
        groups = -(-self.cells // max(budget // bytes_per_cell, 1))
        return -(-self.cells // groups)

    def scratch(self, bytes_per_cell: int, gram_bytes: int, device: torch.device) -> int:
        """The bytes of a group, and of the Gram matrices that tasks share. A GPU can take one cell at a time."""
        if device != HOST:
            return bytes_per_cell
        return self.group_size(bytes_per_cell) * bytes_per_cell + self.cells * gram_bytes

    def centre(self) -> Tensor:
        """A typical value of each feature, to subtract before squaring.

        The intercept is free, so any value near the mean will do. A median of a few rows needs no pass
        over the data, and turns a constant feature into exact zeros.
        """
        places = torch.linspace(0.02, 0.98, _CENTRE_ROWS, device=self.rows.device)
        if self.weights is None:
            few = (places * len(self.rows)).long()
        else:  # rows that hardly count may lie anywhere
            running = self.weights.cumsum(0)
            few = torch.searchsorted(running, running[-1] * places)
        values = self.values.index_select(0, self.rows[few]).to(self.dtype)
        while len(values) > 1:  # medians of three, at a fraction of the cost of `median`
            first, second, third = values.chunk(3)
            values = third.clamp(torch.minimum(first, second), torch.maximum(first, second))
        return values[0]

    def centred(self, centre: Tensor) -> Iterator[tuple[slice, Tensor]]:
        return centred_pieces(self.values, self.rows, centre)

    def variances(self, ops: Operations, centre: Tensor) -> Tensor:
        if self.weights is None:
            return ops.variances(self.values, self.rows, centre)
        return self.means_and_variances(ops, centre)[1]

    def means_and_variances(self, ops: Operations, centre: Tensor) -> tuple[Tensor, Tensor]:
        """The means are measured from `centre`."""
        if self.weights is None:
            return ops.means_and_variances(self.values, self.rows, centre)
        shares, sums = self.weights / self.weights.sum(), self.weights.new_zeros(2, centre.numel())
        for part, piece in self.centred(centre):
            own, flat = shares[part].to(piece.dtype), piece.flatten(1)
            sums[0] += own @ flat
            sums[1] += own @ flat.square_()
        return sums[0].view_as(centre), (sums[1] - sums[0].square()).view_as(centre)

    def require_finite(self, summary: Tensor) -> None:
        """`summary` is anything that every value went into, so that good data costs no pass of its own."""
        if summary.isfinite().all():
            return
        for part, piece in self.centred(summary.new_zeros(self.cells, self.width, dtype=self.dtype)):
            if len(bad := (~piece.isfinite()).flatten(1).any(1).nonzero()):
                kind = "NaN" if piece[bad[0]].isnan().any() else "an infinite value"
                raise InputError(f"the activations contain {kind}, first in row {int(self.rows[part][bad[0]])}")
        raise InputError(f"the activations are too large to compute with in {self.dtype}; scale them down")

    def inverse_deviation(self, variance: Tensor) -> Tensor:
        """What standardises each feature. It is 0 for a constant one, which thus gets no weight."""
        self.require_finite(variance)
        return torch.where(variance > torch.finfo(self.dtype).tiny, variance.rsqrt(), 0.0)


class PerCell:
    """A record whose tensors, and those of the records like it within, have the cell as their first axis."""

    def select(self, cells: Tensor) -> Self:
        chosen = copy.copy(self)
        for name, value in vars(self).items():
            if isinstance(value, Tensor):
                vars(chosen)[name] = value.index_select(0, cells)
            elif isinstance(value, PerCell):
                vars(chosen)[name] = value.select(cells)
        return chosen


class CellRecord(PerCell):
    """One that holds nothing but such tensors."""

    @classmethod
    def join(cls, parts: Sequence[Self]) -> Self:
        return cls(**{name: torch.cat([vars(part)[name] for part in parts]) for name in vars(parts[0])})

    def to(self, device: torch.device) -> Self:
        tensors = vars(self)
        if device.type != "cpu" or not all(own.is_cuda for own in tensors.values()):
            return type(self)(**{name: own.to(device) for name, own in tensors.items()})
        return type(self)(**dict(zip(tensors, download_together(list(tensors.values())), strict=True)))

    def overwrite(self, cells: slice, others: Self) -> None:
        for name, value in vars(self).items():
            value[cells] = vars(others)[name]


@dataclass(frozen=True)
class ProbeGrid(CellRecord):
    """outputs = coef · (x - centre) + intercept. Centring first keeps large means from eating the precision."""

    centre: Tensor  # [cells, width]
    coef: Tensor  # [cells, outputs, width]
    intercept: Tensor  # [cells, outputs]
    l2: Tensor  # [cells], as are the rest
    iterations: Tensor
    converged: Tensor
    validation: Tensor  # accuracy or R² on held-out training rows, of a fit to the others; NaN if none were held out

    def uncentred_intercept(self) -> Tensor:
        return (self.intercept - (self.coef.double() @ self.centre.double()[..., None])[..., 0]).to(self.coef)

    def outputs(self, features: Features, backend: str = "auto") -> Tensor:
        """[rows, cells, outputs]"""
        result = self.intercept.new_empty(len(features.rows), *self.intercept.shape)
        for rows, cells, piece in self._pieces(features, backend):
            result[rows, cells] = piece.permute(2, 0, 1)
        return result

    def top_classes(self, features: Features, backend: str = "auto") -> Tensor:
        """[rows, cells]: the first largest output, without ever holding all of them."""
        result = features.rows.new_empty(features.cells, len(features.rows))
        for rows, cells, piece in self._pieces(features, backend):
            result[cells, rows] = piece.max(1).indices
        return result.T

    def probabilities(self, features: Features, labels: Tensor, backend: str) -> Tensor:
        """[rows, cells]: of each row's own label."""
        result = self.intercept.new_empty(features.cells, len(features.rows))
        for rows, cells, piece in self._pieces(features, backend):
            result[cells, rows] = piece.softmax(1).gather(1, labels[rows].expand(len(piece), 1, -1))[:, 0]
        return result.T

    @torch.inference_mode()
    def _pieces(self, features: Features, backend: str) -> Iterator[tuple[slice, slice, Tensor]]:
        """(which rows, which cells, their outputs as [cells, outputs, rows])"""
        dtype = torch.promote_types(features.dtype, self.centre.dtype)
        size, outputs = piece_size(self.centre.device), self.coef.shape[1]
        is_small = len(features.rows) * self.centre.numel() < size  # not worth loading compiled code for
        project = operations_for("torch" if is_small else backend, self.centre.device).project
        step = max(size // (min(_ROWS_PER_PRODUCT, len(features.rows) or 1) * max(features.width, outputs)), 1)
        total = self.intercept.new_zeros(())
        for first in range(0, features.cells, step):
            cells = slice(first, first + step)
            group, centre = features.select(cells), self.centre[cells].to(dtype)
            at_once = max(size // (group.cells * outputs), 1)
            for start in range(0, len(group.rows), at_once):
                rows = slice(start, start + at_once)
                with full_precision(centre.device):
                    piece = project(group.values, group.rows[rows], centre, self.coef[cells])
                total += piece[:, 0].sum()
                yield rows, cells, piece + self.intercept[cells, :, None]
        features.require_finite(total)


def hold_out(groups: Tensor, share: float, seed: int) -> tuple[Tensor, Tensor]:
    """Indices of the rows kept and of the rows held out: whole groups, near to `share` of the rows."""
    group_of_row, sizes = numbered_groups(groups)
    order = torch.randperm(len(sizes), generator=torch.Generator().manual_seed(int(seed)), device=HOST)
    count = int((sizes[order].cumsum(0)[:-1] - share * len(groups)).abs().argmin()) + 1
    held = torch.isin(group_of_row, order[:count])
    return (~held).nonzero()[:, 0].to(groups.device), held.nonzero()[:, 0].to(groups.device)


def numbered_groups(groups: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's group, counted from 0, and the groups' sizes, on the host."""
    _, group_of_row, sizes = groups.cpu().unique(return_inverse=True, return_counts=True)
    if len(sizes) < 2:
        raise InputError("choosing l2 needs more than one sample or group of training rows; give more, or a fixed l2")
    return group_of_row, sizes


def weighted_mean(values: Tensor, weights: Tensor | None, axis: int = 0) -> Tensor:
    """`weights` lie along that axis; None stands for equal ones."""
    return values.mean(axis) if weights is None else values.movedim(axis, -1) @ (weights / weights.sum()).to(values)


def weighted_variance(values: Tensor, weights: Tensor | None) -> Tensor:
    return weighted_mean((values - weighted_mean(values, weights)).square_(), weights)


def accuracy(predicted: Tensor, truth: Tensor, weights: Tensor | None = None) -> Tensor:
    """Of predictions [rows, cells], against the truth [rows]."""
    right = predicted == truth[:, None]
    return right.sum(0).double() / len(truth) if weights is None else weighted_mean(right.double(), weights)


def near_accuracy(margins: Tensor) -> Tensor:
    """For each of the rows, along the last axis. Near misses and narrow wins count in part, which is far less noisy."""
    # A strong penalty shrinks every margin, which alone must not count against it.
    typical = margins.abs().mean(-1, keepdim=True).clamp(1e-12, 1)
    return (margins * (_MARGIN_SHARPNESS / typical)).sigmoid()


def r2(predicted: Tensor, truth: Tensor, weights: Tensor | None = None) -> Tensor:
    """Of [rows, cells, targets], averaged over the targets. A constant target scores 1 if met and 0 if not."""
    truth = truth.double()
    residual = weighted_mean((predicted - truth[:, None]).square_(), weights)
    counted = truth if weights is None else truth[weights > 0]
    varies = (counted != counted[0]).any(0)
    return torch.where(varies, 1 - residual / weighted_variance(truth, weights), (residual == 0).double()).mean(1)


def spearman(predicted: Tensor, truth: Tensor) -> Tensor:
    """Along the last axis. Ties share their mean rank; a constant scores 0."""
    return torch.linalg.vecdot(_Ranking(predicted).unit_ranks, _Ranking(truth).unit_ranks)


def spearman_influence(predicted: Tensor, truth: Tensor) -> tuple[Tensor, Tensor]:
    """The correlation of each cell, [cells, rows], with the truth, and its derivative by each row's weight.

    A heavier row counts for more in the correlation of the ranks, and also raises the rank of every row above it.
    """
    first, second = _Ranking(predicted, torch.float64), _Ranking(truth, torch.float64)
    u, v = first.unit_ranks, second.unit_ranks
    correlation = torch.linalg.vecdot(u, v)[:, None]
    direct = u * v - correlation / 2 * (u.square() + v.square())
    return correlation[:, 0], direct + first.lifting(v - correlation * u) + second.lifting(u - correlation * v)


class _Ranking:
    """Of values along the last axis. `unit_ranks` are centred and of length 1, or all 0."""

    def __init__(self, values: Tensor, dtype: torch.dtype = torch.float32) -> None:
        ordered, self._order = values.contiguous().sort(-1)
        count = values.shape[-1]
        places = torch.arange(count, device=values.device)
        differs = ordered[..., 1:] != ordered[..., :-1]
        # For each sorted value, where its run of ties begins and ends.
        self._first = (pad(differs, (1, 0)) * places).cummax(-1).values
        self._past = count - (pad(differs, (0, 1)).flip(-1) * places).cummax(-1).values.flip(-1)
        ranks = (self._first + self._past - count).to(dtype) / 2
        self._scale = (1 / ranks.norm(dim=-1, keepdim=True)).nan_to_num(posinf=0.0)
        self.unit_ranks = torch.empty_like(ranks).scatter_(-1, self._order, ranks * self._scale)

    def lifting(self, factors: Tensor) -> Tensor:
        """What each row's weight does to Σ factors · unit_ranks, through the rows' ranks. The factors sum to 0."""
        order, first, past = (part.expand_as(factors) for part in (self._order, self._first, self._past))
        below = pad(factors.gather(-1, order).cumsum(-1), (1, 0))
        lifted = (below.gather(-1, first) + below.gather(-1, past)) * (-self._scale / 2)
        return torch.empty_like(lifted).scatter_(-1, order, lifted)
