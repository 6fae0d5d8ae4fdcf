"""Sentence, word and span embeddings from MiniLM, each beside a loop. Needs the models extra."""

import torch
from torch.testing import assert_close
from transformers import AutoModel, AutoTokenizer

import torchops
from torchops import Segments

NAME = "sentence-transformers/all-MiniLM-L6-v2"
SENTENCES = [
    "Yes.",
    "Unbelievably, the kettle was still whistling.",
    "A heron stood in the shallows and waited for the tide to turn.",
]


def sentences(model, tokens, hidden):
    """The encoder runs once on all tokens end to end, with no padding."""
    mask = tokens["attention_mask"]
    ids, segments = torchops.pack_padded(tokens["input_ids"], mask)
    same_sentence = segments.ids[:, None] == segments.ids
    packed = model(
        input_ids=ids[None],
        position_ids=segments.positions[None],
        token_type_ids=torch.zeros_like(ids)[None],
        attention_mask=same_sentence[None, None].float().log(),
    ).last_hidden_state[0]
    ours = torchops.global_avg_pool(packed, segments=segments)
    assert_close(ours, (hidden * mask[..., None]).sum(1) / mask.sum(1, True), rtol=0, atol=1e-5)
    print(
        f"sentences {tuple(ours.shape)} from {len(ids)} tokens, where padding makes {mask.numel()}"
    )


def words(tokens, hidden):
    """The word ids hold None for special tokens and padding."""
    word_ids = [tokens.word_ids(row) for row in range(len(hidden))]
    ours = torchops.global_avg_pool(hidden, segments=word_ids)
    for row, ids in enumerate(word_ids):
        for word in set(ids) - {None}:
            pieces = [t for t, each in enumerate(ids) if each == word]
            assert_close(ours[row, word], hidden[row, pieces].mean(0))
    print(f"words     {tuple(ours.shape)}")


def spans(tokens, hidden):
    """Every run of three tokens, cut at the end of its sentence."""
    lengths = tokens["attention_mask"].sum(1, True)
    starts = torch.arange(hidden.shape[1]).minimum(lengths)
    ends = (starts + 3).minimum(lengths)
    ours = torchops.global_max_pool(
        hidden, segments=Segments.from_spans(starts, ends, hidden.shape[1])
    )
    for row, length in enumerate(lengths):
        for start in range(length):
            assert_close(ours[row, start], hidden[row, start : ends[row, start]].amax(0))
    print(f"spans     {tuple(ours.shape)}")


@torch.no_grad()
def main():
    model = AutoModel.from_pretrained(NAME).eval()
    tokens = AutoTokenizer.from_pretrained(NAME)(SENTENCES, padding=True, return_tensors="pt")
    hidden = model(**tokens).last_hidden_state
    sentences(model, tokens, hidden)
    words(tokens, hidden)
    spans(tokens, hidden)


if __name__ == "__main__":
    main()
