"""A masked autoencoder's token dropping and restoring."""

import torch

import torchops

BATCH, TOKENS, KEPT, WIDTH = 16, 196, 49, 64


def with_torchops(patches, order, encode, mask_token):
    kept = order[:, :KEPT]
    encoded = encode(torchops.batch_gathering(patches, kept))
    return torchops.batch_scattering(mask_token.expand_as(patches), kept, encoded)


def by_hand(patches, order, encode, mask_token):
    encoded = encode(patches.gather(1, order[:, :KEPT, None].expand(-1, -1, WIDTH)))
    shuffled = torch.cat([encoded, mask_token.expand(BATCH, TOKENS - KEPT, WIDTH)], 1)
    return shuffled.gather(1, order.argsort(1)[..., None].expand(-1, -1, WIDTH))


if __name__ == "__main__":
    torch.manual_seed(0)
    patches, order = torch.randn(BATCH, TOKENS, WIDTH), torch.rand(BATCH, TOKENS).argsort(1)
    encode = torch.nn.TransformerEncoderLayer(WIDTH, 4, 128, dropout=0, batch_first=True)
    mask_token = torch.randn(WIDTH, requires_grad=True)

    outcomes = []
    for drop_and_restore in (with_torchops, by_hand):
        restored = drop_and_restore(patches, order, encode, mask_token)
        loss = (restored - patches).square().mean()
        outcomes.append((restored, torch.autograd.grad(loss, [mask_token, *encode.parameters()])))
    torch.testing.assert_close(*outcomes)
    print(f"kept {KEPT} of {TOKENS} tokens; results and gradients match the unshuffling by hand")
