"""The DataModule that every recipe shares. A subclass only says how documents become examples, and examples a batch."""

from collections.abc import Iterable, Iterator
from dataclasses import asdict
from functools import partial
from itertools import islice
from typing import Any, Literal

import numpy as np
from lightning.pytorch import LightningDataModule

from steerlet.console import notice, progress
from steerlet.data.corpus import Corpus, describe
from steerlet.data.default import LanguageReference
from steerlet.data.documents import Document, Tally
from steerlet.data.settings import SPLITS, ReadSettings, Split
from steerlet.data.shards import Shard
from steerlet.data.splits import HashSplit
from steerlet.datamodules.feed import Batch, Feed, Ready
from steerlet.datamodules.index import Indexed, Table, cached_table
from steerlet.datamodules.order import Blocks, Example, Place, Position, batches
from steerlet.datamodules.streaming import Streamed
from steerlet.errors import DataError, require_at_least
from steerlet.evaluation.held_out import PADDING_ROW
from steerlet.keys import digest, permutation
from steerlet.lm.tokens import Tokens

_MOST_INDEXED_BYTES = 2**27
# A streamed held-out split is read until it has this many examples for each that is wanted, to span more documents.
_HELD_OUT_SURPLUS = 2


class CorpusDataModule(LightningDataModule):
    #: What an example is called in messages, and the `datasets` features that it has beside `id` and `document`.
    noun = "examples"
    features: dict[str, Any]
    #: What is read when no source is given.
    default: Shard = LanguageReference()
    #: Whether a training batch holds the next one, as `following`.
    looks_ahead = False

    def __init__(
        self,
        source: str | None = None,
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
        text_column: str = "text",
        label_column: str = "label",
        encoding: str = "utf-8",
        text_unit: Literal["auto", "line", "paragraph", "file"] = "auto",
        on_bad_row: Literal["refuse", "skip"] = "refuse",
        subset: str | None = None,
        seed: int = 0,
    ) -> None:
        """The corpus.

        Args:
            source: A file, a glob, a folder or a Hub dataset. By default, a small one that needs no download.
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
            max_documents: Read only the first so many documents of each split that the source gives.
            num_workers: Processes that prepare batches, for each rank. A stream uses at most one.
            text_column: The column that holds the text.
            label_column: The column that holds the label, where there is one.
            encoding: The encoding of files that have no BOM, such as cp1252.
            text_unit: What one document is in a .txt file. `auto` takes each file in a folder of many small ones, and
                otherwise each line.
            on_bad_row: Refuse a row that cannot be read, or skip and count it.
            subset: The configuration of a Hub dataset that has several.
            seed: Keys the order of examples.
        """
        super().__init__()
        require_at_least(1, "data", batch_size=batch_size, shuffle_documents=shuffle_documents, reuse=reuse)
        require_at_least(1, "data", reuse_span=reuse_span, validation_examples=validation_examples)
        require_at_least(1, "data", max_documents=max_documents)
        require_at_least(0, "data", test_examples=test_examples, num_workers=num_workers)
        self.batch_size, self.num_workers, self.seed = batch_size, num_workers, seed
        self.reuse, self.reuse_span, self.shuffle_documents = reuse, reuse_span, shuffle_documents
        self.max_documents = max_documents
        self.wanted: dict[Split, int] = {"validation": validation_examples, "test": test_examples}

        columns = {"text_column": text_column, "label_column": label_column, "encoding": encoding}
        reading = ReadSettings(**columns, text_unit=text_unit, on_bad_row=on_bad_row, subset=subset)
        self.corpus = Corpus(self.default if source is None else source, reading)
        self.split = self.used_split = HashSplit.of(self.corpus.splits, validation_share, test_share)
        self.corpus.check()
        is_large = sum(shard.size for shards in self.corpus.splits.values() for shard in shards) > _MOST_INDEXED_BYTES
        self.streaming = max_documents is None and (is_large if streaming is None else streaming)
        self.shard_fingerprints = {
            split: [shard.fingerprint(thorough=not is_large) for shard in shards]
            for split, shards in self.corpus.splits.items()
        }

        self.position = self._fetched = Position()
        self.held_out: dict[Split, list[Example]] = {}
        self.epoch_examples: int | None = None
        self._indexed_tally = Tally()
        self._feed: Feed | None = None

    def cut(self, documents: Iterable[Document], tally: Tally) -> Iterator[Example]:
        """Examples, each with its document's identity and an `id` of its own. What is left out goes in the tally."""
        raise NotImplementedError

    def cut_settings(self) -> dict[str, Any]:
        """All that `cut` depends on, beside the documents and the tokenizer."""
        raise NotImplementedError

    def fix_too_short(self) -> str:
        """What the user can do when documents give no examples."""
        raise NotImplementedError

    def collate(self, examples: list[Example]) -> Batch:
        raise NotImplementedError

    @property
    def fingerprint(self) -> str:
        return digest(self.shard_fingerprints)

    @property
    def epoch(self) -> int:
        """How many whole epochs have been trained on."""
        return self.position.place.epoch if self.position.place else 0

    @property
    def tally(self) -> Tally:
        return self._indexed_tally + Tally(self.position.place.tally if self.position.place else {})

    @property
    def provenance(self) -> dict[str, Any]:
        """What an evaluation needs in order to find the same documents on the same sides of the splits."""
        reading = {"settings": asdict(self.corpus.settings), "max_documents": self.max_documents}
        return {"data": self.corpus.name, "reading": {**reading, "split": asdict(self.used_split)}}

    def prepare(self, tokens: Tokens) -> None:
        """Build the caches, or find them built. Any number of processes may call it at once."""
        if self.held_out:
            return
        self.tokens = tokens
        self._blocks: Blocks = self._prepare_streamed() if self.streaming else self._prepare_indexed()
        if not self.held_out["validation"]:
            raise self._too_short(self._indexed_tally, "validation split")
        trained = "streamed" if self.epoch_examples is None else f"{self.epoch_examples // self.reuse:,}"
        held_out = ", ".join(f"{split} {len(examples):,}" for split, examples in self.held_out.items())
        for note in self.corpus.notes:
            notice(note)
        notice(f"{self.corpus.name}, in {self.noun}: training {trained}, {held_out}. {describe(self.tally)}".strip())

    def _too_short(self, tally: Tally, part: str = "training split") -> DataError:
        counts = f" ({describe(tally)})" if tally else ""
        return DataError(f"the {part} of {self.corpus.name} gives no {self.noun}{counts}. {self.fix_too_short()}")

    def _table(self, given: Split, only: Split | None = None, most: int | None = None) -> Table:
        """The examples of a split that the source gives: the first `most` of those that hash into `only`."""

        def documents(tally: Tally) -> Iterator[Document]:
            with progress(f"Reading {only or given} documents") as advance:
                for document in islice(self.corpus.documents(self.corpus.splits[given], tally), self.max_documents):
                    advance(1)
                    if only is None or self.split(document.identity()) == only:
                        yield document

        def examples(tally: Tally) -> Iterator[Example]:
            # The training stream counts the bad rows of its own files.
            return islice(self.cut(documents(Tally() if only else tally), tally), most)

        reading = [asdict(self.corpus.settings), self.max_documents, only and [only, asdict(self.split)], most]
        key = [self.shard_fingerprints[given], reading, self.noun, self.cut_settings(), self.tokens.fingerprint]
        table = cached_table(key, self.features, examples)
        self._indexed_tally += table.tally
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
            most = self.wanted[name] * _HELD_OUT_SURPLUS
            if name in self.corpus.splits:
                self._hold_out(name, self._table(name, most=most))
            else:
                self._hold_out(name, self._table("train", name, most if self.split.makes(name) else 0))
        if not self.held_out["validation"] and not self._indexed_tally:
            raise DataError(
                f"no document of {self.corpus.name} falls in the validation split. "
                "Raise --data.validation_share, or add --data.streaming false, which suits a small corpus."
            )
        return Streamed(self.corpus, self.split, self.cut, self.shuffle_documents, self.seed, self._too_short)

    def setup(self, stage: str) -> None:
        assert self.trainer is not None
        self.prepare(self.trainer.lightning_module.tokens)  # type: ignore[arg-type]

    def _ranks(self) -> tuple[int, int]:
        return (self.trainer.global_rank, self.trainer.world_size) if self.trainer else (0, 1)

    def train_dataloader(self) -> Feed:
        rank, ranks = self._ranks()
        visits = partial(batches, self._blocks, self.position, self.batch_size * ranks, self.reuse, self.reuse_span)
        workers = min(self.num_workers, 1) if self.streaming else self.num_workers
        self._feed = Feed(visits, self.collate, rank, ranks, workers, self.looks_ahead)
        return self._feed

    def _held_out_batches(self, split: Split) -> Ready:
        """Batches hold the same rows on any number of ranks. A rank that would run short repeats one, as padding."""
        rank, ranks = self._ranks()
        examples, size = self.held_out[split], self.batch_size
        own = []
        for round_start in range(0, len(examples), size * ranks):
            rows = list(range(len(examples))[round_start + rank * size :][:size])
            own.append({**self.collate([examples[row] for row in rows or [0]]), "rows": rows or [PADDING_ROW]})
        return Ready(own)

    def val_dataloader(self) -> Ready:
        return self._held_out_batches("validation")

    def test_dataloader(self) -> Ready:
        return self._held_out_batches("test")

    def transfer_batch_to_device(self, batch: Batch, device: Any, dataloader_idx: int) -> Batch:
        if "error" in batch:
            raise batch["error"]
        self._fetched = batch.pop("position", self._fetched)
        return {key: value.to(device) if hasattr(value, "to") else value for key, value in batch.items()}

    def commit(self) -> None:
        """The optimiser has stepped, so the batches up to here are done with."""
        self.position = self._fetched

    def state_dict(self) -> dict[str, Any]:
        return asdict(self.position)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        place = state_dict["place"]
        self.position = self._fetched = Position(place and Place(**place), state_dict["offset"])

    def teardown(self, stage: str) -> None:
        if self._feed:
            self._feed.close()

    def on_exception(self, exception: BaseException) -> None:
        self.teardown("fit")
