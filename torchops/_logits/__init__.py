"""Log-probabilities of labels, from logits or from hidden states, without a whole softmax."""
