"""A device that is not the CPU and still has values, for testing a GPU's code without a GPU.

Its tensors are meta tensors, and the storage of each carries a CPU storage of the same size. A
dispatch mode runs every operator on that CPU memory, and hands back meta tensors again. So code
that asks ``is_cpu`` or ``device.type`` takes its accelerator branches, and mixing devices fails::

    with simulated():
        torchops.global_avg_pool(x.to(DEVICE), mask.to(DEVICE)).cpu()

The operators are the CPU's, and they refuse bad indices. Where CUDA's round or sort differently,
``LIKE_CUDA`` imitates them. The device has no autocast, compiler, sparse or jagged tensors.
"""

import functools
import itertools
import sys
from contextlib import contextmanager

import numpy as np
import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.testing._comparison import TensorLikePair
from torch.utils._python_dispatch import TorchDispatchMode

DEVICE = "meta"

aten = torch.ops.aten
_HOST, _DEVICE = torch.device("cpu"), torch.device(DEVICE)
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_HALVES = (torch.float16, torch.bfloat16)
# These take host tensors beside a device's. All others take only host tensors with no dims.
_MIXING_DEVICES = {"copy_", "index", "index_put", "index_put_", "_index_put_impl_"}
_WITHOUT_VALUES = {"_unsafe_view", "_efficientzerotensor"}


def _view_of(storage, like, device):
    """Return a tensor on ``storage`` with the dtype, the layout and the lazy signs of ``like``."""
    tensor = torch.empty(0, dtype=like.dtype, device=device)
    tensor.set_(storage, like.storage_offset(), like.shape, like.stride())
    if like.is_conj():
        torch._C._set_conj(tensor, True)
    if like.is_neg():
        torch._C._set_neg(tensor, True)
    return tensor


def _on_host(value):
    """Return an operator's argument with the device's tensors replaced by their CPU memory."""
    if isinstance(value, torch.Tensor):
        if not value.is_meta:
            return value
        storage = value.untyped_storage()
        if not hasattr(storage, "host_memory"):  # never written, so it reads as NaN or -1
            storage.host_memory = torch.UntypedStorage(storage.nbytes(), device=_HOST).fill_(255)
        return _view_of(storage.host_memory, value, _HOST)
    if isinstance(value, (list, tuple)):
        return [_on_host(item) for item in value]
    return _HOST if isinstance(value, torch.device) else value


def _on_device(result):
    """Return an operator's CPU result as tensors of the device, with no copy."""
    if isinstance(result, torch.Tensor):
        memory = result.untyped_storage()
        storage = torch.UntypedStorage(memory.nbytes(), device=_DEVICE)
        storage.host_memory = memory
        return _view_of(storage, result, _DEVICE)
    return type(result)(map(_on_device, result)) if isinstance(result, (list, tuple)) else result


def _negative_nans_lowest(values, indices, dim, descending):
    """Reorder sorted values as CUDA's radix sort has them, which goes by a NaN's sign bit."""
    if not values.is_floating_point() or not values.isnan().any():
        return values, indices
    is_higher = ~(values.isnan() & values.signbit())
    order = is_higher.sort(dim=dim, descending=descending, stable=True).indices
    # The bits are moved, since the CPU's gather would convert half precision and lose the sign.
    bits = values.view({2: torch.int16, 4: torch.int32, 8: torch.int64}[values.itemsize])
    return bits.gather(dim, order).view(values.dtype), indices.gather(dim, order)


def _sort(input, dim=-1, descending=False, *, stable=False):
    ordered = input.sort(dim=dim, descending=descending, stable=bool(stable))
    return _negative_nans_lowest(*ordered, dim, descending)


def _topk(input, k, dim=-1, largest=True, sorted=True):
    """CUDA selects any NaN as the largest value, and only then sorts what it has selected."""
    return _negative_nans_lowest(*input.topk(k, dim, largest), dim, largest)


def _scatter_add_(input, dim, index, source):
    """CUDA's atomics round after each term, where the CPU adds half precision in float32."""
    if input.dtype not in _HALVES or index.numel() == 0 or index.ndim == 0:
        return input.scatter_add_(dim, index, source)
    if index.min() < 0:
        raise RuntimeError(f"index {index.min()} is out of bounds")
    axes = [torch.arange(size, device=_HOST) for size in index.shape]
    coordinates = list(torch.meshgrid(axes, indexing="ij"))
    coordinates[dim] = index
    return input.index_put_(coordinates, source[tuple(map(slice, index.shape))], accumulate=True)


def _index_add_(input, dim, index, source, *, alpha=1):
    if input.dtype not in _HALVES:
        return input.index_add_(dim, index, source, alpha=alpha)
    shape = [1] * source.ndim
    shape[dim] = len(index)
    return _scatter_add_(input, dim, index.long().view(shape).expand_as(source), source * alpha)


def _scan(cpu_scan, ufunc, input, dim, *, dtype=None):
    """Along any dim but the last, one CUDA thread walks each row in the tensor's own dtype."""
    input = input if dtype is None else input.to(dtype)
    is_walked = input.ndim > 1 and dim % input.ndim < input.ndim - 1
    is_narrow = input.dtype in (torch.float32, *_HALVES)
    if not (is_walked and is_narrow and input.numel() > input.shape[dim]):
        return cpu_scan(input, dim, dtype=dtype)
    result = input.detach().clone(memory_format=torch.contiguous_format)
    if input.dtype == torch.float32:
        with np.errstate(all="ignore"):
            ufunc.accumulate(result.numpy(), dim, out=result.numpy())
        return result
    for before, step in itertools.pairwise(result.unbind(dim)):
        getattr(torch, ufunc.__name__)(before, step, out=step)
    return result


def _log_softmax(input, dim, half_to_float):
    """CUDA rounds half precision once, where the CPU also rounds the sum."""
    wide = input.float() if input.dtype in _HALVES else input
    return wide.log_softmax(dim).to(wide.dtype if half_to_float else input.dtype)


def _on_a_copy(write):
    return lambda input, *arguments, **options: write(input.clone(), *arguments, **options)


LIKE_CUDA = {
    aten._log_softmax.default: _log_softmax,
    aten.sort.default: _sort,
    aten.sort.stable: _sort,
    aten.topk.default: _topk,
    aten.scatter_add.default: _on_a_copy(_scatter_add_),
    aten.scatter_add_.default: _scatter_add_,
    aten.index_add.default: _on_a_copy(_index_add_),
    aten.index_add_.default: _index_add_,
    aten.cumsum.default: functools.partial(_scan, torch.cumsum, np.add),
    aten.cumprod.default: functools.partial(_scan, torch.cumprod, np.multiply),
}


def _decomposed(operator, *args, **kwargs):
    """In ``inference_mode``, operators such as ``reshape`` arrive whole, and they may copy."""
    with _Operators():
        return operator._op_dk(_COMPOSITE, *args, **kwargs)


@functools.cache
def _simulation_of(operator):
    """Return the function that runs ``operator`` on tensors of the host, the device or both."""
    name, schema = operator.overloadpacket.__name__, operator._schema
    if operator.is_view and operator.has_kernel_for_dispatch_key(_COMPOSITE):
        return functools.partial(_decomposed, operator)
    if operator.is_view or torch.Tag.inplace_view in operator.tags or name in _WITHOUT_VALUES:
        return operator
    kernel, is_mutable = LIKE_CUDA.get(operator, operator), schema.is_mutable
    out_names = [argument.name for argument in schema.arguments if argument.is_out]

    def run(*args, **kwargs):
        reads_device = reads_host = False
        for argument in (*args, *kwargs.values()):
            for value in argument if isinstance(argument, (list, tuple)) else (argument,):
                if isinstance(value, torch.Tensor):
                    reads_device = reads_device or value.is_meta
                    reads_host = reads_host or (value.is_cpu and value.ndim > 0)
        device = kwargs.get("device")
        writes_device = reads_device if device is None else device.type == DEVICE
        if not (reads_device or writes_device):
            return operator(*args, **kwargs)
        mixes = name in _MIXING_DEVICES and (name == "copy_" or args[0].is_meta)
        if reads_device and reads_host and not mixes:
            raise RuntimeError(f"Expected all tensors to be on the same device in {operator}.")
        result = kernel(*_on_host(args), **{key: _on_host(value) for key, value in kwargs.items()})
        if not is_mutable:
            return _on_device(result) if writes_device else result
        written = [kwargs[out] for out in out_names] or args[: len(schema.returns)]
        return written[0] if len(written) == 1 else tuple(written) or None

    return run


class _Operators(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls):
        """Spare each operator a wrapper, and each process the import of the compiler."""
        return False

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        return _simulation_of(operator)(*args, **(kwargs or {}))


def _from_python(function, data, *args, device=None, requires_grad=False, **options):
    """Make a tensor of Python's values on the host, and then move it."""
    is_tensor = isinstance(data, torch.Tensor)
    if is_tensor or torch.device(device or torch.get_default_device()).type != DEVICE:
        return NotImplemented
    tensor = function(data, *args, device=_HOST, **options).to(_DEVICE)
    return tensor.requires_grad_() if requires_grad else tensor


def _new_tensor(function, tensor, data, dtype=None):
    if not tensor.is_meta:
        return NotImplemented
    return torch.tensor(data, dtype=dtype or tensor.dtype, device=_HOST).to(_DEVICE)


def _tolist(function, tensor):
    return tensor.detach().cpu().tolist() if tensor.is_meta else NotImplemented


def _subscript(function, tensor, index, *values):
    if not tensor.is_meta:
        return NotImplemented
    index = index if isinstance(index, tuple) else (index,)
    index = [torch.tensor(i, device=_HOST) if isinstance(i, list) else i for i in index]
    values = [v if isinstance(v, torch.Tensor) else tensor.new_full((), v) for v in values]
    return function(tensor, tuple(index), *values)


_WITH_PYTHON_VALUES = {
    torch.tensor: _from_python,
    torch.as_tensor: _from_python,
    torch.Tensor.new_tensor: _new_tensor,
    torch.Tensor.tolist: _tolist,
    torch.Tensor.__getitem__: _subscript,
    torch.Tensor.__setitem__: _subscript,
}


class _PythonValues(TorchFunctionMode):
    """PyTorch drops Python's values on their way to a meta tensor, before any operator runs."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs, replacement = kwargs or {}, _WITH_PYTHON_VALUES.get(function)
        result = replacement(function, *args, **kwargs) if replacement else NotImplemented
        return function(*args, **kwargs) if result is NotImplemented else result


def _compare_values_too(pair, compare=TensorLikePair.compare):
    """``assert_close`` passes any two meta tensors of one shape, so give it their values."""
    compare(pair)
    tensors = pair.actual, pair.expected
    if any(t.is_meta and hasattr(t.untyped_storage(), "host_memory") for t in tensors):
        with torch.utils._python_dispatch._disable_current_modes():
            pair.actual, pair.expected = _on_host(tensors)
            compare(pair)


# This stays in force, since a result may be compared after the simulation has ended.
TensorLikePair.compare = _compare_values_too

_count_modes = torch._C._len_torch_dispatch_stack


@functools.cache
def _mode_counters():
    """Return each module and name by which the package counts dispatch modes."""
    modules = [module for name, module in sys.modules.items() if name.startswith("torchops")]
    return [(m, name) for m in modules for name, value in vars(m).items() if value is _count_modes]


def is_simulating():
    modes = torch.utils._python_dispatch._get_current_dispatch_mode_stack()
    return any(isinstance(mode, _Operators) for mode in modes)


@contextmanager
def simulated():
    """Give meta tensors values. The package, which treats dispatch modes apart, sees no mode."""
    if is_simulating():
        yield DEVICE
        return
    with pytest.MonkeyPatch.context() as patch, _Operators(), _PythonValues():
        for module, name in _mode_counters():
            patch.setattr(module, name, lambda: max(_count_modes() - 1, 0))
        yield DEVICE
