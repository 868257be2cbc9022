"""The one decoding loop. Negatives for training and text for users both come from it."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from steerlet.keys import Key, uniforms
from steerlet.lm.frozen import FrozenLM
from steerlet.lm.paths import Trunk
from steerlet.lm.sampling import UNIFORMS_PER_DRAW, draw
from steerlet.lm.settings import Sampling


def decode(
    lm: FrozenLM,
    prefill: Trunk,
    keys: Sequence[Sequence[Key]],
    new_tokens: int,
    sampling: Sampling,
    stop_at_eos: bool = False,
) -> Tensor:
    """Write one continuation for each of `keys[context][branch]`, as tokens [contexts, branches, T].

    A continuation depends on its context and its key alone. EOS is an ordinary token, and rows go on past it. With
    `stop_at_eos`, the loop ends early once every row holds one.
    """
    shape = (len(keys), len(keys[0]))
    randomness = np.stack([uniforms(key, new_tokens * UNIFORMS_PER_DRAW) for row in keys for key in row])
    draws = torch.from_numpy(randomness).to(lm.device).unflatten(1, (new_tokens, UNIFORMS_PER_DRAW))
    stops = torch.tensor(lm.stops, dtype=torch.long, device=lm.device)
    ended = torch.zeros(len(draws), dtype=torch.bool, device=lm.device)
    written: list[Tensor] = []
    with lm.running():
        branches = prefill.branch(shape[1], new_tokens)
        for position in range(new_tokens):
            if written:
                branches.step(written[-1])
            written.append(draw(branches.logits(), draws[:, position], sampling))
            if stop_at_eos and ended.logical_or_(torch.isin(written[-1], stops)).all():
                break
    return torch.stack(written, dim=1).unflatten(0, shape)
