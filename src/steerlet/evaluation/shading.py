"""How much steering raised each token of a sample. A sample depends on no other, so its steps can be replayed."""

import torch

from steerlet.data.messages import Chat
from steerlet.generation.generator import Generator, Sample
from steerlet.replies.replay import replayed


def shaded(generator: Generator, request: str | Chat, sample: Sample) -> list[tuple[str, float]]:
    """A prompt's sample in pieces, each with log q − log p₀ of its last token. Unsteered text is one piece."""
    if not generator.only_steers or not sample.token_ids:
        return [(sample.text, 0.0)]
    lm = generator.lm
    ids = sample.token_ids
    (prompt,) = generator.prompts([request])
    continuation = torch.tensor([[ids]], device=lm.device)  # [1 prompt, 1 text, tokens]
    plain = lm.teacher_force([prompt.context(lm.tokens)], continuation).log_probs[0, 0]  # [tokens]
    pieces = []
    shown = ""
    with lm.running():
        for place, (_, log_q) in enumerate(replayed(lm, generator.resampler.start, [prompt], [[ids]])):
            text = lm.tokens.decode(ids[: place + 1], prompt.ids)
            if sample.text.startswith(text):  # A token may end inside a character.
                raised_by = float(log_q[0, ids[place]] - plain[place])
                pieces.append((text[len(shown) :], raised_by))
                shown = text
    return pieces
