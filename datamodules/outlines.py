"""Whole documents for a decoder: marked tokens, with a latent for each sentence.

A document longer than `max_tokens` is cut into pieces. Each later piece starts with BOS and the last quarter of the one
before, which is read but not learned, so every token is learned once and none as if it opened a document.
"""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import asdict
from itertools import accumulate, islice
from typing import Any

import datasets
import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from steerlet.data.documents import Document, SkipCounter
from steerlet.data.outline import Outline, Splitter, Unit
from steerlet.datamodules.loaders import Batch
from steerlet.datamodules.order import Example
from steerlet.datamodules.sentences import SentenceDataModule
from steerlet.errors import UserError, require_at_least
from steerlet.guides.time_control.conditioning import Kind, Plans, progress_latents
from steerlet.guides.time_control.encoder import Encoder
from steerlet.guides.time_control.marks import Marks
from steerlet.guides.time_control.sentence_features import Featured
from steerlet.keys import integer
from steerlet.tokenization.tokens import Ids

_MOST_TAGS = 64
_DOCUMENTS_FOR_TAGS = 10_000


class OutlineDataModule(SentenceDataModule):
    noun = "pieces of documents"

    def __init__(
        self,
        unit: Unit | None = None,
        language: str | None = None,
        max_tokens: int = 512,
        keep_share: float = 1.0,
        **kwargs: Any,
    ) -> None:
        """The documents.

        Args:
            unit: What ends in a boundary: a sentence, or a section such as a turn. By default the encoder's.
            language: The code of the language whose rules split sentences. By default the encoder's, or en.
            max_tokens: The decoder's context. Longer documents are learned in overlapping pieces.
            keep_share: Shorten each section to this share of its sentences, rounded up, to learn more of them in a
                given time.
        """
        require_at_least(8, "data", max_tokens=max_tokens)
        if not 0 < keep_share <= 1:
            raise UserError(f"data.keep_share is {keep_share}, but must be above 0 and at most 1.")
        super().__init__(**kwargs)
        self.splitting: dict[str, Any] = {k: v for k, v in {"unit": unit, "language": language}.items() if v}
        self.max_tokens, self.keep_share = max_tokens, keep_share
        numbers = dict.fromkeys(("unlearned", "section", "sentence"), datasets.Value("int32"))
        lists = dict.fromkeys(("tokens", "rows"), datasets.List(datasets.Value("int32")))
        self.features = {**numbers, **lists, "piece": datasets.Value("string")}

    def read_for(self, kind: Kind, encoder: Encoder | None) -> None:
        """Split documents as the encoder does."""
        own = asdict(encoder.splitter) if encoder else {}
        for name, value in self.splitting.items():
            if own.get(name, value) != value:
                raise UserError(f"data.{name} is {value}, but the encoder was trained with {own[name]}. Leave it out.")
        self.kind, self.splitter = kind, Splitter(**{**own, **self.splitting})
        self.encoder = encoder if kind == "bridge" else None
        self.read_by(self.encoder.reader if self.encoder else None)

    def connect(self, module: Any) -> None:
        self.marks: Marks = module.marks

    def section_names(self) -> list[str]:
        """The one that most documents open with, then the commonest. Past the most tags, "" stands for the rest."""
        counts, firsts = Counter[str](), Counter[str]()
        for document in islice(self.selection.some(), _DOCUMENTS_FOR_TAGS):
            names = list(self.splitter(document).openings.values())
            counts.update(names)
            firsts.update(names[:1])
        names = list(dict.fromkeys(name for name, _ in [*firsts.most_common(1), *counts.most_common()]))
        return names if len(names) <= _MOST_TAGS else list(dict.fromkeys([*names[: _MOST_TAGS - 1], ""]))

    def cut_settings(self) -> dict[str, Any]:
        encoder = self.encoder and [self.encoder.fingerprint, self.encoder.reader.key]
        shape = [self.max_tokens, self.keep_share, self.marks.sections]
        return {"kind": self.kind, "encoder": encoder, "shape": shape, **asdict(self.splitter)}

    def fix_too_short(self) -> str:
        return "Infilling needs documents of two sentences or more." if self.kind == "ilm" else "Give rows with text."

    def planned(self, found: Featured) -> tuple[Outline, Tensor]:
        """The document as it is learned, and its latents. A decoder with no plan gets zeros."""
        kept = found.outline.kept(self.keep_share)
        if self.encoder:
            return found.outline.only(kept), self.encoder.latents(found.features[kept])
        return found.outline.only(kept), progress_latents(len(kept)) * (self.kind == "progress")

    def cut(self, documents: Iterable[Document], tally: SkipCounter) -> Iterator[Example]:
        for found in self.featured(documents):
            kept = found.outline.kept(self.keep_share)
            sentences, rows = self.marks.spelled(found.outline.only(kept)), found.start + np.array(kept, np.int32)
            pieces = list(
                self._questions(sentences, found.identity, tally) if self.kind == "ilm" else self._pieces(sentences)
            )
            tally[f"documents over {self.max_tokens} tokens learned in pieces"] += len(pieces) > 1
            for number, (ids, unlearned, sentence, section) in enumerate(pieces):
                yield {
                    "id": integer(found.identity, number),
                    "document": found.identity,
                    "tokens": np.array(self.marks.start + ids, np.int32),
                    "piece": found.piece,
                    "rows": rows,
                    "unlearned": unlearned,
                    "section": section,
                    "sentence": sentence,
                }

    def _pieces(self, sentences: list[Ids]) -> Iterator[tuple[Ids, int, int, int]]:
        """Each piece's tokens, how many of them are only read, and the sentence and section in which it starts."""
        ids = [token for sentence in sentences for token in sentence]
        ids += [] if self.tokens.eos is None else [self.tokens.eos]
        tags = {tag: number for number, tag in enumerate(self.marks.tags, 1)}
        ended = list(accumulate((token == self.marks.boundary for token in ids), initial=0))
        opened = list(accumulate(ids, lambda section, token: tags.get(token, section), initial=0))
        overlap = self.max_tokens // 4
        for start in range(0, max(len(ids) - overlap, 1), self.max_tokens - overlap):
            yield ids[start : start + self.max_tokens], overlap if start else 0, ended[start], opened[start]

    def _questions(
        self, sentences: list[Ids], identity: int, tally: SkipCounter
    ) -> Iterator[tuple[Ids, int, int, int]]:
        """Runs of sentences that fit, each with one of them moved to the end as the answer to a blank."""
        runs: list[list[Ids]] = [[]]
        for ids in sentences:
            if sum(map(len, runs[-1])) + len(ids) + 2 > self.max_tokens:
                runs.append([])
            runs[-1].append(ids)
        for number, run in enumerate(runs):
            if len(run) < 2:
                tally["sentences with no neighbour to infill beside skipped"] += len(run)
                continue
            gap = integer(identity, "blank", number) % len(run)
            yield self.marks.question(run[:gap], run[gap + 1 :]) + run[gap], 0, 0, 0

    def _latents(self, example: Example) -> Tensor:
        """Of the sentences that the piece holds, and of the next one."""
        rows, piece = np.asarray(example["rows"]), example["piece"]
        own = slice(example["sentence"], example["sentence"] + list(example["tokens"]).count(self.marks.boundary) + 1)
        if not (self.encoder and self.store):
            return progress_latents(len(rows))[own] * (self.kind == "progress")
        return self.encoder.latents(
            torch.from_numpy(self.store.gather([(piece, rows[own] if len(rows[own]) else rows[-1:])])[0])
        )

    def collate(self, examples: list[Example]) -> Batch:
        pieces = [torch.tensor(example["tokens"], dtype=torch.long) for example in examples]
        plans = Plans.of(list(map(self._latents, examples)), [len(x["rows"]) - x["sentence"] for x in examples])
        return {
            "tokens": pad_sequence(pieces, batch_first=True),
            "lengths": torch.tensor(list(map(len, pieces))),
            "unlearned": torch.tensor([example["unlearned"] for example in examples]),
            "sections": torch.tensor([example["section"] for example in examples]),
            "latents": plans.latents,
            "counts": plans.counts,
        }
