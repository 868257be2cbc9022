"""How much steering raised each token of a sample. A sample depends on no other, so its steps can be replayed."""

import torch

from steerlet.generation.contract import Batch
from steerlet.generation.generator import Generator, Sample


def shaded(generator: Generator, sample: Sample) -> list[tuple[str, float]]:
    """The sample's text in pieces, each with log q − log p₀ of its last token. Unsteered text is one piece."""
    if not generator.only_steers or not sample.token_ids:
        return [(sample.text, 0.0)]
    lm, ids, (prompt,) = generator.lm, sample.token_ids, generator.prompts(sample.prompt)
    context, tokens = [prompt.context(lm.tokens)], torch.tensor(ids, device=lm.device)
    plain, pieces, shown = lm.teacher_force(context, tokens[None, None]).log_probs[0, 0], [], ""
    with lm.running():
        state = generator.resampler.start(Batch(lm, context, [[()]], len(ids), [prompt]))
        for place, token in enumerate(tokens):
            shift = float(state.logits().log_softmax(-1)[0, token] - plain[place])
            text = lm.tokens.decode(ids[: place + 1], prompt.ids)
            if sample.text.startswith(text):  # A token may end inside a character.
                pieces.append((text[len(shown) :], shift))
                shown = text
            if place + 1 < len(ids):
                state.step(token[None])
    return pieces
