"""What is timed, the most telling first."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from benchmarks import indexed, packed, padded
from benchmarks.problem import Problem


class Workload(NamedTuple):
    name: str
    build: Callable[[tuple[int, ...], Tensor], Problem]
    shape: tuple[int, ...]
    backward: bool = True  # whether it is also run with its backward pass
    halves: bool = False  # and in half precision
    scales: bool = False  # and at ten times the batch


LARGE, MEDIUM, TINY = (64, 512, 768), (32, 128, 384), (8, 32, 64)
IMAGES, AUDIO = (32, 256, 56, 56), (16, 512, 3000)
# Segments, their length, and channels.
SEQUENCES, GRAPHS, EDGES = (64, 512, 768), (2048, 60, 128), (20_000, 16, 64)

WORKLOADS = [
    Workload("average, large", padded.pool("avg"), LARGE, halves=True, scales=True),
    Workload("max, large", padded.pool("max"), LARGE, halves=True, scales=True),
    Workload("std, large", padded.pool("std"), LARGE, halves=True),
    Workload("token gather", indexed.tokens, (64, 196, 768), halves=True),
    Workload("segment average, sequences", packed.pool("avg", "ordered"), SEQUENCES),
    Workload("segment max, sequences", packed.pool("max", "ordered"), SEQUENCES),
    Workload("masked softmax", padded.softmax, (16, 8, 256, 256), halves=True),
    Workload("cache write", indexed.cache_write, (32, 8, 2048, 64), False, halves=True),
    Workload("windows", indexed.windows, (64, 512, 256), halves=True),
    Workload("scatter", indexed.scattering, (64, 196, 768)),
    Workload("last token", padded.last_token, LARGE, False),
    Workload("weighted average, large", padded.weighted, LARGE),
    Workload("average, medium", padded.pool("avg"), MEDIUM, halves=True),
    Workload("max, medium", padded.pool("max"), MEDIUM, halves=True),
    Workload("std, medium", padded.pool("std"), MEDIUM),
    Workload("weighted average, medium", padded.weighted, MEDIUM),
    Workload("segment average, graphs", packed.pool("avg", "ordered"), GRAPHS, scales=True),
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
    Workload("average, new shapes", padded.new_shapes, TINY, False),
    Workload("compiled average, large", padded.compiled("avg"), LARGE),
    Workload("compiled max, large", padded.compiled("max"), LARGE, False),
]
BY_NAME = {workload.name: workload for workload in WORKLOADS}
