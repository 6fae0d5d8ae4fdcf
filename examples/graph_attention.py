"""Train a graph attention network beside PyG's own layers. Needs the graphs extra."""

import copy

import torch
from torch.nn.functional import cross_entropy, elu, leaky_relu
from torch_geometric.data import Batch, Data
from torch_geometric.nn import GATConv, global_max_pool, global_mean_pool

import torchops
from torchops import Segments

FEATURES, HEADS, WIDTH, CLASSES = 8, 4, 8, 3


def make_batch(count):
    graphs = []
    for size in torch.randint(1, 30, (count,)).tolist():
        label = torch.randint(CLASSES, (1,))
        x = torch.randn(size, FEATURES) + torch.eye(FEATURES)[label]
        graphs.append(Data(x, torch.randint(size, (2, 3 * size)), y=label))
    return Batch.from_data_list(graphs)


class WithPyG(torch.nn.Module):
    def __init__(self):
        super().__init__()
        sizes = (FEATURES, HEADS * WIDTH)
        self.layers = torch.nn.ModuleList(
            GATConv(n, WIDTH, HEADS, add_self_loops=False) for n in sizes
        )
        self.classify = torch.nn.Linear(2 * HEADS * WIDTH, CLASSES)

    def forward(self, batch):
        x = batch.x
        for layer in self.layers:
            x = elu(layer(x, batch.edge_index))
        readout = [pool(x, batch.batch) for pool in (global_mean_pool, global_max_pool)]
        return self.classify(torch.cat(readout, 1))


def with_torchops(model, batch):
    """The same network on the same parameters. The edges are sorted once for both layers."""
    x, (source, target) = batch.x, batch.edge_index
    incoming, graphs = Segments.from_ids(target, len(x)), Segments.from_offsets(batch.ptr)
    for layer in model.layers:
        h = layer.lin(x).view(-1, HEADS, WIDTH)
        scores = (h * layer.att_src).sum(2)[source] + (h * layer.att_dst).sum(2)[target]
        attention = torchops.masked_softmax(leaky_relu(scores, 0.2), segments=incoming)
        x = torchops.global_sum_pool(h, indices=source, segments=incoming, weights=attention)
        x = elu(x.flatten(1) + layer.bias)
    readout = [p(x, segments=graphs) for p in (torchops.global_avg_pool, torchops.global_max_pool)]
    return model.classify(torch.cat(readout, 1))


def main():
    torch.manual_seed(0)
    theirs = WithPyG()
    for layer in theirs.layers:  # PyG halves the gradient of a maximum that is exactly 0
        torch.nn.init.normal_(layer.bias, std=0.1)
    ours = copy.deepcopy(theirs)
    optimizer = torch.optim.SGD([*ours.parameters(), *theirs.parameters()], 0.1)
    for step in range(20):
        batch = make_batch(32)
        losses = [cross_entropy(y, batch.y) for y in (with_torchops(ours, batch), theirs(batch))]
        optimizer.zero_grad()
        sum(losses).backward()
        optimizer.step()
        if step % 5 == 4:
            print(f"step {step:2}  torchops {losses[0].item():.5f}  PyG {losses[1].item():.5f}")
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=1e-4)


if __name__ == "__main__":
    main()
