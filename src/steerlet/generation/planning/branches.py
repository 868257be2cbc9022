"""Texts that follow plans. Each row has a plan of its own, and moves to its next latent at each boundary.

A row that fills the decoder's context starts again from BOS and the last half of it, as later pieces of long documents
did in training.
"""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from steerlet.generation.planning.pace import Pace
from steerlet.lm.paths import Trunk
from steerlet.lm.tokens import Ids
from steerlet.models.conditioning import Cursor, Plans
from steerlet.models.decoder import Decoder

NEVER = 2**30


class PlannedBranches:
    def __init__(
        self,
        decoder: Decoder,
        start: Callable[[list[Ids], Tensor | None], Trunk],
        texts: list[Ids],
        plans: Plans,
        stops: list[int],
        new_tokens: int,
        pace: Pace | None,
    ) -> None:
        """With a `pace` the length is forced, and EOS is banned."""
        self.decoder, self.start, self.plans, self.pace = decoder, start, plans, pace
        self.stops = torch.tensor(stops, device=decoder.lm.device) if min(stops) < NEVER else None
        self.edges = torch.tensor(decoder.marks.edges, device=decoder.lm.device)
        self.endings = torch.tensor(decoder.lm.stops, dtype=torch.long, device=decoder.lm.device)
        self.texts, self.forgotten = texts, [0] * len(texts)
        self.since: list[Tensor] = []  # What was written after `texts`
        self.remaining = new_tokens
        self._read()

    def _added(self, tokens: Tensor, places: Cursor) -> Tensor | None:
        return self.decoder.conditioning(tokens, self.pace(places) if self.pace else places, self.plans)

    def _read(self) -> None:
        decoder, limit, device = self.decoder, self.decoder.spec.max_tokens, self.decoder.lm.device
        if self.since:
            self.texts = [a + b for a, b in zip(self.texts, torch.stack(self.since, dim=1).tolist(), strict=True)]
            self.since = []
        self.forgotten = [
            len(ids) - limit // 2 if len(ids) - gone >= limit else gone
            for ids, gone in zip(self.texts, self.forgotten, strict=True)
        ]
        whole = pad_sequence([torch.tensor(decoder.marks.start + ids) for ids in self.texts], True).to(device)
        places = decoder.conditioning.locate(whole, Cursor(*whole.new_zeros(2, len(whole))))
        last = (torch.arange(len(whole)), torch.tensor(list(map(len, self.texts))))
        self.cursor, self.last = Cursor(places.sentence[last], places.section[last]), whole[last]
        contexts = [decoder.marks.start + ids[gone:] for ids, gone in zip(self.texts, self.forgotten, strict=True)]
        longest = max(map(len, contexts))
        window = (
            (torch.tensor(self.forgotten)[:, None] + torch.arange(longest)).clamp(max=whole.shape[1] - 1).to(device)
        )
        tokens = pad_sequence([torch.tensor(ids) for ids in contexts], True).to(device)
        shown = Cursor(places.sentence.gather(1, window), places.section.gather(1, window))
        self.room = limit - longest
        trunk = self.start(contexts, self._added(tokens, shown))
        self.inner = trunk.branch(1, min(self.remaining, self.room + 1))

    def logits(self) -> Tensor:
        logits, lm, tags = self.inner.logits(), self.decoder.lm, self.decoder.conditioning.tags[1:]
        # As in every training document, a tag comes only between sentences, and no sentence is empty.
        is_between = torch.isin(self.last, self.edges)
        logits[:, tags] = logits[:, tags].masked_fill(~is_between[:, None], -torch.inf)
        logits[:, self.decoder.marks.boundary].masked_fill_(is_between | torch.isin(self.last, tags), -torch.inf)
        if self.pace:
            logits.index_fill_(1, self.endings, -torch.inf)
        if self.stops is not None:
            # A row that has reached the given ending may still open that ending's section. All else ends it.
            ending = torch.full_like(logits, -torch.inf)
            ending[:, tags] = logits[:, tags]
            ending[:, lm.stops[0]] = logits.index_fill(1, tags, -torch.inf).logsumexp(1)
            logits.index_fill_(1, self.endings, -torch.inf)
            logits = torch.where((self.cursor.sentence >= self.stops)[:, None], ending, logits)
        return logits

    def step(self, tokens: Tensor, added: Tensor | None = None) -> None:
        self.since.append(tokens)
        self.remaining, self.room = self.remaining - 1, self.room - 1
        places = self.decoder.conditioning.locate(tokens[:, None], self.cursor)
        if self.pace:
            self.pace.step(self.cursor.sentence, places.sentence[:, 0])
        if self.room < 0:
            return self._read()
        self.cursor, self.last = Cursor(places.sentence[:, 0], places.section[:, 0]), tokens
        given = self._added(tokens[:, None], places)
        self.inner.step(tokens, None if given is None else given[:, 0])

    def select(self, rows: Tensor) -> None:
        self.inner.select(rows)
        if self.pace:
            self.pace.select(rows)
        self.plans = Plans(self.plans.latents[rows], self.plans.counts[rows])
        self.cursor = Cursor(self.cursor.sentence[rows], self.cursor.section[rows])
        self.stops = None if self.stops is None else self.stops[rows]
        self.since = list(torch.stack(self.since)[:, rows]) if self.since else []
        kept = rows.tolist()
        self.texts, self.forgotten = [self.texts[row] for row in kept], [self.forgotten[row] for row in kept]
