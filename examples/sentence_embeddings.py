"""Pool a real encoder's output, and compare with sentence-transformers. Needs the models extra."""

import statistics
import timeit

import torch
from sentence_transformers import SentenceTransformer

import torchops

SENTENCES = [
    "Yes.",
    "The kettle is on.",
    "A heron stood in the shallows and waited for the tide to turn.",
    "The train left late, stopped twice in open fields, and still arrived before the rain. " * 4,
    "Padding is cheap to add and surprisingly easy to get wrong when the batch is pooled. " * 12,
] * 8


def milliseconds(function):
    return statistics.median(timeit.repeat(function, number=10, repeat=15)) * 100


@torch.no_grad()
def main():
    model = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", device="cpu").eval()
    tokens = model.tokenizer(SENTENCES, padding=True, truncation=True, return_tensors="pt")
    hidden, mask = model[0].auto_model(**tokens).last_hidden_state, tokens["attention_mask"]
    lengths = mask.sum(1)
    print(f"hidden states {tuple(hidden.shape)}, lengths {lengths.min()} to {lengths.max()}")

    for mode, pool in (("mean", torchops.global_avg_pool), ("max", torchops.global_max_pool)):
        layer = type(model[1])(hidden.shape[2], pooling_mode=mode)

        def theirs(layer=layer):
            return layer({"token_embeddings": hidden, "attention_mask": mask})["sentence_embedding"]

        def ours(pool=pool):
            return pool(hidden, mask)

        difference = (ours() - theirs()).abs().max()
        assert difference < 1e-5
        print(
            f"{mode:4}  largest difference {difference:.1e}  torchops {milliseconds(ours):.2f} ms"
            f"  sentence-transformers {milliseconds(theirs):.2f} ms"
        )


if __name__ == "__main__":
    main()
