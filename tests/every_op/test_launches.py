"""What a call costs on an accelerator, counted on meta tensors, which take the same branches.

A launch is an operator that is not a view, an allocation or PyTorch's own wrapping of a number. Its
bytes are those of its tensors, where an indexed read or write counts only what it selects.
"""

import weakref

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import torchops
from torchops import Segments

B, T, C = 48, 480, 1024


def nbytes(tensor):
    """An expanded tensor is read once."""
    sizes = [size for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if stride]
    return torch.Size(sizes).numel() * tensor.itemsize


class Cost(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.launches, self.bytes = [], 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result, name = func(*args, **(kwargs or {})), func.overloadpacket.__name__
        if func.is_view or "empty" in name or name in ("_unsafe_view", "scalar_tensor"):
            return result
        reads = [t for t in tree_leaves(args) if isinstance(t, torch.Tensor)]
        writes = [t for t in tree_leaves(result) if isinstance(t, torch.Tensor)]
        if name in ("gather", "index", "index_select"):
            reads[0] = writes[0]
        elif name.startswith("_embedding_bag"):
            reads[0], writes = reads[0].new_empty(len(reads[1]), reads[0].shape[1]), writes[:1]
        elif name.startswith(("scatter", "index_put")) and name.endswith("_"):
            reads, writes = reads[1:], reads[-1:]
        elif name == "copy_":
            reads = reads[1:]
        elif name.startswith("new_") or name.endswith("_like"):
            reads = []
        self.launches.append(name)
        self.bytes += sum(map(nbytes, reads + writes))
        return result


def meta(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def ints(*shape):
    return meta(*shape, dtype=torch.int64)


X, MASK, FLAGS, ROWS, PICKS = meta(B, T, C), ints(B, T), ints(B, T).bool(), ints(B), ints(B, 64)
PACKED, IDS, NEW = meta(B * T, C), ints(B * T), meta(B, 64, C)
CACHE, STEP, SCORES = meta(B, 8, T, 128), meta(B, 8, 1, 128), meta(B, 64, T)
TOKENS = ints(B, T)
SEGMENTS = Segments.from_ids(IDS, B)
ELEMENTS = [meta(n + 1, C) for n in range(100)]


def average(x, mask):
    return (x * mask[..., None].to(x.dtype)).sum(1) / mask.sum(1, True)


def deviation(x):
    m = FLAGS[..., None]
    return ((((x - average(x, FLAGS)[:, None]) * m) ** 2).sum(1) / m.sum(1)).sqrt()


def standardized(x):
    m = FLAGS[..., None]
    deviations = (x - average(x, FLAGS)[:, None]) * m
    return deviations / ((deviations**2).sum(1, True) / m.sum(1, True) + 1e-5).sqrt()


def wide(index):
    return index[..., None].expand(*index.shape, C)


def scattered(x, how):
    """Half precision has to be added up in float32, or 5,000 ones give 256."""
    x = x.float() if how == "sum" else x
    return x.new_zeros(B, C).scatter_reduce(0, wide(IDS), x, how, include_self=how == "sum")


def segment_softmax(x):
    terms = (x.float() - scattered(x.detach(), "amax")[IDS]).exp()
    return (terms / scattered(terms, "sum")[IDS]).to(x.dtype)


# For each call: its data, ours, the idiom, and the most launches forward and with backward.
CALLS = {
    "average": (X, lambda x: torchops.global_avg_pool(x, MASK), lambda x: average(x, MASK), 10, 12),
    "average by lengths": (
        X,
        lambda x: torchops.global_avg_pool(x, lengths=ROWS),
        lambda x: average(x, MASK),
        11,
        13,
    ),
    "max": (
        X,
        lambda x: torchops.global_max_pool(x, FLAGS),
        lambda x: x.masked_fill(~FLAGS[..., None], -torch.inf).amax(1),
        5,
        11,
    ),
    "std": (X, lambda x: torchops.global_std_pool(x, MASK), deviation, 31, 48),
    "last": (X, lambda x: torchops.global_last_pool(x, MASK), None, 10, None),
    "gather": (
        X.float(),
        lambda x: torchops.batch_gathering(x, PICKS),
        lambda x: x.gather(1, wide(PICKS)),
        1,
        3,
    ),
    "half gather, one read a row": (
        X,
        lambda x: torchops.batch_gathering(x, ROWS),
        lambda x: x.gather(1, wide(ROWS[:, None])),
        1,
        3,
    ),
    # Reads may repeat, so the gradient is added up in float32.
    "half gather": (X, lambda x: torchops.batch_gathering(x, PICKS), None, 1, 5),
    "scatter": (
        X,
        lambda x: torchops.batch_scattering(x, PICKS, NEW),
        lambda x: x.scatter(1, wide(PICKS), NEW),
        7,
        None,
    ),
    "windows": (
        X,
        lambda x: torchops.batch_slice(x, ROWS, 64),
        lambda x: x.gather(1, wide(PICKS)),
        4,
        6,
    ),
    "cache write": (
        CACHE,
        lambda x: torchops.batch_slice_update_(x, ROWS, STEP, 2),
        lambda x: x.scatter_(2, ROWS.view(-1, 1, 1, 1).expand_as(STEP), STEP),
        4,
        None,
    ),
    "stack_padded": (X, lambda _: torchops.stack_padded(ELEMENTS), None, 16, None),
    "paged write": (X, lambda x: torchops.batch_scattering_(x, PICKS, NEW), None, 24, None),
    "segments from ids": (X, lambda _: Segments.from_ids(IDS, B), None, 10, None),
    "segments from offsets": (X, lambda _: Segments.from_offsets(ROWS, B * T), None, 16, None),
    "segment average": (
        PACKED,
        lambda x: torchops.global_avg_pool(x, segments=SEGMENTS),
        lambda x: scattered(x, "sum"),
        7,
        13,
    ),
    "segment max": (
        PACKED,
        lambda x: torchops.global_max_pool(x, segments=SEGMENTS),
        lambda x: scattered(x, "amax"),
        5,
        22,
    ),
    "masked softmax": (SCORES, lambda x: torchops.masked_softmax(x, FLAGS), None, 6, 11),
    "segment softmax": (
        PACKED,
        lambda x: torchops.masked_softmax(x, segments=SEGMENTS),
        None,
        40,
        80,
    ),
    "product": (
        X,
        lambda x: torchops.global_prod_pool(x, FLAGS),
        lambda x: x.masked_fill(~FLAGS[..., None], 1).prod(1),
        5,
        24,
    ),
    "entropy": (SCORES, lambda x: torchops.masked_entropy(x, FLAGS), None, 21, 37),
    "standardize": (X, lambda x: torchops.masked_standardize(x, FLAGS), None, 32, 56),
    "shift": (TOKENS, lambda x: torchops.masked_shift(x, FLAGS, by=-1), None, 13, None),
    "top-k": (SCORES[:, 0], lambda x: torchops.masked_topk(x, FLAGS, k=8)[0], None, 21, 24),
    "flip": (X, lambda x: torchops.masked_flip(x, lengths=ROWS), None, 16, 19),
    "sort": (TOKENS, lambda x: torchops.masked_sort(x, FLAGS)[0], None, 45, None),
    "fill": (X, lambda x: torchops.forward_fill(x, FLAGS), None, 12, 18),
    "median": (X, lambda x: torchops.global_quantile_pool(x, FLAGS), None, 90, 130),
    "repad": (TOKENS, lambda x: torchops.repad(x, FLAGS)[0], None, 13, None),
    "log-sum-exp": (X, lambda x: torchops.global_logsumexp_pool(x, FLAGS), None, 15, 27),
}


def cost(function, data, backward):
    x = data.detach().requires_grad_(backward)
    slope = torch.empty_like(function(x)) if backward else None
    with Cost() as counted:
        result = function(x)
        if backward:
            torch.autograd.grad(result, x, slope)
    return counted


@pytest.mark.parametrize(
    ("name", "backward"),
    [(name, each) for name in CALLS for each in (False, True) if CALLS[name][3 + each]],
)
def test_launches_and_bytes(name, backward):
    data, ours, idiom, *budgets = CALLS[name]
    counted = cost(ours, data, backward)
    assert len(counted.launches) <= budgets[backward], counted.launches
    if idiom is not None:
        assert counted.bytes <= 1.2 * cost(idiom, data, backward).bytes


LOGITS, LABELS = meta(1024, 50_257), ints(1024)
NODES, SOURCES = meta(20_000, 64, dtype=torch.float32), ints(400_000)
INCOMING = Segments.from_ids(SOURCES, 20_000)


def messages(x):
    return torchops.global_sum_pool(x, indices=SOURCES, segments=INCOMING)


def messages_by_index_add(x):
    return torch.zeros_like(x).index_add_(0, SOURCES, x.index_select(0, SOURCES))


# Its data, ours, the idiom, and the most bytes over the idiom's forward and with backward.
BYTES = {
    "log-probabilities": (
        LOGITS,
        lambda x: torchops.gathering_log_softmax(x, LABELS),
        lambda x: x.float().log_softmax(1).gather(1, LABELS[:, None]),
        1.01,
        1.0,
    ),
    "messages": (NODES, messages, messages_by_index_add, 0.65, 0.65),
    "embedding bags": (
        NODES,
        lambda x: torchops.global_avg_pool(x, FLAGS, indices=TOKENS),
        lambda x: x.new_zeros(B, 64).index_add_(0, IDS, x.index_select(0, IDS)),
        0.65,
        1.0,  # with about one read for each row, the table's gradient is most of the work
    ),
    "top-k": (
        meta(256, 4096, dtype=torch.float32),
        lambda x: torchops.masked_topk(x, meta(256, 4096, dtype=torch.bool), k=16)[0],
        lambda x: x.masked_fill(~meta(256, 4096, dtype=torch.bool), -torch.inf).topk(16)[0],
        4,
        4,
    ),
    "shift": (
        meta(B, T, dtype=torch.float32),
        lambda x: torchops.masked_shift(x, FLAGS, by=-1),
        lambda x: torch.where(FLAGS & FLAGS.roll(-1, 1), x.roll(-1, 1), 0),
        5,
        5,
    ),
}


@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize("name", BYTES)
def test_bytes_beside_the_idiom_s(name, backward):
    data, ours, idiom, *budgets = BYTES[name]
    assert cost(ours, data, backward).bytes <= budgets[backward] * cost(idiom, data, backward).bytes


def test_list_weights_make_nothing_in_float64():
    x = X.float()
    with Cost() as counted:
        torchops.global_avg_pool(x, weights=[[0.5] * T])
    assert counted.bytes < 6 * 4 * X.numel()


class LiveFloats(TorchDispatchMode):
    """The most float32 tensors of ``numel`` elements that exist at once."""

    def __init__(self, numel):
        super().__init__()
        self.numel, self.alive, self.most = numel, weakref.WeakSet(), 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        for each in [t for t in tree_leaves(result) if isinstance(t, torch.Tensor)]:
            if each.dtype == torch.float32 and each.untyped_storage().nbytes() >= 4 * self.numel:
                self.alive.add(each.untyped_storage())
        self.most = max(self.most, len(self.alive))
        return result


@pytest.mark.parametrize("name", ["avg", "sum", "var", "std", "max", "last", "logsumexp"])
@pytest.mark.parametrize("packed", [False, True], ids=["mask", "segments"])
def test_a_half_precision_pool_makes_one_float32_tensor_at_a_time(name, packed):
    x = (PACKED if packed else X).detach().requires_grad_()
    fixed = {"segments": SEGMENTS} if packed else {"mask": MASK}
    weights = {"weights": meta(*x.shape[:-1]).requires_grad_()}
    for options in [{}, weights][: 1 + (name in ("avg", "sum", "var", "std"))]:
        with LiveFloats(x.numel()) as counted:
            result = getattr(torchops, f"global_{name}_pool")(x, **fixed, **options)
            result.backward(torch.empty_like(result))
        assert counted.most <= 1


class Peak(TorchDispatchMode):
    """The most bytes that operators' new tensors hold at once."""

    def __init__(self):
        super().__init__()
        self.alive, self.most = weakref.WeakSet(), 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        def storages(values):
            return [t.untyped_storage() for t in tree_leaves(values) if isinstance(t, torch.Tensor)]

        result = func(*args, **(kwargs or {}))
        self.alive.update(set(storages(result)) - set(storages((args, kwargs))))
        self.most = max(self.most, sum(each.nbytes() for each in self.alive))
        return result


@pytest.mark.parametrize("entropy", [False, True])
@pytest.mark.parametrize("batch", [(1024,), (4, 513), (3, 40_000), (64, 2, 100)], ids=str)
def test_label_log_probabilities_stay_within_their_budget(batch, entropy):
    logits = meta(*batch, 50_257)[..., :-1, :].requires_grad_()
    labels = ints(*logits.shape[:-1])
    with Cost() as counted, Peak() as peak:
        results = torchops.gathering_log_softmax(logits, labels, labels, return_entropy=entropy)
        forward = peak.most
        torch.autograd.grad(sum(each.sum() for each in tree_leaves(results)), logits)
    assert counted.launches.count("_log_softmax") <= 20 * (1 + entropy)
    assert forward <= 0.5 * logits.nbytes and peak.most <= 1.5 * logits.nbytes


@pytest.mark.parametrize(
    ("batch", "head"),
    [((1200,), False), ((9, 256), False), ((41, 50), False), ((4, 513), False), ((3, 540), True)],
    ids=str,
)
def test_each_block_of_log_probabilities_fills_an_h100(batch, head):
    """CUDA's softmax gives each row about one of the 132 multiprocessors."""
    rows = []

    class SoftmaxRows(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if "softmax" in func.__name__:
                rows.append(args[0].shape[:-1].numel())
            return func(*args, **(kwargs or {}))

    x = meta(*batch, 64 if head else 131_072).requires_grad_()
    with SoftmaxRows():
        if head:
            result = torchops.linear_gathering_log_softmax(x, meta(131_072, 64), ints(*batch))
        else:
            result = torchops.gathering_log_softmax(x, ints(*batch))
        result.sum().backward()
    assert sum(rows) == 2 * result.numel() and min(rows) >= 132


@pytest.mark.parametrize("packed", [False, True], ids=["mask", "segments"])
def test_a_discounted_cumsum_grows_with_the_logarithm_of_the_length(packed):
    def counts(size):
        x = meta(size).requires_grad_()
        options = {"segments": Segments.from_ids(ints(size), 9)} if packed else {"mask": ints(size)}
        with Cost() as counted, Peak() as peak:
            torchops.masked_cumsum(x.detach(), discount=0.9, **options)
        return len(counted.launches), peak.most / size

    (short, _), (middle, small), (long, large) = counts(2**10), counts(2**15), counts(2**20)
    assert long - middle == middle - short <= 5 * 9
    assert large <= small * 1.01


def peak_of(function, data, backward):
    """With backward, beyond the result and the gradient."""
    x = data.detach().requires_grad_(backward)
    slope = torch.empty_like(function(x))
    with Peak() as peak:
        result = function(x)
        if backward:
            torch.autograd.grad(result, x, slope)
    return peak.most - backward * (x.nbytes + result.nbytes)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int64], ids=str)
@pytest.mark.parametrize("dim", [0, 1, 2, (1, 2), (0, 2)], ids=str)
def test_a_gathered_sum_over_any_dims_builds_no_gathered_tensor(dim, dtype):
    table, ids = meta(1000, 512, dtype=dtype), ints(64, 64, 64)

    def pool(table):
        return torchops.global_sum_pool(table, ids >= 0, indices=ids, dim=dim)

    for backward in {False, dtype.is_floating_point}:
        assert peak_of(pool, table, backward) < ids.numel() * table[0].nbytes / 4


@pytest.mark.parametrize("backward", [False, True])
def test_peaks_of_the_entropy_of_gathered_sums_and_of_the_head(backward):
    assert peak_of(torchops.masked_entropy, LOGITS, backward) < 0.5 * LOGITS.nbytes
    assert peak_of(messages, NODES, backward) < len(SOURCES) * NODES[0].nbytes / 4

    def head(rows):
        hidden, labels = meta(rows, 256), ints(rows)
        return lambda weight: torchops.linear_gathering_log_softmax(hidden, weight, labels)

    few, many = (peak_of(head(rows), meta(32_000, 256), backward) for rows in (8192, 40_960))
    assert few < 8192 * 32_000 * 2 / 4 and many < 1.05 * few
