"""``MaskedBatchNorm`` against PyTorch's batch norm on the kept positions."""

import copy
import pickle

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.autograd import gradcheck, gradgradcheck
from torch.testing import assert_close

import torchops
from tests.every_op.test_devices import WithoutDeviceGuards
from tests.helpers import leaves, loss
from tests.table import Inputs
from torchops.nn import MaskedBatchNorm


def step(module, function, x):
    (x,) = leaves([x])
    result = function(x)
    gradients = torch.autograd.grad(loss(result), [x, *module.parameters()])
    return result, gradients, dict(module.state_dict())


@pytest.mark.parametrize(
    "options",
    [{}, {"momentum": None}, {"affine": False, "eps": 0.1}, {"track_running_stats": False}],
)
@pytest.mark.parametrize(
    ("shape", "channel"), [((4, 3, 9), 1), ((4, 3, 5, 6), 1), ((4, 9, 3), -1), ((9, 3), 1)]
)
def test_training_and_evaluation(options, shape, channel, device):
    options = {**options, "device": device, "dtype": torch.float64}
    ours, inputs = MaskedBatchNorm(3, **options, channel_dim=channel), Inputs()
    theirs = torch.nn.BatchNorm1d(3, **{**options, "device": "cpu"})
    for parameter, same in zip(theirs.parameters(), ours.parameters(), strict=True):
        parameter.data = inputs.data(3)
        same.data.copy_(parameter.data)
    for training in (True, True, False):
        x = inputs.data(*shape) * 3 + 5
        mask = inputs.mask(*x.movedim(channel, -1).shape[:-1])

        def on_kept(x, mask=mask):
            rows = x.movedim(channel, -1)
            return (
                torch.zeros_like(rows).index_put((mask,), theirs(rows[mask])).movedim(-1, channel)
            )

        ours.train(training), theirs.train(training)
        spoiled, moved = x.where(mask.unsqueeze(channel), torch.nan), mask.long().to(device)
        moved = moved if training else moved.unsqueeze(channel)
        found = step(ours, lambda x, mask=moved: ours(x, mask), spoiled.to(device))
        assert_close(found, step(theirs, on_kept, x), check_device=False)


def test_without_a_mask_it_is_batch_norm_2d_and_lengths_are_rectangles():
    x, ours, theirs = (
        Inputs(dtype=torch.float32).data(4, 3, 5, 6),
        MaskedBatchNorm(3),
        torch.nn.BatchNorm2d(3),
    )
    torch.nn.init.normal_(theirs.weight)
    ours.load_state_dict(theirs.state_dict())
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
        (ValueError, "last, .* channel_dim=-1", torch.ones(2, 3, 4), {"mask": torch.ones(2, 3)}),
        (ValueError, r"lengths\[1\] is 5", torch.ones(2, 3, 4), {"lengths": [1, 5]}),
        (ValueError, "only 0 and 1", torch.ones(2, 3, 4), {"mask": torch.full((2, 4), 2)}),
    ],
)
def test_bad_input_leaves_the_state_alone(error, says, x, options):
    norm = MaskedBatchNorm(3)
    with pytest.raises(error, match=f"^MaskedBatchNorm: .*{says}"):
        norm(x, **options)
    assert_close(dict(norm.state_dict()), dict(MaskedBatchNorm(3).state_dict()))


@pytest.mark.parametrize("training", [True, False])
def test_derivatives_and_transforms(training):
    norm = MaskedBatchNorm(2, track_running_stats=not training).double().train(training)
    inputs = Inputs()
    x, mask = inputs.data(3, 2, 5), inputs.mask(3, 5)

    def function(x, weight, bias):
        return torch.func.functional_call(norm, {"weight": weight, "bias": bias}, (x, mask))

    given = leaves([x, inputs.data(2), inputs.data(2)])
    assert gradcheck(function, given, check_forward_ad=True, check_batched_grad=True)
    assert gradgradcheck(function, given)
    assert_close(torch.vmap(norm)(x[None], mask[None])[0], norm(x, mask))


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("padding", [2.0, torch.nan])
@pytest.mark.parametrize("frozen", [[], ["weight"], ["bias"], ["weight", "bias"]], ids=str)
def test_a_large_batch_with_some_parameters_frozen(training, padding, frozen):
    """This size reaches the tuned sums. The padding of the gradient is spoiled too."""
    inputs = Inputs()
    ours, theirs = MaskedBatchNorm(16).double(), torch.nn.BatchNorm1d(16).double()
    for norm in (ours, theirs):
        norm.train(training).running_mean.fill_(0.5)
        for name in frozen:
            getattr(norm, name).requires_grad_(False)
    mask = inputs.mask(6, 500)
    x, grad = (inputs.data(6, 16, 500).where(mask[:, None], padding) for _ in range(2))
    (x,) = leaves([x])

    def gradients(norm, result, grad):
        trained = [parameter for parameter in norm.parameters() if parameter.requires_grad]
        return torch.autograd.grad(result, [x, *trained], grad)

    result, expected = ours(x, mask), theirs(x.mT[mask])
    assert_close(result.mT, torch.zeros_like(x.mT).index_put((mask,), expected))
    assert_close(gradients(ours, result, grad), gradients(theirs, expected, grad.mT[mask]))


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
    with pytest.raises(TypeError, match="positional argument"):
        torch.nn.SyncBatchNorm.convert_sync_batchnorm(norm)(x, mask)


class Masked(torch.nn.Module):
    def __init__(self, **options):
        super().__init__()
        self.norm = MaskedBatchNorm(3, **options)

    def forward(self, x):
        return self.norm(x, lengths=[4, 2])


def test_pytorch_s_utilities_for_batch_norms_find_it():
    model, batches = Masked(), list(Inputs(dtype=torch.float32).data(2, 2, 3, 4))
    torch.optim.swa_utils.update_bn(batches, model)
    kept = torch.stack([torch.cat([x[0], x[1, :, :2]], 1) for x in batches])
    assert_close(model.norm.running_mean, kept.mean((0, 2)))
    assert_close(model.norm.running_var, kept.var(2).mean(0))

    torch.func.replace_all_batch_norm_modules_(model)
    assert_close(torch.vmap(model)(torch.stack(batches))[1], Masked()(batches[1]))

    norm = torch.nn.utils.skip_init(MaskedBatchNorm, 3, bias=False, dtype=torch.float64)
    norm.reset_parameters()
    assert norm.bias is None and "bias" not in norm.state_dict()
    assert_close(norm(batches[0].double()), torch.nn.BatchNorm1d(3).double()(batches[0].double()))


@pytest.mark.parametrize("lengths", [None, [50, 20]], ids=str)
@pytest.mark.parametrize("training", [True, False])
def test_a_constant_channel_gives_0(lengths, training, device):
    x = torch.full((2, 2, 50), 1234.567, device=device)
    norm = MaskedBatchNorm(2, momentum=1.0, device=device)
    norm(x, lengths=lengths)
    assert not norm.train(training)(x, lengths=lengths).any()


@pytest.mark.parametrize("masked", [False, True])
def test_huge_values(masked, device):
    x, norm = torch.tensor([[[1e15, 3e15]]], device=device), MaskedBatchNorm(1, device=device)
    assert_close(norm(x, lengths=[2] if masked else None).cpu(), torch.tensor([[[-1.0, 1.0]]]))
    assert_close(norm.running_mean.cpu(), torch.tensor([2e14]))
    assert_close(norm.running_var.cpu(), torch.tensor([2e29]))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("training", [True, False])
def test_a_half_precision_module_works_in_float32_and_rounds_once(dtype, training, device):
    x = (Inputs().data(4, 3, 500) + 20).to(device, dtype)
    found = []
    for each in (dtype, torch.float64):
        norm = MaskedBatchNorm(3, device=device, dtype=each).train(training)
        norm.running_mean.fill_(20), norm.weight.data.fill_(3), norm.bias.data.fill_(0.5)
        (data,) = leaves([x.to(each)])
        result = norm(data, lengths=[500, 3, 0, 77])
        gradients = torch.autograd.grad(result, [data, *norm.parameters()], x.to(each))
        found.append([tensor.to(dtype) for tensor in (result, *gradients[1:])])
    assert_close(*found, rtol=torch.finfo(dtype).eps, atol=1e-5)


@pytest.mark.parametrize("training", [True, False])
def test_a_bfloat16_module_under_cuda_s_float16_autocast(training):
    torch.set_autocast_enabled("cuda", True)  # torch.autocast would ask for a real GPU
    try:
        with FakeTensorMode(), WithoutDeviceGuards(), torch.no_grad():
            like = {"device": "cuda", "dtype": torch.bfloat16}
            norm = MaskedBatchNorm(3, **like).train(training)
            result = norm(torch.empty(2, 3, 4, **like), torch.empty(2, 4, device="cuda").bool())
    finally:
        torch.set_autocast_enabled("cuda", False)
    assert (result.dtype, result.shape) == (torch.bfloat16, (2, 3, 4))


def test_a_module_made_in_inference_mode_is_refused_unchanged_outside_it():
    with torch.inference_mode():
        norm = MaskedBatchNorm(3)
    with torch.no_grad(), pytest.raises(ValueError, match=r"^MaskedBatchNorm: .*inference_mode"):
        norm(torch.randn(2, 3, 4))
    assert_close(dict(norm.state_dict()), dict(MaskedBatchNorm(3).state_dict()))


def test_a_process_group_of_the_wrong_type():
    with pytest.raises(TypeError, match=r"process_group must be a process group.* is a bool"):
        MaskedBatchNorm(3, process_group=True)


@pytest.mark.parametrize("lengths", [None, [60, 7, 0, 31]], ids=str)
def test_backward_keeps_little_more_than_the_input(lengths):
    x, saved = torch.randn(4, 32, 60, requires_grad=True), {}

    def pack(tensor):
        saved[tensor.data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        MaskedBatchNorm(32)(x, lengths=lengths)
    assert sum(saved.values()) < 1.1 * x.nbytes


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


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("shape", [(1, 3, 4, 5), (2, 3, 1, 5), (2, 3, 4, 5)], ids=str)
@pytest.mark.parametrize("order", [(0, 2, 3, 1), (2, 3, 0, 1), (3, 2, 1, 0)], ids=str)
def test_the_gradient_may_have_any_layout(training, shape, order):
    inputs, norm = Inputs(), MaskedBatchNorm(3).double().train(training)
    (x,), slope = leaves([inputs.data(*shape)]), inputs.data(*shape)
    strided = torch.empty_permuted(shape, order, dtype=x.dtype).copy_(slope)
    mean, variance = (
        (x.mean((0, 2, 3), True), x.var((0, 2, 3), False, True)) if training else (0, 1)
    )
    expected = (x - mean) / (variance + 1e-5) ** 0.5 * norm.weight.view(3, 1, 1)
    assert_close(
        torch.autograd.grad(norm(x), [x, norm.weight], strided),
        torch.autograd.grad(expected, [x, norm.weight], slope),
    )


@pytest.mark.parametrize(("training", "grad"), [(True, True), (False, True), (False, False)])
@pytest.mark.parametrize("lengths", [None, [3, 1]], ids=str)
@pytest.mark.parametrize("channel_dim", [1, -1])
def test_a_contiguous_input_gives_a_contiguous_result(training, grad, lengths, channel_dim):
    norm = MaskedBatchNorm(3, channel_dim=channel_dim).train(training)
    with torch.set_grad_enabled(grad):
        assert norm(torch.randn(2, 3, 3), lengths=lengths).is_contiguous()


def test_a_call_in_eval_keeps_its_statistics_when_training_changes_them():
    x, gradients = Inputs(dtype=torch.float32).data(4, 3, 5), []
    for trains_between in (False, True):
        norm = MaskedBatchNorm(3)
        result = norm.eval()(x)
        if trains_between:
            norm.train()(x)
            norm.weight.detach().add_(1), norm.bias.detach().add_(1)  # As an optimizer would.
        gradients.append(torch.autograd.grad(loss(result), norm.weight))
    assert_close(*gradients)


@pytest.mark.parametrize("change", [("num_batches_tracked", None), ("track_running_stats", False)])
def test_attributes_that_are_changed_later_act_as_in_pytorch(change):
    x, norms = (
        Inputs(dtype=torch.float32).data(4, 3, 5),
        [MaskedBatchNorm(3), torch.nn.BatchNorm1d(3)],
    )
    for norm in norms:
        setattr(norm, *change)
    assert_close(*[(norm(x), norm.running_var, norm.eval()(x)) for norm in norms])
