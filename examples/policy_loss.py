"""A preference loss over packed bfloat16 log-probabilities, whose prompts have labels of -100."""

import torch
from torch.nn.functional import logsigmoid

import torchops
from torchops import Segments

VOCABULARY, IGNORED = 500, -100


def preference(scores):
    """Chosen and rejected answers alternate."""
    return -logsigmoid(0.1 * (scores[0::2] - scores[1::2])).mean()


def with_torchops(log_probs, labels, cu_seqlens):
    picked = torchops.batch_gathering(log_probs, labels, ignore_index=IGNORED)
    segments = Segments.from_offsets(cu_seqlens, len(labels))
    return torchops.global_sum_pool(picked, segments=segments, dtype=torch.float32)


def by_hand(log_probs, labels, cu_seqlens, dtype):
    picked = log_probs.gather(1, labels.clamp_min(0)[:, None])[:, 0] * (labels != IGNORED)
    return torch.stack([each.sum(dtype=dtype) for each in picked.split(cu_seqlens.diff().tolist())])


def main():
    torch.manual_seed(0)
    lengths = torch.randint(300, 310, (8,))
    segments = Segments.from_lengths(lengths)
    labels = torch.randint(VOCABULARY, (segments.size,)).where(segments.positions >= 40, IGNORED)
    log_probs = torch.randn(segments.size, VOCABULARY).log_softmax(1).bfloat16().requires_grad_()
    arguments = log_probs, labels, segments.offsets.int()

    ours, exact = with_torchops(*arguments), by_hand(*arguments, torch.float64)
    torch.testing.assert_close(ours, exact.float())
    torch.testing.assert_close(
        *[torch.autograd.grad(preference(s), log_probs) for s in (ours, exact)]
    )
    rounded = by_hand(*arguments, torch.bfloat16)
    for name, scores in (("float64", exact), ("torchops", ours), ("bfloat16 sums", rounded)):
        print(f"{name:14} loss {preference(scores).item():.4f}")


if __name__ == "__main__":
    main()
