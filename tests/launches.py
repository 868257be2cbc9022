"""Count what one decoding step asks of a GPU, on the simulated device. The LMs have real depths, and tiny widths."""

import replayed
import simulated
import tiny
import torch

import steerlet


def per_step(generate, short=4, long=8):
    """From the difference between two lengths, so the prefill and the capture are left out."""
    counts = []
    for tokens in (short, short, long):  # The first call builds what later ones find.
        with replayed.Counting() as counting:
            generate(tokens)
        counts.append(counting.seen)
    return {
        kind: (counts[2][kind] - counts[1][kind]) / (long - short) for kind in ("launches", "read-backs", "uploads")
    }


def main():
    simulated.install()
    tokenizer = tiny.word_tokenizer([tiny.END, *map(str, range(999))])
    for name, family, layers in (("Llama-3.2-1B", "llama", 16), ("Qwen3-8B", "qwen3", 36)):
        changes = {"num_hidden_layers": layers, "num_key_value_heads": 2, "eos_token_id": None}
        model = tiny.causal_model(family, 1000, **changes).to("sim", torch.bfloat16)
        lm, ids = steerlet.load_lm(model, tokenizer=tokenizer), torch.tensor([[1, 2, 3]], device="sim")
        for samples in (1, 64):
            options = {"do_sample": True, "num_return_sequences": samples, "attention_mask": torch.ones_like(ids)}
            ours = per_step(lambda n: steerlet.generate("0 1 2", lm=lm, samples=samples, max_new_tokens=n), 4, 20)  # noqa: B023
            stock = per_step(lambda n: model.generate(ids, max_new_tokens=n, **options))  # noqa: B023
            print(f"{name}, {samples} at once: steerlet {ours}, transformers.generate {stock}")


if __name__ == "__main__":
    main()
