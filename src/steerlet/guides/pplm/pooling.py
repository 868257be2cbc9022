"""What a head sees of a continuation: the mean of its LM's states.

A head that learned from plain texts reads the prompt and the continuation as one, and in a chat the reply alone. One
that learned from replies reads them in their context, and pools from the state that precedes them, as from a BOS.
"""

from typing import Any

import torch
from torch import Tensor

from steerlet.data.messages import Chat
from steerlet.generation.prompts import Asked, chat_of
from steerlet.lm.frozen import FrozenLM
from steerlet.replies.rollouts import Rollouts
from steerlet.tokenization.chat import template_of
from steerlet.tokenization.tokens import Ids, Tokens

#: The tokens that a head's LM is given, and the first position that is pooled.
Given = tuple[Ids, int]


def _in_context(lm: FrozenLM, before: Ids, reply: Ids) -> Given:
    """Where both do not fit, the context loses its start."""
    reply = reply[: lm.limit // 2] if lm.limit and len(before) + len(reply) >= lm.limit else reply
    context = lm.tokens.last(before, lm.limit - len(reply) - 1) if lm.limit else before
    return context + reply, len(context) - 1


def pooled(lm: FrozenLM, given: list[Given]) -> Tensor:
    return lm.pool([ids for ids, _ in given], [start for _, start in given])


def answer_given(lm: FrozenLM, chat: Chat, uses_template: bool, max_tokens: int) -> tuple[Given, bool]:
    """A conversation's last message in its context, and whether it was cut."""
    template = template_of(lm.tokens, uses_template, chat.variables)
    answer = template.answer(chat.turns)
    return _in_context(lm, template.before_answer(chat.turns[:-1]), answer[:max_tokens]), len(answer) > max_tokens


def _given(head: Any, tokens: Tokens, prompt: Ids, continuations: list[Ids]) -> list[Given]:
    lm, context, is_chat = head.lm, head.spec.context, isinstance(prompt, Asked)

    def own(ids: Ids, after: Ids) -> Ids:
        if tokens.fingerprint == lm.tokens.fingerprint:
            return after + [token for token in ids if token not in lm.stops]
        return lm.tokens.encode([tokens.decode(after + ids)])[0]

    if not context:
        return [(lm.tokens.after_bos(own(ids, [] if is_chat else prompt))[: lm.limit], 0) for ids in continuations]
    chat, is_plain = chat_of(tokens, prompt), context == "text" and not is_chat
    template = template_of(lm.tokens, context == "template", chat.variables)
    before = lm.tokens.context(own([], prompt)) if is_plain else template.before_answer(chat.turns)
    return [_in_context(lm, before, own(ids, [])) for ids in continuations]


def pooled_texts(head: Any, tokens: Tokens, prompts: list[Ids], continuations: list[list[Ids]]) -> Tensor:
    """[prompts · continuations, width]"""
    pairs = zip(prompts, continuations, strict=True)
    return pooled(head.lm, [one for prompt, group in pairs for one in _given(head, tokens, prompt, group)])


def _from_own_states(rollouts: Rollouts, reply_alone: bool) -> Tensor:
    batch, tokens = rollouts.batch, rollouts.tokens
    counts = (rollouts.is_written & ~torch.isin(tokens, tokens.new_tensor(batch.lm.stops)))[..., None]
    before = tokens.new_tensor([1 if reply_alone else len(ids) for ids in batch.contexts])[:, None, None, None]
    mean = rollouts.states[:, :, :1] if reply_alone else batch.prefill().mean_states()[:, None, None]
    return (before * mean + (rollouts.states[:, :, 1:] * counts).cumsum(2)) / (before + counts.cumsum(2))


def _from_text(rollouts: Rollouts, head: Any) -> Tensor:
    """A prefix is as many of the whole text's tokens as it has itself. That is exact where words end."""
    tokens, ends = rollouts.batch.lm.tokens, range(1, rollouts.tokens.shape[2] + 1)
    pairs = [(prompt, ids) for prompt, group in zip(rollouts.prompts, rollouts.texts, strict=True) for ids in group]
    cut = [_given(head, tokens, prompt, [ids[:end] for end in ends]) for prompt, ids in pairs]
    states = head.lm.prefill([row[-1][0] for row in cut]).states().float()
    starts = states.new_tensor([row[-1][1] for row in cut], dtype=torch.long)[:, None]
    sums = (states * (torch.arange(states.shape[1], device=states.device) >= starts)[..., None]).cumsum(1)
    sizes = starts.new_tensor([[len(ids) - start for ids, start in row] for row in cut])
    counts = sizes.minimum(sizes[:, -1:])
    means = sums[torch.arange(len(cut), device=sums.device)[:, None], starts + counts - 1] / counts[..., None]
    return means.unflatten(0, rollouts.tokens.shape[:2])


def pooled_prefixes(rollouts: Rollouts, head: Any) -> Tensor:
    """[prompts, copies, T, width]: after each token, from one pass of the head's LM or none."""
    lm, context, batch = head.lm, head.spec.context, rollouts.batch
    if (key := ("pooled", lm.fingerprint["weights"], context)) not in rollouts.known:
        is_alike = all(prompt.is_chat == (context == "template") for prompt in batch.prompts)
        is_alike &= bool(context) or all(ids == lm.tokens.after_bos(ids) for ids in batch.contexts)
        with lm.running():
            is_read = is_alike and lm.fingerprint == batch.lm.fingerprint
            rollouts.known[key] = _from_own_states(rollouts, bool(context)) if is_read else _from_text(rollouts, head)
    return rollouts.known[key]
