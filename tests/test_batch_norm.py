"""``MaskedBatchNorm`` against PyTorch's batch norm on the kept positions."""

import copy
import pickle

import pytest
import torch
from torch.autograd import gradcheck, gradgradcheck
from torch.testing import assert_close

import torchops
from tests.helpers import leaves, loss, on_route
from tests.table import Inputs
from torchops.nn import MaskedBatchNorm


def step(module, function, x):
    (x,) = leaves([x])
    result = function(x)
    gradients = torch.autograd.grad(loss(result), [x, *module.parameters()])
    return result, gradients, dict(module.state_dict())


@pytest.mark.parametrize("route", ["default", "portable", "accelerator"])
@pytest.mark.parametrize(
    "options",
    [{}, {"momentum": None}, {"affine": False, "eps": 0.1}, {"track_running_stats": False}],
)
@pytest.mark.parametrize(
    ("shape", "channel"), [((4, 3, 9), 1), ((4, 3, 5, 6), 1), ((4, 9, 3), -1), ((9, 3), 1)]
)
def test_training_and_evaluation(route, options, shape, channel):
    ours = MaskedBatchNorm(3, **options, channel_dim=channel).double()
    theirs, inputs = torch.nn.BatchNorm1d(3, **options).double(), Inputs()
    for parameter in theirs.parameters():
        parameter.data = inputs.data(3)
    ours.load_state_dict(theirs.state_dict())
    for training in (True, True, False):
        x = inputs.data(*shape) * 3 + 5
        mask = inputs.mask(*x.movedim(channel, -1).shape[:-1])

        def on_kept(x, mask=mask):
            rows = x.movedim(channel, -1)
            return (
                torch.zeros_like(rows).index_put((mask,), theirs(rows[mask])).movedim(-1, channel)
            )

        ours.train(training), theirs.train(training)
        with on_route(route):
            spoiled = x.where(mask.unsqueeze(channel), torch.nan)
            found = step(ours, lambda x, mask=mask: ours(x, mask.long()), spoiled)
        assert_close(found, step(theirs, on_kept, x))


def test_without_a_mask_it_is_batch_norm_2d_and_lengths_are_rectangles():
    x, ours, theirs = (
        Inputs(dtype=torch.float32).data(4, 3, 5, 6),
        MaskedBatchNorm(3),
        torch.nn.BatchNorm2d(3),
    )
    for training in (True, False):
        ours.train(training), theirs.train(training)
        assert_close(step(ours, ours, x), step(theirs, theirs, x), rtol=1e-4, atol=1e-4)
    assert_close(ours.train()(x, lengths=[[2, 4]])[..., :2, :4], theirs.train()(x[..., :2, :4]))


@pytest.mark.parametrize("lengths", [[], [0, 0], [1, 0]], ids=str)
def test_fewer_than_two_positions_leave_the_state_alone(lengths):
    norm = MaskedBatchNorm(3)
    before = copy.deepcopy(dict(norm.state_dict()))
    result, gradients, state = step(
        norm, lambda x: norm(x, lengths=lengths), torch.ones(len(lengths), 3, 4)
    )
    assert_close(state, before)
    assert not result.any() and all(each.isfinite().all() for each in gradients)


@pytest.mark.parametrize(
    ("error", "says", "x", "options"),
    [
        (ValueError, "3 channels in dim 1.*channel_dim=-1", torch.ones(2, 4, 3), {}),
        (TypeError, "must be floating", torch.ones(2, 3, 4).long(), {}),
        (
            ValueError,
            r"without the channels, \(2, 4\)",
            torch.ones(2, 3, 4),
            {"mask": torch.ones(2, 3, 4)},
        ),
        (ValueError, "does not fit", torch.ones(2, 3, 4), {"mask": torch.ones(2, 5)}),
        (ValueError, r"lengths\[1\] is 5", torch.ones(2, 3, 4), {"lengths": [1, 5]}),
        (ValueError, "only 0 and 1", torch.ones(2, 3, 4), {"mask": torch.full((2, 4), 2)}),
    ],
)
def test_bad_input_leaves_the_state_alone(error, says, x, options):
    norm = MaskedBatchNorm(3)
    with pytest.raises(error, match=f"^MaskedBatchNorm: .*{says}"):
        norm(x, **options)
    assert_close(dict(norm.state_dict()), dict(MaskedBatchNorm(3).state_dict()))


def test_derivatives_and_transforms():
    norm, inputs = MaskedBatchNorm(2, track_running_stats=False).double(), Inputs()
    x, mask = inputs.data(3, 2, 5), inputs.mask(3, 5)

    def function(x, weight, bias):
        return torch.func.functional_call(norm, {"weight": weight, "bias": bias}, (x, mask))

    given = leaves([x, inputs.data(2), inputs.data(2)])
    assert gradcheck(function, given, check_forward_ad=True, check_batched_grad=True)
    assert gradgradcheck(function, given)
    assert_close(torch.vmap(norm)(x[None], mask[None])[0], norm(x, mask))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_half_precision_is_rounded_once_and_the_state_stays_float32(dtype):
    x, lengths = (Inputs().data(4, 3, 500) + 20).to(dtype), [500, 3, 0, 77]
    ours, exact = MaskedBatchNorm(3), MaskedBatchNorm(3).double()
    with torch.autocast("cpu", dtype):
        assert_close(ours(x, lengths=lengths), exact(x.double(), lengths=lengths).to(dtype))
    assert_close(ours.running_var, exact.running_var.float())


def test_meta_pickles_fx_and_conversion():
    norm, x = MaskedBatchNorm(3), torch.randn(2, 3, 4)
    mask = torchops.sequence_mask([4, 2])
    assert MaskedBatchNorm(3).to("meta")(x.to("meta"), mask.to("meta")).is_meta
    assert_close(pickle.loads(pickle.dumps(norm))(x, mask), norm(x, mask))
    assert_close(torch.fx.symbolic_trace(copy.deepcopy(norm))(x, mask, lengths=None), norm(x, mask))
    assert torch.nn.SyncBatchNorm.convert_sync_batchnorm(norm) is norm


@pytest.mark.thorough
@pytest.mark.parametrize("training", [True, False])
def test_compiled_and_exported(training):
    inputs, free = Inputs(dtype=torch.float32), {0: torch.export.Dim.DYNAMIC}
    batches = [(inputs.data(b, 3, t), inputs.mask(b, t)) for b, t in ((5, 7), (9, 4))]
    eager, inner, exported = (MaskedBatchNorm(3).train(training) for _ in range(3))
    compiled = torch.compile(inner, fullgraph=True, dynamic=True)
    sizes = {**free, 2: torch.export.Dim.DYNAMIC}, {**free, 1: torch.export.Dim.DYNAMIC}
    exported = torch.export.export(exported, batches[0], dynamic_shapes=sizes).module()
    for x, mask in batches:
        expected = step(eager, lambda x, mask=mask: eager(x, mask), x)
        for module, function in ((inner, compiled), (exported, exported)):
            found = step(module, lambda x, mask=mask, f=function: f(x, mask).mul_(1), x)
            assert_close(found, expected, rtol=1e-4, atol=1e-4)
