"""Log-probabilities from hidden states, against whole logits."""

import pytest
import torch
from torch.nn.functional import linear
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from tests.helpers import compiled_twice, leaves, on_route, peak, with_gradients
from tests.table import Inputs
from torchops import gathering_log_softmax, linear_gathering_log_softmax

EXTRAS = {"return_entropy": True, "return_logsumexp": True, "return_argmax": True}
routes = pytest.mark.parametrize("route", ["default", "portable", "accelerator"])


def head(rows=700, width=16, classes=300, dtype=torch.float64):
    inputs = Inputs(dtype=dtype)
    data = inputs.data(rows, width), inputs.data(classes, width) / 4, inputs.data(classes)
    return data, inputs.index(0, classes, rows), inputs.index(0, 3, rows) > 0


def whole(hidden, weight, bias, labels, scale=1.0, softcap=None):
    logits = linear(hidden, weight, bias)
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    logits = logits if softcap is None else softcap * (logits / softcap).tanh()
    log_p = (logits / scale).log_softmax(1)
    entropy, logsumexp = -(log_p.exp() * log_p).sum(1), (logits / scale).logsumexp(1)
    return log_p.gather(1, labels[:, None])[:, 0], entropy, logsumexp, logits.argmax(1)


@routes
@pytest.mark.parametrize("softcap", [None, 2.0])
def test_several_blocks_with_nan_in_rows_that_do_not_count(route, softcap):
    (hidden, *others), labels, mask = head()
    mask[256:512], scale = False, Inputs().weights(700)

    def ours(hidden, weight, bias, scale):
        options = {"bias": bias, "temperature": scale, "softcap": softcap, **EXTRAS}
        return linear_gathering_log_softmax(hidden, weight, labels, mask, **options)

    def theirs(hidden, weight, bias, scale):
        *scores, argmax = whole(hidden, weight, bias, labels, scale[:, None], softcap)
        return *[score * mask for score in scores], argmax.where(mask, -1)

    with on_route(route):
        spoiled = hidden.where(mask[:, None], torch.nan), *others, scale.where(mask, torch.nan)
        assert_close(
            with_gradients(ours, spoiled), with_gradients(theirs, [hidden, *others, scale])
        )


@routes
def test_under_autocast_the_product_is_that_of_a_linear_layer(route):
    data, labels, _ = head(dtype=torch.float32)

    def ours(hidden, weight, bias):
        return linear_gathering_log_softmax(hidden, weight, labels, bias=bias)

    for hidden in (data[0], data[0].bfloat16()):
        with on_route(route), torch.autocast("cpu"):
            found = with_gradients(ours, [hidden, *data[1:]])
            expected = with_gradients(lambda *t: whole(*t, labels)[0], [hidden, *data[1:]])
        assert_close(found[0], expected[0])
        for mine, other in zip(found[1], expected[1], strict=True):
            assert_close(mine, other, rtol=0, atol=2**-6 * other.abs().max().item())


@pytest.mark.parametrize("route", ["default", "accelerator"])
def test_the_weight_s_gradient_is_added_up_in_float32(route):
    """In bfloat16, the sum over 300 equal blocks would stop growing at 256."""
    rows = 300 * 512
    hidden, weight = leaves([torch.ones(rows, 1).bfloat16(), torch.zeros(2, 1).bfloat16()])
    with on_route(route):
        linear_gathering_log_softmax(hidden, weight, torch.zeros(rows).long()).sum().backward()
    assert weight.grad.flatten().tolist() == [rows / 2, -rows / 2]


@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.thorough)])
def test_the_peak_is_a_block_of_logits_however_many_rows_there_are(compiled):
    function = linear_gathering_log_softmax
    function = torch.compile(function, fullgraph=True, dynamic=True) if compiled else function
    beyond = []
    for rows in (4096, 4 * 4096):
        (hidden, weight, _), labels, _ = head(rows, 8, 4000, torch.float32)
        hidden, weight = leaves([hidden, weight])

        def step(hidden=hidden, weight=weight, labels=labels):
            results = function(hidden, weight, labels, return_logsumexp=True, return_argmax=True)
            return torch.autograd.grad(results[0].add_(results[1]).sum(), (hidden, weight))

        step()
        beyond.append(peak(step) - hidden.nbytes - weight.nbytes)
    assert beyond[0] < 4096 * 4000 * 4 / 8 and beyond[1] < 1.15 * beyond[0]


def test_a_frozen_weight_costs_no_gradient():
    (hidden, weight, _), labels, _ = head(4, 512, 4000)
    hidden.requires_grad_()
    used = peak(lambda: linear_gathering_log_softmax(hidden, weight, labels).sum().backward())
    assert used < weight.nbytes / 8


H, W, LABELS = torch.ones(2, 2, 3), torch.ones(5, 3), torch.zeros(2, 2, dtype=torch.int64)


@pytest.mark.parametrize(
    ("error", "says", "changed"),
    [
        (ValueError, r"weight has shape \(5, 4\).*needs \(V, H\)", {"weight": torch.ones(5, 4)}),
        (ValueError, r"transposed: pass weight\.T", {"weight": W.T}),
        (TypeError, "weight is torch.float64, but hidden", {"weight": W.double()}),
        (
            TypeError,
            r"weight must be a tensor, but is Linear.*head\.weight",
            {"weight": torch.nn.Linear(3, 5)},
        ),
        (ValueError, r"bias has shape \(3,\).*\(5,\)", {"bias": torch.ones(3)}),
        (IndexError, r"labels\[0, 0\] is -100.*ignore_index=-100", {"labels": LABELS - 100}),
        (TypeError, "return_argmax must be True or False", {"return_argmax": 1}),
        (TypeError, "return_logsumexp must be True or False", {"return_logsumexp": None}),
        (ValueError, "softcap is 0, but must be positive", {"softcap": 0}),
        (ValueError, "temperature is -1.0, but must be positive", {"temperature": -1}),
        (ValueError, r"temperature is 0.0 for row \[1, 0\]", {"temperature": [[1.0], [0.0]]}),
        (ValueError, r"temperature\[:, None\]", {"temperature": torch.ones(2)}),
    ],
)
def test_bad_input(error, says, changed):
    with pytest.raises(error, match=f"^linear_gathering_log_softmax: .*{says}"):
        linear_gathering_log_softmax(**{"hidden": H, "weight": W, "labels": LABELS, **changed})


@routes
def test_a_learned_temperature_beside_logits_of_minus_infinity(route):
    logits = torch.tensor([[1.0, 2.0, -torch.inf]], dtype=torch.float64)

    def score(x):
        return lambda t: gathering_log_softmax(x, [0], temperature=t, return_entropy=True)

    scale = [torch.tensor(0.7, dtype=torch.float64)]
    with on_route(route):
        assert_close(
            with_gradients(score(logits), scale), with_gradients(score(logits[:, :2]), scale)
        )


@routes
@pytest.mark.parametrize("mask", [None, [[1, 0], [1, 1]]], ids=["whole", "masked"])
@pytest.mark.parametrize("labels", [LABELS, LABELS[..., None]], ids=["one", "several"])
def test_no_result_is_a_view(route, mask, labels):
    """FSDP2 warns of a module that returns a view, since editing one drops its backward hooks."""
    hidden, weight = leaves([H, W])
    with on_route(route):
        results = [
            gathering_log_softmax(hidden, labels, mask),
            *gathering_log_softmax(hidden, labels, mask, **EXTRAS),
            linear_gathering_log_softmax(hidden, weight, labels, mask),
            *linear_gathering_log_softmax(hidden, weight, labels, mask, **EXTRAS),
        ]
    assert not any(result._is_view() for result in results)
    total = sum(result.mul_(2).sum() for result in results)
    assert all(grad.isfinite().all() for grad in torch.autograd.grad(total, [hidden, weight]))


@pytest.mark.parametrize("option", ["temperature", "softcap"])
def test_a_float_that_changes_on_each_compiled_call_is_no_constant(option):
    (hidden, weight, bias), labels, _ = head(rows=5)
    graphs = []

    def counting(graph, inputs):
        graphs.append(torch._dynamo.lookup_backend("aot_eager")(graph, inputs))
        return graphs[-1]

    def score(value):
        return linear_gathering_log_softmax(hidden, weight, labels, bias=bias, **{option: value})

    torch.compiler.reset()
    compiled = compiled_twice(score, backend=counting, fullgraph=True)
    for value in [step / 8 for step in range(1, 13)]:
        options = {"scale" if option == "temperature" else option: value}
        assert_close(compiled(value), whole(hidden, weight, bias, labels, **options)[0])
    assert len(graphs) <= 3


def test_a_masked_row_has_no_gradient_beside_an_infinite_weight(target):
    hidden, weight = leaves([torch.ones(2, 2), torch.tensor([[1.0, 0], [-torch.inf, 0]])])
    linear_gathering_log_softmax(hidden, weight, [0, 0], [1, 0]).sum().backward()
    assert hidden.grad[1].tolist() == [0, 0]


@pytest.mark.parametrize("biased", [False, True])
def test_selective_checkpointing_of_matrix_products_keeps_no_logits(biased):
    (hidden, weight, bias), labels, _ = head(2048, 8, 1000, torch.float32)
    bias = bias if biased else None

    def contexts():
        products = torch.ops.aten.mm, torch.ops.aten.addmm
        return create_selective_checkpoint_contexts(
            lambda context, op, *args, **kwargs: op.overloadpacket in products
        )

    def score(hidden, weight):
        return linear_gathering_log_softmax(hidden, weight, labels, bias=bias)

    def checkpointed(*tensors):
        return checkpoint(score, *tensors, use_reentrant=False, context_fn=contexts)

    assert peak(lambda: checkpointed(*leaves([hidden, weight]))) < 2048 * 1000 * 4 / 2
    assert_close(
        with_gradients(checkpointed, [hidden, weight]),
        with_gradients(lambda *t: whole(*t, bias, labels)[0], [hidden, weight]),
        rtol=1e-4,
        atol=1e-3,
    )


@routes
def test_a_learned_temperature_beside_an_unused_label_of_minus_infinity(route):
    logits = torch.tensor([[1.0, 2.0, -torch.inf]], dtype=torch.float64)
    scale = [torch.tensor(0.7, dtype=torch.float64)]

    def ours(temperature):
        return gathering_log_softmax(logits, [[0, 2]], temperature=temperature)[:, 0]

    def theirs(temperature):
        return (logits[:, :2] / temperature).log_softmax(1)[:, 0]

    with on_route(route):
        assert_close(with_gradients(ours, scale), with_gradients(theirs, scale))


def test_compiled_results_can_be_edited_on_every_call():
    data, labels, _ = head(rows=5)

    def score(hidden, weight, bias):
        return linear_gathering_log_softmax(hidden, weight, labels, bias=bias, **EXTRAS)

    torch.compiler.reset()
    compiled = torch.compile(score, backend="aot_eager", fullgraph=True)
    expected = with_gradients(lambda *t: [2 * result for result in whole(*t, labels)], data)
    for _ in range(2):
        edited = with_gradients(lambda *t: [result.mul_(2) for result in compiled(*t)], data)
        assert_close(edited, expected)
