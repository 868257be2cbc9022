"""What a recipe would make of a source: `steerlet inspect` with `--config`."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch

from steerlet.console import counted, printable, progress
from steerlet.data.corpus import describe
from steerlet.data.documents import Document, SkipCounter
from steerlet.data.settings import SPLITS, Split
from steerlet.datamodules.base import CorpusDataModule
from steerlet.errors import UserError
from steerlet.training.building import build_data, build_module
from steerlet.training.settings import parse_settings

_MOST_LABELS_SHOWN = 20


def _by_split(data: CorpusDataModule) -> dict[Split, list[Document]]:
    found: dict[Split, list[Document]] = {split: [] for split in SPLITS}
    for given in data.corpus.splits:
        for document in data.selection.some(given):
            found[data.used_split(document.identity()) if given == "train" else given].append(document)
    return found


def _split_lines(data: CorpusDataModule) -> Iterator[str]:
    for split, documents in _by_split(data).items():
        tally, labels = SkipCounter(), Counter(document.label for document in documents if document.label)
        count = sum(1 for _ in data.cut(documents, tally))
        used = (
            f", of which it uses {len(data.held_out[split]):,}" if split in data.held_out and not data.streaming else ""
        )
        yield f"{split}: {counted(count, data.noun)} from {counted(len(documents), 'documents')}{used}"
        if shares := [f"{x} {n:,} ({n / labels.total():.0%})" for x, n in labels.most_common(_MOST_LABELS_SHOWN)]:
            yield f"  labels: {', '.join(shares)}"
        if +tally:
            yield f"  {describe(tally)}"


def _overlaps(data: CorpusDataModule) -> Iterator[str]:
    """Only splits that the source gives can share a text."""
    owners: dict[int, Split] = {}
    shared: dict[tuple[Split, Split], dict[int, str]] = {}
    with progress("Comparing splits") as advance:
        for split in reversed(data.corpus.splits if len(data.corpus.splits) > 1 else {}):
            for document in data.selection.documents(split, SkipCounter()):
                identity = document.identity()
                other = owners.get(identity, split) if split == "train" else owners.setdefault(identity, split)
                if other != split:
                    shared.setdefault((split, other), {})[identity] = document.text[:60]
                advance(1)
    for (one, other), texts in shared.items():
        yield f"{counted(len(texts), 'texts')} in both {one} and {other}, such as {next(iter(texts.values()))!r}"
    if not shared:
        yield "No text stands in two splits."


def forecast(args: list[str]) -> None:
    settings = parse_settings(args, "inspect", __doc__)
    data: Any = build_data(settings)
    if not isinstance(data, CorpusDataModule):
        raise UserError("only a subclass of CorpusDataModule can be inspected.")
    data.check()
    data.prepare(build_module(settings, data, torch.device("cpu"))[0].tokens)
    if store := getattr(data, "store", None):
        store.in_memory = True
    if data.streaming:
        expected = (
            f", and should give about {counted(data.expected_examples, data.noun)}" if data.expected_examples else ""
        )
        print(f"It is streamed{expected}. The counts below are of a sample.")
    elif drawn := data.selection.sample("train"):
        print(f"--data.max_documents takes a sample of the {drawn.notes['documents'] or 0:,} training documents.")
    for line in (*_split_lines(data), *_overlaps(data)):
        print(printable(line))
