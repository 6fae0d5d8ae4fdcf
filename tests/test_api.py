"""What is released stays: public names, signatures, and pickled modules."""

import copy
import inspect
import pickle

import pytest
import torch

import torchops
from tests.helpers import ROOT
from tests.table import Inputs

DATA = ROOT / "tests" / "data"


def signature(function):
    parameters = inspect.signature(function).parameters.values()
    return inspect.Signature([each.replace(annotation=each.empty) for each in parameters])


def public_api():
    lines = [f"{name}{signature(getattr(torchops.ops, name))}" for name in torchops.ops.__all__]
    for name in torchops.nn.__all__:
        module = getattr(torchops.nn, name)
        lines += [f"nn.{name}{signature(module)}", f"nn.{name}.forward{signature(module.forward)}"]
    return lines


def test_names_and_signatures():
    assert public_api() == (DATA / "api.txt").read_text().splitlines()


def test_the_top_level_has_the_ops_and_nothing_else():
    public = {name for name in vars(torchops) if not name.startswith("_")}
    assert public == set(torchops.__all__) == {*torchops.ops.__all__, "nn", "ops"}
    assert all(
        getattr(torchops, name) is getattr(torchops.ops, name) for name in torchops.ops.__all__
    )


@pytest.mark.parametrize("name", torchops.nn.__all__)
def test_modules_copies_and_old_pickles_match_their_function(name):
    function = getattr(torchops, f"global_{name[6:-4].lower()}_pool")
    accepts, inputs = inspect.signature(function).parameters, Inputs()
    options = {"dim": (2,), "keepdim": True, "empty": -1}
    options |= {"correction": 1} if "correction" in accepts else {}
    x, mask = inputs.data(3, 4, 6), inputs.mask()
    weights = {"weights": inputs.weights(3, 6)} if "weights" in accepts else {}

    module = getattr(torchops.nn, name)(**options)
    released = pickle.loads((DATA / "modules-0.1.pickle").read_bytes())[name]
    for each in (module, copy.deepcopy(module), pickle.loads(pickle.dumps(module)), released):
        assert torch.equal(each(x, mask, **weights), function(x, mask, **weights, **options))
        assert torch.equal(each(x, lengths=[0, 2, 6]), function(x, lengths=[0, 2, 6], **options))
        assert repr(each).startswith(f"{name}(dim=(2,), keepdim=True, empty=-1")
        assert not each.state_dict()
