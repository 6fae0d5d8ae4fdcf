"""Turn a function into an exported graph, which Inductor or ONNX Runtime then runs."""

import importlib.util

import torch
from torch import Tensor

from benchmarks.problem import Function, Problem


class _Layer(torch.nn.Module):
    def __init__(self, function: Function) -> None:
        super().__init__()
        self.function = function

    def forward(self, *arguments: Tensor) -> Tensor:
        return self.function(*arguments)


def _export(function: Function, problem: Problem) -> torch.export.ExportedProgram:
    """Export with data that needs a gradient, as the input of a layer inside a model does."""
    data = [tensor.detach().requires_grad_() for tensor in problem.data]
    return torch.export.export(_Layer(function).eval(), (*data, *problem.positions))


def by_inductor(function: Function, problem: Problem) -> Function:
    """Return ``function`` exported, and then compiled by Inductor."""
    return torch.compile(_export(function, problem).module(), fullgraph=True)


def has_onnx() -> bool:
    return all(importlib.util.find_spec(name) for name in ("onnxruntime", "onnxscript"))


def by_onnx_runtime(function: Function, problem: Problem) -> Function:
    """Return ``function`` exported to ONNX, and run with as many threads as PyTorch has."""
    import onnxruntime

    model = torch.onnx.export(_export(function, problem), dynamo=True, verbose=False).model_proto
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    # Each session has threads of its own, which would otherwise spin through a rival's turn.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    names = [argument.name for argument in session.get_inputs()]

    def run(*arguments: Tensor) -> Tensor:
        arrays = dict(zip(names, map(Tensor.numpy, arguments), strict=True))
        return torch.from_numpy(session.run(None, arrays)[0])

    return run
