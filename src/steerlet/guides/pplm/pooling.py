"""What a head sees of a continuation: the mean of its LM's states.

A head that learned from plain texts reads the prompt and the continuation as one, and in a chat the reply alone. One
that learned from replies reads them in their context, and pools from the state that precedes them, as from a BOS.
"""

from typing import Literal, Protocol

import torch
from torch import Tensor

from steerlet.data.messages import Chat
from steerlet.generation.prompts import Asked, chat_of
from steerlet.lm.frozen import FrozenLM
from steerlet.replies.rollouts import Rollouts
from steerlet.tokenization.chat import template_of
from steerlet.tokenization.tokens import Ids, Tokens

#: A head's input: the tokens that its LM is given, and the position at which pooling starts. It is stored as JSON.
HeadInput = tuple[Ids, int]


class ReadsStates(Protocol):
    """What pooling needs to know of a head: its LM, and its spec's `context`."""

    @property
    def lm(self) -> FrozenLM: ...

    @property
    def context(self) -> Literal["template", "text"] | None: ...


def _in_context(lm: FrozenLM, context: Ids, reply: Ids) -> HeadInput:
    """A reply after its context. Where both do not fit, the reply keeps half the room and the context its end."""
    if lm.limit:
        if len(context) + len(reply) >= lm.limit:
            reply = reply[: lm.limit // 2]
        context = lm.tokens.last(context, lm.limit - len(reply) - 1)
    return context + reply, len(context) - 1


def pooled(lm: FrozenLM, inputs: list[HeadInput]) -> Tensor:
    """[inputs, width]: the mean of the LM's last hidden states, from each input's start on."""
    texts = [ids for ids, _ in inputs]
    starts = [start for _, start in inputs]
    return lm.pool(texts, starts)


def answer_input(lm: FrozenLM, chat: Chat, uses_template: bool, max_tokens: int) -> tuple[HeadInput, bool]:
    """A conversation's last message in its context, and whether it was cut."""
    template = template_of(lm.tokens, uses_template, chat.variables)
    answer = template.answer(chat.turns)
    context = template.before_answer(chat.turns[:-1])
    is_cut = len(answer) > max_tokens
    return _in_context(lm, context, answer[:max_tokens]), is_cut


def _in_tokens_of(lm: FrozenLM, writer: Tokens, before: Ids, ids: Ids) -> Ids:
    """`before` and then `ids`, which are in the writer's tokens, in those of a head's LM."""
    if writer.fingerprint == lm.tokens.fingerprint:
        return before + [token for token in ids if token not in lm.stops]
    return lm.tokens.encode([writer.decode(before + ids)])[0]


def _inputs(head: ReadsStates, writer: Tokens, prompt: Ids, continuations: list[Ids]) -> list[HeadInput]:
    """What a head reads for each of a prompt's continuations, which are in the writer's tokens."""
    lm = head.lm
    is_chat = isinstance(prompt, Asked)
    if not head.context:
        before = [] if is_chat else prompt
        texts = [_in_tokens_of(lm, writer, before, ids) for ids in continuations]
        return [(lm.tokens.after_bos(ids)[: lm.limit], 0) for ids in texts]

    chat = chat_of(writer, prompt)
    template = template_of(lm.tokens, head.context == "template", chat.variables)
    if head.context == "text" and not is_chat:
        context = lm.tokens.context(_in_tokens_of(lm, writer, [], prompt))
    else:
        context = template.before_answer(chat.turns)
    replies = [_in_tokens_of(lm, writer, [], ids) for ids in continuations]
    return [_in_context(lm, context, reply) for reply in replies]


def pooled_texts(head: ReadsStates, tokens: Tokens, prompts: list[Ids], continuations: list[list[Ids]]) -> Tensor:
    """[prompts · continuations, width]: the head's features of each whole text."""
    inputs = []
    for prompt, group in zip(prompts, continuations, strict=True):
        inputs += _inputs(head, tokens, prompt, group)
    return pooled(head.lm, inputs)


def _from_writers_states(rollouts: Rollouts, reply_alone: bool) -> Tensor:
    """Running means of the states that the rollouts hold already."""
    batch = rollouts.batch
    tokens = rollouts.tokens  # [prompts, copies, T]
    is_stop = torch.isin(tokens, tokens.new_tensor(batch.lm.stops))
    is_pooled = (rollouts.is_written & ~is_stop)[..., None]
    if reply_alone:
        context_lengths = [1] * len(batch.contexts)
        context_mean = rollouts.states[:, :, :1]  # The one state that precedes the reply
    else:
        context_lengths = [len(ids) for ids in batch.contexts]
        context_mean = batch.prefill().mean_states()[:, None, None]
    context_count = tokens.new_tensor(context_lengths)[:, None, None, None]
    reply_sums = rollouts.states[:, :, 1:].masked_fill(~is_pooled, 0).cumsum(2)  # [prompts, copies, T, width]
    return (context_count * context_mean + reply_sums) / (context_count + is_pooled.cumsum(2))


def _from_text(rollouts: Rollouts, head: ReadsStates) -> Tensor:
    """Running means from one pass of the head's LM over each whole text.

    A prefix is taken to be as many of the whole text's tokens as it has itself. That is exact where words end.
    """
    writer = rollouts.batch.lm.tokens
    steps = rollouts.tokens.shape[2]
    whole_texts = []
    pooling_starts = []
    prefix_sizes = []
    for prompt, group in zip(rollouts.prompts, rollouts.texts, strict=True):
        for ids in group:
            prefixes = _inputs(head, writer, prompt, [ids[:end] for end in range(1, steps + 1)])
            whole_text, pooling_start = prefixes[-1]
            whole_texts.append(whole_text)
            pooling_starts.append(pooling_start)
            prefix_sizes.append([len(prefix) - start for prefix, start in prefixes])

    states = head.lm.prefill(whole_texts).states().float()  # [texts, positions, width]
    starts = states.new_tensor(pooling_starts, dtype=torch.long)[:, None]
    is_before_start = torch.arange(states.shape[1], device=states.device) < starts
    sums = states.masked_fill(is_before_start[..., None], 0).cumsum(1)
    sizes = starts.new_tensor(prefix_sizes)  # [texts, T]
    counts = sizes.minimum(sizes[:, -1:])  # Half a word may take more tokens than the whole of it.
    rows = torch.arange(len(whole_texts), device=sums.device)[:, None]
    means = sums[rows, starts + counts - 1] / counts[..., None]
    return means.unflatten(0, rollouts.tokens.shape[:2])


def _reads_as_written(head: ReadsStates, rollouts: Rollouts) -> bool:
    """Whether the head's LM wrote the rollouts, after the very tokens that the head would give it."""
    lm = head.lm
    batch = rollouts.batch
    uses_template = head.context == "template"
    if any(prompt.is_chat != uses_template for prompt in batch.prompts):
        return False
    if not head.context and any(ids != lm.tokens.after_bos(ids) for ids in batch.contexts):
        return False
    return lm.fingerprint == batch.lm.fingerprint


def pooled_prefixes(rollouts: Rollouts, head: ReadsStates) -> Tensor:
    """[prompts, copies, T, width]: the head's features after each token, from one pass of its LM or none."""
    lm = head.lm
    key = ("pooled", lm.fingerprint["weights"], head.context)
    if key not in rollouts.known:
        with lm.running():
            if _reads_as_written(head, rollouts):
                rollouts.known[key] = _from_writers_states(rollouts, reply_alone=bool(head.context))
            else:
                rollouts.known[key] = _from_text(rollouts, head)
    return rollouts.known[key]
