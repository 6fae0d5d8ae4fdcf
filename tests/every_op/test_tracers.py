"""Every op under ``torch.fx.symbolic_trace`` and ``torch.jit.trace``."""

import warnings

import pytest
import torch
from torch.testing import assert_close

import torchops
from tests.helpers import for_each, leaves, listed, loss
from tests.table import BY_NAME, CASES, Inputs
from torchops.ops._batch_norm import batch_norm


@for_each(CASES)
def test_symbolic_trace_makes_one_node(case):
    tensors, op = case.make(Inputs()), getattr(torchops, case.op, batch_norm)
    traced = torch.fx.symbolic_trace(
        lambda tensors: case(*tensors), {"tensors": (torch.fx.PH,) * len(tensors)}
    )
    assert [node.target for node in traced.graph.nodes].count(op) == 1
    others = case.make(Inputs(B=5, T=9, seed=1))
    assert_close(traced(others), case(*others))


def test_symbolic_trace_of_modules():
    model = torch.nn.Sequential(torch.nn.Linear(4, 4), torchops.nn.GlobalStdPool(dim=1))
    x = Inputs(dtype=torch.float32).data()
    assert_close(torch.fx.symbolic_trace(model)(x), model(x))


def jit_trace(function, tensors):
    if not hasattr(torch.jit, "trace"):
        pytest.skip("this torch has no jit.trace")
    with warnings.catch_warnings():
        # The tracer warns about every comparison of sizes, such as those in our checks.
        warnings.simplefilter("ignore")
        return torch.jit.trace(function, tuple(tensors), check_trace=False)


@pytest.mark.thorough
@for_each(CASES)
@pytest.mark.parametrize("sizes", [{}, {"B": 1, "T": 3, "C": 1}], ids=["usual", "sizes of 1"])
def test_jit_trace_is_right_unless_it_is_documented_to_refuse(case, sizes):
    def trace():
        return jit_trace(lambda *ts: tuple(listed(case(*ts))), case.make(Inputs(**sizes)))

    if "segments" in case.name or case.name in ("pack_padded", "unstack_padded"):
        with pytest.raises(TypeError, match=r"torch\.jit\.trace"):
            trace()
        return
    traced = trace()
    for other in ({"B": 5, "T": 9, "C": 7}, {"B": 2, "T": 4, "C": 11}):
        tensors = case.make(Inputs(seed=1, **other))
        assert_close(list(traced(*leaves(tensors))), listed(case(*tensors)))


@for_each([BY_NAME[name] for name in ("batch_gathering", "batch_slice", "batch_scattering")])
def test_a_bad_index_still_fails_after_jit_trace(case):
    tensors = case.make(Inputs())
    traced = jit_trace(lambda *ts: loss(case(*ts)), tensors)
    with pytest.raises(RuntimeError):
        traced(*tensors[:-1], tensors[-1] - 100)


@pytest.mark.parametrize("rows", [0, 3])
def test_a_traced_gather_refuses_another_batch_for_an_input_that_was_shared(rows):
    traced = jit_trace(
        lambda x, indices: torchops.batch_gathering(x, indices, ignore_index=1),
        (torch.ones(1, 5, 2), torch.zeros(3, 4).long()),
    )
    indices = torch.zeros(rows, 7).long()
    assert traced(torch.ones(1, 4, 2), indices).shape == (rows, 7, 2)
    with pytest.raises(RuntimeError, match="is invalid for input of size"):
        traced(torch.ones(rows, 4, 2), indices)


def test_jit_trace_follows_a_size_or_refuses_it():
    traced = jit_trace(
        lambda x, n: torchops.sequence_mask(n, x.shape[1]), (torch.ones(1, 3), torch.tensor([2]))
    )
    assert traced(torch.ones(1, 5), torch.tensor([4])).tolist() == [[True] * 4 + [False]]
    for call in (
        lambda x: torchops.batch_slice(x, 0, x.shape[1] - 1),
        lambda x: torchops.sequence_mask(x[0].long()),
        lambda x: torchops.global_sum_pool(x, dim=1, lengths=[x.shape[1]]),
    ):
        with pytest.raises(TypeError, match=r"torch\.jit\.trace"):
            jit_trace(call, (torch.ones(1, 3),))


@for_each([case for case in CASES if "b" in case.kinds and case.name == case.op and case.static])
def test_jit_trace_takes_bools(case):
    tensors = case.make(Inputs(dtype=torch.bool))
    traced = jit_trace(lambda *ts: tuple(listed(case(*ts))), tensors)
    assert_close(list(traced(*tensors)), listed(case(*tensors)))
