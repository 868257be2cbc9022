"""Does a decoder use its latents? Its held-out loss when they are true, and when each document's are shuffled."""

from itertools import chain
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from steerlet.data.outline import Outline
from steerlet.errors import UserError
from steerlet.evaluation.intervals import with_intervals
from steerlet.evaluation.report import Table
from steerlet.guides.time_control.conditioning import DocumentPlace, Plans
from steerlet.guides.time_control.decoder import Decoder
from steerlet.keys import permutation
from steerlet.lm.forward import shifted


@torch.no_grad()
def _nats(decoder: Decoder, tokens: Tensor, latents: Tensor) -> float:
    """The decoder's loss on one document's tokens, summed, when it is given these latents."""
    inputs = tokens[None, :-1]
    places = decoder.conditioning.locate(inputs, DocumentPlace.at_start(inputs))
    added = decoder.conditioning(inputs, places, Plans.of([latents], [len(latents)], tokens.device))
    model = decoder.lm.model
    embedded = shifted(model.get_input_embeddings()(inputs), added)
    logits = model(inputs_embeds=embedded, use_cache=False).logits
    return float(cross_entropy(logits[0].float(), tokens[1:], reduction="sum"))


def _counts(decoder: Decoder, outline: Outline, order: Any) -> list[float]:
    """A document's predicted tokens, its nats under its own latents, and its nats with those put in `order`."""
    assert decoder.encoder
    ids = list(chain.from_iterable(decoder.marks.spelled(outline)))
    tokens = torch.tensor(decoder.marks.start + ids[: decoder.spec.max_tokens], device=decoder.lm.device)
    latents = decoder.encoder.encode(outline.sentences)
    return [len(tokens) - 1, _nats(decoder, tokens, latents), _nats(decoder, tokens, latents[order])]


def _losses(totals: Any) -> dict[str, Any]:
    tokens, true, shuffled = totals
    return {"true": true / tokens, "shuffled": shuffled / tokens, "gain": (shuffled - true) / tokens}


def latent_use(decoders: dict[str, Decoder], documents: list[Outline], seed: int) -> Table:
    """The table of each bridge decoder's loss under true and shuffled latents."""
    orders = [permutation((seed, "latents", number), len(outline)) for number, outline in enumerate(documents)]
    rows = []
    for name, decoder in decoders.items():
        if decoder.encoder:
            counts = [_counts(decoder, outline, order) for outline, order in zip(documents, orders, strict=True)]
            rows.append({"decoder": name, "documents": len(documents), **with_intervals(enumerate(counts), _losses)})
    if not rows:
        raise UserError("the experiment 'latents' needs a decoder with bridge conditioning.")
    return Table(
        "Use of the latent",
        rows,
        {"decoder": "", "documents": ",", "true": ".3f", "shuffled": ".3f", "gain": ".3f"},
        "Nats a token, over as much of each document as the context holds. Latents are shuffled within a document.",
    )
