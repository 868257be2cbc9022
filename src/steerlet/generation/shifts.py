"""How much steering raised each token of a sample. A sample depends on no other, so its steps can be replayed."""

import torch

from steerlet.generation.generate import Sample, Writer


def shaded(writer: Writer, sample: Sample) -> list[tuple[str, float]]:
    """The sample's text in pieces, each with log q − log p₀ of its last token. Unsteered text is one piece."""
    if not writer.steerer or writer.planner or not sample.token_ids:
        return [(sample.text, 0.0)]
    lm, ids, (prompt,) = writer.guides.lm, sample.token_ids, writer.prompts(sample.prompt)
    context, tokens = [lm.tokens.context(prompt.ids)], torch.tensor(ids, device=lm.device)
    plain, pieces, shown = lm.read(context, tokens[None, None]).log_probs[0, 0], [], ""
    with lm.running():
        branches = writer.steerer(context).branch(1, len(ids))
        for place, token in enumerate(tokens):
            shift = float(branches.logits().log_softmax(-1)[0, token] - plain[place])
            text = lm.tokens.decode(ids[: place + 1], prompt.ids)
            if sample.text.startswith(text):  # A token may end inside a character.
                pieces.append((text[len(shown) :], shift))
                shown = text
            if place + 1 < len(ids):
                branches.step(token[None])
    return pieces
