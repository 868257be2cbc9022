"""Whole documents for a decoder: marked tokens, with a latent for each sentence.

A document longer than `max_tokens` is cut into pieces. Each later piece starts with BOS and the last quarter of the one
before, which is read but not learned, so every token is learned once and none as if it opened a document.
"""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import asdict
from itertools import chain, islice
from typing import Any, NamedTuple, Protocol

import datasets
import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from steerlet.data.documents import Document, SkipCounter
from steerlet.data.outline import Outline, Splitter, Unit
from steerlet.datamodules.loaders import ExampleBatch
from steerlet.datamodules.order import Example
from steerlet.datamodules.sentences import SentenceDataModule
from steerlet.errors import UserError, require_at_least
from steerlet.guides.time_control.conditioning import Kind, Plans, progress_latents
from steerlet.guides.time_control.encoder import Encoder
from steerlet.guides.time_control.marks import Marks
from steerlet.guides.time_control.sentence_features import Featured
from steerlet.keys import integer
from steerlet.tokenization.tokens import Ids

# Each section's name gets a token, its tag. The names are taken from the first so many documents.
_MOST_TAGS = 64
_DOCUMENTS_FOR_TAGS = 10_000
# What a question of infilling adds to its sentences: a mark for the blank, and one before the answer
_QUESTION_MARKS = 2


class HoldsMarks(Protocol):
    """A LightningModule with the tokens that mark a decoder's sentences and sections."""

    @property
    def marks(self) -> Marks: ...


class _TokenPiece(NamedTuple):
    """A stretch of a document's tokens.

    Attributes:
        ids: The tokens.
        unlearned: How many of the first are only read.
        sentence: The index of the sentence in which it starts.
        section: The number of the section in which it starts, from 1. It is 0 before the first.
    """

    ids: Ids
    unlearned: int = 0
    sentence: int = 0
    section: int = 0


class OutlineDataModule(SentenceDataModule):
    """A batch has padded `tokens`, and the `latents` of the sentences that they hold."""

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
        self.splitting: dict[str, Any] = {}  # The settings of the splitter that flags give
        if unit:
            self.splitting["unit"] = unit
        if language:
            self.splitting["language"] = language
        self.max_tokens = max_tokens
        self.keep_share = keep_share
        number = datasets.Value("int32")
        self.features = {
            "unlearned": number,
            "section": number,
            "sentence": number,
            "tokens": datasets.List(number),
            "rows": datasets.List(number),  # Those of all the document's sentences, in its piece of the store
            "piece": datasets.Value("string"),
        }

    def read_for(self, kind: Kind, encoder: Encoder | None) -> None:
        """Set the kind of decoder that the examples are for, and split documents as its encoder does."""
        of_encoder = asdict(encoder.splitter) if encoder else {}
        for name, value in self.splitting.items():
            if of_encoder.get(name, value) != value:
                raise UserError(
                    f"data.{name} is {value}, but the encoder was trained with {of_encoder[name]}. Leave it out."
                )
        self.kind = kind
        self.splitter = Splitter(**(of_encoder | self.splitting))
        self.encoder = encoder if kind == "bridge" else None
        self.read_by(self.encoder.reader if self.encoder else None)

    def connect(self, module: HoldsMarks) -> None:
        self.marks = module.marks

    def section_names(self) -> list[str]:
        """The sections that get tags: the one that most documents open with, and then the commonest.

        Where there are too many, the last is "", which stands for the rest.
        """
        counts = Counter[str]()
        counts_as_first = Counter[str]()
        for document in islice(self.selection.some(), _DOCUMENTS_FOR_TAGS):
            in_document = list(self.splitter(document).openings.values())
            counts.update(in_document)
            counts_as_first.update(in_document[:1])
        ranked = counts_as_first.most_common(1) + counts.most_common()
        names = list(dict.fromkeys(name for name, _ in ranked))
        if len(names) <= _MOST_TAGS:
            return names
        return list(dict.fromkeys([*names[: _MOST_TAGS - 1], ""]))

    def cut_settings(self) -> dict[str, Any]:
        encoder = None
        if self.encoder:
            encoder = [self.encoder.fingerprint, self.encoder.reader.key]
        shape = [self.max_tokens, self.keep_share, self.marks.sections]
        return {"kind": self.kind, "encoder": encoder, "shape": shape, **asdict(self.splitter)}

    def fix_too_short(self) -> str:
        if self.kind == "ilm":
            return "Infilling needs documents of two sentences or more."
        return "Give rows with text."

    def _latents_without_encoder(self, sentences: int) -> Tensor:
        """[sentences, latent]: how far into the document each is, or zeros for a decoder with no plan."""
        progress = progress_latents(sentences)
        return progress if self.kind == "progress" else torch.zeros_like(progress)

    def planned(self, document: Featured) -> tuple[Outline, Tensor]:
        """A document's outline as it is learned, and its latents [sentences, latent]."""
        sentence_indices = document.outline.kept(self.keep_share)
        outline = document.outline.only(sentence_indices)
        if self.encoder:
            return outline, self.encoder.latents(document.features[sentence_indices])
        return outline, self._latents_without_encoder(len(sentence_indices))

    def cut(self, documents: Iterable[Document], tally: SkipCounter) -> Iterator[Example]:
        for document in self.featured(documents):
            sentence_indices = document.outline.kept(self.keep_share)
            sentences = self.marks.spelled(document.outline.only(sentence_indices))
            if self.kind == "ilm":
                token_pieces = list(self._questions(sentences, document.identity, tally))
            else:
                token_pieces = list(self._overlapping_pieces(sentences))
            if len(token_pieces) > 1:
                tally[f"documents over {self.max_tokens} tokens learned in pieces"] += 1
            rows = document.start + np.array(sentence_indices, np.int32)
            for index, token_piece in enumerate(token_pieces):
                yield {
                    "id": integer(document.identity, index),
                    "document": document.identity,
                    "tokens": np.array(self.marks.start + token_piece.ids, np.int32),
                    "piece": document.piece,
                    "rows": rows,
                    "unlearned": token_piece.unlearned,
                    "section": token_piece.section,
                    "sentence": token_piece.sentence,
                }

    def _overlapping_pieces(self, sentences: list[Ids]) -> Iterator[_TokenPiece]:
        """A document's tokens and EOS, in pieces of which each later one reads the last quarter of the one before."""
        ids = list(chain.from_iterable(sentences))
        if self.tokens.eos is not None:
            ids.append(self.tokens.eos)

        # The sentence and the section that are open before each token
        section_of_tag = {tag: number for number, tag in enumerate(self.marks.tags, 1)}
        sentence_at = [0]
        section_at = [0]
        for token in ids:
            sentence = sentence_at[-1]
            if token == self.marks.boundary:
                sentence += 1
            sentence_at.append(sentence)
            section_at.append(section_of_tag.get(token, section_at[-1]))

        overlap = self.max_tokens // 4
        for start in range(0, max(len(ids) - overlap, 1), self.max_tokens - overlap):
            unlearned = overlap if start > 0 else 0
            yield _TokenPiece(ids[start : start + self.max_tokens], unlearned, sentence_at[start], section_at[start])

    def _questions(self, sentences: list[Ids], identity: int, tally: SkipCounter) -> Iterator[_TokenPiece]:
        """Runs of sentences that fit, each with one of them moved to the end as the answer to a blank."""
        runs: list[list[Ids]] = [[]]
        for ids in sentences:
            run_tokens = sum(map(len, runs[-1]))
            if run_tokens + len(ids) + _QUESTION_MARKS > self.max_tokens:
                runs.append([])
            runs[-1].append(ids)
        for run_index, run in enumerate(runs):
            if len(run) < 2:
                tally["sentences with no neighbour to infill beside skipped"] += len(run)
                continue
            blank = integer(identity, "blank", run_index) % len(run)
            question = self.marks.question(run[:blank], run[blank + 1 :])
            yield _TokenPiece(question + run[blank])

    def _latents(self, example: Example) -> Tensor:
        """[sentences, latent], of the sentences that an example's tokens end, and of the next one."""
        rows = np.asarray(example["rows"])
        sentences_ended = list(example["tokens"]).count(self.marks.boundary)
        sentences = slice(example["sentence"], example["sentence"] + sentences_ended + 1)
        if not (self.encoder and self.store):
            return self._latents_without_encoder(len(rows))[sentences]
        wanted_rows = rows[sentences]
        if len(wanted_rows) == 0:  # The example starts after the last sentence.
            wanted_rows = rows[-1:]
        (features,) = self.store.gather([(example["piece"], wanted_rows)])
        return self.encoder.latents(torch.from_numpy(features))

    def collate(self, examples: list[Example]) -> ExampleBatch:
        tokens = [torch.tensor(example["tokens"], dtype=torch.long) for example in examples]
        latents = [self._latents(example) for example in examples]
        sentences_left = [len(example["rows"]) - example["sentence"] for example in examples]
        plans = Plans.of(latents, sentences_left)
        return {
            "tokens": pad_sequence(tokens, batch_first=True),  # [examples, longest]
            "lengths": torch.tensor([len(ids) for ids in tokens]),
            "unlearned": torch.tensor([example["unlearned"] for example in examples]),
            "sections": torch.tensor([example["section"] for example in examples]),
            "latents": plans.latents,  # [examples, sentences, latent]
            "counts": plans.counts,
        }
