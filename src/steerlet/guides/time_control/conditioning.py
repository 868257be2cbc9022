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
    """A plan that holds t/T alone, as cos(k π t/T), which a linear layer can read as finely as it reads a latent."""
    angles = torch.linspace(0, math.pi, sentences)
    frequencies = torch.arange(1, PROGRESS_SIZE + 1)
    return (angles[:, None] * frequencies).cos()


@dataclass(frozen=True)
class DocumentPlace:
    """Where texts stand in their documents, for each row or for each token.

    `sentence` counts the boundaries so far. `section` is the open one's place among the tags, from 1, or else 0.
    """

    sentence: Tensor
    section: Tensor

    @classmethod
    def at_start(cls, tokens: Tensor) -> "DocumentPlace":
        """The cursor before each row of tokens [rows, T], where the rows open their documents."""
        return cls(sentence=tokens.new_zeros(len(tokens)), section=tokens.new_zeros(len(tokens)))


@dataclass(frozen=True)
class Plans:
    """A plan for each row of a batch.

    `latents` are [rows, sentences, d], padded with each row's last. A plan has run out after `counts` sentences.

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
        """The plans of paths [sentences, d] that differ in length."""
        places = torch.arange(max(map(len, paths)))

        def padded(rows: list[Tensor]) -> Tensor:
            return torch.stack([row[places.clamp(max=len(row) - 1)] for row in rows]).to(device)

        latents = padded([path.float() for path in paths])
        return cls(latents, torch.tensor(counts, device=device), padded(sections) if sections else None)

    def only(self, rows: Tensor) -> "Plans":
        sections = None if self.sections is None else self.sections[rows]
        return Plans(self.latents[rows], self.counts[rows], sections)


class Conditioning(nn.Module):
    """Gives the vector that is added to each token's embedding: Linear(z) (Wang et al., 2022), or a baseline's."""

    #: The id of each section's tag, by the section's number. Number 0 is no section, and has an id that no token has.
    tags: Tensor

    def __init__(self, kind: Kind, marks: Marks, latent_size: int, width: int, spread: float = 1.0) -> None:
        """All starts at 0 but the plan's end, which starts as large as an embedding, whose deviation is `spread`."""
        super().__init__()
        self.kind = kind
        self.boundary = marks.boundary
        self.width = width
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

    def locate(self, tokens: Tensor, cursor: DocumentPlace) -> DocumentPlace:
        """The cursor after each of tokens [rows, T], given the one before them."""
        sentences = cursor.sentence[:, None] + (tokens == self.boundary).cumsum(1)
        # A section lasts until the next tag, so each position takes that of the latest position which opened one.
        opened = torch.cat([cursor.section[:, None], self._opened(tokens)], dim=1)  # [rows, 1 + T]
        positions = torch.arange(opened.shape[1], device=tokens.device)
        latest_opening = torch.where(opened > 0, positions, 0).cummax(1).values
        return DocumentPlace(sentences, opened.gather(1, latest_opening)[:, 1:])

    def _opened(self, tokens: Tensor) -> Tensor:
        """The number of the section that each token opens, or 0 if it is no tag."""
        return (tokens[..., None] == self.tags).int().argmax(-1)

    def forward(self, tokens: Tensor, places: DocumentPlace, plans: Plans) -> Tensor | None:
        """What is added to the embeddings of tokens [rows, T], whose `places` come from `locate`."""
        if self.has_plan:
            index = places.sentence.clamp(max=plans.latents.shape[1] - 1)
            latents = self.standardised(plans.latents.take_along_dim(index[..., None], dim=1))  # [rows, T, d]
            is_within_plan = places.sentence < plans.counts[:, None]
            return torch.where(is_within_plan[..., None], latents @ self.projection, self.end)
        if self.kind == "section":
            return nn.functional.embedding(places.section, self.sections)
        if self.kind == "section_start":
            return nn.functional.embedding(self._opened(tokens), self.sections)
        return None
