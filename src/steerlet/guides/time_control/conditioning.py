"""What a decoder is given beside each token. Training and generation both call this, so they cannot disagree.

A position carries the latent of the sentence that its target token belongs to. That sentence's index is the number of
boundaries so far, so nothing announces a boundary before it is written. EOS belongs to no sentence: once the plan has
run out, a position carries a learned vector of its own, and the decoder learns to end there.
"""

import math
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor, nn

from steerlet.guides.standardised import Standardised
from steerlet.guides.time_control.marks import Marks

Kind = Literal["bridge", "progress", "section", "section_start", "none", "ilm"]
PROGRESS_SIZE = 8


def progress_latents(sentences: int) -> Tensor:
    """t/T alone, as cosines, which a linear layer can read as finely as it reads a latent."""
    return (torch.linspace(0, math.pi, sentences)[:, None] * torch.arange(1, PROGRESS_SIZE + 1)).cos()


@dataclass(frozen=True)
class Cursor:
    """For each row, the boundaries so far, and the open section: its place among the tags, from 1, or else 0."""

    sentence: Tensor
    section: Tensor


@dataclass(frozen=True)
class Plans:
    """`latents` are [rows, sentences, d], padded with each row's last. A plan has run out after `counts` sentences.

    `sections` are [rows, sentences]: the one that each sentence must fall in, numbered as a cursor's. 0 leaves it free.
    """

    latents: Tensor
    counts: Tensor
    sections: Tensor | None = None

    @classmethod
    def of(
        cls,
        paths: list[Tensor],
        counts: list[int],
        device: torch.device | None = None,
        sections: list[Tensor] | None = None,
    ) -> "Plans":
        places = torch.arange(max(map(len, paths)))

        def padded(rows: list[Tensor]) -> Tensor:
            return torch.stack([row[places.clamp(max=len(row) - 1)] for row in rows]).to(device)

        latents = padded([path.float() for path in paths])
        return cls(latents, torch.tensor(counts, device=device), padded(sections) if sections else None)

    def only(self, rows: Tensor) -> "Plans":
        return Plans(self.latents[rows], self.counts[rows], None if self.sections is None else self.sections[rows])


class Conditioning(nn.Module):
    tags: Tensor

    def __init__(self, kind: Kind, marks: Marks, latent_size: int, width: int, spread: float = 1.0) -> None:
        """All starts at 0 but the plan's end, which starts as large as an embedding, whose deviation is `spread`."""
        super().__init__()
        self.kind, self.boundary, self.width = kind, marks.boundary, width
        self.register_buffer("tags", torch.tensor([-1, *marks.tags]), persistent=False)
        if self.has_plan:
            self.standardised = Standardised(latent_size)
            self.projection = nn.Parameter(torch.zeros(latent_size, width))
            self.end = nn.Parameter(spread * torch.randn(width))
        elif kind in ("section", "section_start"):
            self.sections = nn.Parameter(torch.zeros(len(self.tags), width))

    @property
    def has_plan(self) -> bool:
        return self.kind in ("bridge", "progress")

    def locate(self, tokens: Tensor, cursor: Cursor) -> Cursor:
        """The cursor after each of tokens [rows, T]."""
        opened = torch.cat([cursor.section[:, None], self._opened(tokens)], dim=1)
        latest = (torch.arange(opened.shape[1], device=tokens.device) * (opened > 0)).cummax(1).values
        return Cursor(cursor.sentence[:, None] + (tokens == self.boundary).cumsum(1), opened.gather(1, latest)[:, 1:])

    def _opened(self, tokens: Tensor) -> Tensor:
        return (tokens[..., None] == self.tags).int().argmax(-1)

    def forward(self, tokens: Tensor, places: Cursor, plans: Plans) -> Tensor | None:
        """What is added to the embeddings of tokens [rows, T], whose `places` come from `locate`."""
        if self.has_plan:
            index = places.sentence.clamp(max=plans.latents.shape[1] - 1)
            latents = self.standardised(plans.latents.take_along_dim(index[..., None], dim=1))
            return torch.where(
                (places.sentence < plans.counts[:, None])[..., None], latents @ self.projection, self.end
            )
        if self.kind in ("section", "section_start"):
            return nn.functional.embedding(
                places.section if self.kind == "section" else self._opened(tokens), self.sections
            )
        return None
