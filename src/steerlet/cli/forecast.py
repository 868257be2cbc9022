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
    """The documents that the recipe reads, by the split in which it uses them. It may hold some of `train` out."""
    by_split: dict[Split, list[Document]] = {split: [] for split in SPLITS}
    for source_split in data.corpus.splits:
        for document in data.selection.some(source_split):
            split = source_split
            if source_split == "train":
                split = data.used_split(document.identity())
            by_split[split].append(document)
    return by_split


def _label_shares(documents: list[Document]) -> list[str]:
    counts = Counter(document.label for document in documents if document.label)
    commonest = counts.most_common(_MOST_LABELS_SHOWN)
    return [f"{label} {count:,} ({count / counts.total():.0%})" for label, count in commonest]


def _split_lines(data: CorpusDataModule) -> Iterator[str]:
    """For each split: its examples, its labels, and what was skipped."""
    for split, documents in _by_split(data).items():
        skipped = SkipCounter()
        examples = sum(1 for _ in data.cut(documents, skipped))
        line = f"{split}: {counted(examples, data.noun)} from {counted(len(documents), 'documents')}"
        if split in data.held_out and not data.streaming:
            line += f", of which it uses {len(data.held_out[split]):,}"
        yield line
        shares = _label_shares(documents)
        if shares:
            yield f"  labels: {', '.join(shares)}"
        if any(count > 0 for count in skipped.values()):
            yield f"  {describe(skipped)}"


def _shared_texts(data: CorpusDataModule) -> dict[tuple[Split, Split], dict[int, str]]:
    """For each pair of the source's own splits, the start of each text that is in both, by the text's hash."""
    shared: dict[tuple[Split, Split], dict[int, str]] = {}
    if len(data.corpus.splits) == 1:
        return shared
    first_seen_in: dict[int, Split] = {}
    with progress("Comparing splits") as advance:
        for split in reversed(data.corpus.splits):
            for document in data.selection.documents(split, SkipCounter()):
                identity = document.identity()
                other = first_seen_in.get(identity, split)
                if other != split:
                    shared.setdefault((split, other), {})[identity] = document.text[:60]
                elif split != "train":  # That split comes last and may be huge, so its hashes are not kept.
                    first_seen_in[identity] = split
                advance(1)
    return shared


def _overlap_lines(data: CorpusDataModule) -> Iterator[str]:
    shared = _shared_texts(data)
    for (split, other), texts in shared.items():
        example = next(iter(texts.values()))
        yield f"{counted(len(texts), 'texts')} in both {split} and {other}, such as {example!r}"
    if not shared:
        yield "No text stands in two splits."


def forecast(args: list[str]) -> None:
    settings = parse_settings(args, "inspect", __doc__)
    data: Any = build_data(settings)
    if not isinstance(data, CorpusDataModule):
        raise UserError("only a subclass of CorpusDataModule can be inspected.")
    data.check()
    module = build_module(settings, data, torch.device("cpu"))[0]
    data.prepare(module.tokens)
    store = getattr(data, "store", None)
    if store:  # Looking at a source must leave no features on the disk.
        store.in_memory = True

    if data.streaming:
        expected = ""
        if data.expected_examples:
            expected = f", and should give about {counted(data.expected_examples, data.noun)}"
        print(f"It is streamed{expected}. The counts below are of a sample.")
    else:
        sample = data.selection.sample("train")
        if sample:
            print(f"--data.max_documents takes a sample of the {sample.notes['documents'] or 0:,} training documents.")
    for line in (*_split_lines(data), *_overlap_lines(data)):
        print(printable(line))
