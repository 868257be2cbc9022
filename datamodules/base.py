"""The DataModule of a corpus. A subclass only says how documents become examples, and examples a batch."""

import math
import sys
from collections.abc import Iterable, Iterator
from dataclasses import asdict
from itertools import islice
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from steerlet.console import notice, progress
from steerlet.data.corpus import Corpus, describe
from steerlet.data.default import LanguageReference
from steerlet.data.documents import Document, SkipCounter
from steerlet.data.settings import PromptSettings, ReadSettings, Split
from steerlet.data.shards import Shard
from steerlet.data.splits import HELD_OUT_SPLITS, IDENTITIES, HashSplit
from steerlet.datamodules.index import DOCUMENTS_READ, ExampleTable, Indexed, cached_table
from steerlet.datamodules.order import Blocks, Example
from steerlet.datamodules.ordered import OrderedDataModule
from steerlet.datamodules.selection import Selection
from steerlet.datamodules.stream import ShardedStream
from steerlet.errors import DataError, require_at_least
from steerlet.imports import source_of
from steerlet.keys import digest, permutation
from steerlet.tokenization.tokens import Tokens

if TYPE_CHECKING:
    Source = Any
else:
    Source = str  # What the command line takes


class _Covered(NamedTuple):
    """How many documents some visits come from, where that is known, and whether they make a whole epoch."""

    documents: int | None
    is_whole: bool


def _is_plain(value: Any) -> bool:
    """Whether a value is made of numbers, texts and None alone, so that its `repr` says all of it."""
    if isinstance(value, dict):
        return all(map(_is_plain, value.items()))
    if isinstance(value, list | tuple):
        return all(map(_is_plain, value))
    return isinstance(value, bool | int | float | str | None)


class CorpusDataModule(OrderedDataModule):
    """Reads a corpus, splits it, and cuts it into examples: all at the start, into an index, or as a stream."""

    #: What an example is called in messages.
    noun = "examples"
    #: The `datasets` features that an example has beside `id` and `document`.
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
        self.reuse = reuse
        self.reuse_span = reuse_span
        self.shuffle_documents = shuffle_documents
        self.max_documents = max_documents
        self.wanted: dict[Split, int] = {"validation": validation_examples, "test": test_examples}

        settings = ReadSettings(**reading)
        if self.reads_prompts:
            settings = PromptSettings(**asdict(settings))
        self.corpus = Corpus(self.default if source is None else source, settings)
        self.is_remote = self.corpus.is_on_hub
        self.split = HashSplit.of(self.corpus.splits, validation_share, test_share)
        # An index widens the split where chance would leave a held-out side empty.
        self.used_split = self.split
        self.corpus.check()
        if streaming is None:
            streaming = self.corpus.is_large and max_documents is None
        self._read_as(streaming)

    def _read_as(self, streaming: bool) -> None:
        """Choose between a stream and an index, and forget what was prepared."""
        self.streaming = streaming
        self.selection = Selection(self.corpus, self.max_documents, streaming)
        self.held_out = {}
        self.tables: list[ExampleTable] = []  # In an index, the first holds the training examples.
        self._indexed_tally = SkipCounter()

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
        reading = {
            "settings": self.corpus.settings.as_stored(),
            "max_documents": self.max_documents,
            "split": asdict(self.used_split),
        }
        return {"data": self.corpus.name, "reading": reading}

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

        trained = "streamed"
        if self.epoch_examples is not None:
            trained = f"{self.epoch_examples // self.reuse:,}"
        held_out = ", ".join(f"{split} {len(examples):,}" for split, examples in self.held_out.items())
        notice(f"{self.corpus.name}, in {self.noun}: training {trained}, {held_out}. {describe(self.tally)}".strip())

    def _too_short(self, tally: SkipCounter, what: str = "training split") -> DataError:
        """The error for a split that gives no examples."""
        counts = f" ({describe(tally)})" if tally else ""
        return DataError(f"the {what} of {self.corpus.name} gives no {self.noun}{counts}. {self.fix_too_short()}")

    def _key_of_users_cut(self) -> list[Any]:
        """What a user's own `cut` may depend on: its code, and the instance's plain attributes. Ours adds nothing."""
        sources = []
        for cls in type(self).__mro__:
            if "cut" in vars(cls) and not cls.__module__.startswith("steerlet."):
                sources.append([cls.__qualname__, source_of(vars(cls)["cut"])])
        if not sources:
            return []
        attributes = {name: repr(value) for name, value in vars(self).items() if _is_plain(value)}
        return [sources, attributes]

    def _table_key(self, source_split: Split, hashed_split: Split | None, most: int | None) -> list[Any]:
        """All that the examples of `_table` depend on."""
        hashing = None
        if hashed_split is not None:
            hashing = [hashed_split, asdict(self.split)]
        return [
            self.corpus.fingerprints[source_split],
            self.corpus.folder_labels,
            [self.corpus.settings.as_stored(), self.max_documents, hashing, most],
            self.noun,
            self.cut_settings(),
            self.tokens.fingerprint,
            self.tokens.start,
            *self._key_of_users_cut(),
        ]

    def _table(self, source_split: Split, hashed_split: Split | None = None, most: int | None = None) -> ExampleTable:
        """The examples of a split that the source gives, from the cache. The table is also added to `tables`.

        Args:
            source_split: The split to read.
            hashed_split: Take only the documents that the hash puts in this split.
            most: Take only the first so many examples.
        """

        def documents(tally: SkipCounter) -> Iterator[Document]:
            # `tally` counts the documents that are read and the rows that are skipped.
            # A hashed split lies in the training stream's files, and that stream will count their bad rows.
            row_tally = SkipCounter() if hashed_split else tally
            with progress(f"Reading {hashed_split or source_split} documents") as advance:
                for document in self.selection.documents(source_split, row_tally):
                    advance(1)
                    tally[DOCUMENTS_READ] += 1
                    if hashed_split is None or self.split(document.identity()) == hashed_split:
                        yield document

        def examples(tally: SkipCounter) -> Iterator[Example]:
            return islice(self.cut(documents(tally), tally), most)

        table = cached_table(self._table_key(source_split, hashed_split, most), self.features, examples)
        self._indexed_tally += table.tally
        self.tables.append(table)
        return table

    def _hold_out(self, split: Split, table: ExampleTable, rows: NDArray[np.intp] | None = None) -> None:
        """Choose a held-out split's examples among a table's `rows`. All seeds choose alike, so runs compare."""
        if rows is None:
            rows = np.arange(len(table.documents))
        shuffled = rows[permutation(("held out", split), len(rows))]
        self.held_out[split] = [{**table.examples[int(row)], "epoch": 0} for row in shuffled[: self.wanted[split]]]

    def _prepare_indexed(self) -> Blocks:
        """Cut the whole corpus, hold examples out, and give the blocks of the rest."""
        table = self._table("train")
        identities = np.unique(table.documents).tolist()
        if not identities:
            raise self._too_short(table.tally)
        if len(identities) == 1 and self.split.makes("validation"):
            raise DataError(
                f"{self.corpus.name} has one usable document, and validation needs another. Add more, or give a folder "
                "with train and validation files. In a .txt file, --data.text_unit says what a document is."
            )
        self.used_split = self.split.widened(identities)
        is_hashed_into = {  # Each is [examples].
            "validation": table.documents < self.used_split.low,
            "test": table.documents > self.used_split.high,
        }
        for split in HELD_OUT_SPLITS:
            if split in self.corpus.splits:
                self._hold_out(split, self._table(split))
            else:
                self._hold_out(split, table, np.flatnonzero(is_hashed_into[split]))
        training_rows = np.flatnonzero(~(is_hashed_into["validation"] | is_hashed_into["test"]))
        self.epoch_examples = len(training_rows) * self.reuse
        return Indexed(table.examples, training_rows, self.seed)

    def _streamed_held_out_table(self, split: Split) -> ExampleTable:
        """Enough examples to choose a stream's held-out split from."""
        most = self.wanted[split] * self.held_out_surplus
        if split in self.corpus.splits:
            return self._table(split, most=most)
        # With a share of 0, the search for an example would read the whole corpus.
        most = min(most, self.most_hashed) if self.split.makes(split) else 0
        return self._table("train", hashed_split=split, most=most)

    def _estimate_epoch(self, row_count: int | None) -> None:
        """Guess how many examples a stream of so many rows has, by those that its held-out documents gave."""
        identities = np.concatenate([table.documents for table in self.tables])  # [examples]
        document_count = len(np.unique(identities))
        if row_count is None or document_count == 0:
            return
        examples_per_document = len(identities) / document_count
        self._trained_rows = row_count * (self.split.high - self.split.low) / IDENTITIES
        self.expected_examples = math.ceil(self._trained_rows * examples_per_document) * self.reuse

    def _prepare_streamed(self) -> Blocks:
        """Cut the held-out examples alone, and give the blocks that read the rest as training goes."""
        for split in HELD_OUT_SPLITS:
            self._hold_out(split, self._streamed_held_out_table(split))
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
        if parts.unseekable:
            notice(f"Its {len(parts.unseekable):,} large shards cannot seek, so each is read from its start.")
        self._estimate_epoch(parts.row_count)
        return ShardedStream(
            self.corpus, parts, self.split, self.cut, self.shuffle_documents, self.seed, self._too_short, self._ranks
        )

    def some_examples(self, most: int) -> Iterator[Example]:
        """Training examples from all over the corpus, the same on every rank: `most`, or a stream's documents'."""
        if not self.streaming:
            block = next(self._blocks(None))
            return (block.examples[int(row)] for row in block.order[:most])
        documents = [document for document in self.selection.some() if self.split(document.identity()) == "train"]
        documents.sort(key=Document.identity)  # The hash is a shuffle.
        return self.cut(documents[:most], SkipCounter())

    def _covered_of_index(self, visits: float | None) -> _Covered:
        first_epoch = next(self._blocks(None)).order
        if visits is None:
            visits = self.epoch * len(first_epoch) * self.reuse + self.position.offset
        example_count = math.ceil(min(visits / self.reuse, len(first_epoch)))
        identities = self.tables[0].documents[first_epoch[:example_count]]
        return _Covered(len(np.unique(identities)), is_whole=example_count == len(first_epoch))

    def _covered_of_stream(self, visits: float | None) -> _Covered:
        """So far, it counts the documents that were read, which is up to a block more than were trained on."""
        if visits is None:
            return _Covered(sum(share.documents for share in self._shares), is_whole=self.epoch > 0)
        if not self.expected_examples:
            return _Covered(self.expected_examples, is_whole=visits == math.inf)
        epochs = visits / self.expected_examples
        return _Covered(round(self._trained_rows * min(epochs, 1)), is_whole=visits >= self.expected_examples)

    def coverage(self, visits: float | None = None) -> dict[str, Any] | None:
        """As in the base class, with the flags that the run is `limited_by`."""
        if self.streaming:
            covered = self._covered_of_stream(visits)
            total = self.corpus.parts("train").row_count
        else:
            covered = self._covered_of_index(visits)
            total = self.tables[0].documents_read

        limited_by = []
        drawn = self.selection.sample("train")
        if drawn is not None:
            total = drawn.notes["documents"]
            limited_by.append("--data.max_documents")
        if not covered.is_whole:
            limited_by.append("--trainer.max_steps")
        return {"documents": covered.documents, "of": total, "limited_by": limited_by}
