"""Seeded calls at real sizes, on the kernels that users get, against plain float64 operators.

``--differential N`` runs N seeds.
"""

import math
import random

import torch

import torchops

POOLS = ["avg", "sum", "max", "min", "var", "std", "first", "last", "logsumexp"]
DTYPES = [torch.float32, torch.float32, torch.float64, torch.bfloat16, torch.float16]


def pytest_generate_tests(metafunc):
    metafunc.parametrize("seed", range(metafunc.config.getoption("--differential")))


class Draw:
    def __init__(self, seed, device):
        self.random, self.device = random.Random(seed), device
        self.torch = {"generator": torch.Generator().manual_seed(seed)}
        self.choice, self.dtype = self.random.choice, self.random.choice(DTYPES)
        numel = 2 ** self.random.triangular(13, 22, 15)
        self.C = self.choice([1, 3, 8, 16, 50, 64, 300, 768])
        self.B = min(self.choice([1, 2, 7, 30, 2000]), max(int(numel / self.C / 4), 1))
        self.T = max(int(numel / self.C / self.B), 4)

    def maybe(self):
        return self.random.random() < 0.5

    def values(self, *shape):
        return torch.randn(shape, **self.torch).to(self.device)

    def integers(self, low, high, *shape):
        return torch.randint(low, high, shape, **self.torch).to(self.device)

    def mask(self):
        steps, ends = (
            torch.arange(self.T, device=self.device),
            self.integers(0, self.T + 1, self.B, 1),
        )
        holes = self.values(self.B, self.T) > self.choice([-9, -1, 1.5])
        return self.choice([steps < ends, steps >= ends, holes])

    def given(self, mask):
        """The same mask in a form that users pass."""
        bytes = (mask * self.integers(1, 256, *mask.shape)).to(torch.uint8)
        return self.choice([mask, mask.long(), bytes.view(torch.bool), mask.T.contiguous().T])

    def laid_out(self, x):
        x = x.to(self.dtype)
        return self.choice(
            [
                lambda: x,
                lambda: x,
                lambda: x.mT.contiguous().mT,
                lambda: x.transpose(0, 1).contiguous().transpose(0, 1),
                lambda: torch.cat([x, x], 2)[..., : x.shape[2]],
                lambda: torch.cat([x, x], 1)[:, x.shape[1] :],
            ]
        )()


def reference(name, x, keep, w):
    """A pool over dim 1, for inputs whose padding is finite."""
    some, steps = keep.any(1), torch.arange(x.shape[1], device=x.device)[:, None]
    if name in ("max", "min", "first", "last"):
        key = {"max": x, "min": -x, "first": -steps, "last": steps}[name]
        best = torch.where(keep, key.detach(), -math.inf).expand_as(x).argmax(1, True)
        return x.gather(1, best)[:, 0] * some
    if name == "logsumexp":
        return torch.where(keep | ~some[:, None], x, -math.inf).logsumexp(1) * some
    w = w * keep
    mass = torch.where(some, w.sum(1), 1)
    if name in ("sum", "avg"):
        return (w * x).sum(1) / (mass if name == "avg" else 1)
    origin = reference("first", x.detach(), keep, None)[:, None]  # so that equal values give 0
    variance = (w * (x - origin - ((w * (x - origin)).sum(1) / mass)[:, None]) ** 2).sum(1) / mass
    return (
        variance
        if name == "var"
        else torch.where(variance > 0, variance, 1).sqrt() * (variance > 0)
    )


def compare(draw, ours, theirs, data, clean=None, scale=None):
    """Values, with and without a graph, and gradients, relative to their largest magnitude."""
    exact = [each.detach().double().requires_grad_() for each in clean or data]
    given = [each.detach().requires_grad_() for each in data]
    expected, result = theirs(*exact), ours(*given)
    slope = draw.values(*result.shape).to(result.dtype)
    pairs = [(ours(*data), expected, scale), (result, expected, scale)]
    gradients = (
        torch.autograd.grad(result, given, slope),
        torch.autograd.grad(expected, exact, slope.double()),
    )
    pairs += [(a, b, None) for a, b in zip(*gradients, strict=True)]
    for number, (mine, other, least) in enumerate(pairs):
        info, other = torch.finfo(draw.dtype), other.detach()
        relative = max(info.eps * (1 if number < 2 else 2), 1e-5 if info.bits == 32 else 1e-11)
        if number == 3:  # the weights' gradient is a difference of two sums over the channels
            relative = max(relative, 1e-3 if info.bits < 64 else 0)
        tolerance = relative * max(other.abs().max().item(), least or 0) + info.tiny * info.eps
        torch.testing.assert_close(
            mine.double(),
            other.to(mine.dtype).double(),
            rtol=0,
            atol=tolerance,
            msg=lambda text, n=number: f"{n}: {text}",
        )


def test_pools(seed, device):
    draw, name = Draw(seed, device), POOLS[seed % len(POOLS)]
    pool, mask = getattr(torchops, f"global_{name}_pool"), draw.mask()
    offset = draw.choice([0, 0, 3, 100]) if name in ("avg", "var", "std") else 0
    clean = [(draw.values(draw.B, draw.T, draw.C) + offset).to(draw.dtype)]
    if name in ("avg", "sum", "var", "std") and draw.maybe():
        clean.append(
            draw.values(draw.B, draw.T, 1)
            .sigmoid()
            .to(torch.promote_types(draw.dtype, torch.float32))
        )
    form, options, count = draw.choice(["mask", "mask", "lengths", "segments", None]), {}, 1
    ids = torch.zeros_like(mask, dtype=torch.int64)
    if form == "lengths":
        options["lengths"] = mask.sum(1)
        mask = torch.arange(draw.T, device=device) < mask.sum(1, True)
    elif form == "segments":
        ids, count = draw.integers(0, 3, draw.B, draw.T), 3
        ids = ids.sort(1).values if draw.maybe() else ids
        options["segments"] = torchops.Segments.from_ids(torch.where(mask, ids, -1), 3)
    elif form == "mask":
        options["mask"] = draw.given(mask)
    else:
        mask = torch.ones_like(mask)
    options |= {"empty": 0} if name == "logsumexp" else {}
    padding = draw.choice([math.nan, math.inf, -math.inf, 1.0])
    data = [each.masked_fill(~mask[..., None], padding) for each in clean]
    data[0] = draw.laid_out(data[0])

    def ours(x, weights=None):
        result = pool(x, **options, **({} if weights is None else {"weights": weights}))
        return result.view(draw.B, count, draw.C)

    def theirs(x, weights=1):
        kept = [(mask & (ids == s))[..., None] for s in range(count)]
        return torch.stack([reference(name, x, keep, weights) for keep in kept], 1)

    scale = {"avg": 1, "sum": draw.T * (draw.dtype.itemsize > 2)}.get(name)
    compare(draw, ours, theirs, data, clean, scale)


def test_reads_writes_and_softmax(seed, device):
    draw = Draw(-1 - seed, device)
    x = draw.laid_out(draw.values(draw.B, draw.T, draw.C))
    rows, size = torch.arange(draw.B, device=device)[:, None], draw.random.randint(1, draw.T)
    index, starts = (
        draw.integers(0, draw.T, draw.B, size),
        draw.integers(0, draw.T - size + 1, draw.B),
    )
    window = starts[:, None] + torch.arange(size, device=device)
    new, mask = draw.values(draw.B, size, draw.C).to(draw.dtype), draw.mask()
    given, keep = draw.given(mask), mask[..., None]
    calls = [
        (lambda x: torchops.batch_gathering(x, index), lambda x: x[rows, index], [x]),
        (lambda x: torchops.batch_slice(x, starts, size), lambda x: x[rows, window], [x]),
        (lambda x: torchops.pack_padded(x, given)[0].sum(0), lambda x: x[mask].sum(0), [x]),
        (
            lambda x, new: torchops.batch_slice_update(x, starts, new),
            lambda x, new: x.index_put((rows, window), new),
            [x, new],
        ),
        (
            lambda x, new: torchops.batch_scattering_(x.clone(), index, new, reduce="sum"),
            lambda x, new: x.index_put((rows, index), new, accumulate=True),
            [x, new],
        ),
        (
            lambda x: torchops.masked_softmax(x, given, dim=1),
            lambda x: torch.where(keep | ~keep.any(1, True), x, -math.inf).softmax(1) * keep,
            [x],
        ),
    ]
    compare(draw, *calls[seed % len(calls)])
