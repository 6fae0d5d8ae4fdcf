"""The calls that the sweep times: a grid of shapes and layouts, and calls that people make.

No kernel is named here. The sweep sees for itself which kernels each call runs.
"""

import itertools
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

import torchops
from benchmarks import gathered, indexed, layers, ordering, packed, padded, training
from benchmarks.problem import Builder, Problem, Shape, lengths, values


class Case(NamedTuple):
    """A call to time. ``name`` starts with its shape, and ``backward`` adds a backward pass."""

    op: str
    name: str
    build: Callable[[], Problem]
    backward: bool = False


# These shapes are (batch, length, channels). They go from just above tiny to large, and end with
# many short rows, one long row and one channel.
SHAPES = [
    (6, 50, 160),
    (12, 100, 96),
    (24, 200, 48),
    (20, 300, 320),
    (10, 1200, 512),
    (20_000, 4, 32),
    (3000, 30, 8),
    (1, 60_000, 64),
    (500, 2000, 1),
]
LAYOUTS: dict[str, Callable[[Tensor], Tensor]] = {
    "contiguous": lambda x: x,
    "channels first": lambda x: x.mT.contiguous().mT,
    "time major": lambda x: x.transpose(0, 1).contiguous().transpose(0, 1),
    "sliced": lambda x: torch.cat([x, x[..., :1]], 2)[..., :-1],
}
PATTERNS = ("right", "left", "holes 90%", "all kept", "none kept", "no mask")


def _make_mask(pattern: str, rows: int, size: int) -> Tensor:
    if pattern in ("right", "left"):
        mask = torch.arange(size) < lengths(rows, size)[:, None]
        return mask if pattern == "right" else mask.flip(1)
    dropped = {"holes 90%": 0.9, "none kept": 1.0}.get(pattern, 0.0)
    return torch.rand(rows, size) >= dropped


def _pooling(kind: str, pattern: str, x: Tensor) -> Problem:
    """Unlike the benchmark's, these idioms also get empty rows and half precision right."""
    pool = getattr(torchops, f"global_{kind}_pool")
    if pattern == "no mask":
        return Problem([x], [], pool, {"plain": lambda x: (x.mean if kind == "avg" else x.amax)(1)})

    def average(x: Tensor, mask: Tensor) -> Tensor:
        total = (x * mask[..., None]).sum(1, dtype=torch.float32)
        return (total / mask.sum(1, True).clamp_min(1)).to(x.dtype)

    def maximum(x: Tensor, mask: Tensor) -> Tensor:
        return x.masked_fill(~mask[..., None], -torch.inf).amax(1).where(mask.any(1, True), 0)

    def deviation(x: Tensor, mask: Tensor) -> Tensor:
        return average((x - average(x, mask)[:, None]).square(), mask).sqrt()

    idiom = {"avg": average, "max": maximum, "std": deviation}[kind]
    return Problem([x], [_make_mask(pattern, *x.shape[:2])], pool, {"usual": idiom})


def grid() -> Iterator[Case]:
    """Yield every shape in the usual setting, and then with one thing changed at a time."""
    forms = [(torch.float32, layout) for layout in LAYOUTS]
    forms += [(torch.bfloat16, "contiguous"), (torch.float16, "channels first")]
    for shape, (dtype, layout) in itertools.product(SHAPES, forms):
        x = LAYOUTS[layout](torch.randn(shape).to(dtype))
        name = f"{shape} {str(dtype).removeprefix('torch.')} {layout}"
        usual = dtype == torch.float32 and layout in ("contiguous", "channels first")
        for kind, pattern in itertools.product(("avg", "max"), PATTERNS):
            if usual or pattern in ("right", "no mask"):
                yield Case(kind, f"{name}, {pattern}", partial(_pooling, kind, pattern, x))
        yield Case("std", name, partial(_pooling, "std", "right", x))
        index = torch.randint(shape[1], (shape[0], max(shape[1] // 2, 1)))
        yield Case("gather", name, partial(indexed.gathering, x, index))
        yield Case("windows", name, partial(indexed.windows_of, x, shape[1] * 3 // 4))
    for shape, kind, order in itertools.product(SHAPES, ("avg", "max"), ("ordered", "unordered")):
        build = partial(packed.pool(kind, order), shape, torch.empty(0))
        yield Case(f"segment {kind}", f"{shape} float32 {order}", build)


def _masked(op: Callable[..., Tensor]) -> Builder:
    return lambda shape, like: Problem(
        [values(shape, like)], [padded.right_padding(shape, (1,), like)], op
    )


def _over_segments(op: Callable[..., Tensor]) -> Builder:
    """Call ``op`` on values near 1, in ``shape[0]`` segments of up to ``shape[1]`` positions."""

    def build(shape: Shape, like: Tensor) -> Problem:
        sizes = lengths(*shape[:2])
        segments = torchops.Segments.from_lengths(sizes)
        x = 1 + values((int(sizes.sum()), *shape[2:]), like) / 64
        return Problem([x], [], lambda x: op(x, segments=segments))

    return build


def _unmasked_average(shape: Shape, like: Tensor) -> Problem:
    return Problem([values(shape, like)], [], torchops.global_avg_pool)


def _token_ids(shape: Shape, like: Tensor) -> Problem:
    """Read one value for each of a few positions in a row, as a beam search does."""
    indices = torch.randint(shape[1], (shape[0], 8))
    return Problem([values(shape, like)], [indices], torchops.batch_gathering)


def _scatter_add(shape: Shape, like: Tensor) -> Problem:
    problem = indexed.scattering(shape, like)
    problem.ours = lambda x, new, indices: torchops.batch_scattering(x, indices, new, reduce="sum")
    return problem


def _scatter_with_ignore_index(shape: Shape, like: Tensor) -> Problem:
    problem = indexed.scattering(shape, like)
    problem.ours = lambda x, new, indices: torchops.batch_scattering(
        x, indices, new, ignore_index=-1
    )
    return problem


def _crop_write(shape: Shape, like: Tensor) -> Problem:
    """Paste a patch of half the height and width into each image, in place."""
    size = shape[-1] // 2
    return Problem(
        [values(shape, like), values((*shape[:2], size, size), like)],
        [torch.randint(size + 1, (shape[0], 2))],
        lambda x, new, starts: torchops.batch_slice_update_(x, starts, new, dim=(2, 3)),
        in_place=True,
    )


def _scatter_in_place(shape: Shape, like: Tensor) -> Problem:
    problem = indexed.scattering(shape, like)
    problem.ours = lambda x, new, indices: torchops.batch_scattering_(x, indices, new)
    problem.in_place = True
    return problem


def _window_write(shape: Shape, like: Tensor) -> Problem:
    """Write a window of a quarter of each row, in place."""
    size = shape[1] // 4
    return Problem(
        [values(shape, like), values((shape[0], size, *shape[2:]), like)],
        [torch.randint(shape[1] - size + 1, shape[:1])],
        lambda x, new, starts: torchops.batch_slice_update_(x, starts, new),
        in_place=True,
    )


def _neighbour_pool(op: Callable[..., Tensor]) -> Builder:
    """Pool ``shape[1]`` random neighbours for each of the ``shape[0]`` rows of a table."""
    return lambda shape, like: Problem(
        [values((shape[0], shape[2]), like)],
        [torch.randint(shape[0], shape[:2])],
        lambda table, indices: op(table, indices=indices),
    )


def _image_stack(shape: Shape, like: Tensor) -> Problem:
    """Stack ``(C, H, W)`` images of different heights and widths."""
    sizes = zip(lengths(shape[0], shape[2]), lengths(shape[0], shape[3]), strict=True)
    images = [values((shape[1], int(height), int(width)), like) for height, width in sizes]
    return Problem(images, [], lambda *images: torchops.stack_padded(images, dim=(1, 2))[0])


def _long_product(shape: Shape, like: Tensor) -> Problem:
    """Multiply probabilities along rows that are long enough for the product to underflow."""
    return Problem([values(shape, like).sigmoid()], [], torchops.masked_cumprod)


_SMALL, _MEDIUM = [(1, 24, 384), (8, 32, 64), (16, 64, 128)], [(32, 128, 384)]
_SPEECH = [(4, 32, 100), (12, 192, 700)]
# Each call has its builder and its shapes, from the smallest to the largest.
_CALLS: dict[str, tuple[Builder, list[Shape]]] = {
    "average": (padded.pool("avg"), [*_SMALL, (32, 50, 128), *_MEDIUM]),
    "average, channels first": (padded.pool("avg", True), [(8, 64, 200), (16, 256, 500)]),
    "average, no mask": (_unmasked_average, _SMALL + _MEDIUM),
    "max": (padded.pool("max"), _SMALL + _MEDIUM),
    "std": (padded.pool("std"), _SMALL[1:] + _MEDIUM),
    "last token": (padded.last_token, _SMALL + _MEDIUM),
    "standardize": (training.standardize, _SMALL[1:] + _MEDIUM),
    "batch norm": (layers.batch_norm(), _SPEECH),
    "batch norm, no mask": (layers.batch_norm(masked=False), _SPEECH),
    "batch norm, eval": (layers.batch_norm(training=False), _SPEECH),
    "softmax": (padded.softmax, [(2, 4, 32, 32), (8, 8, 128, 128)]),
    "entropy": (training.entropy, [(64, 512), (256, 4096)]),
    "segment average": (packed.pool("avg", "ordered"), [(8, 32, 64), (512, 60, 128)]),
    "segment max": (packed.pool("max", "unordered"), [(8, 32, 64), (5000, 16, 64)]),
    "segment variance": (_over_segments(torchops.global_var_pool), [(64, 60, 64), (512, 60, 128)]),
    "bags": (gathered.bags, [(64, 20, 16), (1024, 100, 64)]),
    "neighbour sum": (_neighbour_pool(torchops.global_sum_pool), [(256, 8, 32), (5000, 16, 64)]),
    "neighbour max": (_neighbour_pool(torchops.global_max_pool), [(256, 8, 32), (5000, 16, 64)]),
    "token gather": (indexed.tokens, _SMALL + _MEDIUM),
    "beam gather": (_token_ids, [(8, 64), (64, 2048), (256, 32_000)]),
    "scalar gather": (indexed.tokens, [(256, 2000, 1)]),
    "neighbour gather": (indexed.neighbours, [(4, 1024, 16), (16, 1024, 64)]),
    "shared gather": (indexed.interactions, [(128, 729), (2048, 729)]),
    "scatter": (indexed.scattering, _SMALL[1:] + _MEDIUM),
    "scatter add": (_scatter_add, _SMALL[1:] + _MEDIUM),
    "scatter, ignore_index": (_scatter_with_ignore_index, _MEDIUM),
    "scatter in place": (_scatter_in_place, _SMALL[1:] + _MEDIUM),
    "paged cache write": (indexed.paged_write, [(64, 8, 64), (1024, 8, 128)]),
    "windows": (indexed.windows, [*_SMALL, *_MEDIUM, (16, 1024, 256), (64, 512, 256)]),
    "crops": (indexed.crops, [(4, 3, 64, 64), (16, 3, 224, 224)]),
    "cache write": (indexed.cache_write, [(1, 8, 256, 64), (8, 8, 512, 64), (32, 8, 512, 64)]),
    "window write": (_window_write, _SMALL + _MEDIUM),
    "crop write": (_crop_write, [(16, 3, 224, 224)]),
    "stack of tokens": (indexed.stacking, [(8, 32), (64, 512), (1024, 64)]),
    "stack": (indexed.stacking, [(8, 32, 64), (32, 128, 16), (16, 1000, 80), (256, 128, 128)]),
    "stack of images": (_image_stack, [(4, 3, 32, 32), (8, 3, 224, 224)]),
    "log-probabilities": (training.log_probabilities(), [(2, 16, 1000), (2, 64, 32_000)]),
    "head": (training.head(), [(64, 32, 1000), (512, 64, 16_000)]),
    "top-k": (training.top_k, [(64, 512), (256, 4096)]),
    "running sum": (_masked(torchops.masked_cumsum), [(8, 128), (64, 2048)]),
    "returns": (training.gated, [(8, 128), (64, 2048)]),
    "running product": (ordering.running_product, [(64, 128), (4096, 128)]),
    "long running product": (_long_product, [(8, 512), (64, 2048)]),
    "segment running product": (_over_segments(torchops.masked_cumprod), [(64, 64), (4096, 64)]),
}
# These calls are timed in bfloat16 too, where other kernels or thresholds apply.
_IN_HALF = {"average", "average, channels first", "token gather", "neighbour gather"}
_IN_HALF |= {"cache write", "neighbour sum", "top-k"}


def typical_calls(most_elements: float = torch.inf) -> Iterator[Case]:
    """Yield calls that people make, forward and with backward. They reach every table."""
    for op, (build, shapes) in _CALLS.items():
        dtypes = ["float32", "bfloat16"] if op in _IN_HALF else ["float32"]
        # A call that writes in place has no backward pass.
        passes = [False] if build(shapes[0], torch.empty(0)).in_place else [False, True]
        for shape, dtype, backward in itertools.product(shapes, dtypes, passes):
            if torch.Size(shape).numel() <= most_elements:
                like = torch.empty(0, dtype=getattr(torch, dtype))
                yield Case(op, f"{shape} {dtype}", partial(build, shape, like), backward)
