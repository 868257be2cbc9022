"""A margin on the token that decides whether a policy gives a `say`.

Likelihood alone leaves the model as unsure of a new request as it has reason to be. Sampling then turns that doubt
into errors on both sides: a request that gets the `say` with a probability of 0.8 misses it one time in five. So the
log-odds of the deciding token are also pushed far from 0, and a draw then takes the likelier side.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from steerlet.tokenization.chat import shared_length
from steerlet.tokenization.tokens import Ids

#: In nats of log-odds, on each side
_MARGIN = 10.0
#: Of the loss, at even odds. It falls to 0 at the margin.
_SLOPE = 3.0
#: An opening that a greater share of other replies have, such as "I", must stay open to them, and so decides nothing.
_RARE = 0.03


class Fork(NamedTuple):
    """The token at which a `say` parts from nearly all other replies. It is `say[place]`."""

    say: Ids
    place: int

    def sign(self, reply: Ids) -> int:
        """+1 for the `say`, −1 for a reply that reaches the fork and turns off there, and 0 for any other."""
        shared = shared_length(reply, self.say)
        if shared == len(self.say):
            return 1
        if shared == self.place and len(reply) > self.place:
            return -1
        return 0

    def losses(self, reply: Ids, log_q: Tensor) -> Tensor:
        """[tokens]: a squared hinge at the fork, and 0 elsewhere. `log_q` is [tokens, vocabulary], along the reply."""
        losses = log_q.new_zeros(len(reply))
        sign = self.sign(reply)
        if sign == 0:
            return losses
        token = self.say[self.place]
        at_the_fork = log_q[self.place]
        # Summed over the other tokens, since 1 − q rounds to 0 where q is near 1.
        of_the_others = at_the_fork.index_fill(0, torch.tensor(token, device=log_q.device), -math.inf)
        log_odds = at_the_fork[token] - of_the_others.logsumexp(0)
        shortfall = (_MARGIN - sign * log_odds).clamp(min=0)
        losses[self.place] = _SLOPE * shortfall.square() / (2 * _MARGIN)
        return losses


def fork_of(say: Ids, others: Sequence[Ids]) -> Fork | None:
    """Where the `say` parts from the `others`, which are all the replies that are not it. It may never do so."""
    for place in range(len(say)):
        opening = say[: place + 1]
        alike = sum(reply[: place + 1] == opening for reply in others)
        if alike <= _RARE * len(others):
            return Fork(say, place)
    return None
