"""A table's sparse gradient, against its dense one and ``EmbeddingBag``."""

import pytest
import torch
from torch.testing import assert_close

import torchops
from tests.helpers import for_each, on_route, peak, with_gradients
from tests.table import CASES, Inputs

LINEAR = [
    c for c in CASES if "gathered" in c.name and c.op in ("global_sum_pool", "global_avg_pool")
]


def sparse(case):
    op = case.function
    return lambda *tensors: case.call(lambda *a, **k: op(*a, sparse_grad=True, **k), *tensors)


@for_each(LINEAR)
@pytest.mark.parametrize("rows", [3, 0])
@pytest.mark.real_devices
def test_it_is_the_dense_gradient(case, rows, target):
    tensors = case.make(Inputs(B=rows, device=target))
    result, (table, *others) = with_gradients(sparse(case), tensors)
    assert table.is_sparse
    assert_close((result, (table.to_dense(), *others)), with_gradients(case, tensors))


@pytest.mark.parametrize("route", ["default", "accelerator"])
def test_an_optimizer_moves_what_it_moves_for_an_embedding_bag(route):
    theirs = torch.nn.EmbeddingBag(9, 4, sparse=True)
    table, pool = (
        torch.nn.Parameter(theirs.weight.detach().clone()),
        torchops.nn.GlobalAvgPool(sparse_grad=True),
    )
    optimizer = torch.optim.SparseAdam([table, theirs.weight], 0.1)
    for ids in torch.tensor([[[0, 2, 2], [5, -1, -1]], [[7, 2, -1], [3, 3, 1]]]):
        optimizer.zero_grad()
        with on_route(route):
            pool(table, ids >= 0, indices=ids).square().sum().backward()
        theirs(ids[ids >= 0], torch.tensor([0, (ids[0] >= 0).sum()])).square().sum().backward()
        optimizer.step()
        assert_close(table, theirs.weight)


def test_nothing_has_the_table_s_size():
    table, ids = torch.ones(500_000, 8, requires_grad=True), Inputs().index(0, 500_000, 16, 10)
    used = peak(
        lambda: torchops.global_sum_pool(table, indices=ids, sparse_grad=True).sum().backward()
    )
    assert used < len(table) / 8


def test_where_it_is_refused():
    table = torch.ones(3, 2, requires_grad=True)

    def pool(table):
        return torchops.global_sum_pool(table, indices=[[0]], sparse_grad=True).square().sum()

    with pytest.raises(ValueError, match="read at indices"):
        torchops.global_avg_pool(table[None], sparse_grad=True)
    with pytest.raises(ValueError, match="first derivatives only"):
        torch.autograd.grad(pool(table), table, create_graph=True)
    with pytest.raises(ValueError, match="for eager mode"):
        torch.func.grad(pool)(table)
