"""An edge convolution, as in DGCNN, over a padded batch of point clouds of different sizes.

Each point takes the maximum, over its nearest neighbours, of a linear layer of itself and of the
edge to the neighbour. The layer splits into a term for the point and a term for the neighbour, so a
pool over each row's own table gives the maximum without building ``(B, N, K, C)``.
"""

import torch
from torch.testing import assert_close

import torchops

NEIGHBOURS, CHANNELS = 8, 32


def nearest_neighbours(points, mask):
    """Return indices ``(B, N, K)``. They are -1 for padding, and in a cloud of under K points."""
    distances = (points[:, :, None] - points[:, None]).square().sum(-1)
    pairs = mask[:, :, None] & mask[:, None]
    return torchops.masked_topk(distances, pairs, k=NEIGHBOURS, dim=2, largest=False).indices


def edge_convolution(layer, points, mask):
    of_point, of_edge = layer.weight.chunk(2, 1)
    neighbours = nearest_neighbours(points.detach(), mask)
    best = torchops.global_max_pool(
        points @ of_edge.T, neighbours >= 0, indices=neighbours, batch_dims=1, dim=2
    )
    return (points @ (of_point - of_edge).T + best + layer.bias).relu()


def by_hand(layer, cloud):
    """Run the usual edge convolution on one cloud, with every edge's features built."""
    count = min(NEIGHBOURS, len(cloud))
    neighbours = cloud[torch.cdist(cloud, cloud).topk(count, largest=False).indices]
    centers = cloud[:, None].expand_as(neighbours)
    return layer(torch.cat([centers, neighbours - centers], -1)).relu().amax(1)


def main():
    torch.manual_seed(0)
    clouds = [torch.randn(size, 3, dtype=torch.float64) for size in (200, 57, 5, 120)]
    layer = torch.nn.Linear(6, CHANNELS, dtype=torch.float64)

    points, mask = torchops.stack_padded(clouds)
    ours = torchops.global_avg_pool(edge_convolution(layer, points, mask), mask)
    expected = torch.stack([by_hand(layer, cloud).mean(0) for cloud in clouds])

    assert_close(ours, expected)
    assert_close(
        torch.autograd.grad(ours.square().sum(), layer.parameters()),
        torch.autograd.grad(expected.square().sum(), layer.parameters()),
    )
    print(f"Clouds of {mask.sum(1).tolist()} points: features and gradients match a loop.")


if __name__ == "__main__":
    main()
