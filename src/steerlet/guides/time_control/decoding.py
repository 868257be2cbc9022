"""Texts that follow plans. Each row has a plan of its own, and moves to its next latent at each boundary.

A row that fills the decoder's context starts again from BOS and the last half of it, as later pieces of long documents
did in training.
"""

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from steerlet.generation.contract import Batch, Start, Wrapper
from steerlet.guides.time_control.conditioning import Cursor, Plans
from steerlet.guides.time_control.decoder import Decoder
from steerlet.guides.time_control.pace import Pace
from steerlet.lm.decoding import DecodeState, Grouped
from steerlet.lm.forward import shifted

NEVER = 2**30


class PlannedState(Wrapper):
    def __init__(
        self, decoder: Decoder, start: Start, batch: Batch, plans: Plans, stops: list[int], pace: Pace | None
    ) -> None:
        """The batch has a context for each row, with no BOS. With a `pace` the length is forced, and EOS is banned."""
        self.decoder, self.start, self.batch, self.plans, self.pace = decoder, start, batch, plans, pace
        self.stops = torch.tensor(stops, device=decoder.lm.device) if min(stops) < NEVER else None
        self.edges = torch.tensor(decoder.marks.edges, device=decoder.lm.device)
        self.endings = torch.tensor(decoder.lm.stops, dtype=torch.long, device=decoder.lm.device)
        self.texts, self.origins = batch.contexts, list(range(batch.rows))
        self.forgotten = [0] * batch.rows  # How many of a text's first tokens the decoder no longer holds
        self.since: list[Tensor] = []  # What was written after `texts`
        self.remaining = batch.new_tokens
        self.inner = self._read(self.origins)

    def _added(self, tokens: Tensor, places: Cursor) -> Tensor | None:
        return self.decoder.conditioning(tokens, self.pace(places) if self.pace else places, self.plans)

    def _held(self) -> list[int]:
        return [len(ids) + len(self.since) - gone for ids, gone in zip(self.texts, self.forgotten, strict=True)]

    def _read(self, rows: list[int]) -> DecodeState:
        """Start those rows anew, from as much of their texts as they are to keep."""
        decoder, limit, device = self.decoder, self.decoder.spec.max_tokens, self.decoder.lm.device
        if self.since:
            self.texts = [a + b for a, b in zip(self.texts, torch.stack(self.since, dim=1).tolist(), strict=True)]
            self.since = []
        self.forgotten = [
            len(ids) - limit // 2 if held >= limit else len(ids) - held
            for ids, held in zip(self.texts, self._held(), strict=True)
        ]
        whole = pad_sequence([torch.tensor(decoder.marks.start + ids) for ids in self.texts], True).to(device)
        places = decoder.conditioning.locate(whole, Cursor(*whole.new_zeros(2, len(whole))))
        last = (torch.arange(len(whole)), torch.tensor(list(map(len, self.texts))))
        self.cursor, self.last = Cursor(places.sentence[last], places.section[last]), whole[last]
        contexts = [decoder.marks.start + ids[gone:] for ids, gone in zip(self.texts, self.forgotten, strict=True)]
        tokens = pad_sequence([torch.tensor(ids) for ids in contexts], True).to(device)
        window = (torch.tensor(self.forgotten)[:, None] + torch.arange(tokens.shape[1])).clamp(max=whole.shape[1] - 1)
        added = self._added(tokens, Cursor(*(part.gather(1, window.to(device)) for part in vars(places).values())))
        lengths, origins = [len(contexts[row]) for row in rows], [self.origins[row] for row in rows]
        batch = Batch(
            self.batch.lm,
            [contexts[row] for row in rows],
            [self.batch.keys[origin] for origin in origins],
            min(self.remaining, limit - min(lengths) + 1),
            [self.batch.prompts[origin] for origin in origins],
            None if added is None else added[rows, : max(lengths)],
        )
        return self.start(batch)

    def _outlined(self, logits: Tensor, sections: Tensor, is_between: Tensor) -> Tensor:
        """The plan alone says where a section opens and the document ends."""
        tags, places = self.decoder.conditioning.tags, Cursor(self.cursor.sentence[:, None], self.cursor.section)
        index = (self.pace(places) if self.pace else places).sentence
        due = sections.gather(1, index.clamp(max=sections.shape[1] - 1))[:, 0]
        ends = self.cursor.sentence >= self.plans.counts
        token = torch.where(ends, self.endings[0], tags[due].clamp(min=0))
        forced = torch.full_like(logits, -torch.inf).scatter_(1, token[:, None], 0)
        prose = logits.index_fill(1, torch.cat([tags[1:], self.endings]), -torch.inf)
        is_forced = is_between & (ends | (due != self.cursor.section))
        return torch.where((due > 0)[:, None], torch.where(is_forced[:, None], forced, prose), logits)

    def logits(self) -> Tensor:
        logits, lm, tags = self.inner.logits(), self.decoder.lm, self.decoder.conditioning.tags[1:]
        # As in every training document, a tag comes only between sentences, and no sentence is empty.
        is_between = torch.isin(self.last, self.edges)
        logits[:, tags] = logits[:, tags].masked_fill(~is_between[:, None], -torch.inf)
        logits[:, self.decoder.marks.boundary].masked_fill_(is_between | torch.isin(self.last, tags), -torch.inf)
        if self.plans.sections is not None:
            logits = self._outlined(logits, self.plans.sections, is_between)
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
        self.remaining -= 1
        places = self.decoder.conditioning.locate(tokens[:, None], self.cursor)
        if self.pace:
            self.pace.step(self.cursor.sentence, places.sentence[:, 0])
        self.cursor, self.last = Cursor(places.sentence[:, 0], places.section[:, 0]), tokens
        own = self._added(tokens[:, None], places)
        added = added if own is None else shifted(own[:, 0], added)
        is_full = [held >= self.decoder.spec.max_tokens for held in self._held()]
        if not any(is_full):
            return self.inner.step(tokens, added)
        # The other rows go on undisturbed, or their steering would depend on their neighbours.
        full, others = ([row for row, flag in enumerate(is_full) if flag == wanted] for wanted in (True, False))
        groups = []
        if others:
            self.inner.select(rows := torch.tensor(others, device=tokens.device))
            self.inner.step(tokens[rows], None if added is None else added[rows])
            groups.append((self.inner, rows))
        self.inner = self._read(full)
        self.inner = (
            Grouped([*groups, (self.inner, torch.tensor(full, device=tokens.device))]) if groups else self.inner
        )

    def select(self, rows: Tensor) -> None:
        self.inner.select(rows)
        if self.pace:
            self.pace.select(rows)
        self.plans = self.plans.only(rows)
        self.cursor = Cursor(self.cursor.sentence[rows], self.cursor.section[rows])
        self.stops = None if self.stops is None else self.stops[rows]
        self.since = list(torch.stack(self.since)[:, rows]) if self.since else []
        self.texts, self.forgotten, self.origins = (  # type: ignore[assignment]
            [own[row] for row in rows.tolist()] for own in (self.texts, self.forgotten, self.origins)
        )
