"""The LM's replies as training reads them: token ids, each with the token that ended it."""

from collections.abc import Sequence
from typing import Any

from steerlet.generation.chain import chained
from steerlet.generation.contract import Batch, Weighted, has
from steerlet.generation.generator import with_sampling
from steerlet.generation.loop import decode
from steerlet.generation.options import Options
from steerlet.generation.parts import by_rows
from steerlet.generation.pool import Text
from steerlet.lm.frozen import FrozenLM
from steerlet.lm.replies import Reply
from steerlet.models.settings import Sampling
from steerlet.tokenization.tokens import Ids


def default_sampling(lm: FrozenLM) -> Sampling:
    """The sampler that `generate` uses where the caller names none."""
    return with_sampling(lm, [], Options()).sampling()


def through_stop_token(ids: Ids, lm: FrozenLM) -> Ids:
    """A decoded row up to its end, with the stop token that ended it, if any did."""
    text = Text.of(ids, lm)
    length = len(text.ids)
    if text.ended:
        length += 1
    return ids[:length]


def as_replies(batch: Batch, written: Sequence[Sequence[Ids]]) -> list[list[Reply]]:
    """A batch's decoded rows as replies, [contexts][copies]. Each keeps its stop token, so none is empty."""
    groups = []
    for context, copies in zip(batch.contexts, written, strict=True):
        groups.append([Reply(context, through_stop_token(ids, batch.lm)) for ids in copies])
    return groups


def write_replies(batch: Batch, guides: Sequence[Any] = (), sampling: Sampling | None = None) -> list[list[Reply]]:
    """The LM's replies under the guides, [contexts][copies]. They are decoded in as many parts as memory asks for."""
    for guide in guides:
        if has(guide, "attach"):
            guide.attach(batch.lm, Options())
    start = chained([Weighted(guide) for guide in guides])
    if sampling is None:
        sampling = default_sampling(batch.lm)
    written = by_rows(batch, lambda part: decode(part, sampling, start, for_users=True).tolist())
    return as_replies(batch, written)
