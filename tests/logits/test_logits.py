"""Label log-probabilities at real sizes, against ``log_softmax`` in float64."""

import functools
import math

import pytest
import torch
from functorch.compile import make_boxed_func, min_cut_rematerialization_partition
from torch._dynamo.backends.common import aot_autograd
from torch.testing import assert_close

import torchops
from tests.helpers import (
    both_ways,
    compiled_twice,
    on_route,
    with_gradients,
)
from tests.table import Inputs

LAYOUTS = {
    "contiguous": lambda x: x,
    "shifted": lambda x: torch.cat([x, x[:, :1]], 1)[:, :-1],
    "time major": lambda x: x.transpose(0, 1).contiguous().transpose(0, 1),
    "classes first": lambda x: x.mT.contiguous().mT,
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(("offset", "scale"), [(0, 1), (-100, 3), (0, 30), (1e4, 1)])
@pytest.mark.parametrize("plain", [True, False], ids=["plain", "entropy"])
def test_values_and_gradients_across_blocks(layout, dtype, offset, scale, plain, device):
    inputs = Inputs(device=device)
    clean = (inputs.data(3, 37, 1500) * scale + offset).to(dtype)
    labels, mask = inputs.index(0, 1500, 3, 37), inputs.mask(3, 37)
    if scale > 1:  # the labels' own logits give no warning of the others' size
        clean.scatter_(2, labels[..., None], offset)
    logits = LAYOUTS[layout](clean.masked_fill(~mask[..., None], math.nan)).requires_grad_()
    options = {} if plain else {"temperature": 0.7, "return_entropy": True}
    ours = torchops.gathering_log_softmax(logits, labels.where(mask, -7), mask, **options)
    ours = [ours] if plain else ours

    exact = clean.double().requires_grad_()
    log_p = (exact / options.get("temperature", 1)).log_softmax(2)
    theirs = [log_p.gather(2, labels[..., None])[..., 0], -(log_p.exp() * log_p).sum(2)]
    theirs = [each * mask for each in theirs[: len(ours)]]
    slopes = [inputs.data(3, 37).float() for _ in ours]
    gradients = (
        torch.autograd.grad(ours, logits, slopes)[0],
        torch.autograd.grad(theirs, exact, [each.double() for each in slopes])[0],
    )
    assert [each.dtype for each in ours] == [torch.float32] * len(ours)
    for mine, other in [*zip(ours, theirs, strict=True), gradients]:
        rounding = max(0.51 * torch.finfo(mine.dtype).eps, 1e-5)
        assert_close(mine.double(), other, rtol=rounding, atol=2e-6)
    assert not gradients[0][~mask].any()


@pytest.mark.parametrize("temperature", [1, 0.7])
def test_the_entropy_of_a_large_vocabulary_is_accurate(temperature, target):
    logits = (Inputs(device=target).data(8, 150_000) * 4).bfloat16()
    entropy = torchops.gathering_log_softmax(
        logits, [0] * 8, temperature=temperature, return_entropy=True
    )[1]
    exact = torch.distributions.Categorical(logits=logits.double() / temperature).entropy()
    assert_close(entropy.double(), exact, rtol=1e-6, atol=2e-6)


def test_skipped_labels_and_minus_infinity(target):
    inf = math.inf
    rows = [[1, 0, -inf], [1, 0, -inf], [math.nan] * 3, [-inf] * 3]
    logits = torch.tensor(rows, requires_grad=True)
    log_probs, entropy = torchops.gathering_log_softmax(
        logits, [0, 2, -100, 1], ignore_index=-100, return_entropy=True
    )
    close = {"rtol": 0, "atol": 1e-4}
    assert_close(log_probs, torch.tensor([-0.3133, -inf, 0, -inf]), **close)
    assert_close(entropy, torch.tensor([0.5822, 0.5822, 0, 0]), **close)
    (grad,) = torch.autograd.grad([log_probs, entropy], logits, [torch.ones(4)] * 2)
    expected = [[0.0723, -0.0723, 0], [-0.9277, -0.0723, 1], [0, 0, 0], [0, 0, 0]]
    assert_close(grad, torch.tensor(expected), **close)


def test_a_certain_label_has_no_positive_log_probability(target):
    logits = torch.zeros(200, 50)
    logits[:, 0] = torch.linspace(20, 39, 200)
    assert (torchops.gathering_log_softmax(logits, [0] * 200) <= 0).all()


def test_repeated_labels_in_half_precision(target):
    logits = torch.zeros(1, 2, dtype=torch.bfloat16, requires_grad=True)
    torchops.gathering_log_softmax(logits, [[0] * 1000]).sum().backward()
    assert logits.grad.tolist() == [[500, -500]]


def test_the_entropy_alone_has_a_gradient(target):
    logits = Inputs(device=target).data(3, 5).requires_grad_()
    entropy = torchops.gathering_log_softmax(logits, [0, 1, 2], return_entropy=True)[1]
    expected = torch.distributions.Categorical(logits=logits).entropy()
    assert_close(*[torch.autograd.grad(each.sum(), logits) for each in (entropy, expected)])


def test_a_compiled_row_has_the_same_bits_in_any_batch():
    inputs = Inputs(dtype=torch.float32)
    logits, labels = inputs.data(8, 50_257) * 4, inputs.index(0, 50_257, 8)
    torch.compiler.reset()
    compiled = compiled_twice(
        torchops.gathering_log_softmax, backend="aot_eager", fullgraph=True, dynamic=False
    )
    alone = torch.cat([compiled(logits[row, None], labels[row, None]) for row in range(8)])
    assert torch.equal(alone, compiled(logits, labels))
    assert torch.equal(alone, logits.log_softmax(1)[torch.arange(8), labels])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("labels", [[1] * 5, [[1, 1]] * 5], ids=["one", "several"])
def test_a_label_of_minus_infinity_hides_no_nan(dtype, labels, target):
    inf, nan, least = math.inf, math.nan, torch.finfo(dtype).min
    rows = [[nan, -inf, 0], [inf, -inf, 0], [-inf] * 3, [0, -inf, 0], [least, -inf, least]]
    logits = torch.tensor(rows, dtype=dtype, requires_grad=True)
    log_probs = torchops.gathering_log_softmax(logits, labels).view(5, -1)[:, 0]
    assert_close(log_probs, torch.tensor([nan, nan, -inf, -inf, -inf]), equal_nan=True)
    (grad,) = torch.autograd.grad(log_probs, logits, torch.ones(5))
    assert grad[:2].isnan().any(1).all()
    assert grad[2:].tolist() == [[0, 0, 0], [-0.5, 1, -0.5], [-0.5, 1, -0.5]]


def test_the_graph_for_an_accelerator_neither_scatters_nor_saves_a_softmax():
    """Either would make the compiler build a float32 tensor of the logits' size."""
    inputs, saved = Inputs(dtype=torch.float32), []
    logits, labels = inputs.data(6, 40), inputs.index(-1, 3, 6)

    def score(x):
        options = {"ignore_index": -1, "temperature": 0.7, "return_entropy": True}
        return torchops.gathering_log_softmax(x, labels, **options)

    def inspecting(graph, example_inputs):
        assert "scatter" not in graph.code
        return make_boxed_func(graph.forward)

    backend = aot_autograd(fw_compiler=inspecting, partition_fn=min_cut_rematerialization_partition)
    expected = with_gradients(score, [logits])
    torch.compiler.reset()
    compiled = torch.compile(score, backend=backend, fullgraph=True)
    with on_route("portable"):
        assert_close(with_gradients(compiled, [logits]), expected)
        with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
            compiled(logits.requires_grad_())[0].mul_(2)
    assert [t.data_ptr() for t in saved if t.shape == logits.shape] == [logits.data_ptr()]


@pytest.mark.parametrize("temperature", [1, 0.5])
def test_the_log_sum_exp_and_the_argmax_of_special_rows(temperature, target):
    inf, nan = math.inf, math.nan
    rows = [[0, 1e4, 1e4], [-inf, 1, -inf], [-inf] * 3, [nan] * 3, [0, inf, 0], [9, nan, 0]]
    logits = torch.tensor(rows, requires_grad=True)
    options = {"temperature": temperature, "return_logsumexp": True, "return_argmax": True}
    _, logsumexp, argmax = torchops.gathering_log_softmax(
        logits, [0, 1, 0, -100, 0, 0], ignore_index=-100, **options
    )
    expected = [1e4 / temperature + math.log(2), 1 / temperature, -inf, 0, inf, nan]
    assert_close(logsumexp, torch.tensor(expected), equal_nan=True)
    assert argmax.dtype == torch.int64 and argmax.tolist() == [1, 1, 0, -1, 1, 1]
    (grad,) = torch.autograd.grad(logsumexp, logits, torch.full((6,), float(temperature)))
    assert grad[:4].tolist() == [[0, 0.5, 0.5], [0, 1, 0], [0, 0, 0], [0, 0, 0]]


def test_rows_that_do_not_count_leave_the_temperature_s_gradient_alone(target):
    logits = torch.tensor([[1.0, 2, -math.inf], [-math.inf] * 3, [math.nan] * 3])
    temperature = torch.tensor(0.7, requires_grad=True)
    _, logsumexp = torchops.gathering_log_softmax(
        logits, [0, 0, 0], [1, 1, 0], temperature=temperature, return_logsumexp=True
    )
    assert_close(
        torch.autograd.grad(logsumexp, temperature, torch.ones(3)),
        torch.autograd.grad((logits[0, :2] / temperature).logsumexp(0), temperature),
    )


@both_ways
def test_the_entropy_has_no_gradient_at_a_tiny_temperature(vjp, target):
    def entropy(x):
        return torchops.gathering_log_softmax(x, [2], temperature=1e-38, return_entropy=True)[1]

    result, grad = vjp(entropy, torch.tensor([[1.0, 2, 3]]), torch.ones(1))
    assert (result.tolist(), grad.tolist()) == ([0], [[0, 0, 0]])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("temperature", [1, 0.7])
def test_a_log_probability_has_the_same_bits_in_any_batch(dtype, temperature):
    inputs = Inputs(dtype=dtype)
    logits, labels = inputs.data(50, 5000), inputs.index(0, 5000, 50)
    score = functools.partial(torchops.gathering_log_softmax, temperature=temperature)
    expected, other = score(logits, labels), logits.clone()
    other[-1] += 500
    found = [
        score(other, labels),
        score(logits, labels, return_entropy=True)[0],
        score(logits, labels, torch.arange(50) != 49),
        score(logits.clone().requires_grad_(), labels),
        torch.cat([score(*row) for row in zip(logits.split(1), labels.split(1), strict=True)]),
    ]
    if temperature == 1:
        found.append(logits.float().log_softmax(1)[torch.arange(50), labels])
    assert all(torch.equal(each[:-1], expected[:-1]) for each in found)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_log_probabilities_and_entropies_of_half_logits_keep_their_digits(dtype, target):
    logits = Inputs(dtype=dtype, device=target).data(5, 3000)
    log_p = logits.double().log_softmax(1)
    expected = [log_p[:, 7].float(), *[-(log_p.exp() * log_p).sum(1).float()] * 2]
    found = torchops.gathering_log_softmax(logits, [7] * 5, return_entropy=True)
    assert_close([*found, torchops.masked_entropy(logits)], expected)
    assert torchops.gathering_log_softmax(logits, [7] * 5, dtype=dtype).dtype == dtype
    assert torchops.masked_entropy(logits, dtype=dtype).dtype == dtype
