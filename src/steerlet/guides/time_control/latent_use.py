"""Does a decoder use its latents? Its held-out loss when they are true, and when each document's are shuffled."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from steerlet.data.outline import Outline
from steerlet.errors import UserError
from steerlet.evaluation.intervals import with_intervals
from steerlet.evaluation.report import Table
from steerlet.guides.time_control.conditioning import Cursor, Plans
from steerlet.guides.time_control.decoder import Decoder
from steerlet.keys import permutation
from steerlet.lm.forward import shifted


@torch.no_grad()
def _nats(decoder: Decoder, tokens: Tensor, latents: Tensor) -> float:
    inputs, model, conditioning = tokens[None, :-1], decoder.lm.model, decoder.conditioning
    places = conditioning.locate(inputs, Cursor(*inputs.new_zeros(2, 1)))
    added = conditioning(inputs, places, Plans.of([latents], [len(latents)], tokens.device))
    logits = model(inputs_embeds=shifted(model.get_input_embeddings()(inputs), added), use_cache=False).logits
    return float(cross_entropy(logits[0].float(), tokens[1:], reduction="sum"))


def _counts(decoder: Decoder, outline: Outline, order: Any) -> list[float]:
    assert decoder.encoder
    ids = [token for sentence in decoder.marks.spelled(outline) for token in sentence][: decoder.spec.max_tokens]
    tokens = torch.tensor(decoder.marks.start + ids, device=decoder.lm.device)
    latents = decoder.encoder.encode(outline.sentences)
    return [len(tokens) - 1, _nats(decoder, tokens, latents), _nats(decoder, tokens, latents[order])]


def _losses(sums: Any) -> dict[str, Any]:
    return {"true": sums[1] / sums[0], "shuffled": sums[2] / sums[0], "gain": (sums[2] - sums[1]) / sums[0]}


def latent_use(decoders: dict[str, Decoder], documents: list[Outline], seed: int) -> Table:
    orders = [permutation((seed, "latents", number), len(outline)) for number, outline in enumerate(documents)]
    rows = []
    for name, decoder in decoders.items():
        if decoder.encoder:
            counts = (_counts(decoder, *pair) for pair in zip(documents, orders, strict=True))
            rows.append({"decoder": name, "documents": len(documents), **with_intervals(enumerate(counts), _losses)})
    if not rows:
        raise UserError("the experiment 'latents' needs a decoder with bridge conditioning.")
    return Table(
        "Use of the latent",
        rows,
        {"decoder": "", "documents": ",", "true": ".3f", "shuffled": ".3f", "gain": ".3f"},
        "Nats a token, over as much of each document as the context holds. Latents are shuffled within a document.",
    )
