"""What is timed, the most telling first."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from benchmarks import gathered, indexed, ordering, packed, padded, training
from benchmarks.problem import Problem


class Workload(NamedTuple):
    name: str
    build: Callable[[tuple[int, ...], Tensor], Problem]
    shape: tuple[int, ...]
    backward: bool = True  # whether it is also run with its backward pass
    halves: bool = False  # and in half precision
    scales: bool = False  # and at ten times the batch
    compiles: int = 1  # 2 if it is compiled with its backward pass too, and 0 if never


LARGE, MEDIUM, TINY = (64, 512, 768), (32, 128, 384), (8, 32, 64)
IMAGES, AUDIO = (32, 256, 56, 56), (16, 512, 3000)
# Segments, their length, and channels.
SEQUENCES, GRAPHS, EDGES = (64, 512, 768), (2048, 60, 128), (20_000, 16, 64)
LOGITS, TOKENS = (8, 128, 50_257), (64, 2048)

WORKLOADS = [
    Workload(
        "label log-probabilities", training.log_probabilities(), LOGITS, halves=True, compiles=2
    ),
    Workload("fused head", training.head, (2048, 256, 32_000), compiles=2, scales=True),
    Workload(
        "message passing", gathered.message_passing, (20_000, 20, 64), scales=True, compiles=2
    ),
    Workload("average, large", padded.pool("avg"), LARGE, halves=True, scales=True, compiles=2),
    Workload("max, large", padded.pool("max"), LARGE, halves=True, scales=True, compiles=2),
    Workload("std, large", padded.pool("std"), LARGE, halves=True, compiles=2),
    Workload("token gather", indexed.tokens, (64, 196, 768), halves=True),
    Workload("segment average, sequences", packed.pool("avg", "ordered"), SEQUENCES),
    Workload("segment max, sequences", packed.pool("max", "ordered"), SEQUENCES),
    Workload("masked softmax", padded.softmax, (16, 8, 256, 256), halves=True),
    Workload("cache write", indexed.cache_write, (32, 8, 2048, 64), False, halves=True),
    Workload("windows", indexed.windows, (64, 512, 256), halves=True),
    Workload("scatter", indexed.scattering, (64, 196, 768)),
    Workload("last token", padded.last_token, LARGE, False),
    Workload("weighted average, large", padded.weighted, LARGE),
    Workload(
        "label log-probabilities, masked", training.log_probabilities(True), LOGITS, halves=True
    ),
    Workload("label log-probabilities, entropy", training.with_entropy, LOGITS),
    Workload("entropy", training.entropy, (256, 4096)),
    Workload("returns", training.returns(holes=False), TOKENS, False, scales=True),
    Workload("returns, with gaps", training.returns(holes=True), TOKENS, False),
    Workload("returns, with done flags", training.gated, TOKENS, scales=True),
    Workload("standardize", training.standardize, MEDIUM, scales=True, compiles=2),
    Workload("shift", training.shift, TOKENS, scales=True, compiles=2),
    Workload("repad", training.repad, TOKENS, False),
    Workload("top-k", training.top_k, (256, 4096), scales=True, compiles=2),
    Workload("flip", ordering.flip, MEDIUM, scales=True),
    Workload("sort", ordering.sort, TOKENS, False, scales=True),
    Workload("running product", ordering.running_product, (4096, 128), scales=True),
    Workload("forward fill", ordering.fill, TOKENS, False, scales=True),
    Workload("median", ordering.median, TOKENS, scales=True),
    Workload("batch norm", ordering.batch_norm, (16, 256, 500)),
    Workload("product, medium", padded.product, MEDIUM),
    Workload("embedding bags", gathered.bags, (1024, 100, 128)),
    Workload("huge table", gathered.huge_table, (1024, 50, 16), compiles=0),
    Workload("overlapping spans", gathered.spans, (8192, 768), False),
    Workload("crops", indexed.crops, (16, 3, 224, 224), False),
    Workload("paged cache write", indexed.paged_write, (16_384, 8, 128), False),
    Workload("attentive statistics", padded.attentive, (32, 1536, 200)),
    Workload("log-softmax, no mask", padded.log_softmax, (256, 32_000), False, halves=True),
    Workload("average, medium", padded.pool("avg"), MEDIUM, halves=True),
    Workload("max, medium", padded.pool("max"), MEDIUM, halves=True),
    Workload("std, medium", padded.pool("std"), MEDIUM),
    Workload("weighted average, medium", padded.weighted, MEDIUM),
    Workload(
        "segment average, graphs", packed.pool("avg", "ordered"), GRAPHS, scales=True, compiles=2
    ),
    Workload("segment max, graphs", packed.pool("max", "ordered"), GRAPHS, scales=True),
    Workload("segment average, edges", packed.pool("avg", "unordered"), EDGES),
    Workload("segment max, edges", packed.pool("max", "unordered"), EDGES),
    Workload("segment softmax", packed.softmax, (20_000, 16, 8)),
    Workload("bare ids average, sequences", packed.pool("avg", "ordered", True), SEQUENCES, False),
    Workload("bare ids average, graphs", packed.pool("avg", "ordered", True), GRAPHS, False),
    Workload("bare ids average, edges", packed.pool("avg", "unordered", True), EDGES, False),
    Workload("segment average, one huge", packed.pool("avg", "huge"), (4000, 16, 64), scales=True),
    Workload("neighbour gather", indexed.neighbours, (16, 1024, 64)),
    Workload("one index for all rows", indexed.interactions, (2048, 729)),
    Workload("stack_padded", indexed.stacking, (256, 128, 128)),
    Workload("average, images", padded.pool("avg", True), IMAGES, halves=True),
    Workload("max, images", padded.pool("max", True), IMAGES),
    Workload("average, audio", padded.pool("avg", True), AUDIO, halves=True),
    Workload("max, audio", padded.pool("max", True), AUDIO),
    Workload("average, tiny", padded.pool("avg"), TINY),
    Workload("max, tiny", padded.pool("max"), TINY),
    Workload("gather, tiny", indexed.tokens, TINY),
    Workload("windows, tiny", indexed.windows, TINY),
    Workload("segment average, tiny", packed.pool("avg", "ordered"), TINY),
    Workload("average, one sentence", padded.pool("avg"), (1, 24, 384), False),
    Workload("average, new shapes", padded.new_shapes, TINY, False, compiles=0),
]
BY_NAME = {workload.name: workload for workload in WORKLOADS}
# The manual's tables: each job, and what its workloads' names hold. The first match counts.
JOBS = {
    "Tiny calls": ("tiny", "one sentence", "new shapes"),
    "Segments and tables": ("segment", "bare ids", "message", "bags", "spans", "table"),
    "Scores": ("log-", "head", "entropy", "softmax"),
    "Gathers, windows and stacks": (
        "gather",
        "scatter",
        "write",
        "windows",
        "crops",
        "index",
        "stack",
    ),
    "Pools": ("average", "max", "std", "last token", "statistics", "median", "product, "),
    "Along a row": ("",),
}
