"""Last-token embeddings from a decoder, wherever the padding is. Needs the models extra."""

import torch
from transformers import AutoModel, AutoTokenizer

import torchops

NAME = "distilbert/distilgpt2"
TEXTS = ["Hello", "The last token has seen the whole text", "Padding can be on either side"]


@torch.no_grad()
def main():
    tokenizer, model = AutoTokenizer.from_pretrained(NAME), AutoModel.from_pretrained(NAME).eval()
    texts = [torch.tensor(ids) for ids in tokenizer(TEXTS)["input_ids"]]
    unpadded = torch.stack([model(ids[None]).last_hidden_state[0, -1] for ids in texts])

    for side in ("right", "left"):
        ids, mask = torchops.stack_padded(texts, side=side, fill_value=tokenizer.eos_token_id)
        positions = (mask.cumsum(1) - 1).clamp_min(0)  # GPT-2 must count from the first real token
        hidden = model(ids, attention_mask=mask, position_ids=positions).last_hidden_state

        ours = torchops.global_last_pool(hidden, mask)
        by_hand = hidden[torch.arange(len(hidden)), mask.sum(1) - 1]
        torch.testing.assert_close(ours, unpadded, rtol=1e-4, atol=1e-4)
        print(
            f"{side:5} padding, largest difference from no padding: "
            f"torchops {(ours - unpadded).abs().max():.1e}, "
            f"index count - 1 {(by_hand - unpadded).abs().max():.1e}"
        )


if __name__ == "__main__":
    main()
