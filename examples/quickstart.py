"""Train a small model on variable-length batches through all three families of ops.

The task: each sequence holds a noisy bump in one of four channels; say which.
"""

import statistics
import timeit

import torch

import torchops

CLASSES, WIDTH = 4, 32


def make_batch(rows):
    labels = torch.randint(CLASSES, (rows,))
    if rows == 0:  # as the last shard of a dataset may be
        return torch.empty(0, 0, CLASSES), torch.empty(0, 0, dtype=torch.bool), labels
    sequences = [0.5 * torch.randn(length, CLASSES) for length in torch.randint(5, 40, (rows,))]
    for sequence, label in zip(sequences, labels, strict=True):
        start = torch.randint(len(sequence) - 2, ())
        sequence[start : start + 3, label] += 2
    return *torchops.stack_padded(sequences), labels


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.encode = torch.nn.Sequential(torch.nn.Linear(CLASSES, WIDTH), torch.nn.ReLU())
        self.classify = torch.nn.Linear(4 * WIDTH, CLASSES)

    def forward(self, x, mask):
        hidden = self.encode(x)
        # The padding is zeros, so it is never the loudest step.
        loudest = x.norm(dim=2).argsort(1, descending=True)[:, :1].reshape(len(x))
        around = torchops.batch_slice(hidden, loudest - 1, 3, out_of_range="fill")
        inside = torchops.batch_slice(mask, loudest - 1, 3, out_of_range="fill")
        features = [
            torchops.batch_gathering(hidden, loudest),
            torchops.global_avg_pool(around, inside),
            torchops.global_avg_pool(hidden, mask),
            torchops.global_max_pool(hidden, mask),
        ]
        return self.classify(torch.cat(features, 1))


def train():
    model = Model()
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    losses = []
    for step in range(121):
        x, mask, labels = make_batch(0 if step == 50 else 32)
        total = torch.nn.functional.cross_entropy(model(x, mask), labels, reduction="sum")
        loss = total / max(len(labels), 1)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
        if step % 20 == 0 or not len(labels):
            print(f"step {step:3}  batch {tuple(x.shape)!s:12}  loss {loss.item():.3f}")
    assert losses[-1] < losses[0] / 2


def compare(name, ours, idiom):
    torch.testing.assert_close(ours(), idiom(), rtol=1e-4, atol=1e-4)
    fast, slow = (statistics.median(timeit.repeat(f, number=1, repeat=7)) for f in (ours, idiom))
    print(
        f"{name:24} torchops {fast * 1e3:6.2f} ms   idiom {slow * 1e3:6.2f} ms"
        f"   {slow / fast:4.1f}x"
    )


def race():
    print(f"\nIn float32, with {torch.get_num_threads()} threads:")
    logits, labels = torch.randn(512, 50_257), torch.randint(50_257, (512,))
    compare(
        "label log-probabilities",
        lambda: torchops.gathering_log_softmax(logits, labels),
        lambda: logits.log_softmax(1).gather(1, labels[:, None])[:, 0],
    )
    nodes, (sources, targets) = torch.randn(20_000, 64), torch.randint(20_000, (2, 400_000))
    incoming, wide = torchops.Segments.from_ids(targets, 20_000), targets[:, None].expand(-1, 64)
    compare(
        "message passing",
        lambda: torchops.global_sum_pool(nodes, indices=sources, segments=incoming),
        lambda: torch.zeros_like(nodes).scatter_add_(0, wide, nodes.index_select(0, sources)),
    )
    rewards = torch.randn(64, 2048)
    compare(
        "discounted returns",
        lambda: torchops.masked_cumsum(rewards, discount=0.99, reverse=True),
        lambda: returns_by_loop(rewards, 0.99),
    )
    x, rows = torch.randn(64, 512, 768), torch.arange(64)[:, None]
    mask = torchops.sequence_mask(torch.randint(64, 513, (64,)), 512)
    m, picks = mask[..., None], torch.randint(512, (64, 48))
    compare(
        "masked average",
        lambda: torchops.global_avg_pool(x, mask),
        lambda: (x * m).sum(1) / m.sum(1),
    )
    compare(
        "masked max",
        lambda: torchops.global_max_pool(x, mask),
        lambda: x.masked_fill(~m, -torch.inf).amax(1),
    )
    compare("gather", lambda: torchops.batch_gathering(x, picks), lambda: x[rows, picks])
    print(
        "The manual's ratios are lower: it spares the idioms the page faults of their temporaries."
    )


def returns_by_loop(rewards, discount):
    steps = [torch.zeros(len(rewards))]
    for reward in rewards.unbind(1)[::-1]:
        steps.append(torch.add(reward, steps[-1], alpha=discount))
    return torch.stack(steps[:0:-1], 1)


if __name__ == "__main__":
    torch.manual_seed(0)
    train()
    race()
