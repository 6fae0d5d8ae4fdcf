"""A bidirectional speech encoder, whose outputs and statistics do not depend on its padding."""

import copy

import torch

import torchops

BANDS, WIDTH = 40, 32


class Encoder(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.before = torchops.nn.MaskedBatchNorm(BANDS)  # its zeros are the convolution's padding
        self.convolution = torch.nn.Conv1d(BANDS, WIDTH, 5, padding=2)
        self.after = torchops.nn.MaskedBatchNorm(WIDTH)
        self.onward, self.backward = (
            torch.nn.GRU(WIDTH, WIDTH, batch_first=True) for _ in range(2)
        )

    def features(self, audio, lengths):
        x = self.convolution(self.before(audio, lengths=lengths))
        return self.after(x, lengths=lengths).relu().mT

    def forward(self, audio, lengths):
        x = self.features(audio, lengths)
        reverse = self.backward(torchops.masked_flip(x, lengths=lengths))[0]
        states = torch.cat([self.onward(x)[0], torchops.masked_flip(reverse, lengths=lengths)], 2)
        return torchops.global_avg_pool(states, lengths=lengths)


def one_clip_at_a_time(model, audio, lengths):
    rows = [x[None, :n] for x, n in zip(model.features(audio, lengths), lengths, strict=True)]
    states = [torch.cat([model.onward(x)[0], model.backward(x.flip(1))[0]], 2) for x in rows]
    return torch.cat([each.mean(1) for each in states])


def main():
    torch.manual_seed(0)
    clips = [3 + 2 * torch.randn(BANDS, length) for length in (90, 17, 55, 120)]
    lengths, first, found = [clip.shape[1] for clip in clips], Encoder(), []
    for size in (120, 400):
        model, plain = copy.deepcopy(first), torch.nn.BatchNorm1d(BANDS, momentum=1)
        audio, _ = torchops.stack_padded(clips, dim=1, size=size, fill_value=torch.nan)
        found.append((model(audio, lengths), model.state_dict()))
        plain(audio.nan_to_num(0))
        ours = model.before.running_mean.mean() / model.before.momentum
        print(f"Padded to {size}: mean {ours:.3f}, and {plain.running_mean.mean():.3f} unmasked")
    torch.testing.assert_close(*found)
    torch.testing.assert_close(found[0][0], one_clip_at_a_time(first, audio, lengths))


if __name__ == "__main__":
    main()
