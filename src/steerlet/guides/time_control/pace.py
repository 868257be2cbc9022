"""How a plan is stretched over a forced length.

Sentences vary in length, so a plan with one latent for each expected sentence is often cut off before its last
sections. A forced plan has fewer latents, and a row keeps each one until its share of the tokens is written. None is
skipped.
"""

import torch
from torch import Tensor

from steerlet.guides.time_control.conditioning import Cursor

#: A forced plan's latents, for each sentence that the length is expected to hold.
LATENTS_PER_SENTENCE = 2 / 3


class Pace:
    """Each row has `given` sentences, and then `planned` latents to last for `new_tokens`."""

    def __init__(
        self, given: list[int], planned: list[int], new_tokens: int, sentence_tokens: float, device: torch.device
    ) -> None:
        self.given, self.rates = torch.tensor(given, device=device), torch.tensor(planned, device=device) / new_tokens
        self.middle = sentence_tokens / 2  # Of the next sentence, in tokens written
        self.latent_of = torch.arange(max(given) + new_tokens + 1, device=device).repeat(len(given), 1)

    def step(self, before: Tensor, now: Tensor) -> None:
        """One token has taken each row's count of boundaries from `before` to `now`."""
        self.middle += 1
        latent = self.latent_of.gather(1, before[:, None])[:, 0]
        moves = (now > before) & (latent + 1 <= self.given + self.middle * self.rates)
        self.latent_of.scatter_(1, now[:, None], (latent + moves)[:, None])

    def __call__(self, places: Cursor) -> Cursor:
        return Cursor(self.latent_of.gather(1, places.sentence), places.section)

    def select(self, rows: Tensor) -> None:
        self.given, self.rates, self.latent_of = self.given[rows], self.rates[rows], self.latent_of[rows]
