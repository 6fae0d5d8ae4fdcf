"""Everything that the benchmark times, under the headings of the performance page.

The gathers, pools and slices come first, so that a run which is cut short has them.
"""

from typing import NamedTuple

from benchmarks import gathered, indexed, layers, ordering, packed, padded, training
from benchmarks.problem import Builder, Shape


class Workload(NamedTuple):
    """A job at one shape. It is always timed forward, in float32 and in eager mode.

    Attributes:
        name: The workload's name in the results.
        op: The op or the module of torchops that it calls.
        build: The function that makes its inputs and contenders, and says what the shape means.
        shape: Its sizes, of which the first is the batch.
        backward: Whether it is also timed with its backward pass.
        halves: Whether it is also timed in half precision.
        gpu_halves: Whether it is timed in bfloat16 on accelerators, even if not on the CPU.
        scales: Whether it is also timed at ten times the batch.
        compiles: 1 if it is also timed under ``torch.compile``, and 2 if with backward too.
        exports: Whether it is also timed as an exported graph that Inductor compiles.
        onnx: Whether it is also timed in ONNX Runtime.
    """

    name: str
    op: str
    build: Builder
    shape: Shape
    backward: bool = True
    halves: bool = False
    gpu_halves: bool = False
    scales: bool = False
    compiles: int = 0
    exports: bool = False
    onnx: bool = False


# These shapes are (batch, length, channels).
LARGE, SERVED, MEDIUM, TINY = (64, 512, 768), (40, 250, 320), (32, 128, 384), (8, 32, 64)
# These shapes have their channels right after the batch.
IMAGES, AUDIO, SPEECH = (32, 256, 56, 56), (16, 512, 3000), (12, 192, 700)
# These shapes are (segments, their length, channels).
SEQUENCES, GRAPHS, EDGES = (64, 512, 768), (2048, 60, 128), (20_000, 16, 64)
LOGITS, HEAD, TOKENS = (8, 128, 50_257), (2048, 256, 32_000), (64, 2048)
IN_GRAPHS = {"compiles": 2, "exports": True, "onnx": True}

SECTIONS = {
    "Gathers and scatters": [
        Workload(
            "token gather",
            "batch_gathering",
            indexed.tokens,
            (64, 196, 768),
            halves=True,
            compiles=2,
        ),
        Workload("neighbour gather", "batch_gathering", indexed.neighbours, (16, 1024, 64)),
        Workload("one index for all rows", "batch_gathering", indexed.interactions, (2048, 729)),
        Workload("scatter", "batch_scattering", indexed.scattering, (64, 196, 768), compiles=1),
        Workload(
            "paged cache write",
            "batch_scattering_",
            indexed.paged_write,
            (16_384, 8, 128),
            backward=False,
        ),
    ],
    "Pools": [
        Workload(
            "average, large",
            "global_avg_pool",
            padded.pool("avg"),
            LARGE,
            halves=True,
            scales=True,
            compiles=1,
        ),
        Workload(
            "max, large",
            "global_max_pool",
            padded.pool("max"),
            LARGE,
            halves=True,
            scales=True,
            compiles=1,
        ),
        Workload(
            "std, large", "global_std_pool", padded.pool("std"), LARGE, halves=True, compiles=1
        ),
        Workload("weighted average, large", "global_avg_pool", padded.weighted, LARGE),
        Workload(
            "last token", "global_last_pool", padded.last_token, LARGE, backward=False, compiles=1
        ),
        Workload("average, served", "global_avg_pool", padded.pool("avg"), SERVED, **IN_GRAPHS),
        Workload("max, served", "global_max_pool", padded.pool("max"), SERVED, **IN_GRAPHS),
        Workload("std, served", "global_std_pool", padded.pool("std"), SERVED, **IN_GRAPHS),
        Workload("average, medium", "global_avg_pool", padded.pool("avg"), MEDIUM, halves=True),
        Workload("max, medium", "global_max_pool", padded.pool("max"), MEDIUM, halves=True),
        Workload("std, medium", "global_std_pool", padded.pool("std"), MEDIUM),
        Workload("weighted average, medium", "global_avg_pool", padded.weighted, MEDIUM),
        Workload("product, medium", "global_prod_pool", padded.product, MEDIUM),
        Workload(
            "average, images", "global_avg_pool", padded.pool("avg", True), IMAGES, halves=True
        ),
        Workload("max, images", "global_max_pool", padded.pool("max", True), IMAGES),
        Workload("average, audio", "global_avg_pool", padded.pool("avg", True), AUDIO, halves=True),
        Workload("max, audio", "global_max_pool", padded.pool("max", True), AUDIO),
        Workload("attentive statistics", "global_std_pool", padded.attentive, (32, 1536, 200)),
        Workload("median", "global_quantile_pool", ordering.median, TOKENS, scales=True),
    ],
    "Slices and stacks": [
        Workload(
            "windows", "batch_slice", indexed.windows, (64, 512, 256), halves=True, compiles=1
        ),
        Workload(
            "crops", "batch_slice", indexed.crops, (16, 3, 224, 224), backward=False, compiles=1
        ),
        Workload(
            "cache write",
            "batch_slice_update_",
            indexed.cache_write,
            (32, 8, 2048, 64),
            backward=False,
            halves=True,
        ),
        Workload("stack_padded", "stack_padded", indexed.stacking, (256, 128, 128)),
        Workload("repad", "repad", training.repad, TOKENS, backward=False),
    ],
    "Pools of segments and of tables": [
        Workload(
            "segment average, sequences",
            "global_avg_pool",
            packed.pool("avg", "ordered"),
            SEQUENCES,
            gpu_halves=True,
        ),
        Workload(
            "segment max, sequences",
            "global_max_pool",
            packed.pool("max", "ordered"),
            SEQUENCES,
            gpu_halves=True,
        ),
        Workload(
            "segment average, graphs",
            "global_avg_pool",
            packed.pool("avg", "ordered"),
            GRAPHS,
            gpu_halves=True,
            scales=True,
            compiles=2,
        ),
        Workload(
            "segment max, graphs",
            "global_max_pool",
            packed.pool("max", "ordered"),
            GRAPHS,
            gpu_halves=True,
            scales=True,
            compiles=1,
        ),
        Workload(
            "segment average, edges",
            "global_avg_pool",
            packed.pool("avg", "unordered"),
            EDGES,
            gpu_halves=True,
        ),
        Workload(
            "segment max, edges",
            "global_max_pool",
            packed.pool("max", "unordered"),
            EDGES,
            gpu_halves=True,
        ),
        Workload(
            "segment average, one huge",
            "global_avg_pool",
            packed.pool("avg", "huge"),
            (4000, 16, 64),
            scales=True,
        ),
        Workload(
            "bare ids average, sequences",
            "global_avg_pool",
            packed.pool("avg", "ordered", True),
            SEQUENCES,
            backward=False,
        ),
        Workload(
            "bare ids average, graphs",
            "global_avg_pool",
            packed.pool("avg", "ordered", True),
            GRAPHS,
            backward=False,
        ),
        Workload(
            "bare ids average, edges",
            "global_avg_pool",
            packed.pool("avg", "unordered", True),
            EDGES,
            backward=False,
        ),
        Workload(
            "overlapping spans", "global_avg_pool", gathered.spans, (8192, 768), backward=False
        ),
        Workload(
            "message passing",
            "global_sum_pool",
            gathered.message_passing,
            (20_000, 20, 64),
            gpu_halves=True,
            scales=True,
            compiles=2,
        ),
        Workload(
            "embedding bags",
            "global_avg_pool",
            gathered.bags,
            (1024, 100, 128),
            gpu_halves=True,
            compiles=1,
        ),
        Workload("huge table", "global_avg_pool", gathered.huge_table, (1024, 50, 16)),
    ],
    "Softmax and log-probabilities": [
        Workload(
            "label log-probabilities",
            "gathering_log_softmax",
            training.log_probabilities(),
            LOGITS,
            halves=True,
            compiles=2,
        ),
        Workload(
            "label log-probabilities, masked",
            "gathering_log_softmax",
            training.log_probabilities(True),
            LOGITS,
            halves=True,
        ),
        Workload(
            "label log-probabilities, entropy",
            "gathering_log_softmax",
            training.with_entropy,
            LOGITS,
        ),
        Workload(
            "fused head",
            "linear_gathering_log_softmax",
            training.head(),
            HEAD,
            gpu_halves=True,
            compiles=2,
        ),
        Workload(
            "fused head, summed", "linear_gathering_log_softmax", training.head(summed=True), HEAD
        ),
        Workload(
            "masked softmax",
            "masked_softmax",
            padded.softmax,
            (16, 8, 256, 256),
            halves=True,
            compiles=1,
        ),
        Workload("segment softmax", "masked_softmax", packed.softmax, (20_000, 16, 8)),
        Workload(
            "log-softmax, no mask",
            "masked_log_softmax",
            padded.log_softmax,
            (256, 32_000),
            backward=False,
            halves=True,
        ),
        Workload("entropy", "masked_entropy", training.entropy, (256, 4096)),
    ],
    "Ops along a sequence": [
        Workload(
            "returns",
            "masked_cumsum",
            training.returns(holes=False),
            TOKENS,
            backward=False,
            scales=True,
        ),
        Workload(
            "returns, with gaps",
            "masked_cumsum",
            training.returns(holes=True),
            TOKENS,
            backward=False,
        ),
        Workload("returns, with done flags", "masked_cumsum", training.gated, TOKENS, scales=True),
        Workload(
            "running product", "masked_cumprod", ordering.running_product, (4096, 128), scales=True
        ),
        Workload("standardize", "masked_standardize", training.standardize, MEDIUM, scales=True),
        Workload(
            "standardize, served",
            "masked_standardize",
            training.standardize,
            SERVED,
            compiles=2,
            exports=True,
        ),
        Workload("shift", "masked_shift", training.shift, TOKENS, scales=True, compiles=1),
        Workload("top-k", "masked_topk", training.top_k, (256, 4096), scales=True, compiles=1),
        Workload("flip", "masked_flip", ordering.flip, MEDIUM, scales=True),
        Workload("sort", "masked_sort", ordering.sort, TOKENS, backward=False, scales=True),
        Workload(
            "forward fill", "forward_fill", ordering.fill, TOKENS, backward=False, scales=True
        ),
    ],
    "Layers": [
        Workload("batch norm", "nn.MaskedBatchNorm", layers.batch_norm(), (16, 256, 500)),
        Workload("batch norm, speech", "nn.MaskedBatchNorm", layers.batch_norm(), SPEECH),
        Workload(
            "batch norm, no mask", "nn.MaskedBatchNorm", layers.batch_norm(masked=False), SPEECH
        ),
        Workload(
            "batch norm, eval", "nn.MaskedBatchNorm", layers.batch_norm(training=False), SPEECH
        ),
        Workload("max over 24 neighbours", "global_max_pool", layers.neighbour_max, (12, 1500, 96)),
    ],
    "Tiny calls": [
        Workload("average, tiny", "global_avg_pool", padded.pool("avg"), TINY),
        Workload("max, tiny", "global_max_pool", padded.pool("max"), TINY, compiles=1),
        Workload("gather, tiny", "batch_gathering", indexed.tokens, TINY),
        Workload("windows, tiny", "batch_slice", indexed.windows, TINY),
        Workload("segment average, tiny", "global_avg_pool", packed.pool("avg", "ordered"), TINY),
        Workload(
            "average, one sentence",
            "global_avg_pool",
            padded.pool("avg"),
            (1, 24, 384),
            backward=False,
        ),
        Workload("average, new shapes", "global_avg_pool", padded.new_shapes, TINY, backward=False),
    ],
}
WORKLOADS = [workload for section in SECTIONS.values() for workload in section]
BY_NAME = {workload.name: workload for workload in WORKLOADS}
