"""How much steering raised each token of a sample. A sample depends on no other, so its steps can be replayed."""

import torch

from steerlet.data.messages import Chat
from steerlet.generation.generator import Generator, Sample
from steerlet.replies.replay import replayed


def shaded(generator: Generator, given: str | Chat, sample: Sample) -> list[tuple[str, float]]:
    """A prompt's sample in pieces, each with log q − log p₀ of its last token. Unsteered text is one piece."""
    if not generator.only_steers or not sample.token_ids:
        return [(sample.text, 0.0)]
    lm, ids, (prompt,) = generator.lm, sample.token_ids, generator.prompts([given])
    context, tokens = [prompt.context(lm.tokens)], torch.tensor(ids, device=lm.device)
    plain, pieces, shown = lm.teacher_force(context, tokens[None, None]).log_probs[0, 0], [], ""
    with lm.running():
        for place, (_, log_q) in enumerate(replayed(lm, generator.resampler.start, [prompt], [[ids]])):
            text = lm.tokens.decode(ids[: place + 1], prompt.ids)
            if sample.text.startswith(text):  # A token may end inside a character.
                pieces.append((text[len(shown) :], float(log_q[0, ids[place]] - plain[place])))
                shown = text
    return pieces
