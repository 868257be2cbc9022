"""Each token's log-probability under the LM and the guides that steer it, before any setting of the sampler."""

import codecs
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.convert_slow_tokenizer import bytes_to_unicode

from steerlet.generation.chain import chained
from steerlet.generation.contract import unguided
from steerlet.generation.generator import Generator
from steerlet.generation.prompts import Prompt
from steerlet.lm.decoding import end_turn
from steerlet.lm.frozen import FrozenLM
from steerlet.replies.replay import replayed
from steerlet.tokenization.tokens import Ids, Tokens

_TOKENS_AT_ONCE = 256
_IMPOSSIBLE = -9999.0  # As OpenAI has it. JSON has no infinity.
# A byte-level tokenizer names each byte by a printable character.
_BYTE_OF = {character: byte for byte, character in bytes_to_unicode().items()}


class Scored(NamedTuple):
    """A token, and the likeliest ones in its place. The first of a prompt has no log-probability."""

    utf8: bytes
    log_prob: float | None
    likeliest: list[tuple[bytes, float]]


def _plain(lm: FrozenLM, context: Ids, ids: Ids) -> Iterator[Tensor]:
    cache, logits, _ = lm.forward.prefill([context], lm.device)
    yield logits.float().log_softmax(-1)
    for piece in torch.tensor([ids[:-1]], device=lm.device).split(_TOKENS_AT_ONCE, 1) if ids[1:] else ():
        yield lm.forward(cache, piece, logits=piece.shape[1])[0][0].float().log_softmax(-1)
        end_turn()


def spelling(tokens: Tokens, token: int, before: Ids) -> bytes:
    """The bytes that a token adds to a text. They may be only part of a character, which decoding would lose."""
    if token in tokens.bytes:
        return bytes([tokens.bytes[token]])
    alone = tokens.tokenizer.decode([token])
    name = tokens.tokenizer.convert_ids_to_tokens(token)
    if "\ufffd" in alone and _BYTE_OF.keys() >= set(name):
        return bytes(_BYTE_OF[character] for character in name)
    return (tokens.decode([token], before[-1:]) or alone).encode()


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


def _text(utf8: bytes) -> str:
    """A token's name in a reply. Bytes that are no text are spelled out as OpenAI does, so no two look alike."""
    try:
        return utf8.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in utf8)


def _offsets(tokens: list[Scored]) -> list[int]:
    """The character in which each token starts."""
    decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
    offsets = []
    characters = 0
    for token in tokens:
        offsets.append(characters)
        characters += len(decoder.decode(token.utf8))
    return offsets


def _top_log_probs(token: Scored) -> dict[str, float] | None:
    if token.log_prob is None:
        return None
    # Where two tokens are spelled alike, the likelier comes last, and so is given.
    pairs = [(token.utf8, token.log_prob), *reversed(token.likeliest)]
    return {_text(utf8): log_prob for utf8, log_prob in pairs}


def of_completion(tokens: list[Scored]) -> dict[str, Any]:
    return {
        "tokens": [_text(token.utf8) for token in tokens],
        "token_logprobs": [token.log_prob for token in tokens],
        "top_logprobs": [_top_log_probs(token) for token in tokens],
        "text_offset": _offsets(tokens),
    }


def _chat_entry(utf8: bytes, log_prob: float | None) -> dict[str, Any]:
    return {"token": _text(utf8), "logprob": log_prob, "bytes": list(utf8)}


def of_chat(tokens: list[Scored]) -> dict[str, Any]:
    content = []
    for token in tokens:
        likeliest = [_chat_entry(utf8, log_prob) for utf8, log_prob in token.likeliest]
        content.append({**_chat_entry(token.utf8, token.log_prob), "top_logprobs": likeliest})
    return {"content": content, "refusal": None}
