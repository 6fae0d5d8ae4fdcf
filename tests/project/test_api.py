"""What is released stays: public names, signatures, and pickled modules."""

import copy
import inspect
import math
import pickle
import re

import pytest
import torch
from torch.testing import assert_close

import torchops
from tests.helpers import ROOT
from tests.table import Inputs

DATA = ROOT / "tests" / "data"
# Each has its upgrade step in the changelog.
CHANGED_DEFAULTS = ("global_logsumexp_pool", "nn.GlobalLogSumExpPool", "masked_topk")


def signature(function):
    parameters = inspect.signature(function).parameters.values()
    return inspect.Signature([each.replace(annotation=each.empty) for each in parameters])


def public_api():
    lines = [f"{name}{signature(getattr(torchops.ops, name))}" for name in torchops.ops.__all__]
    for name in torchops.nn.__all__:
        module = getattr(torchops.nn, name)
        lines += [f"nn.{name}{signature(module)}", f"nn.{name}.forward{signature(module.forward)}"]
    makers = [name for name in vars(torchops.Segments) if name.startswith("from_")]
    methods = [*makers, "broadcast", "to"]
    return lines + [f"Segments.{n}{signature(getattr(torchops.Segments, n))}" for n in methods]


def test_names_and_signatures():
    assert public_api() == (DATA / "api.txt").read_text().splitlines()


def test_the_top_level_has_the_ops_and_nothing_else():
    public = {name for name in vars(torchops) if not name.startswith("_")}
    assert public == set(torchops.__all__) == {*torchops.ops.__all__, "Segments", "nn", "ops"}
    assert all(
        getattr(torchops, name) is getattr(torchops.ops, name) for name in torchops.ops.__all__
    )


@pytest.mark.parametrize("name", [name for name in torchops.nn.__all__ if name.endswith("Pool")])
def test_modules_copies_and_old_pickles_match_their_function(name):
    function = getattr(torchops, f"global_{name[6:-4].lower()}_pool")
    accepts, inputs = inspect.signature(function).parameters, Inputs()
    options = {"dim": (2,), "keepdim": True, "empty": -1}
    options |= {"correction": 1} if "correction" in accepts else {}
    x, mask = inputs.data(3, 4, 6), inputs.mask()
    weights = {"weights": inputs.weights(3, 6)} if "weights" in accepts else {}

    module = getattr(torchops.nn, name)(**options)
    released = pickle.loads((DATA / "modules-0.1.pickle").read_bytes())
    assert len(released) == 8
    old = [released[name]] if name in released else []
    ids = [0, 2, -1, 2, 0, 0]
    for each in (module, copy.deepcopy(module), pickle.loads(pickle.dumps(module)), *old):
        assert torch.equal(each(x, mask, **weights), function(x, mask, **weights, **options))
        assert torch.equal(each(x, lengths=[0, 2, 6]), function(x, lengths=[0, 2, 6], **options))
        assert repr(each).startswith(f"{name}(dim=(2,), keepdim=True, empty=-1")
        assert not each.state_dict()
        each.keepdim = False
        assert torch.equal(
            each(x, segments=ids), function(x, segments=ids, **{**options, "keepdim": False})
        )


def test_modules_pass_on_dtype_and_return_indices():
    x = torch.tensor([[[1], [4]]])
    assert torchops.nn.GlobalAvgPool(dtype=torch.float64)(x).tolist() == [[2.5]]
    assert [t.item() for t in torchops.nn.GlobalMaxPool(return_indices=True)(x)] == [4, 1]


@pytest.mark.parametrize("release", ["0.1", "0.2", "0.3", "0.4", "0.5"])
def test_every_call_that_a_release_took_still_binds(release):
    """Positional parameters keep their places, and all keep their names and defaults."""
    now = dict(line.rstrip(")").split("(", 1) for line in public_api())
    for line in (DATA / f"api-{release}.txt").read_text().splitlines():
        name, old = line.rstrip(")").split("(", 1)
        old = old.replace("dim=None, batch_dims=1", "dim=None, batch_dims=None")  # which means 1
        ours, theirs = (re.sub("empty=[^,]*", "empty", each) for each in (now[name], old))
        positional = theirs.split(", *")[0].split(", ")
        assert ours.split(", ")[: len(positional)] == positional
        changed = {"empty=0"} if name in CHANGED_DEFAULTS else set()
        assert set(old.split(", ")) - changed <= set(now[name].split(", "))


@pytest.mark.parametrize("release", ["0.2", "0.3", "0.4", "0.5"])
def test_pickled_modules_keep_their_newer_options_and_functions_their_paths(release):
    stored = pickle.loads((DATA / f"modules-{release}.pickle").read_bytes())
    x = torch.tensor([[[1.0], [4.0]]])
    assert stored["GlobalAvgPool"](x).dtype == torch.float64
    assert [t.item() for t in stored["GlobalMaxPool"](x)] == [4, 1]
    assert stored["GlobalLastPool"](x[0], indices=[[1, 0]]).tolist() == [[1]]
    assert all(each is getattr(torchops, each.__name__) for each in stored.pop("functions"))
    if release >= "0.5":
        assert stored.pop("with batch_dims")(x, indices=[[1, 1]]).tolist() == [[8]]
        assert stored["MaskedBatchNorm"].bias is None
    if release >= "0.4":
        assert stored["MaskedBatchNorm"].process_group is None
        assert stored["MaskedBatchNorm"](x).round().tolist() == [[[-1], [1]]]
        assert (
            stored["GlobalQuantilePool"](x).item() == 1 and stored["MaskedBatchNorm"].momentum == 1
        )
    assert all(
        type(each) is getattr(torchops.nn, name) and len(each(x)) for name, each in stored.items()
    )


@pytest.mark.parametrize("release", ["0.2", "0.3", "0.4", "0.5"])
def test_pickled_segments_load(release):
    stored = pickle.loads((DATA / f"segments-{release}.pickle").read_bytes())
    x = torch.tensor([1, 2, 4])
    sums = {
        name: torchops.global_sum_pool(x, segments=each).tolist() for name, each in stored.items()
    }
    assert sums == {"ids": [4, 1], "lengths": [3, 0], "spans": [3, 6]}


INF = math.inf


@pytest.mark.parametrize("release", ["0.2", "0.3"])
def test_a_stored_log_sum_exp_module_keeps_its_own_empty(release):
    stored = pickle.loads((ROOT / "tests" / "data" / f"modules-{release}.pickle").read_bytes())
    module = stored["GlobalLogSumExpPool"]
    assert module(torch.ones(1, 2, 1), lengths=0).item() == vars(module)["empty"] != -INF


def test_pairs_of_values_and_indices_have_names():
    x = torch.tensor([[[1.0], [4.0]]])
    for name, index in (("max", 1), ("min", 0), ("first", 0), ("last", 1)):
        for mode in (torch.enable_grad, torch.no_grad):
            with mode():
                found = getattr(torchops, f"global_{name}_pool")(x, return_indices=True)
            assert (found.values.item(), found.indices.item()) == (x[0, index, 0], index)
    assert_close(pickle.loads(pickle.dumps(found)).values, found.values)
