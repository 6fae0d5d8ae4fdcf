"""Time one gather, pool or slice at a shape that the user chooses.

Each op's call and idiom are written as Python expressions, so the text that is printed is the very
code that is timed. An expression reads the input ``x``, and may read any of ``INPUTS``.
"""

import difflib
import re
import shlex
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

import torchops
from benchmarks import harness, report
from benchmarks.measure import with_copies
from benchmarks.problem import Function, Problem, Shape, lengths, values
from benchmarks.workloads import WORKLOADS

DTYPES = ("float32", "bfloat16", "float16", "float64")
# Each entry has what the name means, and makes it from the sizes B, T and C. Floating tensors
# become data, which has the requested dtype and gets a gradient.
INPUTS: dict[str, tuple[str, Callable[[int, int, int], Any]]] = {
    "mask": (
        "(B, T), each row has a random length from T/8 to T",
        lambda b, t, c: torch.arange(t) < lengths(b, t).clamp_min(2)[:, None],
    ),
    "indices": (
        "(B, T/4), distinct positions in each row",
        lambda b, t, c: torch.rand(b, t).argsort(1)[:, : _quarter(t)].contiguous(),
    ),
    "ids": ("(B,), random rows", lambda b, t, c: torch.randint(b, (b,))),
    "starts": (
        "(B,), where each row's window starts",
        lambda b, t, c: torch.randint(t - _quarter(t) + 1, (b,)),
    ),
    "size": ("T/4", lambda b, t, c: _quarter(t)),
    "steps": ("arange(T/4)", lambda b, t, c: torch.arange(_quarter(t))),
    "rows": ("arange(B)[:, None]", lambda b, t, c: torch.arange(b)[:, None]),
    "ends": ("a list of B lengths, from T/8 to T", lambda b, t, c: lengths(b, t).tolist()),
    "updates": ("(B, T/4, C)", lambda b, t, c: torch.randn(b, _quarter(t), c)),
    "element": ("(T, C)", lambda b, t, c: torch.randn(t, c)),
    "corner": ("(T/4, C)", lambda b, t, c: torch.randn(_quarter(t), c)),
    "source": ("(B/4, T, C)", lambda b, t, c: torch.randn(_quarter(b), t, c)),
}


def _quarter(size: int) -> int:
    return max(size // 4, 1)


class Op(NamedTuple):
    """An op's arguments and its idiom, as source code.

    ``pick`` follows the call, and takes one tensor out of a result that has several.
    """

    arguments: str
    idiom: str
    pick: str = ""


def _writer(name: str, arguments: str, idiom: str) -> dict[str, Op]:
    """Return a writing op and its in-place form. ``idiom`` writes into the ``{}`` that it holds."""
    return {
        name: Op(arguments, idiom.format("x.clone()")),
        f"{name}_": Op(arguments, idiom.format("x")),
    }


def _assign(tensor: Tensor, key: Any, value: Tensor) -> Tensor:
    """Do ``tensor[key] = value``, which an expression cannot hold, and return the tensor."""
    tensor[key] = value
    return tensor


_MEAN = "(x * mask[..., None]).sum(1) / mask.sum(1, True)"
_VARIANCE = f"((x - ({_MEAN})[:, None]) * mask[..., None]).square().sum(1) / mask.sum(1, True)"
_POOL_IDIOMS = {
    "avg": _MEAN,
    "sum": "(x * mask[..., None]).sum(1)",
    "prod": "x.masked_fill(~mask[..., None], 1).prod(1)",
    "max": "x.masked_fill(~mask[..., None], -torch.inf).amax(1)",
    "min": "x.masked_fill(~mask[..., None], torch.inf).amin(1)",
    "var": _VARIANCE,
    "std": f"({_VARIANCE}).sqrt()",
    "logsumexp": "x.masked_fill(~mask[..., None], -torch.inf).logsumexp(1)",
    "first": "x[rows[:, 0], mask.int().argmax(1)]",
    "last": "x[rows[:, 0], mask.sum(1) - 1]",
    "quantile": "x.float().masked_fill(~mask[..., None], torch.nan).nanquantile(0.5, 1)",
}
OPS = {
    "batch_gathering": Op("x, indices", "x[rows, indices]"),
    "batch_gathering_nd": Op("x, indices[..., None]", "x[rows, indices]"),
    "gathering": Op("x, ids", "x[ids]"),
    "gathering_where": Op("x, mask", "x[mask]"),
    **_writer("batch_scattering", "x, indices, updates", "assign({}, (rows, indices), updates)"),
    **{f"global_{kind}_pool": Op("x, mask", idiom) for kind, idiom in _POOL_IDIOMS.items()},
    "batch_slice": Op("x, starts, size", "x[rows, starts[:, None] + steps]"),
    **_writer(
        "batch_slice_update",
        "x, starts, updates",
        "assign({}, (rows, starts[:, None] + steps), updates)",
    ),
    "copy_slice_to_element": Op("x, 0", "x[0].clone()"),
    **_writer("copy_element_to_slice", "x, element, 0", "assign({}, 0, element)"),
    **_writer(
        "copy_element_to_larger_slice", "x, corner, 0", "assign({}, (0, slice(size)), corner)"
    ),
    **_writer("copy_contiguous_slices", "x, source", "assign({}, slice(len(source)), source)"),
    "stack_padded": Op(
        "[row[:end] for row, end in zip(x, ends)]",
        "pad_sequence([row[:end] for row, end in zip(x, ends)], batch_first=True)",
        pick="[0]",
    ),
    "unstack_padded": Op("x, mask", "x[mask].split(mask.sum(1).tolist())[0]", pick="[0]"),
    "pack_padded": Op("x, mask", "x[mask]", pick="[0]"),
}
# With less than two positions, the idiom for the standard deviation has a NaN for its gradient.
_MIN_LENGTH = 2
# Other libraries' words for our pools. By spelling alone, "mean" is closer to "min" than to "avg".
_SYNONYMS = {"mean": "avg", "average": "avg", "add": "sum", "median": "quantile"}


def check_name(op: str) -> None:
    """Raise a ``ValueError`` that says what to do instead, unless ``op`` can be timed alone."""
    if op in OPS:
        return
    choices = f"--op takes {', '.join(OPS)}."
    if op in torchops.ops.__all__:
        names = [shlex.quote(workload.name) for workload in WORKLOADS if workload.op == op]
        hint = f" To time it at fixed shapes, pass --only {' '.join(names)}." if names else ""
        raise ValueError(f"{op} cannot be timed at your own shape.{hint} {choices}")
    in_our_words = "_".join(_SYNONYMS.get(word, word) for word in op.split("_"))
    close = difflib.get_close_matches(in_our_words, OPS, n=1)
    hint = f" Did you mean {close[0]}?" if close else ""
    raise ValueError(f"--op has no {op}.{hint} {choices}")


def parse_shape(op: str, text: str | None) -> Shape:
    """Return the sizes in ``text``, or raise a ``ValueError`` that says what would fit."""
    words = re.split(r"\s*[,x]\s*", (text or "").strip("()[] "))
    shape = tuple(map(int, words)) if all(word.isdecimal() for word in words) else ()
    if len(shape) == 3 and min(shape) > 0 and shape[1] >= _MIN_LENGTH:
        return shape
    advice = {
        2: " With no channels, pass B,T,1.",
        3: f" It needs a length of at least {_MIN_LENGTH}, and no size of 0.",
        4: " For images, the length is height times width.",
    }
    raise ValueError(
        f"{op} is timed on an input of shape (batch, length, channels), such as --shape 6,70,40. "
        f"Got {text or 'no --shape'}.{advice.get(len(shape), '')}"
    )


def call_of(op: str) -> str:
    return f"torchops.{op}({OPS[op].arguments}){OPS[op].pick}"


def _inputs_of(op: str) -> list[str]:
    words = re.findall(r"\w+", f"{call_of(op)} {OPS[op].idiom}")
    return [name for name in INPUTS if name in words]


def build(op: str, shape: Shape, like: Tensor) -> Problem:
    """Return the op's problem, on random inputs with the dtype and the device of ``like``."""
    data, positions = {"x": values(shape, like)}, {}
    if op == "global_prod_pool":  # A long product of other values would overflow or vanish.
        data["x"] = 1 + data["x"] / 64
    for name in _inputs_of(op):
        value = INPUTS[name][1](*shape)
        if not isinstance(value, Tensor):
            positions[name] = value
        elif value.is_floating_point():
            data[name] = value.to(like)
        else:
            positions[name] = value.to(like.device)

    def function(expression: str) -> Function:
        scope = {
            "torch": torch,
            "torchops": torchops,
            "pad_sequence": pad_sequence,
            "assign": _assign,
        }
        return eval(f"lambda {', '.join([*data, *positions])}: {expression}", scope)

    return Problem(
        list(data.values()),
        list(positions.values()),
        function(call_of(op)),
        {"idiom": function(OPS[op].idiom)},
        in_place=op.endswith("_"),
        ties=op in ("global_max_pool", "global_min_pool", "global_quantile_pool"),
    )


def check(problem: Problem, slope: Tensor | None) -> None:
    """Raise unless our result and gradients are the idiom's.

    The idiom runs in float32 at least, since in half precision it may round at every step.
    """

    def widen(tensor: Tensor) -> Tensor:
        wide = tensor.detach().to(torch.promote_types(tensor.dtype, torch.float32))
        return wide.requires_grad_(tensor.requires_grad)

    wide = replace(problem, data=[widen(tensor) for tensor in problem.data])
    theirs = harness.outputs(problem.idioms["idiom"], wide, None if slope is None else widen(slope))
    ours = harness.outputs(problem.ours, problem, slope)
    harness.check_agreement("The idiom", ours, theirs, problem.ties)


def compare(
    op: str, shape: Shape, dtype: str, device: str, effort: harness.Effort = harness.FULL
) -> str:
    """Check and time the op beside its idiom, and return what to print."""
    torch.manual_seed(0)
    problem = build(op, shape, torch.empty(0, dtype=getattr(torch, dtype), device=device))
    lines = []
    for backward in [False] if problem.in_place else [False, True]:
        problem.require_gradients(backward)
        slope = harness.random_slope(problem) if backward else None
        check(problem, slope)
        problems, functions = with_copies(problem, device), {"ours": problem.ours, **problem.idioms}
        calls = {name: harness.bind(f, problems, slope) for name, f in functions.items()}
        calls["idiom"]()  # The check may have warmed it up in another dtype.
        ours, idiom = (figures["ms"] for figures in harness.race(calls, effort, device).values())
        peaks = [
            "" if device == "mps" else f"{harness.peak_mib(c, device):.2f}" for c in calls.values()
        ]
        title = "with backward" if backward else "forward"
        lines.append([title, f"{ours:.4g}", f"{idiom:.4g}", report.times(idiom / ours), *peaks])

    legend = [f"x: (B, T, C) = {shape}, {dtype}"]
    legend += [f"{name}: {INPUTS[name][0]}" for name in _inputs_of(op)]
    if "assign" in OPS[op].idiom:
        legend.append("assign(tensor, key, value): tensor[key] = value")
    notes = ["The results agree. Above 1x, torchops is faster. MiB is the peak beyond the inputs."]
    if problem.in_place:
        notes.append(f"In-place ops are timed forward only. For backward, time {op[:-1]}.")
    header = ["", "Our ms", "Idiom's ms", "Speed-up", "Our MiB", "Idiom's MiB"]
    paragraphs = [
        f"Ours:  {call_of(op)}\nIdiom: {OPS[op].idiom}",
        "\n".join(legend),
        report.table(header, lines),
        "\n".join([*notes, report.machine_line(harness.describe(device))]),
    ]
    return "\n\n".join(paragraphs)
