"""A graph convolution with edge weights, beside PyG's layer. Needs the graphs extra."""

import torch
from torch_geometric.nn import GCNConv

import torchops
from torchops import Segments

NODES, EDGES, CHANNELS = 2000, 40_000, 32


def with_torchops(layer, x, edges, weights):
    """No tensor has a row of channels for each edge, in the backward pass either."""
    sources, targets = edges
    incoming = Segments.from_ids(targets, len(x))
    scale = torchops.global_sum_pool(weights, segments=incoming, empty=torch.inf).rsqrt()
    weights = scale[sources] * weights * scale[targets]
    messages = layer.lin(x)
    pooled = torchops.global_sum_pool(messages, indices=sources, segments=incoming, weights=weights)
    return pooled + layer.bias


if __name__ == "__main__":
    torch.manual_seed(0)
    layer = GCNConv(CHANNELS, CHANNELS, add_self_loops=False)
    x = torch.randn(NODES, CHANNELS, requires_grad=True)
    edges = torch.randint(NODES, (2, EDGES))
    weights = torch.rand(EDGES, requires_grad=True)

    outcomes = [
        (y, torch.autograd.grad(y.square().mean(), [x, weights, *layer.parameters()]))
        for y in (with_torchops(layer, x, edges, weights), layer(x, edges, weights))
    ]
    torch.testing.assert_close(*outcomes, rtol=1e-4, atol=1e-6)
    print(f"{EDGES} edges into {NODES} nodes: results and gradients match GCNConv's")
