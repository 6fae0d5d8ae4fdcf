"""The table of ops. Each case is one way to call an op, and every generic test runs all of them."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch

import torchops
from tests import oracle
from torchops.ops._batch_norm import batch_norm


class Inputs:
    """Seeded random arguments for a batch of ``B`` rows, ``T`` steps and ``C`` channels."""

    def __init__(self, B=3, T=6, C=4, dtype=torch.float64, device="cpu", seed=0):
        self.B, self.T, self.C, self.dtype, self.device = B, T, C, dtype, device
        self.random = {"generator": torch.Generator().manual_seed(seed), "device": "cpu"}

    def data(self, *shape):
        shape = shape or (self.B, self.T, self.C)
        values = torch.randn(2, *shape, dtype=torch.float64, **self.random)
        if self.dtype.is_complex:
            values = torch.complex(*values)
        elif self.dtype == torch.bool:
            values = values[0] > 0
        elif self.dtype.is_floating_point:
            values = values[0]
        else:
            values = (values[0] * 9).round() if self.dtype.is_signed else (values[0] * 9).abs()
        return values.to(self.device, self.dtype, copy=True)

    def index(self, low, high, *shape):
        return torch.randint(low, high, shape, **self.random).to(self.device)

    def mask(self, *shape):
        """A mask with holes whose first row is empty."""
        mask = self.index(0, 3, *(shape or (self.B, self.T))) > 0
        mask[:1] = False
        return mask

    def weights(self, *shape):
        values = torch.rand(shape, dtype=torch.float64, **self.random) + 0.5
        return values.to(self.device, torch.float64 if self.dtype.itemsize > 4 else torch.float32)


def batch_norm_function(x, mask, weight, bias, *, channel_dim=1, running=None, lengths=None):
    """What ``MaskedBatchNorm`` calls. With ``running``, a mean and a variance, it is in eval."""
    channels, statistics = x.shape[channel_dim], [None, None]
    if running:
        statistics = [torch.full((channels,), float(n), device=x.device) for n in running]
    options = {"lengths": lengths, "channels": channels, "channel_dim": channel_dim}
    options |= {"training": not running, "momentum": None, "eps": 1e-5}
    return batch_norm(x, mask, weight, bias, *statistics, None, **options)


class Case(NamedTuple):
    name: str  # the op, then a dash and what is special about the call
    make: Callable  # Inputs -> tensors; floating ones are differentiable, others are positions
    call: Callable  # (op, *tensors) -> result; also called with the oracle and NumPy arrays
    kinds: str = "fcib"  # floating, complex, integer, bool
    checks: type | None = None  # raised if the last tensor holds a value that is out of range
    static: bool = True  # whether the result's shape is independent of values
    returns_bools: bool = False  # whatever its input's dtype, so that it has no derivative

    @property
    def op(self):
        return self.name.split("-")[0]

    @property
    def function(self):
        return batch_norm_function if self.op == "MaskedBatchNorm" else getattr(torchops, self.op)

    @property
    def in_place(self):
        return self.op.endswith("_")

    def __call__(self, *tensors):
        """Run torchops, on a copy of the first tensor if that would change."""
        if self.in_place:
            tensors = (tensors[0].clone(), *tensors[1:])
        return self.call(self.function, *tensors)

    def __str__(self):
        return self.name


def passing(**options):
    return lambda op, *tensors: op(*tensors, **options)


def segments_for(x):
    """The ``Segments`` class that goes with data ``x``: the oracle's for an array."""
    return oracle.Segments if isinstance(x, np.ndarray) else torchops.Segments


def _gathers():
    def wild(i):
        return i.data(), i.index(-2, i.T + 2, i.B, 5)

    def points(i, over):
        return i.data(i.B, i.T, i.T + 1, i.C), i.index(-over, i.T + over, i.B, 5, 2)

    yield Case(
        "batch_gathering",
        lambda i: (i.data(), i.index(0, i.T, i.B, 5)),
        passing(),
        checks=IndexError,
    )
    yield Case(
        "batch_gathering-one index for all rows",
        lambda i: (i.data(), i.index(0, i.C, 1, 2, 3)),
        passing(dim=-1, batch_dims=1),
        checks=IndexError,
    )
    yield Case(
        "batch_gathering-one row for all indices",
        lambda i: (i.data(1, 2, i.T, i.C), i.index(0, i.T, i.B, 2, 5)),
        passing(batch_dims=2),
        checks=IndexError,
    )
    for policy in ("fill", "wrap", "clamp", "reflect"):
        yield Case(f"batch_gathering-{policy}", wild, passing(out_of_range=policy, fill_value=1))
    yield Case(
        "gathering", lambda i: (i.data(), i.index(0, i.T, 2, 3)), passing(dim=1), checks=IndexError
    )
    yield Case(
        "batch_gathering-labels",
        lambda i: (i.data(), i.index(0, i.C, i.B, i.T)),
        passing(batch_dims=2, ignore_index=1, fill_value=1),
        checks=IndexError,
    )
    yield Case("batch_gathering_nd", lambda i: points(i, 0), passing(), checks=IndexError)
    yield Case("batch_gathering_nd-fill", lambda i: points(i, 2), passing(out_of_range="fill"))
    yield Case("gathering_where", lambda i: (i.data(), i.mask()), passing(), static=False)


def _scatters():
    def writes(over):
        return lambda i: (i.data(), i.data(i.B, 7, i.C), i.index(-over, i.T + over, i.B, 7))

    def scatter(**options):
        return lambda op, x, updates, indices: op(x, indices, updates, **options)

    yield Case("batch_scattering", writes(0), scatter(), checks=IndexError)
    yield Case("batch_scattering-drop", writes(2), scatter(out_of_range="drop"))
    yield Case("batch_scattering-sum", writes(2), scatter(reduce="sum", out_of_range="wrap"))
    yield Case(
        "batch_scattering-amax", writes(2), scatter(reduce="amax", out_of_range="drop"), "fib"
    )
    yield Case("batch_scattering-amin", writes(0), scatter(reduce="amin"), "fib", IndexError)
    yield Case("batch_scattering_", writes(0), scatter(), checks=IndexError)
    yield Case("batch_scattering_-drop", writes(2), scatter(out_of_range="drop"))
    yield Case("batch_scattering-ignore", writes(0), scatter(ignore_index=1), checks=IndexError)
    yield Case(
        "batch_scattering_-paged",
        lambda i: (i.data(i.T, i.C), i.data(i.B, i.C), i.index(0, 3, i.B)),
        scatter(batch_dims=0, ignore_index=1),
    )
    yield Case("batch_scattering_-sum", writes(2), scatter(reduce="sum", out_of_range="drop"))
    yield Case("batch_scattering_-amax", writes(0), scatter(reduce="amax"), "fib", IndexError)
    yield Case(
        "batch_scattering-a number",
        lambda i: (i.data(), i.index(0, i.C, 1, 2)),
        lambda op, x, indices: op(x, indices, 1, dim=2),
        checks=IndexError,
    )


def _pools():
    fractional = {"avg": "fc", "var": "fc", "std": "fc"}
    kinds = {"sum": "fcib", "max": "fib", "min": "fib", "first": "fcib", "last": "fcib"}
    kinds |= {"logsumexp": "f", "prod": "fci", "quantile": "f"}
    for name, kind in {**fractional, **kinds}.items():
        op = f"global_{name}_pool"
        finite = {"empty": 0} if name == "logsumexp" else {}  # for finite differences
        yield Case(op, lambda i: (i.data(), i.mask()), passing(**finite), kind)
        yield Case(
            f"{op}-no mask",
            lambda i: (i.data(),),
            passing(keepdim=name in ("sum", "std", "last")),
            kind,
        )
        yield Case(
            f"{op}-channels first with lengths",
            lambda i: (i.data(i.B, i.C, i.T, 3), i.index(0, 4, i.B, 2)),
            lambda op, x, lengths: op(x, dim=(2, 3), lengths=lengths, empty=1),
            kind,
            ValueError,
        )
        yield Case(
            f"{op}-segments",
            lambda i: (i.data(), i.index(-1, i.C, i.B, i.T)),
            lambda op, x, ids, finite=finite: op(
                x, segments=segments_for(x).from_ids(ids, x.shape[2]), **finite
            ),
            kind,
        )
        if name in ("avg", "max", "last"):  # some kernels decline a batch with an empty row
            yield Case(
                f"{op}-no empty row",
                lambda i: (i.data(), i.mask() | (torch.arange(i.T, device=i.device) == 1)),
                passing(),
                kind,
            )
        if name in (*fractional, "sum"):
            more = {"correction": 0.25} if name == "var" else {}
            yield Case(
                f"{op}-weights",
                lambda i: (i.data(), i.weights(i.B, i.T), i.mask()),
                lambda op, x, weights, mask, more=more: op(x, mask, weights=weights, **more),
                "fc",
            )
    yield Case(
        "global_prod_pool-a zero",
        lambda i: (i.data().index_fill(1, i.index(0, i.T, 1), 0), i.mask()),
        passing(),
        "fc",
    )
    yield Case(
        "global_avg_pool-dtype", lambda i: (i.data(), i.mask()), passing(dtype=torch.float64), "fib"
    )
    yield Case(
        "global_quantile_pool-several",
        lambda i: (i.data(), i.mask()),
        passing(q=[0.0, 0.3, 1.0], interpolation="midpoint"),
        "f",
    )
    yield Case(
        "global_quantile_pool-several segments",
        lambda i: (i.data(), i.index(-1, 3, i.B, i.T)),
        lambda op, x, ids: op(
            x, segments=segments_for(x).from_ids(ids, 3), q=(0.25, 0.5), interpolation="higher"
        ),
        "fib",
    )
    yield Case(
        "global_std_pool-as in batch norm",
        lambda i: (i.data(i.B + 1, i.C, i.T), i.mask(i.B + 1, i.T)),
        passing(dim=(0, 2)),
        "fc",
    )
    yield Case(
        "global_avg_pool-as in batch norm with lengths",
        lambda i: (i.data(i.B + 1, i.C, i.T), i.index(0, i.T + 1, i.B + 1)),
        lambda op, x, lengths: op(x, dim=(0, 2), lengths=lengths),
        "fc",
        ValueError,
    )
    yield Case(
        "global_max_pool-indices",
        lambda i: (i.data(i.B, i.T, 3, i.C), i.mask(i.B, i.T, 3)),
        passing(return_indices=True),
        "fib",
    )
    yield Case(
        "sequence_mask-left",
        lambda i: (i.index(0, 8, i.B),),
        passing(size=7, side="left"),
        "f",
        ValueError,
        returns_bools=True,
    )
    yield Case(
        "sequence_mask",
        lambda i: (i.index(0, 8, i.B, 2),),
        passing(size=7),
        "f",
        ValueError,
        returns_bools=True,
    )


def _segments():
    def runs(i):
        return i.index(0, i.T // 3 + 1, i.B, 3)

    def by_lengths(**options):
        def call(op, x, lengths):
            return op(x, segments=segments_for(x).from_lengths(lengths, x.shape[1]), **options)

        return call

    def weighted(op, x, weights, mask, ids):
        segments = segments_for(x).from_ids(ids, 3)
        return op(x, mask, dim=1, weights=weights, segments=segments, empty=1)

    def spans(i):
        starts = i.index(0, i.T - 2, i.B, 4)
        return i.data(), starts, starts + i.index(0, 3, i.B, 4)

    for name in ("avg", "var"):
        yield Case(
            f"global_{name}_pool-shared segments with a mask and weights",
            lambda i: (i.data(), i.weights(i.B, i.T), i.mask(), i.index(-1, 3, i.T)),
            weighted,
            "fc",
        )
    yield Case(
        "global_min_pool-segments from lengths with indices",
        lambda i: (i.data(), runs(i)),
        by_lengths(return_indices=True),
        "fib",
    )
    yield Case(
        "global_sum_pool-segments from offsets",
        lambda i: (
            i.data(i.T, i.B),
            torch.nn.functional.pad(i.index(0, i.T // 3 + 1, 3), (1, 0)).cumsum(0),
        ),
        lambda op, x, cu: op(x, segments=segments_for(x).from_offsets(cu, x.shape[0])),
    )
    yield Case(
        "global_max_pool-segments from spans",
        spans,
        lambda op, x, a, b: op(
            x, segments=segments_for(x).from_spans(a, b, x.shape[1]), return_indices=True
        ),
        "fib",
        static=False,
    )
    yield Case(
        "global_avg_pool-segments from spans",
        spans,
        lambda op, x, a, b: op(x, segments=segments_for(x).from_spans(a, b, x.shape[1])),
        "fc",
        static=False,
    )
    for op, options in (
        ("masked_softmax", {}),
        ("masked_log_softmax", {"fill_value": 1}),
        ("masked_entropy", {}),
    ):
        yield Case(op, lambda i: (i.data(i.B, i.C, i.T), i.mask()), passing(**options), "f")
        yield Case(f"{op}-segments", lambda i: (i.data(), runs(i)), by_lengths(**options), "f")
    yield Case(
        "masked_softmax-lengths and dtype",
        lambda i: (i.data(), i.index(0, i.T + 1, i.B)),
        lambda op, x, lengths: op(x, dim=1, lengths=lengths, dtype=torch.float64),
        "f",
        ValueError,
    )


def _gathered_pools():
    def table(i):
        return i.data((i.B + 1) * i.T + 1, i.C)

    def bags(i):
        """The first row is dropped, and its indices are out of range."""
        indices = i.index(0, i.T, i.B, i.T)
        indices[:1] = -1
        return table(i), i.mask(), indices

    def edges(i):
        return i.index(-1, 3, i.T + i.B), i.index(0, i.T, i.T + i.B)

    def by_edges(op, x, targets, sources, **options):
        return op(x, indices=sources, segments=segments_for(x).from_ids(targets, 3), **options)

    kinds = {"avg": "fc", "sum": "fcib", "max": "fib", "last": "fcib", "std": "fc", "quantile": "f"}
    for name, kind in kinds.items():
        op = f"global_{name}_pool"
        yield Case(f"{op}-gathered", bags, lambda op, x, mask, i: op(x, mask, indices=i), kind)
        yield Case(
            f"{op}-gathered segments", lambda i: (i.data(i.T, i.C), *edges(i)), by_edges, kind
        )
    yield Case(
        "global_avg_pool-gathered with weights",
        lambda i: (table(i), i.weights(i.B, i.T), i.index(0, i.T, i.B, i.T)),
        lambda op, x, weights, indices: op(x, indices=indices, weights=weights),
        "fc",
        IndexError,
    )
    for name, tail in (("heads", lambda i: (2,)), ("channels", lambda i: (2, i.C))):
        yield Case(
            f"global_sum_pool-gathered segments with weights for {name}",
            lambda i, tail=tail: (i.data(i.T, 2, i.C), i.weights(i.T + i.B, *tail(i)), *edges(i)),
            lambda op, x, weights, *edges: by_edges(op, x, *edges, weights=weights),
            "fc",
        )
    yield Case(
        "global_min_pool-gathered segments with indices",
        lambda i: (i.data(i.T, i.C), *edges(i)),
        lambda op, *tensors: by_edges(op, *tensors, return_indices=True),
        "fib",
    )
    yield Case(
        "global_last_pool-indices", lambda i: (i.data(), i.mask()), passing(return_indices=True)
    )
    yield Case(
        "global_first_pool-segments with indices",
        lambda i: (i.data(), i.index(-1, 3, i.B, i.T)),
        lambda op, x, ids: op(x, segments=segments_for(x).from_ids(ids, 3), return_indices=True),
    )


def _pools_over_each_row_s_table():
    def neighbours(i):
        """Three points in each row have T neighbours. Those of the first row are all padding."""
        indices = i.index(0, i.T, i.B, 3, i.T)
        indices[:1] = -1
        return i.data(), i.mask(i.B, 3, i.T), indices

    def over_neighbours(op, x, mask, indices):
        return op(x, mask, indices=indices, batch_dims=1, dim=2, empty=0)

    for name, kinds in {"max": "fib", "sum": "fcib", "logsumexp": "f"}.items():
        yield Case(f"global_{name}_pool-neighbours", neighbours, over_neighbours, kinds)
    yield Case(
        "global_avg_pool-neighbours with weights",
        lambda i: (i.data(), i.weights(i.B, 5), i.index(0, i.T, i.B, 5)),
        lambda op, x, weights, indices: op(x, indices=indices, weights=weights, batch_dims=1),
        "fc",
        IndexError,
    )


def _batch_norms():
    def parameters(i):
        return i.weights(i.C), i.weights(i.C) - 1

    yield Case(
        "MaskedBatchNorm",
        lambda i: (i.data(), *parameters(i), i.mask()),
        lambda op, x, weight, bias, mask: op(x, mask, weight, bias, channel_dim=-1),
        "f",
    )
    yield Case(
        "MaskedBatchNorm-channels first with no mask",
        lambda i: (i.data(i.B, i.C, i.T), *parameters(i)),
        lambda op, x, weight, bias: op(x, None, weight, bias),
        "f",
    )
    yield Case(
        "MaskedBatchNorm-channels first in eval",
        lambda i: (i.data(i.B, i.C, i.T), *parameters(i), i.index(0, i.T + 1, i.B)),
        lambda op, x, weight, bias, n: op(x, None, weight, bias, running=(1, 4), lengths=n),
        "f",
        ValueError,
    )


def _sequences():
    def masked(i):
        return i.data(), i.mask()

    def by_ids(**options):
        return lambda op, x, ids: op(x, segments=segments_for(x).from_ids(ids, 3), **options)

    def with_position_ids(i):
        """The ids mostly rise by 1. Some jump and some are 0, which alone may repeat."""
        draws = i.index(0, 6, i.B, i.T)
        return i.data(), i.mask(), (1 + (draws == 5)).cumsum(1) * (draws > 0)

    def by_position_ids(**options):
        def call(op, x, mask, position_ids):
            segments = segments_for(x).from_position_ids(position_ids, x.shape[1], mask=mask)
            return op(x, segments=segments, **options)

        return call

    def by_lengths(**options):
        return lambda op, x, lengths: op(x, dim=2, lengths=lengths, **options)

    ops = [
        ("masked_standardize", {}, {"correction": 1, "eps": 0, "std_eps": 0.1}, "f"),
        ("masked_cumsum", {"discount": 0.5, "reverse": True}, {"discount": 0.9}, "fc"),
        ("masked_shift", {"by": -1, "fill_value": 1}, {"by": 2}, "fcib"),
        ("masked_topk", {"k": 2, "empty": 0}, {"k": 5, "largest": False, "empty": 1}, "fib"),
        ("masked_flip", {"fill_value": 1}, {}, "fcib"),
        ("masked_sort", {"descending": True, "fill_value": 1}, {}, "fib"),
        ("masked_cumprod", {"reverse": True, "exclusive": True}, {}, "fci"),
    ]
    for op, usual, other, kinds in ops:
        yield Case(op, masked, passing(**usual), kinds)
        yield Case(f"{op}-no mask", lambda i: (i.data(),), passing(**other), kinds)
        yield Case(
            f"{op}-channels first with lengths",
            lambda i: (i.data(i.B, i.C, i.T), i.index(0, i.T + 1, i.B)),
            by_lengths(**other),
            kinds,
            ValueError,
        )
        yield Case(
            f"{op}-segments", lambda i: (i.data(), i.index(-1, 3, i.B, i.T)), by_ids(**other), kinds
        )
        yield Case(
            f"{op}-segments from position ids",
            with_position_ids,
            by_position_ids(**usual),
            kinds,
        )
    yield Case("masked_cumsum-undiscounted", masked, passing(reverse=True))
    yield Case(
        "masked_cumsum-undiscounted segments",
        lambda i: (i.data(), i.index(-1, 3, i.B, i.T)),
        by_ids(),
    )

    def gated(op, x, discount, initial, mask):
        return op(x, mask, discount=discount, initial=initial, reverse=True)

    def gated_segments(op, x, discount, initial, ids):
        return by_ids(discount=discount, initial=initial, exclusive=True)(op, x, ids)

    yield Case(
        "masked_cumsum-a discount for each step, and initial",
        lambda i: (i.data(), i.weights(i.B, i.T) - 1, i.data(i.B, i.C), i.mask()),
        gated,
        "fc",
    )
    yield Case(
        "masked_cumsum-exclusive segments with a discount for each value",
        lambda i: (
            *(i.data(), i.weights(i.B, i.T, i.C), i.data(i.B, 3, i.C)),
            i.index(-1, 3, i.B, i.T),
        ),
        gated_segments,
        "fc",
    )
    yield Case("masked_cumsum-offsets", masked, passing(exclusive=True, initial=1))
    yield Case(
        "masked_shift-initial",
        lambda i: (i.data(), i.data(i.B, i.C), i.mask()),
        lambda op, x, initial, mask: op(x, mask, by=-1, initial=initial),
    )
    yield Case(
        "masked_shift-segments with initial",
        lambda i: (i.data(), i.data(i.B, 3, i.C), i.index(-1, 3, i.B, i.T)),
        lambda op, x, initial, ids: by_ids(by=2, initial=initial)(op, x, ids),
    )
    yield Case("forward_fill", masked, passing(fill_value=1))
    yield Case(
        "forward_fill-segments backwards",
        lambda i: (i.data(), i.mask(), i.index(-1, 3, i.B, i.T)),
        lambda op, x, mask, ids: by_ids(mask=mask, reverse=True)(op, x, ids),
    )

    def back_again(op, x, ids):
        segments = segments_for(x).from_ids(ids, 3)
        return segments.broadcast(op(x, segments=segments), fill_value=1)

    yield Case(
        "global_last_pool-segments broadcast back",
        lambda i: (i.data(), i.index(-1, 3, i.B, i.T)),
        back_again,
    )


def _logits():
    extras = {"return_entropy": True, "return_logsumexp": True, "return_argmax": True}
    yield Case(
        "gathering_log_softmax",
        lambda i: (i.data(), i.index(0, i.C, i.B, i.T)),
        passing(),
        "f",
        IndexError,
    )
    yield Case(
        "gathering_log_softmax-a mask and the entropy",
        lambda i: (i.data(), i.index(0, i.C, i.B, i.T), i.mask()),
        passing(temperature=0.7, return_entropy=True),
        "f",
    )
    yield Case(
        "gathering_log_softmax-several labels and a dtype",
        lambda i: (i.data(), i.index(0, i.C, i.B, i.T, 2)),
        passing(ignore_index=1, dtype=torch.float64),
        "f",
        IndexError,
    )
    yield Case(
        "gathering_log_softmax-a temperature for each row",
        lambda i: (i.data(), i.weights(i.B, 1), i.index(0, i.C, i.B, i.T), i.mask()),
        lambda op, x, t, *others: op(x, *others, temperature=t, **extras),
        "f",
    )
    yield Case(
        "gathering_log_softmax-the log-sum-exp and the argmax",
        lambda i: (i.data(), i.index(0, i.C, i.B, i.T)),
        passing(ignore_index=1, return_logsumexp=True, return_argmax=True),
        "f",
        IndexError,
    )

    def head(i):
        """So coarse that half precision holds the logits."""
        given = i.data(), i.data(i.T + 1, i.C), i.data(i.T + 1)
        return [(2 * each).round().clamp(-3, 3) / 2 for each in given]

    def with_all(op, x, weight, bias, t, *others):
        return op(x, weight, *others, bias=bias, temperature=t, softcap=3.0, **extras)

    yield Case(
        "linear_gathering_log_softmax",
        lambda i: (*head(i)[:2], i.index(0, i.T + 1, i.B, i.T)),
        passing(ignore_index=1),
        "f",
        IndexError,
    )
    yield Case(
        "linear_gathering_log_softmax-every option",
        lambda i: (*head(i), i.weights(i.B, i.T), i.index(0, i.T + 1, i.B, i.T, 2), i.mask()),
        with_all,
        "f",
    )


def _packs():
    def packed(op, x, mask):
        values, segments = op(x, mask)
        return values, segments.lengths

    def rolled(i):
        """A mask that keeps two positions of each row."""
        steps = torch.arange(i.T, device=i.device)
        return i.data(2 * i.B, i.C), (steps + i.index(0, i.T, i.B, 1)) % i.T < 2

    yield Case("pack_padded", lambda i: (i.data(), i.mask()), packed, static=False)
    yield Case("repad", lambda i: (i.data(), i.mask()), passing(side="left", fill_value=1))
    yield Case(
        "repad-narrower",
        lambda i: (i.data(i.B, i.T), rolled(i)[1]),
        passing(size=3),
    )
    yield Case(
        "pad_packed-segments truncated",
        lambda i: (i.data(i.T, i.B), i.index(-1, 3, i.T)),
        lambda op, x, ids: op(
            x, segments_for(x).from_ids(ids, 3), size=2, side="left", truncate=True
        ),
    )

    def unpadded(op, batch, ids):
        segments = segments_for(batch).from_ids(ids, 3)
        pad = (oracle if isinstance(batch, np.ndarray) else torchops).pad_packed
        mask = pad(segments.ids, segments, size=2, side="left", truncate=True)[1]
        return op(batch, mask, segments=segments)[0]

    yield Case(
        "pack_padded-back through segments",
        lambda i: (i.data(i.B, 3, 2, i.C), i.index(-1, 3, i.B, i.T)),
        unpadded,
    )
    yield Case("pad_packed-mask", rolled, lambda op, x, mask: op(x, mask=mask, fill_value=1))
    yield Case(
        "pad_packed-segments",
        lambda i: (i.data(i.T, i.B), i.index(-1, 3, i.T)),
        lambda op, x, ids: op(x, segments_for(x).from_ids(ids, 3), size=x.shape[0], side="left"),
    )


def _copies():
    def batch(i, *shape):
        return i.data(i.B + 2, *shape)

    yield Case("copy_slice_to_element", lambda i: (batch(i, i.T, i.C),), passing(index=1))
    yield Case(
        "copy_slice_to_element-tensor index",
        lambda i: (batch(i, i.T, i.C), i.index(0, 2)),
        passing(),
        checks=IndexError,
    )
    for end in ("", "_"):
        yield Case(
            f"copy_element_to_slice{end}",
            lambda i: (batch(i, i.T, i.C), i.data(i.T, i.C)),
            passing(index=1),
        )
        yield Case(
            f"copy_element_to_larger_slice{end}",
            lambda i: (batch(i, i.T, i.C), i.data(i.T - 2, i.C), i.index(0, 2)),
            passing(),
            checks=IndexError,
        )
        yield Case(
            f"copy_contiguous_slices{end}",
            lambda i: (batch(i, i.T), i.data(i.B, i.T)),
            passing(dst_offset=1),
        )
        yield Case(
            f"copy_contiguous_slices{end}-tensor count",
            lambda i: (batch(i, i.T), i.data(i.B + 4, i.T), i.index(0, 3), i.index(0, 3)),
            lambda op, dst, src, offset, count: op(dst, src, src_offset=offset, count=count),
            checks=IndexError,
        )


def _windows():
    def update(**options):
        return lambda op, x, updates, starts: op(x, starts, updates, **options)

    def wild(i):
        return i.data(), i.data(i.B, 3, i.C), i.index(-4, i.T + 2, i.B)

    yield Case(
        "batch_slice",
        lambda i: (i.data(), i.index(0, i.T - 2, i.B)),
        passing(size=3),
        checks=IndexError,
    )
    yield Case(
        "batch_slice-crop",
        lambda i: (i.data(i.B, i.T, i.C, i.T + 1), i.index(0, i.T - 2, i.B, 2)),
        passing(size=(3, 2), dim=(3, 1)),
        checks=IndexError,
    )
    for policy in ("fill", "wrap", "clamp", "symmetric"):
        yield Case(
            f"batch_slice-{policy}",
            lambda i: wild(i)[::2],
            passing(size=3, out_of_range=policy, fill_value=1),
        )
    yield Case(
        "batch_slice-several crops",
        lambda i: (i.data(i.B, i.T, i.C, i.T + 1), i.index(0, i.T - 2, i.B, 5, 2)),
        passing(size=(3, 2), dim=(3, 1)),
        checks=IndexError,
    )
    for policy, several in (("reflect", ()), ("fill", (2, 1)), ("clamp", ())):
        yield Case(
            f"batch_slice-{policy} within lengths",
            lambda i, k=several: (i.data(), i.index(-4, i.T, i.B, *k), i.index(1, i.T + 1, i.B)),
            lambda op, x, starts, n, p=policy: op(x, starts, 3, out_of_range=p, lengths=n),
            checks=ValueError,
        )
    for end in ("", "_"):
        op = f"batch_slice_update{end}"
        yield Case(
            op,
            lambda i: (i.data(i.B, 2, i.T, i.C), i.data(i.B, 2, 3, i.C), i.index(0, i.T - 2, i.B)),
            update(dim=2),
            checks=IndexError,
        )
        policy = "wrap" if end else "raise"
        yield Case(
            f"{op}-ragged",
            lambda i: (i.data(), i.data(i.B, 3, i.C), i.index(0, i.T - 2, i.B), i.index(0, 4, i.B)),
            lambda op, x, new, starts, n, p=policy: op(x, starts, new, out_of_range=p, lengths=n),
            checks=ValueError,
        )
        yield Case(f"{op}-wrap", wild, update(out_of_range="wrap"))
        yield Case(
            f"{op}-drop in a crop",
            lambda i: (i.data(), i.data(i.B, 3, 2), i.index(-2, i.T, i.B, 2)),
            update(dim=(1, 2), out_of_range="drop"),
        )


def _stacks():
    def stack(**options):
        return lambda op, *elements: op(list(elements), **options)

    yield Case(
        "stack_padded",
        lambda i: (i.data(i.T, i.B), i.data(i.C, i.B), i.data(2, i.B)),
        stack(fill_value=1),
    )
    yield Case(
        "stack_padded-two dims on the left",
        lambda i: (i.data(i.T, i.B, 2), i.data(3, i.B, i.C)),
        stack(dim=(2, 0), side="left", multiple_of=2),
    )
    yield Case("unstack_padded", lambda i: (i.data(), i.mask()), passing(), static=False)


FAMILIES = (
    _gathers,
    _scatters,
    _pools,
    _segments,
    _gathered_pools,
    _pools_over_each_row_s_table,
    _batch_norms,
    _sequences,
    _logits,
    _packs,
    _copies,
    _windows,
    _stacks,
)
CASES = [case for family in FAMILIES for case in family()]
STATIC = [case for case in CASES if case.static]
DIFFERENTIABLE = [case for case in CASES if not case.returns_bools]
CHECKING = [case for case in CASES if case.checks]
BY_NAME = {case.name: case for case in CASES}
