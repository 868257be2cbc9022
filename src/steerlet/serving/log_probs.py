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


class TokenLogProbs(NamedTuple):
    """A token, and the likeliest ones in its place. The first of a prompt has no log-probability."""

    utf8: bytes
    log_prob: float | None
    likeliest: list[tuple[bytes, float]]


def _plain_log_probs(lm: FrozenLM, context: Ids, ids: Ids) -> Iterator[Tensor]:
    """The LM's own [tokens, vocabulary] before each of `ids`, in pieces, between which other requests get a turn."""
    cache, logits, _ = lm.forward.prefill([context], lm.device)
    yield logits.float().log_softmax(-1)
    read = ids[:-1]  # Nothing follows the last.
    for start in range(0, len(read), _TOKENS_AT_ONCE):
        piece = torch.tensor([read[start : start + _TOKENS_AT_ONCE]], device=lm.device)
        yield lm.forward(cache, piece, logits=piece.shape[1]).logits[0].float().log_softmax(-1)
        end_turn()


def _log_probs(generator: Generator, lm: FrozenLM, prompt: Prompt, ids: Ids) -> Iterator[Tensor]:
    """[vocabulary] before each of `ids`. Under guides they are read one at a time, as they would be written."""
    start = chained(generator.guides)
    if ids and start is unguided:
        pieces = _plain_log_probs(lm, prompt.context(lm.tokens), ids)
    else:
        pieces = (log_probs for _, log_probs in replayed(lm, start, [prompt], [[ids]]))
    for piece in pieces:
        yield from piece.clamp(min=_IMPOSSIBLE)


def spelling(tokens: Tokens, token: int, before: Ids) -> bytes:
    """The bytes that a token adds to a text. They may be only part of a character, which decoding would lose."""
    if token in tokens.bytes:
        return bytes([tokens.bytes[token]])
    alone = tokens.tokenizer.decode([token])
    name = tokens.tokenizer.convert_ids_to_tokens(token)
    if "\ufffd" in alone and _BYTE_OF.keys() >= set(name):
        return bytes(_BYTE_OF[character] for character in name)
    in_context = tokens.decode([token], before[-1:])
    if not in_context:  # A special token
        return alone.encode()
    return in_context.encode()


def scored(generator: Generator, prompt: Prompt, ids: Ids, alternatives: int) -> list[TokenLogProbs]:
    """Each of `ids`, which follow the prompt, with its log-probability and so many of the likeliest tokens."""
    lm = generator.lm.for_chat if prompt.is_chat else generator.lm
    before = prompt.context(lm.tokens)
    entries = []
    with lm.running():
        for place, log_probs in enumerate(_log_probs(generator, lm, prompt, ids)):
            top = log_probs.topk(min(alternatives, len(log_probs)))
            likeliest = []
            for other, log_prob in zip(top.indices.tolist(), top.values.tolist(), strict=True):
                likeliest.append((spelling(lm.tokens, other, before), log_prob))
            token = ids[place]
            entries.append(TokenLogProbs(spelling(lm.tokens, token, before), float(log_probs[token]), likeliest))
            before = [token]
    return entries


def _text(utf8: bytes) -> str:
    """A token's name in a reply. Bytes that are no text are spelled out as OpenAI does, so no two look alike."""
    try:
        return utf8.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in utf8)


def _offsets(tokens: list[TokenLogProbs]) -> list[int]:
    """The character in which each token starts."""
    decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
    offsets = []
    characters = 0
    for token in tokens:
        offsets.append(characters)
        characters += len(decoder.decode(token.utf8))
    return offsets


def _top_log_probs(token: TokenLogProbs) -> dict[str, float] | None:
    if token.log_prob is None:
        return None
    # Where two tokens are spelled alike, the likelier comes last, and so is given.
    pairs = [(token.utf8, token.log_prob), *reversed(token.likeliest)]
    return {_text(utf8): log_prob for utf8, log_prob in pairs}


def of_completion(tokens: list[TokenLogProbs]) -> dict[str, Any]:
    """The `logprobs` of a completion's choice."""
    return {
        "tokens": [_text(token.utf8) for token in tokens],
        "token_logprobs": [token.log_prob for token in tokens],
        "top_logprobs": [_top_log_probs(token) for token in tokens],
        "text_offset": _offsets(tokens),
    }


def _chat_entry(utf8: bytes, log_prob: float | None) -> dict[str, Any]:
    return {"token": _text(utf8), "logprob": log_prob, "bytes": list(utf8)}


def of_chat(tokens: list[TokenLogProbs]) -> dict[str, Any]:
    """The `logprobs` of a chat's choice."""
    content = []
    for token in tokens:
        entry = _chat_entry(token.utf8, token.log_prob)
        entry["top_logprobs"] = [_chat_entry(utf8, log_prob) for utf8, log_prob in token.likeliest]
        content.append(entry)
    return {"content": content, "refusal": None}
