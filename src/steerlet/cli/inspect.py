"""Show what would be read from a source: counts, labels, lengths and skips."""

import json
from collections import Counter
from itertools import accumulate

from steerlet.cli.flags import add_source_flags, open_source
from steerlet.console import counted, notice, printable, progress
from steerlet.data.corpus import describe
from steerlet.data.documents import Tally
from steerlet.data.settings import SPLITS
from steerlet.data.splits import HashSplit
from steerlet.parsing import new_parser

_MOST_LABELS_SHOWN = 20


def _lengths(words: Counter[int]) -> str:
    sizes = sorted(words)
    so_far = zip(sizes, accumulate(words[size] for size in sizes), strict=True)
    median = next(size for size, count in so_far if 2 * count >= words.total())
    total = sum(size * count for size, count in words.items())
    return f"{counted(total, 'words')} (shortest {sizes[0]:,}, median {median:,}, longest {sizes[-1]:,})"


def command(args: list[str]) -> None:
    parser = new_parser("inspect", __doc__)
    add_source_flags(parser)
    parser.add_argument("--dump", action="store_true", help="Print the rows as JSONL.")
    flags = parser.parse_args(args)
    corpus, splits = open_source(flags)
    tally = Tally()
    if flags.dump:
        for document in corpus.documents((shard for shards in splits.values() for shard in shards), tally):
            print(json.dumps(document.as_row()))
        if tally:
            notice(f"{describe(tally)}.")
        return

    by_hash = HashSplit.of(corpus.splits)
    words = {split: Counter[int]() for split in SPLITS}
    labels = Counter[str]()
    with progress("Reading documents") as advance:
        for given, shards in splits.items():
            for document in corpus.documents(shards, tally):
                words[by_hash(document.identity()) if given == "train" else given][len(document.text.split())] += 1
                labels[document.label or ""] += 1
                advance(1)
    files = sum(map(len, splits.values()))
    print(f"{corpus.name}: {counted(labels.total(), 'documents')} in {counted(files, 'files')}")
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
    print(describe(tally) or "Nothing was skipped.")
