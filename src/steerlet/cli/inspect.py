"""Show what would be read from a source: counts, labels, lengths and skips."""

import json
from collections import Counter
from itertools import accumulate

from steerlet import spacing
from steerlet.cli.flags import add_source_flags, open_source
from steerlet.console import counted, notice, printable, progress
from steerlet.data.corpus import describe
from steerlet.data.documents import SkipCounter
from steerlet.data.labels import LabelCounts, merged_spellings
from steerlet.data.settings import SPLITS
from steerlet.data.splits import HashSplit
from steerlet.parsing import new_parser
from steerlet.training.layers import read_layers

_MOST_LABELS_SHOWN = 20


def _lengths(words: Counter[int]) -> str:
    sizes = sorted(words)
    so_far = zip(sizes, accumulate(words[size] for size in sizes), strict=True)
    median = next(size for size, count in so_far if 2 * count >= words.total())
    total = sum(size * count for size, count in words.items())
    return f"{counted(total, 'words')} (shortest {sizes[0]:,}, median {median:,}, longest {sizes[-1]:,})"


def _as_for_training(args: list[str]) -> list[str]:
    """The source is the word that is no flag, and no flag's value."""
    pairs = zip(["=", *args], args, strict=False)
    return [
        arg if arg[:1] == "-" or (before[:1] == "-" and "=" not in before) else f"--data.source={arg}"
        for before, arg in pairs
    ]


def command(args: list[str]) -> None:
    if any(arg.partition("=")[0] == "--config" for arg in args):
        read_layers(args)

        from steerlet.cli.forecast import forecast

        return forecast(_as_for_training(args))
    parser = new_parser("inspect", __doc__)
    parser.epilog = "With --config and any other flags of `train`, it shows what that run would make of the source."
    add_source_flags(parser)
    parser.add_argument("--dump", action="store_true", help="Print the rows as JSONL.")
    flags = parser.parse_args(args)
    corpus, splits = open_source(flags)
    tally = SkipCounter()
    if flags.dump:
        for document in corpus.documents((shard for shards in splits.values() for shard in shards), tally):
            print(json.dumps(document.as_row()))
        if tally:
            notice(f"{describe(tally)}.")
        return

    by_hash = HashSplit.of(corpus.splits)
    words = {split: Counter[int]() for split in SPLITS}
    labels, spellings = Counter[str](), LabelCounts()
    with progress("Reading documents") as advance:
        for given, shards in splits.items():
            for document in corpus.documents(shards, tally):
                words[by_hash(document.identity()) if given == "train" else given][
                    len(spacing.words(document.text))
                ] += 1
                labels[document.label or ""] += 1
                spellings.add(document)
                advance(1)
    files = sum(map(len, splits.values()))
    print(printable(f"{corpus.name}: {counted(labels.total(), 'documents')} in {counted(files, 'files')}"))
    if corpus.first.turns:
        print(f"They are read as {corpus.first.kind}.")
    for split, counts in words.items():
        if counts:
            made = "" if split in corpus.splits else ", 5% by hash"
            print(f"{split}{made}: {counted(counts.total(), 'documents')}, {_lengths(counts)}")
    if not flags.split and (empty := [split for split in SPLITS[1:] if by_hash.makes(split) and not words[split]]):
        print(f"The hash leaves {' and '.join(empty)} empty. Where it can, training moves a document there.")
    if set(labels) - {""}:
        shown = ", ".join(f"{label or '(none)'} {count:,}" for label, count in labels.most_common(_MOST_LABELS_SHOWN))
        more = f", and {len(labels) - _MOST_LABELS_SHOWN:,} more" if len(labels) > _MOST_LABELS_SHOWN else ""
        print(printable(f"labels: {shown}{more}"))
    for message in merged_spellings([spellings]):
        print(printable(message))
    if spellings.are_scores:
        print("These labels look like scores, and a head learns classes.")
    if spacing.words(corpus.first.text) != corpus.first.text.split():
        print("Each Chinese or Japanese character is counted as a word.")
    print(describe(tally) or "Nothing was skipped.")
