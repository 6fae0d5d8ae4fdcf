"""Any mix of shapes, dims, dtypes and strides gives the oracle's answer or our own error."""

import inspect
import random

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import torchops
from tests import oracle
from tests.helpers import (
    DEVICE_ROUTES,
    ROUTES,
    SIMULATED,
    assert_matches,
    leaves,
    listed,
    on_device,
    on_route,
    some,
    to_numpy,
)
from tests.table import CASES, Inputs

OURS = (TypeError, ValueError, IndexError)
REAL = [torch.float64, torch.float32, torch.float16, torch.bfloat16]
ANY = [*REAL, torch.complex64, torch.int32, torch.int64, torch.bool]
POOLS = ["avg", "sum", "max", "min", "var", "std", "first", "last", "logsumexp", "prod"]

sizes = st.sampled_from([3, 2, 1, 4, 2, 3, 5, 0])
seeds = st.integers(0, 2**16)
cpu_routes = st.sampled_from(ROUTES)
routes = st.sampled_from([*ROUTES, *[(SIMULATED, route) for route in DEVICE_ROUTES]])
reads = st.sampled_from(["raise", "fill", "wrap", "clamp", "reflect", "symmetric"])
writes = st.sampled_from(["raise", "drop", "wrap"])


def shapes(least, most):
    return st.lists(sizes, min_size=least, max_size=most)


@st.composite
def laid_out(draw, tensor):
    """The same values with other strides."""
    order = draw(st.permutations(range(tensor.ndim)))
    steps = [draw(st.sampled_from([1, 1, 1, 2])) for _ in order]
    store = tensor.new_zeros([tensor.shape[d] * s for d, s in zip(order, steps, strict=True)])
    view = store[tuple(slice(s - 1, None, s) for s in steps)]
    return view.permute(np.argsort(order).tolist()).copy_(tensor)


@st.composite
def data(draw, shape, dtype):
    values = Inputs(dtype=dtype, seed=draw(seeds)).data(1, *shape)[0]
    return draw(laid_out(values))


@st.composite
def integers(draw, shape, size):
    """Mostly in range, and otherwise a little outside."""
    over = draw(st.sampled_from([0, 0, 3]))
    return draw(laid_out(Inputs(seed=draw(seeds)).index(-over, max(size, 1) + over, *shape)))


@st.composite
def some_ones(draw, shape):
    return [draw(st.sampled_from([size, size, 1])) for size in shape]


@st.composite
def some_dims(draw, low, rank):
    dims = draw(st.lists(st.integers(low, rank - 1), min_size=1, unique=True))
    return [dim - rank * draw(st.booleans()) for dim in dims]


def moved(value, device):
    """Return an argument with its tensors on ``device``, and their strides unchanged."""
    if isinstance(value, list):
        return [moved(item, device) for item in value]
    if not isinstance(value, torch.Tensor):
        return value
    if 0 in value.stride():
        return value.to(device)
    result = torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device=device)
    return result.copy_(value)


def check(op, route, *arguments, **options):
    """Compare a call with the oracle. ``route`` may also be a device and one of its routes."""
    function = getattr(torchops, op)
    device, route = route if isinstance(route, tuple) else ("cpu", route)
    try:
        want = getattr(oracle, op)(
            *map(to_numpy, arguments), **{name: to_numpy(v) for name, v in options.items()}
        )
    except (IndexError, ValueError) as error:
        with on_route(route), pytest.raises(type(error), match=f"^{op}: "):
            function(*arguments, **options)
        return
    with on_device(device):
        if device != "cpu":
            arguments = moved(list(arguments), device)
            options = {name: moved(value, device) for name, value in options.items()}
        check_result(op, route, want, arguments, options)


def check_result(op, route, want, arguments, options):
    function, first = getattr(torchops, op), arguments[0]
    if isinstance(first, torch.Tensor) and first.dtype == torch.float64 and not op.endswith("_"):
        gradients = []
        for name in ("portable", route):
            leaf = first.detach().requires_grad_()
            with on_route(name):
                results = listed(function(leaf, *arguments[1:], **options))
            if results:
                floats = [each for each in results if each.is_floating_point()]
                total = sum(result.nan_to_num(0, 0, 0).sin().sum() for result in floats)
                gradients.append(torch.autograd.grad(total, leaf))
        if gradients:
            torch.testing.assert_close(*gradients, equal_nan=True)
    with on_route(route):
        assert_matches(function(*arguments, **options), want)


@st.composite
def indexings(draw, dtypes):
    batch, rest = draw(shapes(0, 2)), draw(shapes(1, 3))
    x = draw(data(draw(some_ones(batch)) + rest, draw(st.sampled_from(dtypes))))
    dim = draw(st.integers(len(batch), x.ndim - 1))
    indices = draw(integers(draw(some_ones(batch)) + draw(shapes(0, 2)), x.shape[dim]))
    return x, indices, dim - x.ndim * draw(st.booleans()), len(batch)


@given(indexings(ANY), reads, routes)
def test_gathers(call, policy, route):
    check("batch_gathering", route, *call, out_of_range=policy, fill_value=1)


@given(st.data(), reads, routes)
def test_gathers_by_coordinates(d, policy, route):
    batch, rest = d.draw(shapes(0, 2)), d.draw(shapes(0, 3))
    x = d.draw(data(d.draw(some_ones(batch)) + rest, d.draw(st.sampled_from(ANY))))
    depth = d.draw(st.integers(0, len(rest)))
    shape = d.draw(some_ones(batch)) + d.draw(shapes(0, 2)) + [depth]
    indices = d.draw(integers(shape, min(rest[:depth], default=1)))
    check("batch_gathering_nd", route, x, indices, len(batch), out_of_range=policy)


@given(st.data(), shapes(1, 4), st.sampled_from(ANY), routes)
def test_gathers_by_mask(d, shape, dtype, route):
    dim = d.draw(st.integers(0, len(shape) - 1))
    mask = d.draw(data(shape[dim : d.draw(st.integers(dim + 1, len(shape)))], torch.bool))
    check("gathering_where", route, d.draw(data(shape, dtype)), mask, dim)


@given(st.data(), st.sampled_from([None, None, "sum", "amax", "amin"]), writes, routes)
def test_scatters(d, reduce, policy, route):
    x, indices, dim, b = d.draw(indexings([*REAL, torch.int32, torch.bool]))
    shape = oracle.batch_gathering(to_numpy(x), indices.numpy(), dim, b, out_of_range="fill").shape
    updates = d.draw(data(d.draw(some_ones(shape)), x.dtype))
    end = d.draw(st.sampled_from(["", "_"]))
    check(
        f"batch_scattering{end}",
        route,
        x,
        indices,
        updates,
        dim,
        b,
        reduce=reduce,
        out_of_range=policy,
        ignore_index=d.draw(st.sampled_from([None, -1, 1])),
    )


@st.composite
def mask_shapes(draw, shape, dims):
    pooled = sorted(d % len(shape) for d in dims)
    compact = sorted(pooled + [d for d in range(len(shape)) if d not in pooled][:1])
    choices = [shape[:rank] for rank in range(pooled[-1] + 1, len(shape) + 1)]
    if len(compact) <= pooled[-1]:
        choices.append([shape[d] for d in compact])
    return draw(some_ones(draw(st.sampled_from(choices))))


@some("name", POOLS, ["avg", "max"])
@given(st.data(), shapes(1, 4), routes)
def test_pools(name, d, shape, route):
    fractional = name in ("avg", "var", "std")
    real = fractional or name == "logsumexp"
    dtype = d.draw(st.sampled_from(REAL if real else [*REAL, torch.int32, torch.bool]))
    x, dims = d.draw(data(shape, dtype)), d.draw(some_dims(0, len(shape)))
    if dtype in REAL and x.numel() and d.draw(st.booleans()) and name not in ("var", "std"):
        odd = d.draw(st.sampled_from([torch.nan, torch.inf, -torch.inf]))
        x.masked_fill_(d.draw(data(shape, torch.bool)), odd)
    options = {
        "dim": dims,
        "keepdim": d.draw(st.booleans()),
        "empty": d.draw(st.sampled_from([0, 1, "raise"])),
    }
    form = d.draw(st.sampled_from(["mask", "mask", "lengths", None]))
    if form == "mask":
        options["mask"] = d.draw(data(d.draw(mask_shapes(shape, dims)), torch.bool))
    elif form == "lengths":
        free = [n for i, n in enumerate(shape) if i not in [k % len(shape) for k in dims]]
        rows = d.draw(some_ones(free[:1] or [1]))
        options["lengths"] = d.draw(integers([*rows, len(dims)], min(shape[k] for k in dims) + 1))
    if len(dims) == 1 and form != "lengths" and d.draw(st.booleans()):
        dim = dims[0] % len(shape)
        batch = d.draw(some_ones(shape[: d.draw(st.integers(0, dim))]))
        options["segments"] = d.draw(data([*batch, shape[dim]], torch.uint8)).long() % 5 - 1
        options["keepdim"] = False
    if d.draw(st.sampled_from([False, False, True])):  # the same shape, as rows of a table
        count, rows = d.draw(st.integers(0, len(shape))), d.draw(sizes)
        x = d.draw(data([rows, *shape[count:]], dtype))
        options["indices"] = d.draw(integers(shape[:count], rows))
        if not all(shape):  # nothing is read, so the op may or may not look at the indices
            options["indices"], x = options["indices"] * 0, d.draw(data([1, *shape[count:]], dtype))
    if name in ("max", "min", "first", "last"):
        options["return_indices"] = d.draw(st.booleans())
    if (fractional or name == "sum") and dtype in REAL and d.draw(st.booleans()):
        quarters = d.draw(data(d.draw(mask_shapes(shape, dims)), torch.uint8))
        options["weights"] = (quarters % 8 / 4).to(d.draw(st.sampled_from(REAL)))
    if name in ("var", "std"):
        options["correction"] = d.draw(st.sampled_from([0, 1]))
    check(f"global_{name}_pool", route, x, **options)


@given(st.data(), shapes(1, 3), st.sampled_from(REAL), st.booleans(), routes)
def test_softmaxes(d, shape, dtype, log, route):
    x, dims = d.draw(data(shape, dtype)), d.draw(some_dims(0, len(shape)))
    options = {
        "dim": dims,
        **({"fill_value": d.draw(st.sampled_from([0, -np.inf]))} if log else {}),
    }
    if d.draw(st.booleans()):
        x.masked_fill_(d.draw(data(shape, torch.bool)), d.draw(st.sampled_from([-np.inf, np.nan])))
    if d.draw(st.booleans()):
        options["mask"] = d.draw(data(d.draw(mask_shapes(shape, dims)), torch.bool))
    if len(dims) == 1 and d.draw(st.booleans()):
        options["segments"] = d.draw(data([shape[dims[0]]], torch.uint8)).long() % 4 - 1
    check("masked_log_softmax" if log else "masked_softmax", route, x, **options)


SEQUENCE_OPTIONS = {
    "masked_standardize": {"correction": [0, 1], "eps": [1e-2, 0.5], "std_eps": [0, 0.1]},
    "masked_cumsum": {"discount": [1, 0.5, 0], "reverse": [False, True]},
    "masked_shift": {"by": [1, -1, 0, 2, -3, 9], "fill_value": [0, 1]},
    "masked_topk": {"k": [1, 2, 0, 3, 7], "largest": [True, False], "empty": [None, 1]},
}


@some("op", SEQUENCE_OPTIONS, ["masked_cumsum"])
@given(st.data(), shapes(1, 3), st.sampled_from(REAL), routes)
def test_ops_along_a_row_or_segment(op, d, shape, dtype, route):
    x, dim = d.draw(data(shape, dtype)), d.draw(st.integers(0, len(shape) - 1))
    options = {name: d.draw(st.sampled_from(each)) for name, each in SEQUENCE_OPTIONS[op].items()}
    if op != "masked_standardize" and d.draw(st.booleans()):  # with ties
        odd = d.draw(st.sampled_from([torch.nan, torch.inf, -torch.inf]))
        x.round_().masked_fill_(d.draw(data(shape, torch.bool)), odd)
    if d.draw(st.booleans()):
        options["mask"] = d.draw(data(d.draw(mask_shapes(shape, [dim])), torch.bool))
    if d.draw(st.booleans()):
        batch = d.draw(some_ones(shape[: d.draw(st.integers(0, dim))]))
        options["segments"] = d.draw(data([*batch, shape[dim]], torch.uint8)).long() % 4 - 1
    check(op, route, x, dim=dim, **options)


@given(st.data(), shapes(1, 4), shapes(0, 1), st.sampled_from(REAL), routes)
def test_label_log_probabilities(d, shape, several, dtype, route):
    logits, labels = d.draw(data(shape, dtype)), d.draw(integers(shape[:-1] + several, shape[-1]))
    if d.draw(st.booleans()):
        logits.masked_fill_(d.draw(data(shape, torch.bool)), -torch.inf)
    options = {
        "ignore_index": d.draw(st.sampled_from([None, 0, -1])),
        "temperature": d.draw(st.sampled_from([1, 0.5])),
        "return_entropy": d.draw(st.booleans()),
        "return_logsumexp": d.draw(st.booleans()),
        "return_argmax": d.draw(st.booleans()),
    }
    if d.draw(st.booleans()):
        options["mask"] = d.draw(data(shape[:-1], torch.bool))
        logits.masked_fill_(~options["mask"][..., None], torch.nan)
    check("gathering_log_softmax", route, logits, labels, **options)


@given(st.data(), shapes(2, 3), st.sampled_from(ANY), st.sampled_from(["left", "right"]), routes)
def test_repadding(d, shape, dtype, side, route):
    given = d.draw(data(shape, dtype)), d.draw(data(shape[:2], torch.bool))
    check("repad", route, *given, side=side, size=d.draw(st.sampled_from([None, 0, 2, 6])))


@given(st.data(), shapes(1, 2), shapes(0, 1), st.sampled_from(ANY), st.booleans(), routes)
def test_padding_a_packed_batch(d, shape, rest, dtype, left, route):
    ids = d.draw(data(shape, torch.uint8)).long() % 5 - 1
    options = {"size": d.draw(st.sampled_from([None, 2, 6])), "side": "left" if left else "right"}
    options["truncate"] = d.draw(st.booleans())
    check("pad_packed", route, d.draw(data(shape + rest, dtype)), ids, fill_value=1, **options)


@st.composite
def windows(draw):
    shape = draw(shapes(2, 4))
    x, dims = draw(data(shape, draw(st.sampled_from(ANY)))), draw(some_dims(1, len(shape)))
    size = [draw(st.sampled_from([1, min(shape[dim], 2), draw(sizes)])) for dim in dims]
    room = min(shape[dim] - n + 1 for dim, n in zip(dims, size, strict=True))
    return x, draw(integers([*draw(some_ones(shape[:1])), len(dims)], room)), size, dims


@given(windows(), reads, routes)
def test_window_reads(call, policy, route):
    check("batch_slice", route, *call, out_of_range=policy, fill_value=1)


@given(st.data(), windows(), reads, routes)
def test_several_windows_a_row_and_windows_within_lengths(d, call, policy, route):
    x, starts, size, dims = call
    options = {"out_of_range": policy, "fill_value": 1}
    if d.draw(st.booleans()):
        starts = torch.stack([starts, starts.flip(0), starts // 2][: d.draw(st.integers(1, 3))], 1)
    if len(x) and d.draw(st.booleans()):
        padded = torch.tensor([x.shape[dim] for dim in dims])
        options["lengths"] = padded - d.draw(data([len(x), len(dims)], torch.uint8)) % 3 % (
            padded + 1
        )
    check("batch_slice", route, x, starts, size, dims, **options)


@given(st.data(), windows(), writes, st.sampled_from(["", "_"]), routes)
def test_window_writes(d, call, policy, end, route):
    x, starts, size, dims = call
    shape = np.array(x.shape)
    shape[dims] = size
    updates = d.draw(data(shape.tolist(), x.dtype))
    options = {"out_of_range": policy}
    if len(dims) == 1 and len(x) and d.draw(st.booleans()):
        options["lengths"] = d.draw(data([len(x)], torch.uint8)).long() % (size[0] + 1)
        starts, dims = starts[:, 0], dims[0]
    check(f"batch_slice_update{end}", route, x, starts, updates, dims, **options)


@given(st.data(), shapes(0, 2), st.sampled_from(ANY), st.sampled_from(["", "_"]))
def test_copies(d, shape, dtype, end):
    dst, src = (d.draw(data([d.draw(sizes), *shape], dtype)) for _ in range(2))
    a, b, count = (d.draw(st.sampled_from([0, 1, 2, 0, 4, -1])) for _ in range(3))
    count = d.draw(st.sampled_from([count, None]))
    check(
        f"copy_contiguous_slices{end}", "default", dst, src, dst_offset=a, src_offset=b, count=count
    )
    element = d.draw(data([d.draw(st.integers(0, size)) for size in shape], dtype))
    check(f"copy_element_to_larger_slice{end}", "default", dst, element, a)
    check("copy_slice_to_element", "default", dst, b)


@given(st.data(), shapes(1, 3), st.sampled_from(ANY), st.sampled_from(["left", "right"]), routes)
def test_stacks(d, shape, dtype, side, route):
    dims, elements = d.draw(some_dims(0, len(shape))), []
    for _ in range(d.draw(st.integers(1, 4))):
        own = np.array(shape)
        own[dims] = [d.draw(sizes) for _ in dims]
        elements.append(d.draw(data(own.tolist(), dtype)))
    size = d.draw(st.sampled_from([None, [4] * len(dims)]))
    options = {"multiple_of": d.draw(st.integers(1, 3)), "side": side, "fill_value": 1}
    check("stack_padded", route, elements, dims, size=size, **options)
    check("unstack_padded", route, *torchops.stack_padded(elements, dims, **options), dims)


def junk(draw):
    others = [None, "x", 1.5, True, [], [[1], [1, 2]], [0, 1], (1, 1), [None], 10**30, 1j, {}]
    shape = draw.choices([3, 2, 1, 4, 2, 3, 5, 0], k=draw.randint(0, 4))
    tensor = torch.ones(shape).to(draw.choice([*ANY, torch.uint8, torch.uint16, torch.float8_e5m2]))
    return draw.choice([tensor, tensor, draw.randint(-5, 5), draw.choice(others)])


@pytest.mark.parametrize("op", torchops.ops.__all__)
def test_a_wrong_argument_never_reaches_pytorch(op):
    function, draw, calls = getattr(torchops, op), random.Random(op), []

    def record(*arguments, **options):
        calls.append(inspect.signature(function).bind(*arguments, **options))
        calls[-1].apply_defaults()
        return function(*arguments, **options)

    for case in [case for case in CASES if case.op == op]:
        case.call(record, *case.make(Inputs()))
    for _ in range(settings().max_examples):
        good = draw.choice(calls)
        spoilt = {
            name: junk(draw) for name in draw.choices(list(good.arguments), k=draw.randint(1, 2))
        }
        call = inspect.BoundArguments(good.signature, {**good.arguments, **spoilt})
        try:
            with on_route(draw.choice(list(ROUTES))):
                result = function(*call.args, **call.kwargs)
        except OURS as error:
            assert str(error).startswith(f"{op}: "), (error, spoilt)
        else:
            assert all(
                isinstance(each, (torch.Tensor, torchops.Segments)) for each in listed(result)
            )


@some("name", POOLS, ["avg", "max"])
@given(
    st.data(), st.lists(st.integers(0, 6), min_size=1, max_size=4), st.booleans(), seeds, cpu_routes
)
def test_a_row_ignores_other_rows_and_its_padding(name, d, lengths, first, seed, route):
    inputs, pool = Inputs(seed=seed), getattr(torchops, f"global_{name}_pool")
    total = max(lengths) + d.draw(st.integers(1, 4))
    padding = d.draw(st.sampled_from([torch.nan, torch.inf, -torch.inf, 1e300, 0.0]))
    x = torch.full((len(lengths), total, 3), padding, dtype=torch.float64)
    weights = torch.full_like(x[..., 0], padding)
    mask = torch.zeros_like(weights, dtype=torch.bool)
    for b, length in enumerate(lengths):
        mask[b, d.draw(st.permutations(range(total)))[:length]] = True
    x[mask] = inputs.data(sum(lengths), 3).round()  # rounded, so that there are ties
    weights[mask] = inputs.weights(sum(lengths))
    weighted = name in ("avg", "sum", "var", "std") and d.draw(st.booleans())

    def run(x, weights, mask):
        x, weights = leaves([x, weights])
        laid, dim = (x.mT.contiguous(), 2) if first else (x, 1)
        result = pool(laid, mask, dim=dim, **({"weights": weights} if weighted else {}))
        return result, *torch.autograd.grad(
            result.exp().sum(), [x, weights], materialize_grads=True
        )

    with on_route(route):
        result, *gradients = run(x, weights, mask)
        assert not any(gradient[~mask].any() for gradient in gradients)
        for b, keep in enumerate(mask):
            if not keep.any():
                assert (result[b] == {"prod": 1, "logsumexp": -np.inf}.get(name, 0)).all()
                continue
            alone = run(x[b, keep][None], weights[b, keep][None], None)
            in_batch = [result[b], *[gradient[b, keep] for gradient in gradients]]
            torch.testing.assert_close(in_batch, [each[0] for each in alone])
