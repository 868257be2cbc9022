"""How a plan is stretched over a forced length.

Sentences vary in length, so a plan with one latent for each expected sentence is often cut off before its last
sections. A forced plan has fewer latents, and a row keeps each one until its share of the tokens is written. None is
skipped.
"""

import torch
from torch import Tensor

from steerlet.guides.time_control.conditioning import DocumentPlace

#: A forced plan's latents, for each sentence that the length is expected to hold.
LATENTS_PER_SENTENCE = 2 / 3


class Pace:
    """Says which latent each sentence follows, under a forced length.

    Each row has `given` sentences, and then `planned` latents to last for `new_tokens`.
    """

    def __init__(
        self, given: list[int], planned: list[int], new_tokens: int, sentence_tokens: float, device: torch.device
    ) -> None:
        self.given = torch.tensor(given, device=device)
        self.latents_per_token = torch.tensor(planned, device=device) / new_tokens
        #: Where the middle of a sentence that started now would lie, in tokens written.
        self.next_middle = sentence_tokens / 2
        #: [rows, sentences]: each sentence's place in the plan. A given sentence has its own.
        self.latent_of = torch.arange(max(given) + new_tokens + 1, device=device).repeat(len(given), 1)

    def step(self, before: Tensor, now: Tensor) -> None:
        """One token has taken each row's count of boundaries from `before` to `now`."""
        self.next_middle += 1
        latent = self.latent_of.gather(1, before[:, None])[:, 0]
        following = latent + 1
        is_due = following <= self.given + self.next_middle * self.latents_per_token
        starts_sentence = now > before
        latent = torch.where(starts_sentence & is_due, following, latent)
        self.latent_of.scatter_(1, now[:, None], latent[:, None])

    def __call__(self, places: DocumentPlace) -> DocumentPlace:
        """The cursors [rows, T], with each sentence's number replaced by its place in the plan."""
        return DocumentPlace(self.latent_of.gather(1, places.sentence), places.section)

    def select(self, rows: Tensor) -> None:
        self.given = self.given[rows]
        self.latents_per_token = self.latents_per_token[rows]
        self.latent_of = self.latent_of[rows]
