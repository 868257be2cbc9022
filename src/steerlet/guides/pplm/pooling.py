"""A head's features of every prefix of rollouts, from one pass of its LM or none."""

import torch
from torch import Tensor

from steerlet.generation.rollouts import Rollouts
from steerlet.lm.frozen import FrozenLM


def _from_own_states(rollouts: Rollouts) -> Tensor:
    batch, tokens = rollouts.batch, rollouts.tokens
    counts = (rollouts.is_written & ~torch.isin(tokens, tokens.new_tensor(batch.lm.stops)))[..., None]
    before = tokens.new_tensor([len(ids) for ids in batch.contexts])[:, None, None, None]
    sums = before * batch.prefill().mean_states()[:, None, None] + (rollouts.states[:, :, 1:] * counts).cumsum(2)
    return sums / (before + counts.cumsum(2))


def _from_text(rollouts: Rollouts, lm: FrozenLM) -> Tensor:
    """A prefix is as many of the whole text's tokens as it has itself. That is exact where words end."""
    decode, ends = rollouts.batch.lm.tokens.decode, range(1, rollouts.tokens.shape[2] + 1)
    pairs = [(prompt, ids) for prompt, group in zip(rollouts.prompts, rollouts.texts, strict=True) for ids in group]
    cut = [
        [lm.tokens.context(own)[: lm.limit] for own in lm.tokens.encode([decode(prompt + ids[:end]) for end in ends])]
        for prompt, ids in pairs
    ]
    sums = lm.prefill([row[-1] for row in cut]).states().float().cumsum(1)
    counts = torch.tensor([[min(len(ids), len(row[-1])) for ids in row] for row in cut], device=sums.device)
    pooled = sums[torch.arange(len(cut), device=sums.device)[:, None], counts - 1] / counts[..., None]
    return pooled.unflatten(0, rollouts.tokens.shape[:2])


def pooled_prefixes(rollouts: Rollouts, lm: FrozenLM) -> Tensor:
    """[prompts, copies, T, width]: the mean state of the prompt and its continuation, after each token."""
    key, batch = ("pooled", lm.fingerprint["weights"]), rollouts.batch
    if key not in rollouts.known:
        is_read = lm.fingerprint == batch.lm.fingerprint and all(x.ids == x.for_scorers for x in batch.prompts)
        with lm.running():
            rollouts.known[key] = _from_own_states(rollouts) if is_read else _from_text(rollouts, lm)
    return rollouts.known[key]
