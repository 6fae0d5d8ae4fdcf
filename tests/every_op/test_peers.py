"""Values and gradients against TensorFlow, Keras and JAX, and each deliberate difference."""

import os
import warnings

import numpy as np
import pytest
import torch

import torchops
from tests.helpers import on_route

pytestmark = pytest.mark.thorough  # importing the peers takes longer than most files

seeded = pytest.mark.parametrize("seed", range(12))


@pytest.fixture(scope="module")
def load(extra):
    os.environ.update(KERAS_BACKEND="tensorflow", JAX_PLATFORMS="cpu")

    def quietly(name):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # what a peer says on import is not under test
            return extra(name)

    return quietly


@pytest.fixture(scope="module")
def tf(load):
    module = load("tensorflow")
    with module.device("CPU"):
        yield module


@pytest.fixture(scope="module")
def keras(load, tf):
    return load("keras")


@pytest.fixture(scope="module")
def jax(load):
    return load("jax")


@pytest.fixture(autouse=True, params=["portable", "listed"])
def route(request):
    with on_route(request.param):
        yield


def normal(random, *shape):
    return random.standard_normal(shape, np.float32)


def pull_torch(function, arrays, slope):
    tensors = [torch.tensor(array, requires_grad=True) for array in arrays]
    result = function(*tensors)
    gradients = torch.autograd.grad(result, tensors, torch.tensor(slope))
    return [each.detach().numpy() for each in (result, *gradients)]


def pull_tf(tf, function, x, slope=None):
    x = tf.constant(x)
    with tf.GradientTape() as tape:
        tape.watch(x)
        result = function(x)
    slope = normal(np.random.default_rng(0), *result.shape) if slope is None else slope
    gradient = tf.convert_to_tensor(tape.gradient(result, x, tf.constant(slope)))
    return [result.numpy(), gradient.numpy()], slope


def assert_same(ours, theirs):
    for mine, other in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(mine, np.asarray(other), rtol=1e-5, atol=1e-6, strict=True)


def against_tf(tf, ours, theirs, x):
    expected, slope = pull_tf(tf, theirs, x)
    assert_same(pull_torch(ours, [x], slope), expected)


def against_jax(jax, ours, theirs, *arrays):
    result, pullback = jax.vjp(theirs, *arrays)
    slope = normal(np.random.default_rng(0), *result.shape)
    assert_same(pull_torch(ours, arrays, slope), [result, *pullback(slope)])


@seeded
def test_gather(tf, seed):
    random, b = np.random.default_rng(seed), seed % 3
    x, dim = normal(random, *random.integers(1, 5, 4)), int(random.integers(b, 4))
    indices = random.integers(0, x.shape[dim], [*x.shape[:b], *random.integers(1, 4, 1 + seed % 2)])
    against_tf(
        tf,
        lambda x: torchops.batch_gathering(x, indices, dim, b),
        lambda x: tf.gather(x, indices, axis=dim, batch_dims=b),
        x,
    )


@seeded
def test_gather_nd(tf, seed):
    random, b, depth = np.random.default_rng(seed), seed % 3, 1 + seed % 2
    x = normal(random, *random.integers(1, 5, 4))
    indices = random.integers(0, x.shape[b : b + depth], [*x.shape[:b], 3, 2, depth])
    against_tf(
        tf,
        lambda x: torchops.batch_gathering_nd(x, indices, b),
        lambda x: tf.gather_nd(x, indices, batch_dims=b),
        x,
    )


@seeded
def test_boolean_mask(tf, seed):
    random, dim = np.random.default_rng(seed), seed % 3
    x = normal(random, *random.integers(2, 5, 4))
    mask = random.random(x.shape[dim : dim + 1 + seed % 2]) < 0.6
    against_tf(
        tf,
        lambda x: torchops.gathering_where(x, mask, dim),
        lambda x: tf.boolean_mask(x, mask, axis=dim),
        x,
    )


@seeded
def test_padded_batch(tf, seed):
    random, size = np.random.default_rng(seed), (6, 7) if seed % 2 else None
    arrays = [normal(random, *random.integers(0, 6, 2), 3) for _ in range(4)]
    dataset = tf.data.Dataset.from_generator(
        lambda: arrays, output_signature=tf.TensorSpec([None, None, 3])
    )
    (expected,) = dataset.padded_batch(4, size and (*size, 3), padding_values=-1.0)
    batch, _ = torchops.stack_padded(map(torch.tensor, arrays), (0, 1), size=size, fill_value=-1)
    assert_same([batch.numpy()], [expected])


@pytest.mark.parametrize("rank", [1, 2, 3])
@pytest.mark.parametrize(("name", "layer"), [("avg", "Average"), ("max", "Max")])
@pytest.mark.parametrize("layout", ["channels_last", "channels_first"])
@pytest.mark.parametrize("keepdim", [False, True])
def test_global_pooling_layers(tf, keras, rank, name, layer, layout, keepdim):
    random = np.random.default_rng(rank)
    x = normal(random, *random.integers(2, 6, rank + 2))
    theirs = getattr(keras.layers, f"Global{layer}Pooling{rank}D")(
        data_format=layout, keepdims=keepdim
    )
    dim = None if layout == "channels_last" else range(2, 2 + rank)
    pool = getattr(torchops, f"global_{name}_pool")
    against_tf(tf, lambda x: pool(x, dim=dim, keepdim=keepdim), theirs, x)


@pytest.mark.parametrize(("layout", "dim"), [("channels_last", 1), ("channels_first", 2)])
def test_masked_average_layer(tf, keras, layout, dim):
    random = np.random.default_rng(0)
    x, mask = normal(random, 4, 9, 9), random.random((4, 9)) < 0.7
    layer = keras.layers.GlobalAveragePooling1D(data_format=layout)
    against_tf(
        tf,
        lambda x: torchops.global_avg_pool(x, mask, dim=dim),
        lambda x: layer(x, mask=tf.constant(mask)),
        x,
    )


@seeded
def test_dynamic_slices(jax, seed):
    random = np.random.default_rng(seed)
    x = normal(random, *random.integers(2, 6, 4))
    size = random.integers(1, np.add(x.shape[1:], 1)).tolist()
    starts = random.integers(0, np.subtract(x.shape[1:], size) + 1, (len(x), 3))
    against_jax(
        jax,
        lambda x: torchops.batch_slice(x, starts, size, (1, 2, 3)),
        lambda x: jax.vmap(lambda row, at: jax.lax.dynamic_slice(row, at, size))(x, starts),
        x,
    )
    against_jax(
        jax,
        lambda x, updates: torchops.batch_slice_update(x, starts, updates, (1, 2, 3)),
        lambda x, updates: jax.vmap(jax.lax.dynamic_update_slice)(x, updates, starts),
        x,
        normal(random, len(x), *size),
    )


def test_unlike_tensorflow_batch_dims_broadcast(tf):
    x = [[1, 2], [3, 4]]
    with pytest.raises(tf.errors.InvalidArgumentError):
        tf.gather(x, [[1]], batch_dims=1)
    assert torchops.batch_gathering(torch.tensor(x), [[1]]).tolist() == [[2], [4]]


def test_unlike_tensorflow_a_length_is_never_cut(tf):
    assert tf.sequence_mask([3], 2).numpy().tolist() == [[True, True]]
    with pytest.raises(ValueError, match=r"within 0\.\.2"):
        torchops.sequence_mask([3], 2)


def test_unlike_keras_a_tie_has_one_winner(tf, keras):
    x, slope = np.ones((1, 2, 1), np.float32), np.ones((1, 1), np.float32)
    assert pull_tf(tf, keras.layers.GlobalMaxPooling1D(), x, slope)[0][1].ravel().tolist() == [
        0.5,
        0.5,
    ]
    assert pull_torch(torchops.global_max_pool, [x], slope)[1].ravel().tolist() == [1, 0]


def test_unlike_keras_an_empty_row_gives_no_nan(tf, keras):
    assert np.isnan(
        keras.layers.GlobalAveragePooling1D()(tf.ones((1, 2, 1)), mask=tf.zeros((1, 2), bool))
    )
    assert torchops.global_avg_pool(torch.ones(1, 2, 1), [[0, 0]]).tolist() == [[0]]


def test_unlike_keras_the_maximum_takes_a_mask(keras):
    x = np.array([[[-3], [7]]], np.float32)
    masked = keras.layers.Masking(7.0)(x)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Keras says that it drops the mask
        assert keras.layers.GlobalMaxPooling1D()(masked).numpy().item() == 0
    assert torchops.global_max_pool(torch.tensor(x), x != 7).item() == -3


@pytest.mark.parametrize("start", [3, -2])
def test_unlike_jax_a_window_is_never_moved(jax, start):
    x = np.arange(4)
    assert jax.lax.dynamic_slice(x, [start], [2]).tolist() == [2, 3]
    assert jax.lax.dynamic_update_slice(x, x[:2], [start]).tolist() == [0, 1, 0, 1]
    x = torch.tensor(x)[None]
    with pytest.raises(IndexError):
        torchops.batch_slice(x, start, 2)
    with pytest.raises(IndexError):
        torchops.batch_slice_update(x, start, x[:, :2])


SEGMENT_POOLS = {"sum": "sum", "mean": "avg", "max": "max", "min": "min"}


def packed(seed):
    """Values, and unordered ids that leave none of five segments empty."""
    random = np.random.default_rng(seed)
    return normal(random, 25, 3), random.permutation([*range(5), *random.integers(0, 5, 20)])


@pytest.mark.parametrize("name", SEGMENT_POOLS)
@pytest.mark.parametrize("seed", range(3))
def test_segment_pools(tf, jax, load, name, seed):
    x, ids = packed(seed)

    def ours(x):
        return getattr(torchops, f"global_{SEGMENT_POOLS[name]}_pool")(x, segments=ids)

    against_tf(tf, ours, lambda x: getattr(tf.math, f"unsorted_segment_{name}")(x, ids, 5), x)
    if name != "mean":
        against_jax(jax, ours, lambda x: getattr(jax.ops, f"segment_{name}")(x, ids, 5), x)
    scatter, slope = load("torch_geometric.utils").scatter, x[:5]
    theirs = pull_torch(lambda x: scatter(x, torch.tensor(ids), reduce=name), [x], slope)
    assert_same(pull_torch(ours, [x], slope), theirs)


@pytest.mark.parametrize("seed", range(3))
def test_segment_softmax_and_padding(load, seed):
    (x, ids), utils = packed(seed), load("torch_geometric.utils")
    theirs = pull_torch(lambda x: utils.softmax(x, torch.tensor(ids)), [x], x)
    assert_same(pull_torch(lambda x: torchops.masked_softmax(x, segments=ids), [x], x), theirs)
    x, ids = torch.tensor(x), torch.tensor(np.sort(ids))
    torch.testing.assert_close(torchops.pad_packed(x, ids), utils.to_dense_batch(x, ids))


def test_unlike_tensorflow_and_jax_an_empty_segment_is_zero(tf, jax):
    x, ids = np.array([-4, -2, -7], np.float32), np.array([0, 0, 2])
    assert tf.math.unsorted_segment_max(x, ids, 3)[1] == np.finfo(np.float32).min
    assert jax.ops.segment_max(x, ids, 3)[1] == -np.inf
    assert torchops.global_max_pool(torch.tensor(x), segments=ids).tolist() == [-2, 0, -7]


def test_unlike_pyg_a_maximum_of_zero_keeps_its_gradient(load):
    x, ids, slope = np.array([0, -1], np.float32), torch.tensor([0, 0]), np.ones(1, np.float32)
    scatter = load("torch_geometric.utils").scatter
    assert pull_torch(lambda x: scatter(x, ids, reduce="max"), [x], slope)[1].tolist() == [0.5, 0]
    ours = pull_torch(lambda x: torchops.global_max_pool(x, segments=ids), [x], slope)
    assert ours[1].tolist() == [1, 0]


@seeded
def test_reverse_sequence_and_cumprod(tf, seed):
    random = np.random.default_rng(seed)
    x, lengths = normal(random, 4, 7, 3), random.integers(0, 8, 4)
    kept = (np.arange(7) < lengths[:, None])[..., None].astype(np.float32)
    against_tf(
        tf,
        lambda x: torchops.masked_flip(x, lengths=lengths),
        lambda x: tf.reverse_sequence(x, lengths, 1, 0) * kept,  # which leaves padding as it is
        x,
    )
    options = {"reverse": seed % 2 == 1, "exclusive": seed % 4 > 1}
    against_tf(
        tf,
        lambda x: torchops.masked_cumprod(x, lengths=lengths, **options),
        lambda x: tf.math.cumprod(x * kept + (1 - kept), 1, **options) * kept,
        x,
    )
