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


def as_replies(batch: Batch, written: Sequence[Sequence[Ids]]) -> list[list[Reply]]:
    """[contexts][copies], each cut after its stop token. So none is empty."""
    groups = []
    for context, copies in zip(batch.contexts, written, strict=True):
        group = []
        for ids in copies:
            text = Text.of(ids, batch.lm)
            group.append(Reply(context, ids[: len(text.ids) + text.ended]))
        groups.append(group)
    return groups


def write_replies(batch: Batch, guides: Sequence[Any] = (), sampling: Sampling | None = None) -> list[list[Reply]]:
    """[contexts][copies], in as many parts as memory asks for."""
    for guide in guides:
        if has(guide, "attach"):
            guide.attach(batch.lm, Options())
    start = chained([Weighted(guide) for guide in guides])
    sampler = sampling or default_sampling(batch.lm)
    written = by_rows(batch, lambda part: decode(part, sampler, start, for_users=True).tolist())
    return as_replies(batch, written)
