"""Generate and build the kernels that ``torch.compile`` would run on an H100, with no GPU.

A call is traced on meta tensors, on which torchops takes its accelerator branches. Each of its
graphs is then relabelled as CUDA and lowered by Inductor to Triton, which can be built for sm_90.
Nothing runs. This uses private names of torch 2.16, and needs a CUDA build with its Triton.
"""

import re
import runpy
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
import torch._inductor.scheduler
import triton
from torch import Tensor, fx
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.device_interface import CudaInterface
from torch._functorch.aot_autograd import make_boxed_func
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch._inductor.debug import DebugContext
from torch._inductor.decomposition import select_decomp_table
from torch._inductor.fx_passes.post_grad import post_grad_passes, view_to_reshape
from torch._inductor.graph import GraphLowering
from torch._inductor.runtime import triton_helpers
from torch._inductor.runtime.triton_heuristics import CachingAutotuner
from torch._inductor.virtualized import V
from torch._subclasses.fake_tensor import FakeTensorMode, unset_fake_temporarily
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.fx.passes.fake_tensor_prop import FakeTensorProp
from triton.backends.compiler import GPUTarget

H100_PROPERTIES = SimpleNamespace(
    name="H100",
    gcnArchName="H100",
    major=9,
    minor=0,
    multi_processor_count=132,
    regs_per_multiprocessor=65536,
    max_threads_per_multi_processor=2048,
    max_threads_per_block=1024,
    warp_size=32,
    total_memory=80 * 2**30,
    L2_cache_size=50 * 2**20,
    shared_memory_per_block_optin=232448,
)
_KERNEL_LAUNCH = re.compile(r"triton_\w+\.run\(")
_FALLBACK_CALL = re.compile(
    r"^\s+(?:\w+ = )?(?:torch\.ops\.|(?=aten\.)|extern_kernels\.)([\w.]+)\(", re.MULTILINE
)


class Graph(NamedTuple):
    """What Inductor makes of a forward or a backward graph."""

    code: str
    kernels: int  # This counts the launches of generated kernels.
    fallbacks: list[str]  # These operators run as they are, and their inner traffic is unknown.
    bytes: int  # Each buffer counts once for each kernel that reads or writes it.


def pretend_to_have_an_h100() -> None:
    """Make PyTorch and Triton describe an H100, for the rest of the process."""
    torch.cuda.get_device_properties = lambda *_: H100_PROPERTIES
    torch.cuda.get_device_capability = lambda *_: (9, 0)
    torch.cuda.current_device = lambda: 0
    for interface in (CudaInterface, CudaInterface.Worker):
        interface.get_device_properties = staticmethod(torch.cuda.get_device_properties)
        interface.current_device = staticmethod(torch.cuda.current_device)
    CudaInterface.get_compute_capability = staticmethod(lambda *_: 90)
    torch._inductor.scheduler.has_triton = lambda: True
    triton_helpers.set_driver_to_gpu = lambda: None
    driver = SimpleNamespace(get_current_target=lambda: GPUTarget("cuda", 90, 32))
    triton.runtime.driver.set_active(driver)

    # A composite operator, such as where(mask, x, 0), loses its gradient to its meta kernel.
    for operator in {*torch._decomp.decomposition_table, *torch._decomp.meta_table}:
        if isinstance(operator, torch._ops.OpOverload) and operator._can_decompose():
            operator.py_kernels.pop(torch._C.DispatchKey.Meta, None)
            operator._dispatch_cache.clear()


def generate(function: Callable[..., Any], tensors: Sequence[Any], backward: bool) -> list[Graph]:
    """Return the graphs of a call on meta tensors.

    With ``backward``, every floating argument gets a gradient.
    """
    graphs = []

    def compiler(module: fx.GraphModule, inputs: Sequence[Tensor]) -> Callable[..., Any]:
        graphs.append(_lower(module, inputs))
        return make_boxed_func(module.forward)

    def partition(*arguments: Any, **options: Any) -> Any:
        return min_cut_rematerialization_partition(*arguments, **options, compiler="inductor")

    backend = aot_autograd(
        fw_compiler=compiler,
        bw_compiler=compiler,
        decompositions=select_decomp_table(),
        partition_fn=partition,
        keep_inference_input_mutations=True,
    )
    leaves = [t.detach().requires_grad_(backward and t.is_floating_point()) for t in tensors]
    torch.compiler.reset()
    with (
        torch._functorch.config.patch(force_non_lazy_backward_lowering=True),
        torch.set_grad_enabled(backward),
    ):
        torch.compile(function, backend=backend, fullgraph=True, dynamic=False)(*leaves)
    return graphs


def build(graph: Graph) -> int:
    """Compile each of the graph's kernels to a binary for sm_90, and return how many there are."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "kernels.py")
        # The code after this call loads the kernels onto a GPU.
        path.write_text(graph.code.partition("async_compile.wait(")[0])
        definitions = runpy.run_path(str(path)).values()
        kernels = [kernel for kernel in definitions if isinstance(kernel, CachingAutotuner)]
        for kernel in kernels:
            kernel._precompile_config(kernel.configs[0])
    if graph.kernels and not kernels:
        raise RuntimeError("The graph launches kernels, but none was found to build.")
    return len(kernels)


def _meta_to_cuda(value: Any) -> Any:
    is_meta = isinstance(value, torch.device) and value.type == "meta"
    return torch.device("cuda", 0) if is_meta else value


def _relabelled_as_cuda(module: fx.GraphModule) -> fx.GraphModule:
    graph = fx.Graph()
    graph.output(graph.graph_copy(module.graph, {}))
    for node in graph.nodes:
        node.args, node.kwargs = fx.node.map_aggregate((node.args, node.kwargs), _meta_to_cuda)
        node.meta = {key: value for key, value in node.meta.items() if key == "original_aten"}
    return fx.GraphModule(module, graph)


def _lower(module: fx.GraphModule, inputs: Sequence[Tensor]) -> Graph:
    module = _relabelled_as_cuda(module)
    with torch._guards.tracing(None), unset_fake_temporarily(), torch.no_grad():
        mode = FakeTensorMode(shape_env=ShapeEnv(), allow_non_fake_inputs=True)
        with mode:
            fakes = [
                torch.empty_strided(
                    t.shape, t.stride(), dtype=t.dtype, device=_meta_to_cuda(t.device)
                )
                for t in inputs
            ]
        view_to_reshape(module)
        FakeTensorProp(module, mode).propagate_dont_convert_inputs(*fakes)
        with V.set_fake_mode(mode), V.set_debug_handler(DebugContext()):
            post_grad_passes(module, False)
            lowering = GraphLowering(module, example_inputs=fakes, shape_env=mode.shape_env)
            with V.set_graph_handler(lowering):
                lowering.run(*fakes)
                code, traffic = lowering.codegen()[0].value, lowering.count_bytes()[0]
    calls = code[code.index("def call(") :]
    return Graph(code, len(_KERNEL_LAUNCH.findall(calls)), _FALLBACK_CALL.findall(calls), traffic)
