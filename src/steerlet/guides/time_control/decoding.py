"""Texts that follow plans. Each row has a plan of its own, and moves to its next latent at each boundary.

A row that fills the decoder's context starts again from BOS and the last half of it, as later pieces of long documents
did in training.
"""

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from steerlet.generation.contract import Batch, Start, Wrapper
from steerlet.guides.time_control.conditioning import DocumentPlace, Plans
from steerlet.guides.time_control.decoder import Decoder
from steerlet.guides.time_control.pace import Pace
from steerlet.lm.decoding import DecodeState, Grouped
from steerlet.lm.forward import shifted
from steerlet.tokenization.tokens import Ids

NEVER = 2**30  # A number of sentences that no text reaches


class PlannedState(Wrapper):
    """Decodes with each row's plan added to its embeddings, and allows only well-formed documents."""

    def __init__(
        self, decoder: Decoder, start: Start, batch: Batch, plans: Plans, stops: list[int], pace: Pace | None
    ) -> None:
        """The batch has a context for each row, with no BOS.

        A row is ended after `stops` boundaries, as the rest of its document is given. With a `pace` the length is
        forced, and EOS is banned.
        """
        self.decoder = decoder
        self.start = start
        self.batch = batch
        self.plans = plans
        self.pace = pace
        device = decoder.lm.device
        self.stops = torch.tensor(stops, device=device) if min(stops) < NEVER else None
        self.edges = torch.tensor(decoder.marks.edges, device=device)
        self.eos_ids = torch.tensor(decoder.lm.stops, dtype=torch.long, device=device)

        self.texts = batch.contexts
        self.recent: list[Tensor] = []  # What was written after `texts`, as [rows] for each step
        self.origins = list(range(batch.rows))  # Each row's place in `batch`, which `select` changes
        self.forgotten = [0] * batch.rows  # How many of a text's first tokens the decoder no longer holds
        self.remaining = batch.new_tokens
        self.cursor: DocumentPlace
        self.last_tokens: Tensor
        self.inner = self._restart(self.origins)

    def _in_plan(self, places: DocumentPlace) -> DocumentPlace:
        """The places in the plan, which under a forced length lag behind those in the text."""
        return self.pace(places) if self.pace else places

    def _conditioning(self, tokens: Tensor, places: DocumentPlace) -> Tensor | None:
        return self.decoder.conditioning(tokens, self._in_plan(places), self.plans)

    def _held_tokens(self) -> list[int]:
        """How many tokens of each row's text are in the decoder's context."""
        return [len(ids) + len(self.recent) - lost for ids, lost in zip(self.texts, self.forgotten, strict=True)]

    def _padded(self, rows: list[Ids]) -> Tensor:
        return pad_sequence([torch.tensor(ids) for ids in rows], batch_first=True).to(self.decoder.lm.device)

    def _forget_where_full(self) -> None:
        """Bring `texts` up to date, and have each row whose context is full keep only the last half of it."""
        if self.recent:
            written = torch.stack(self.recent, dim=1).tolist()
            self.texts = [ids + new_ids for ids, new_ids in zip(self.texts, written, strict=True)]
            self.recent = []
        limit = self.decoder.spec.max_tokens
        for row, held in enumerate(self._held_tokens()):
            if held >= limit:
                self.forgotten[row] = len(self.texts[row]) - limit // 2

    def _restart(self, rows: list[int]) -> DecodeState:
        """A new state of those rows, which has read as much of their texts as they are to keep."""
        self._forget_where_full()
        opening = self.decoder.marks.start

        # Sentences and sections are counted over the whole texts, whatever has been forgotten.
        whole = self._padded([opening + ids for ids in self.texts])
        places = self.decoder.conditioning.locate(whole, DocumentPlace.at_start(whole))
        ends = (torch.arange(len(whole)), torch.tensor([len(ids) for ids in self.texts]))
        self.cursor = DocumentPlace(places.sentence[ends], places.section[ends])
        self.last_tokens = whole[ends]

        contexts = [opening + ids[lost:] for ids, lost in zip(self.texts, self.forgotten, strict=True)]
        tokens = self._padded(contexts)
        positions = torch.tensor(self.forgotten)[:, None] + torch.arange(tokens.shape[1])  # Of `tokens` in `whole`
        positions = positions.clamp(max=whole.shape[1] - 1).to(whole.device)
        held_places = DocumentPlace(places.sentence.gather(1, positions), places.section.gather(1, positions))
        added = self._conditioning(tokens, held_places)

        lengths = [len(contexts[row]) for row in rows]
        origins = [self.origins[row] for row in rows]
        room = self.decoder.spec.max_tokens - min(lengths) + 1
        batch = Batch(
            self.batch.lm,
            [contexts[row] for row in rows],
            [self.batch.keys[origin] for origin in origins],
            min(self.remaining, room),
            [self.batch.prompts[origin] for origin in origins],
            None if added is None else added[rows, : max(lengths)],
        )
        return self.start(batch)

    def _following_outline(self, logits: Tensor, sections: Tensor, is_between: Tensor) -> Tensor:
        """The logits where the plan alone says when a section opens and when the document ends."""
        tags = self.decoder.conditioning.tags
        places = self._in_plan(DocumentPlace(self.cursor.sentence[:, None], self.cursor.section))
        due_section = sections.gather(1, places.sentence.clamp(max=sections.shape[1] - 1))[:, 0]  # [rows]
        has_run_out = self.cursor.sentence >= self.plans.counts

        # Between sentences, EOS or the due section's tag may be forced. Elsewhere both are banned.
        forced_token = torch.where(has_run_out, self.eos_ids[0], tags[due_section].clamp(min=0))
        forced = torch.full_like(logits, -torch.inf).scatter_(1, forced_token[:, None], 0)
        prose = logits.index_fill(1, torch.cat([tags[1:], self.eos_ids]), -torch.inf)
        is_forced = is_between & (has_run_out | (due_section != self.cursor.section))
        outlined = torch.where(is_forced[:, None], forced, prose)

        has_outline = due_section > 0
        return torch.where(has_outline[:, None], outlined, logits)

    def _ending_at_stops(self, logits: Tensor, stops: Tensor) -> Tensor:
        """The logits where a row ends when it reaches its given ending, and not before."""
        tags = self.decoder.conditioning.tags[1:]
        # It may still open that ending's section. The probability of all else goes to EOS.
        ending = torch.full_like(logits, -torch.inf)
        ending[:, tags] = logits[:, tags]
        ending[:, self.decoder.lm.stops[0]] = logits.index_fill(1, tags, -torch.inf).logsumexp(1)
        logits.index_fill_(1, self.eos_ids, -torch.inf)
        has_arrived = self.cursor.sentence >= stops
        return torch.where(has_arrived[:, None], ending, logits)

    def logits(self) -> Tensor:
        logits = self.inner.logits()
        tags = self.decoder.conditioning.tags[1:]
        # As in every training document, a tag comes only between sentences, and no sentence is empty.
        is_between = torch.isin(self.last_tokens, self.edges)
        logits[:, tags] = logits[:, tags].masked_fill(~is_between[:, None], -torch.inf)
        is_empty = is_between | torch.isin(self.last_tokens, tags)
        logits[:, self.decoder.marks.boundary].masked_fill_(is_empty, -torch.inf)
        if self.plans.sections is not None:
            logits = self._following_outline(logits, self.plans.sections, is_between)
        if self.pace:
            logits.index_fill_(1, self.eos_ids, -torch.inf)
        if self.stops is not None:
            logits = self._ending_at_stops(logits, self.stops)
        return logits

    def step(self, tokens: Tensor, added: Tensor | None = None) -> None:
        self.recent.append(tokens)
        self.remaining -= 1
        places = self.decoder.conditioning.locate(tokens[:, None], self.cursor)  # [rows, 1]
        if self.pace:
            self.pace.step(self.cursor.sentence, places.sentence[:, 0])
        self.cursor = DocumentPlace(places.sentence[:, 0], places.section[:, 0])
        self.last_tokens = tokens
        conditioning = self._conditioning(tokens[:, None], places)
        if conditioning is not None:
            added = shifted(conditioning[:, 0], added)

        held_tokens = self._held_tokens()
        limit = self.decoder.spec.max_tokens
        full = [row for row, held in enumerate(held_tokens) if held >= limit]
        if not full:
            self.inner.step(tokens, added)
            return
        others = [row for row, held in enumerate(held_tokens) if held < limit]
        if not others:
            self.inner = self._restart(full)
            return
        # The other rows go on undisturbed, or their steering would depend on their neighbours.
        other_rows = torch.tensor(others, device=tokens.device)
        full_rows = torch.tensor(full, device=tokens.device)
        self.inner.select(other_rows)
        self.inner.step(tokens[other_rows], None if added is None else added[other_rows])
        self.inner = Grouped([(self.inner, other_rows), (self._restart(full), full_rows)])

    def select(self, rows: Tensor) -> None:
        """Go on with these rows. A step always follows, and replaces `last_tokens`."""
        self.inner.select(rows)
        if self.pace:
            self.pace.select(rows)
        self.plans = self.plans.only(rows)
        self.cursor = DocumentPlace(self.cursor.sentence[rows], self.cursor.section[rows])
        if self.stops is not None:
            self.stops = self.stops[rows]
        if self.recent:
            self.recent = list(torch.stack(self.recent)[:, rows])
        chosen = rows.tolist()
        self.texts = [self.texts[row] for row in chosen]
        self.forgotten = [self.forgotten[row] for row in chosen]
        self.origins = [self.origins[row] for row in chosen]
