"""Each token's log-probability under the LM and the guides that steer it, before any setting of the sampler."""

from collections.abc import Iterator
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

from steerlet.generation.chain import chained
from steerlet.generation.contract import unguided
from steerlet.generation.generator import Generator
from steerlet.generation.prompts import Prompt
from steerlet.generation.replay import replayed
from steerlet.lm.decoding import end_turn
from steerlet.lm.frozen import FrozenLM
from steerlet.tokenization.tokens import Ids, Tokens

_TOKENS_AT_ONCE = 256
_IMPOSSIBLE = -9999.0  # As OpenAI has it. JSON has no infinity.


class Scored(NamedTuple):
    """A token, and the likeliest ones in its place. The first of a prompt has no log-probability."""

    text: str
    log_prob: float | None
    likeliest: list[tuple[str, float]]


def _plain(lm: FrozenLM, context: Ids, ids: Ids) -> Iterator[Tensor]:
    cache, logits, _ = lm.forward.prefill([context], lm.device)
    yield logits.float().log_softmax(-1)
    for piece in torch.tensor([ids[:-1]], device=lm.device).split(_TOKENS_AT_ONCE, 1) if ids[1:] else ():
        yield lm.forward(cache, piece, logits=piece.shape[1])[0][0].float().log_softmax(-1)
        end_turn()


def spelling(tokens: Tokens, token: int, before: Ids) -> str:
    return tokens.decode([token], before[-1:]) or tokens.tokenizer.decode([token])


def scored(generator: Generator, prompt: Prompt, ids: Ids, alternatives: int) -> list[Scored]:
    """`ids` follow the prompt. Under guides they are read one at a time, as they would be written."""
    lm = generator.lm.for_chat if prompt.is_chat else generator.lm
    start, context, found = chained(generator.guides), prompt.context(lm.tokens), list[Scored]()
    guided = (rows for _, rows in replayed(lm, start, [prompt], [[ids]]))
    with lm.running():
        for rows in _plain(lm, context, ids) if ids and start is unguided else guided:
            for row in rows.clamp(min=_IMPOSSIBLE):
                token, before = ids[len(found)], ids[len(found) - 1 : len(found)] or context
                values, others = (part.tolist() for part in row.topk(min(alternatives, len(row))))
                likeliest = [(spelling(lm.tokens, x, before), value) for x, value in zip(others, values, strict=True)]
                found.append(Scored(spelling(lm.tokens, token, before), float(row[token]), likeliest))
    return found


def of_completion(tokens: list[Scored]) -> dict[str, Any]:
    return {
        "tokens": [one.text for one in tokens],
        "token_logprobs": [one.log_prob for one in tokens],
        # Where two tokens are spelled alike, the likelier is given.
        "top_logprobs": [
            None if x.log_prob is None else dict([(x.text, x.log_prob), *reversed(x.likeliest)]) for x in tokens
        ],
        "text_offset": list(accumulate((len(one.text) for one in tokens), initial=0))[:-1],
    }


def of_chat(tokens: list[Scored]) -> dict[str, Any]:
    def entry(text: str, log_prob: float | None) -> dict[str, Any]:
        return {"token": text, "logprob": log_prob, "bytes": None if "\ufffd" in text else list(text.encode())}

    content = [{**entry(x.text, x.log_prob), "top_logprobs": [entry(*one) for one in x.likeliest]} for x in tokens]
    return {"content": content, "refusal": None}
