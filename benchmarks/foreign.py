"""The same jobs in JAX and TensorFlow, each compiled, where those are installed."""

import importlib.util
import os
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from benchmarks.problem import Problem

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
os.environ.setdefault("JAX_PLATFORMS", "cpu")


def to_tensor(array: Any) -> Tensor:
    return torch.from_numpy(np.array(array, np.float32))


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _jax(problem: Problem, slope: Tensor | None) -> Callable[[], Any]:
    import jax
    import jax.numpy as jnp

    assert problem.foreign is not None
    job, option = problem.foreign
    function = {
        "avg": lambda x, m: (
            (x * m.reshape(option[0])).sum(option[1]) / m.reshape(option[0]).sum(option[1])
        ),
        "max": lambda x, m: jnp.where(m.reshape(option[0]), x, -jnp.inf).max(option[1]),
        "gather": jax.vmap(lambda row, i: row[i]),
        "shared": lambda x, i: x[:, i[0]],
        "windows": jax.vmap(lambda row, start: jax.lax.dynamic_slice_in_dim(row, start, option)),
    }[job]

    def convert(tensor: Tensor) -> Any:
        return jnp.array(tensor.detach().float().numpy(), _name(tensor.dtype))

    def both(x: Any, positions: Any, slope: Any) -> Any:
        result, pullback = jax.vjp(lambda x: function(x, positions), x)
        return result, *pullback(slope)

    arguments = [convert(problem.data[0]), jnp.array(problem.positions[0].numpy())]
    arguments += [] if slope is None else [convert(slope)]
    compiled = jax.jit((lambda *a: (function(*a),)) if slope is None else both)
    return lambda: jax.block_until_ready(compiled(*arguments))


def _tensorflow(problem: Problem, slope: Tensor | None) -> Callable[[], Any]:
    import tensorflow as tf

    assert problem.foreign is not None
    job, option = problem.foreign

    def average(x: Any, mask: Any) -> Any:
        m = tf.reshape(mask, option[0])
        total = tf.reduce_sum(tf.cast(x * tf.cast(m, x.dtype), "float32"), option[1])
        return tf.cast(total / tf.reduce_sum(tf.cast(m, "float32"), option[1]), x.dtype)

    def maximum(x: Any, mask: Any) -> Any:
        lowest = tf.constant(-np.inf, x.dtype)
        return tf.reduce_max(tf.where(tf.reshape(mask, option[0]), x, lowest), option[1])

    function = {
        "avg": average,
        "max": maximum,
        "gather": lambda x, i: tf.gather(x, i, batch_dims=1),
        "shared": lambda x, i: tf.gather(x, i[0], axis=1),
        "windows": lambda x, s: tf.gather(x, s[:, None] + np.arange(option), batch_dims=1),
    }[job]

    def convert(tensor: Tensor) -> Any:
        return tf.cast(tensor.detach().float().numpy(), _name(tensor.dtype))

    def both(x: Any, positions: Any, slope: Any) -> Any:
        with tf.GradientTape() as tape:
            tape.watch(x)
            result = function(x, positions)
        return result, tf.convert_to_tensor(tape.gradient(result, x, slope))

    arguments = [convert(problem.data[0]), tf.constant(problem.positions[0].numpy())]
    arguments += [] if slope is None else [convert(slope)]
    compiled = tf.function((lambda *a: (function(*a),)) if slope is None else both, autograph=False)
    return lambda: compiled(*arguments)


def contenders(problem: Problem, slope: Tensor | None) -> dict[str, Callable[[], Any]]:
    """Return each library's call. A call gives the result and, for a ``slope``, the gradient."""
    if problem.foreign is None:
        return {}
    builders = {"JAX": _jax, "TensorFlow": _tensorflow}
    return {
        name: build(problem, slope)
        for name, build in builders.items()
        if importlib.util.find_spec(name.lower())
    }
