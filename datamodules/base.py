"""The DataModule of a corpus. A subclass only says how documents become examples, and examples a batch."""

import math
import sys
from collections.abc import Iterable, Iterator
from dataclasses import asdict
from itertools import islice
from typing import TYPE_CHECKING, Any

import numpy as np

from steerlet.console import notice, progress
from steerlet.data.corpus import Corpus, describe
from steerlet.data.default import LanguageReference
from steerlet.data.documents import Document, SkipCounter
from steerlet.data.settings import SPLITS, PromptSettings, ReadSettings, Split
from steerlet.data.shards import Shard
from steerlet.data.splits import HashSplit
from steerlet.datamodules.index import DOCUMENTS_READ, Indexed, Table, cached_table
from steerlet.datamodules.order import Blocks, Example
from steerlet.datamodules.ordered import OrderedDataModule
from steerlet.datamodules.selection import Selection
from steerlet.datamodules.shares import ShardedStream, Share
from steerlet.errors import DataError, require_at_least
from steerlet.imports import source_of
from steerlet.keys import digest, permutation
from steerlet.tokenization.tokens import Tokens

if TYPE_CHECKING:
    Source = Any
else:
    Source = str  # What the command line takes


def _is_plain(value: Any) -> bool:
    if isinstance(value, list | tuple | dict):
        return all(map(_is_plain, value.items() if isinstance(value, dict) else value))
    return isinstance(value, bool | int | float | str | None)


class CorpusDataModule(OrderedDataModule):
    #: What an example is called in messages, and the `datasets` features that it has beside `id` and `document`.
    noun = "examples"
    features: dict[str, Any]
    #: What is read when no source is given.
    default: Shard = LanguageReference()
    #: Whether rows are prompts, and so need no response.
    reads_prompts = False
    #: A streamed held-out split reads this many examples for each that is wanted, to span more documents.
    held_out_surplus = 2
    #: The most that it reads where a hash makes the split, as all of them come before the first step.
    most_hashed = sys.maxsize

    def __init__(
        self,
        source: Source | None = None,
        batch_size: int = 8,
        streaming: bool | None = None,
        shuffle_documents: int = 256,
        reuse: int = 1,
        reuse_span: int = 960,
        validation_share: float = 0.05,
        test_share: float = 0.05,
        validation_examples: int = 128,
        test_examples: int = 512,
        max_documents: int | None = None,
        num_workers: int = 0,
        *,
        seed: int = 0,
        **reading: Any,
    ) -> None:
        """The corpus.

        Args:
            source: A file, a glob, a folder or a Hub dataset; from Python, also a `datasets.Dataset` or a list of
                texts or rows. By default, a small one that needs no download.
            batch_size: Examples in a batch, on each rank.
            streaming: Read the corpus as training goes, in place of indexing it first. By default, for Hub datasets
                and for more than 128 MB of text.
            shuffle_documents: How many streamed documents are shuffled together.
            reuse: How many times an epoch trains on each example. Negatives are sampled only the first time.
            reuse_span: How many examples pass before one is reused. Keep it a multiple of the number of ranks.
            validation_share: The share of documents held out for validation, where the source gives none.
            test_share: The same for the test split.
            validation_examples: The most examples that validation uses.
            test_examples: The most examples that the final test uses.
            max_documents: Use a sample of so many documents from each split that the source gives.
            num_workers: Processes that prepare batches, for each rank. A stream uses at most one.
            seed: Keys the order of examples.
        """
        super().__init__(batch_size, num_workers, seed)
        require_at_least(1, "data", batch_size=batch_size, shuffle_documents=shuffle_documents, reuse=reuse)
        require_at_least(1, "data", reuse_span=reuse_span, validation_examples=validation_examples)
        require_at_least(1, "data", max_documents=max_documents)
        require_at_least(0, "data", test_examples=test_examples, num_workers=num_workers)
        self.reuse, self.reuse_span, self.shuffle_documents = reuse, reuse_span, shuffle_documents
        self.max_documents = max_documents
        self.wanted: dict[Split, int] = {"validation": validation_examples, "test": test_examples}

        settings = ReadSettings(**reading)
        settings = PromptSettings(**asdict(settings)) if self.reads_prompts else settings
        self.corpus = Corpus(self.default if source is None else source, settings)
        self.is_remote = self.corpus.is_on_hub
        self.split = self.used_split = HashSplit.of(self.corpus.splits, validation_share, test_share)
        self.corpus.check()
        self._read_as(self.corpus.is_large and max_documents is None if streaming is None else streaming)

    def _read_as(self, streaming: bool) -> None:
        """Choose between a stream and an index, and forget what was prepared."""
        self.streaming, self.selection = streaming, Selection(self.corpus, self.max_documents, streaming)
        self.held_out, self.tables, self._indexed_tally = {}, list[Table](), SkipCounter()

    def cut(self, documents: Iterable[Document], tally: SkipCounter) -> Iterator[Example]:
        """Examples, each with its document's identity and an `id` of its own. What is left out goes in the tally."""
        raise NotImplementedError

    def cut_settings(self) -> dict[str, Any]:
        """All that `cut` depends on, beside the documents and the tokenizer."""
        raise NotImplementedError

    def fix_too_short(self) -> str:
        """What the user can do when documents give no examples."""
        raise NotImplementedError

    @property
    def fingerprint(self) -> str:
        return digest(self.corpus.fingerprints)

    @property
    def tally(self) -> SkipCounter:
        return self._indexed_tally + super().tally

    @property
    def provenance(self) -> dict[str, Any]:
        """What an evaluation needs in order to find the same documents on the same sides of the splits."""
        reading = {"settings": self.corpus.settings.as_stored(), "max_documents": self.max_documents}
        return {"data": self.corpus.name, "reading": {**reading, "split": asdict(self.used_split)}}

    def prepare(self, tokens: Tokens) -> None:
        """Build the caches, or find them built. Any number of processes may call it at once."""
        if self.held_out:
            return
        self.tokens = tokens
        for note in self.corpus.notes:  # First, since a file that was not read may be why there is too little.
            notice(note)
        self._blocks = self._prepare_streamed() if self.streaming else self._prepare_indexed()
        if not self.held_out["validation"]:
            raise self._too_short(self._indexed_tally, "validation split")
        trained = "streamed" if self.epoch_examples is None else f"{self.epoch_examples // self.reuse:,}"
        held_out = ", ".join(f"{split} {len(examples):,}" for split, examples in self.held_out.items())
        notice(f"{self.corpus.name}, in {self.noun}: training {trained}, {held_out}. {describe(self.tally)}".strip())

    def _too_short(self, tally: SkipCounter, part: str = "training split") -> DataError:
        counts = f" ({describe(tally)})" if tally else ""
        return DataError(f"the {part} of {self.corpus.name} gives no {self.noun}{counts}. {self.fix_too_short()}")

    def _own_cut(self) -> list[Any]:
        """For a user's `cut`, its code and the instance's plain settings: it may depend on any of them."""
        own = [
            kind for kind in type(self).__mro__ if "cut" in vars(kind) and not kind.__module__.startswith("steerlet.")
        ]
        if not own:
            return []
        plain = {name: repr(value) for name, value in vars(self).items() if _is_plain(value)}
        return [[[kind.__qualname__, source_of(vars(kind)["cut"])] for kind in own], plain]

    def _table(self, given: Split, only: Split | None = None, most: int | None = None) -> Table:
        """The examples of a split that the source gives: the first `most` of those that hash into `only`."""

        def documents(tally: SkipCounter, counts: SkipCounter) -> Iterator[Document]:
            with progress(f"Reading {only or given} documents") as advance:
                for document in self.selection.documents(given, tally):
                    advance(1)
                    counts[DOCUMENTS_READ] += 1
                    if only is None or self.split(document.identity()) == only:
                        yield document

        def examples(tally: SkipCounter) -> Iterator[Example]:
            # The training stream counts the bad rows of its own files.
            return islice(self.cut(documents(SkipCounter() if only else tally, tally), tally), most)

        reading = [self.corpus.settings.as_stored(), self.max_documents, only and [only, asdict(self.split)], most]
        key = [
            self.corpus.fingerprints[given],
            self.corpus.folder_labels,
            reading,
            self.noun,
            self.cut_settings(),
            self.tokens.fingerprint,
            self.tokens.start,
        ]
        table = cached_table([*key, *self._own_cut()], self.features, examples)
        self._indexed_tally += table.tally
        self.tables.append(table)
        return table

    def _hold_out(self, split: Split, table: Table, rows: Any = None) -> None:
        """The choice is the same for every seed, so that runs can be compared."""
        rows = np.arange(len(table.documents)) if rows is None else rows
        chosen = rows[permutation(("held out", split), len(rows))[: self.wanted[split]]]
        self.held_out[split] = [{**table.examples[int(row)], "epoch": 0} for row in chosen]

    def _prepare_indexed(self) -> Blocks:
        table = self._table("train")
        identities = np.unique(table.documents).tolist()
        if not identities:
            raise self._too_short(table.tally)
        if len(identities) == 1 and self.split.makes("validation"):
            raise DataError(
                f"{self.corpus.name} has one usable document, and validation needs another. Add more, or give a folder "
                "with train and validation files. In a .txt file, --data.text_unit says what a document is."
            )
        split = self.used_split = self.split.widened(identities)
        sides = {"validation": table.documents < split.low, "test": table.documents > split.high}
        for name in SPLITS[1:]:
            if name in self.corpus.splits:
                self._hold_out(name, self._table(name))
            else:
                self._hold_out(name, table, np.flatnonzero(sides[name]))
        rows = np.flatnonzero(~(sides["validation"] | sides["test"]))
        self.epoch_examples = len(rows) * self.reuse
        return Indexed(table.examples, rows, self.seed)

    def _prepare_streamed(self) -> Blocks:
        for name in SPLITS[1:]:
            most = self.wanted[name] * self.held_out_surplus
            if name in self.corpus.splits:
                self._hold_out(name, self._table(name, most=most))
            else:
                self._hold_out(name, self._table("train", name, min(most, self.most_hashed) * self.split.makes(name)))
        if not self.held_out["validation"] and self.max_documents:
            notice(f"A sample of {self.max_documents:,} leaves a stream nothing to validate on, so it is indexed.")
            self._read_as(streaming=False)
            return self._prepare_indexed()
        if not self.held_out["validation"] and not self._indexed_tally:
            raise DataError(
                f"no document of {self.corpus.name} falls in the validation split. "
                "Raise --data.validation_share, or add --data.streaming false, which suits a small corpus."
            )
        parts = self.selection.parts("train")
        documents = len(np.unique(np.concatenate([table.documents for table in self.tables])))
        if parts.unseekable:
            notice(f"Its {len(parts.unseekable):,} large shards cannot seek, so each is read from its start.")
        if parts.row_count is not None and documents:
            each = sum(len(table.documents) for table in self.tables) / documents
            self._trained_rows = parts.row_count * (self.split.high - self.split.low) / 2**63
            self.expected_examples = math.ceil(self._trained_rows * each) * self.reuse
        return ShardedStream(
            self.corpus, parts, self.split, self.cut, self.shuffle_documents, self.seed, self._too_short, self._ranks
        )

    def some_examples(self, most: int) -> Iterator[Example]:
        """From all over the training split, and the same on every rank."""
        if self.streaming:
            own = (one for one in self.selection.some() if self.split(one.identity()) == "train")
            return self.cut(sorted(own, key=Document.identity)[:most], SkipCounter())
        block = next(self._blocks(None))
        return (block.examples[int(row)] for row in block.order[:most])

    def coverage(self, visits: float | None = None) -> dict[str, Any] | None:
        """A stream's documents are those that were read, which is up to a block more than were trained on."""
        if isinstance(self._blocks, Indexed):
            order = next(self._blocks(None)).order
            visits = (self.epoch * len(order) * self.reuse + self.position.offset) if visits is None else visits
            rows = order[: math.ceil(min(visits / self.reuse, len(order)))]
            used: int | None = len(np.unique(self.tables[0].documents[rows]))
            is_whole = len(rows) == len(order)
        elif visits is None:
            used = sum(x.place.documents for x in self.positions if isinstance(x.place, Share))
            is_whole = self.epoch > 0
        else:
            is_whole = visits >= (self.expected_examples or math.inf)
            used = self.expected_examples and round(self._trained_rows * min(visits / self.expected_examples, 1))
        total = self.corpus.parts("train").row_count if self.streaming else self.tables[0].read
        drawn = self.selection.sample("train")
        total = drawn.notes["documents"] if drawn else total
        limits = {"--data.max_documents": drawn, "--trainer.max_steps": not is_whole}
        return {"documents": used, "of": total, "limited_by": [flag for flag, holds in limits.items() if holds]}
