"""The written data of a policy. It is written once, into the run's folder, and read from there ever after."""

import os
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from filelock import FileLock

from steerlet.console import counted, notice
from steerlet.data.cases import named_rules
from steerlet.data.corpus import Corpus, describe
from steerlet.data.documents import Document, SkipCounter
from steerlet.data.lines import read_utf8_lines
from steerlet.data.rules import Rule, rules_as_text
from steerlet.data.sample import capped
from steerlet.data.settings import PromptSettings, ReadSettings, Split
from steerlet.datamodules.base import Source
from steerlet.datamodules.index import Indexed
from steerlet.datamodules.loaders import ExampleBatch
from steerlet.datamodules.order import Example
from steerlet.datamodules.ordered import OrderedDataModule
from steerlet.errors import DataError, require_at_least
from steerlet.evaluation.checker import Checker
from steerlet.guides.policy.replies import rechecked, refuse_unwritable_rules
from steerlet.guides.policy.rows import WRITTEN, WrittenRow, is_written_data, read_rows, write_rows
from steerlet.guides.policy.situations import Situations, demands_against, fits
from steerlet.guides.policy.writing import LABELLED, UNLABELLED
from steerlet.keys import digest, integer, permutation
from steerlet.storage import write_text
from steerlet.tokenization.tokens import Tokens


class Author(Protocol):
    """What this needs of its LightningModule, which holds the rules and the writer."""

    @property
    def checker(self) -> Checker: ...

    @property
    def writers(self) -> list[str]:
        """Names the LM and the writer."""

    def write_data(self, users_rows: Sequence[WrittenRow], journal: Path, seed: int) -> list[WrittenRow]: ...


def _must_be_short(rules: Sequence[Rule]) -> bool:
    """Whether a reply under these rules can fail by being too long, and never by being too short."""
    checks = [rule.check for rule in rules if rule.check]
    return any(check.max_words for check in checks) and not any(check.min_words for check in checks)


class WrittenDataModule(OrderedDataModule):
    """The written requests of a policy, each in a drawn situation.

    A batch has `chats` that await a reply, their `responses`, whether each `is_taught` or is not to change, and whether
    it `must_be_short`.
    """

    author: Author

    def __init__(
        self,
        source: Source | None = None,
        batch_size: int = 16,
        validation_examples: int = 64,
        test_examples: int = 128,
        max_documents: int | None = 1000,
        *,
        folder: str | os.PathLike[str] = ".",
        seed: int = 0,
        **reading: Any,
    ) -> None:
        """The requests.

        Args:
            source: Real requests or conversations, which join the written ones. A `rules` column may name the rules
                that apply to each. Or the written.jsonl of a run, which is then all the data.
            batch_size: Examples in a batch, on each rank.
            validation_examples: The most requests that validation uses.
            test_examples: The most requests that the verdict is on. With 0 there is none.
            max_documents: Use a sample of so many rows of the source. The writer replies to each.
            folder: Where the written data is kept.
            seed: Keys the writer's draws and the order of examples.
        """
        super().__init__(batch_size, num_workers=0, seed=seed)
        require_at_least(1, "data", batch_size=batch_size, validation_examples=validation_examples)
        require_at_least(0, "data", test_examples=test_examples, max_documents=max_documents)
        self.wanted: dict[Split, int] = {"validation": validation_examples, "test": test_examples}
        self.max_documents = max_documents
        self.path = Path(folder) / WRITTEN
        self.edited_data: Path | None = None
        self.corpus: Corpus | None = None
        if is_written_data(source):
            self.edited_data = Path(str(source)).expanduser()
        elif source is not None:
            self.corpus = Corpus(source, PromptSettings(**asdict(ReadSettings(**reading))))
            self.corpus.check()
        self.rows: list[WrittenRow] = []

    @classmethod
    def linked(cls, values: dict[str, Any]) -> dict[str, Any]:
        return {"folder": values["run_dir"]}

    def uses_template(self, tokens: Tokens) -> bool:
        return True

    def connect(self, module: Author) -> None:
        self.author = module

    @property
    def _source_fingerprint(self) -> Any:
        if self.edited_data:
            return list(read_utf8_lines(self.edited_data))
        if self.corpus is None:
            return None
        return [self.corpus.fingerprints, self.corpus.settings.as_stored(), self.max_documents]

    @property
    def fingerprint(self) -> str:
        written = list(read_utf8_lines(self.path)) if self.path.exists() else None
        return digest([self._source_fingerprint, written])

    @property
    def provenance(self) -> dict[str, Any]:
        return {"data": "model-written requests" + (", and a user's own" if self.corpus else "")}

    def _requests_in(self, document: Document) -> list[WrittenRow]:
        """Each of the user's turns, after the conversation that it had."""
        rules = self.author.checker.rules
        turns = document.turns or [{"role": "user", "content": document.text}]
        messages = [dict(turn) for turn in turns]
        for message in messages:
            message.pop("rules", None)
        rows = []
        for place, turn in enumerate(turns):
            if turn["role"] == "user" and turn["content"].strip():
                names = named_rules(turn.get("rules", document.rules), rules, document.place)
                origin = UNLABELLED if names is None else LABELLED
                rows.append(
                    WrittenRow(turn["content"], rules=tuple(names or ()), origin=origin, earlier=messages[:place])
                )
        return rows

    def _users_requests(self) -> list[WrittenRow]:
        if self.corpus is None:
            return []
        for note in self.corpus.notes:
            notice(note)
        tally = SkipCounter()
        rows = []
        for document in capped(self.corpus, "train", self.max_documents, tally):
            for row in self._requests_in(document):
                if self._fits(row):
                    rows.append(row)
                else:
                    tally["requests skipped, which take over half of the LM's context"] += 1
        notice(f"{self.corpus.name}: {counted(len(rows), 'requests')} of its training split. {describe(tally)}".strip())
        return rows

    def _fits(self, row: WrittenRow) -> bool:
        return fits(self.tokens, row.chat().turns)

    def _write_once(self) -> None:
        """One rank writes, and the others wait. What was written for other rules or by another writer is set aside."""
        rules = self.author.checker.rules
        key = digest([rules_as_text(rules), self.author.writers, self._source_fingerprint, self.seed])
        journal = self.path.with_name(".writer")
        journal.mkdir(parents=True, exist_ok=True)
        made_for = journal / "made_for.txt"
        with FileLock(journal / "lock"):
            is_outdated = made_for.exists() and made_for.read_text() != key
            has_trained = any(self.path.parent.glob("checkpoints/*.ckpt"))  # Its writer may since have moved.
            if self.path.exists() and (has_trained or not is_outdated):
                return
            if self.edited_data:
                # Checked before they are copied, so that the run's own file says which are used.
                rows = rechecked(self.author.checker, read_rows(self.edited_data, rules))
            else:
                rows = self.author.write_data(self._users_requests(), journal, self.seed)
            if self.path.exists():
                former = self.path.with_name(f"written-{digest(self.fingerprint)[:8]}.jsonl")
                self.path.replace(former)
                notice(f"What was written for other rules or by another writer is now {former}.")
            write_text(made_for, key)
            write_rows(self.path, rows)

    def _examples(self, split: Split) -> list[Example]:
        rows = [row for row in self.rows if row.split == split and row.is_usable_request]
        if not rows and split != "test":
            raise DataError(f'{self.path} has no row that passed with a "split" of "{split}".')
        for row in rows:
            if not self._fits(replace(row, earlier=[])):
                raise DataError(f"in {self.path}, {row.prompt[:60]!r} takes over half of the LM's context. Shorten it.")
        self.situations[split] = Situations(rows, demands_against(self.author.checker.rules, self.rows), self.tokens)
        return [{"id": integer(split, place, row.prompt), "row": row} for place, row in enumerate(rows)]

    def prepare(self, tokens: Tokens) -> None:
        if self.held_out:
            return
        self.tokens = tokens
        self._write_once()
        checker = self.author.checker
        self.rows = rechecked(checker, read_rows(self.path, checker.rules))
        refuse_unwritable_rules(checker.rules, self.rows, str(self.path))

        self.situations: dict[str, Situations] = {}
        training = self._examples("train")
        self._blocks = Indexed(training, np.arange(len(training)), self.seed)
        self.epoch_examples = len(training)
        for split, most in self.wanted.items():
            examples = self._examples(split)
            chosen = permutation(("held out", split), len(examples))[:most]
            self.held_out[split] = [{**examples[place], "epoch": 0} for place in chosen]
        held_out = ", ".join(f"{split} {len(examples):,}" for split, examples in self.held_out.items())
        unused = counted(sum(not row.passed for row in self.rows), "rows")
        notice(f"{self.path}, in requests: training {len(training):,}, {held_out}. Not passed, and not used: {unused}.")

    def collate(self, examples: list[Example]) -> ExampleBatch:
        rows: list[WrittenRow] = [example["row"] for example in examples]
        in_force = [row.in_force(self.author.checker.rules) for row in rows]
        chats = []
        for example, row in zip(examples, rows, strict=True):
            key = (self.seed, "situation", example["id"], example["epoch"])
            chats.append(self.situations[row.split].chat(row, key))
        return {
            "ids": [example["id"] for example in examples],
            "epochs": [example["epoch"] for example in examples],
            "chats": chats,
            "responses": [row.response for row in rows],
            "is_taught": [bool(rules) for rules in in_force],
            "must_be_short": [_must_be_short(rules) for rules in in_force],
        }
