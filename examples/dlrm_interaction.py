"""DLRM's pairwise interaction: one upper-triangle index serves the whole batch."""

import copy

import torch

import torchops

FIELDS, VOCABULARY, WIDTH = 8, 10, 16
ROWS, COLUMNS = torch.triu_indices(FIELDS, FIELDS, 1)


def with_torchops(products):
    # The indices have a batch dim of size 1, which broadcasts.
    return torchops.batch_gathering_nd(products, torch.stack([ROWS, COLUMNS], 1)[None])


def by_hand(products):
    return products[:, ROWS, COLUMNS]


def train(model, upper_triangle, batches):
    embed, top = model
    optimizer, losses = torch.optim.Adam(model.parameters(), 0.02), []
    for categories in batches:
        clicked = (categories[:, 0] % 2 == categories[:, 1] % 2).double()
        vectors = embed(categories + torch.arange(FIELDS) * VOCABULARY)
        logits = top(upper_triangle(vectors @ vectors.mT)).squeeze(1)
        loss = torch.nn.functional.binary_cross_entropy_with_logits(logits, clicked)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


if __name__ == "__main__":
    torch.manual_seed(0)
    layers = [torch.nn.Embedding(FIELDS * VOCABULARY, WIDTH), torch.nn.Linear(len(ROWS), 1)]
    model = torch.nn.ModuleList(layers).double()
    batches = torch.randint(VOCABULARY, (100, 256, FIELDS))
    ours = train(copy.deepcopy(model), with_torchops, batches)
    torch.testing.assert_close(ours, train(model, by_hand, batches))
    assert ours[-1] < ours[0] / 2
    print(f"loss {ours[0]:.3f} -> {ours[-1]:.3f}, the same at every step as with brackets")
