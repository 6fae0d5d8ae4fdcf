"""A fine-tuning loss with label smoothing and z-loss, and token accuracy, without the logits."""

import torch
import torch.nn.functional as F

import torchops

VOCABULARY, WIDTH, IGNORED = 500, 32, -100
SMOOTHING, Z_LOSS_WEIGHT = 0.1, 1e-3


def loss_and_accuracy(hidden, head, labels):
    """Work from the hidden states, so that only a block of logits exists at a time."""
    log_probs, logsumexp, argmax = torchops.linear_gathering_log_softmax(
        hidden,
        head.weight,
        labels,
        bias=head.bias,
        ignore_index=IGNORED,
        return_logsumexp=True,
        return_argmax=True,
    )
    # Smoothing needs the mean log-probability of all classes, which is the mean logit minus the
    # log-sum-exp. The head is linear, so its mean row gives the mean logit. With a softcap it would
    # not, and with a temperature the mean logit must be divided by it.
    mean_log_prob = hidden @ head.weight.mean(0) + head.bias.mean() - logsumexp
    cross_entropy = -(1 - SMOOTHING) * log_probs - SMOOTHING * mean_log_prob
    token_losses = cross_entropy + Z_LOSS_WEIGHT * logsumexp.square()

    scored = labels != IGNORED
    loss = torchops.global_avg_pool(token_losses, scored, dim=(0, 1))
    return loss, torchops.global_avg_pool((argmax == labels).float(), scored, dim=(0, 1))


def loss_and_accuracy_from_whole_logits(hidden, head, labels):
    logits, labels = head(hidden).flatten(0, 1), labels.flatten()
    scored = labels != IGNORED
    loss = F.cross_entropy(logits, labels, ignore_index=IGNORED, label_smoothing=SMOOTHING)
    z_loss = logits[scored].logsumexp(1).square().mean()
    return loss + Z_LOSS_WEIGHT * z_loss, (logits.argmax(1) == labels)[scored].float().mean()


def main():
    torch.manual_seed(0)
    embedding, head = torch.nn.Embedding(VOCABULARY, WIDTH), torch.nn.Linear(WIDTH, VOCABULARY)
    parameters = [*embedding.parameters(), *head.parameters()]
    optimizer = torch.optim.Adam(parameters, lr=0.02)

    # Each text counts upwards. Only the answer is scored, and not the prompt or the padding.
    tokens = (torch.randint(VOCABULARY, (8, 1)) + torch.arange(80)) % VOCABULARY
    in_prompt = torchops.sequence_mask(torch.randint(5, 20, (8,)), 80)
    in_text = torchops.sequence_mask(torch.randint(40, 81, (8,)), 80)
    answers = tokens.where(in_text & ~in_prompt, IGNORED)
    labels = torchops.masked_shift(answers, by=-1, fill_value=IGNORED)

    for step in range(21):
        loss, accuracy = loss_and_accuracy(embedding(tokens), head, labels)
        expected = loss_and_accuracy_from_whole_logits(embedding(tokens), head, labels)
        torch.testing.assert_close((loss, accuracy), expected)

        optimizer.zero_grad()
        loss.backward()
        gradients = [parameter.grad for parameter in parameters]
        torch.testing.assert_close(gradients, list(torch.autograd.grad(expected[0], parameters)))
        optimizer.step()
        if step % 5 == 0:
            print(f"step {step:2}: loss {loss.item():.3f}, token accuracy {accuracy.item():.0%}")
    assert accuracy > 0.9


if __name__ == "__main__":
    main()
