"""Show what would be read from a source: counts, labels, lengths and skips."""

import json
from collections import Counter
from itertools import chain

from steerlet import spacing
from steerlet.cli.flags import add_source_flags, open_source
from steerlet.console import counted, notice, printable, progress
from steerlet.data.corpus import Corpus, describe
from steerlet.data.documents import SkipCounter
from steerlet.data.labels import LabelCounts, merged_spellings
from steerlet.data.settings import SPLITS, Split
from steerlet.data.shards import Shard
from steerlet.data.splits import HELD_OUT_SPLITS, HashSplit
from steerlet.parsing import new_parser
from steerlet.training.layers import read_layers

_MOST_LABELS_SHOWN = 20


class _Census:
    """What some of a corpus's shards hold. Making one reads them.

    Attributes:
        lengths: For each split, how many documents have each number of words.
        labels: How many documents have each label, with "" for none.
        spellings: The same for labelled documents alone, with how each label was written.
        tally: What was skipped or changed.
    """

    def __init__(self, corpus: Corpus, splits: dict[Split, list[Shard]]) -> None:
        self.by_hash = HashSplit.of(corpus.splits)
        self.lengths = {split: Counter[int]() for split in SPLITS}
        self.labels = Counter[str]()
        self.spellings = LabelCounts()  # It finds labels that are one label spelled in several ways.
        self.tally = SkipCounter()
        with progress("Reading documents") as advance:
            for source_split, shards in splits.items():
                for document in corpus.documents(shards, self.tally):
                    split = self.by_hash(document.identity()) if source_split == "train" else source_split
                    self.lengths[split][len(spacing.words(document.text))] += 1
                    self.labels[document.label or ""] += 1
                    self.spellings.add(document)
                    advance(1)


def _median(lengths: Counter[int]) -> int:
    """The lower median of lengths that are given with their counts."""
    documents_so_far = 0
    half = lengths.total() / 2
    for length in sorted(lengths):
        documents_so_far += lengths[length]
        if documents_so_far >= half:
            break
    return length


def _described(lengths: Counter[int]) -> str:
    documents = counted(lengths.total(), "documents")
    words = counted(sum(length * count for length, count in lengths.items()), "words")
    return f"{documents}, {words} (shortest {min(lengths):,}, median {_median(lengths):,}, longest {max(lengths):,})"


def _print_splits(corpus: Corpus, census: _Census, has_read_all: bool) -> None:
    for split, lengths in census.lengths.items():
        if lengths:
            how = "" if split in corpus.splits else ", 5% by hash"
            print(f"{split}{how}: {_described(lengths)}")
    empty = [split for split in HELD_OUT_SPLITS if census.by_hash.makes(split) and not census.lengths[split]]
    if empty and has_read_all:
        print(f"The hash leaves {' and '.join(empty)} empty. Where it can, training moves a document there.")


def _print_labels(census: _Census) -> None:
    labels = census.labels
    if set(labels) - {""}:
        shown = ", ".join(f"{label or '(none)'} {count:,}" for label, count in labels.most_common(_MOST_LABELS_SHOWN))
        if len(labels) > _MOST_LABELS_SHOWN:
            shown += f", and {len(labels) - _MOST_LABELS_SHOWN:,} more"
        print(printable(f"labels: {shown}"))
    for message in merged_spellings([census.spellings]):
        print(printable(message))
    if census.spellings.are_scores:
        print("These labels look like scores, and a head learns classes.")


def _summarise(corpus: Corpus, splits: dict[Split, list[Shard]], has_read_all: bool) -> None:
    census = _Census(corpus, splits)
    files = sum(map(len, splits.values()))
    print(printable(f"{corpus.name}: {counted(census.labels.total(), 'documents')} in {counted(files, 'files')}"))
    if corpus.first.turns:
        print(f"They are read as {corpus.first.kind}.")
    _print_splits(corpus, census, has_read_all)
    _print_labels(census)
    if spacing.words(corpus.first.text) != corpus.first.text.split():
        print("Each Chinese or Japanese character is counted as a word.")
    print(describe(census.tally) or "Nothing was skipped.")


def _dump(corpus: Corpus, splits: dict[Split, list[Shard]]) -> None:
    tally = SkipCounter()
    for document in corpus.documents(chain.from_iterable(splits.values()), tally):
        print(json.dumps(document.as_row()))
    if tally:
        notice(f"{describe(tally)}.")


def _as_for_training(args: list[str]) -> list[str]:
    """The arguments as `train` takes them. The word that is no flag, and no flag's value, becomes --data.source."""
    converted = []
    awaits_value = False
    for arg in args:
        is_flag = arg.startswith("-")
        if is_flag or awaits_value:
            converted.append(arg)
        else:
            converted.append(f"--data.source={arg}")
        awaits_value = is_flag and "=" not in arg
    return converted


def command(args: list[str]) -> None:
    if any(arg.partition("=")[0] == "--config" for arg in args):
        read_layers(args)  # A wrong --config is refused before the slow imports.

        from steerlet.cli.forecast import forecast

        forecast(_as_for_training(args))
        return
    parser = new_parser("inspect", __doc__)
    parser.epilog = "With --config and any other flags of `train`, it shows what that run would make of the source."
    add_source_flags(parser)
    parser.add_argument("--dump", action="store_true", help="Print the rows as JSONL.")
    flags = parser.parse_args(args)
    corpus, splits = open_source(flags)
    if flags.dump:
        _dump(corpus, splits)
    else:
        _summarise(corpus, splits, has_read_all=not flags.split)
