"""Blind A/B sheets: shuffled pairs for people to judge, and what their answers show. It imports no torch."""

import csv
import io
import json
from pathlib import Path
from typing import Any

from steerlet.console import notice, printable
from steerlet.data.corpus import Corpus
from steerlet.data.documents import Document, SkipCounter
from steerlet.data.settings import ReadSettings
from steerlet.errors import DataError, UserError
from steerlet.keys import digest, permutation
from steerlet.storage import write_json, write_text

_ANSWERS = {"a": 0, "b": 1, "tie": None}


def _rows(path: Path, encoding: str = "utf-8", **columns: str) -> list[Document]:
    settings: Any = columns
    corpus = Corpus(str(path), ReadSettings(encoding=encoding, **settings))
    return list(corpus.documents(corpus.splits["train"], SkipCounter(), keep_empty=True))


def _as_text(text: str) -> str:
    """A cell that a rater sees as it is. A spreadsheet would run one that starts like a formula."""
    text = printable(text.replace("\r\n", "\n"))
    if text.startswith("\t") or text.lstrip().startswith(("=", "+", "-", "@")):
        return f"'{text}"
    return text


def key_of(sheet: Path) -> Path:
    return sheet.with_suffix(".key.json")


def write_sheet(first: Path, second: Path, sheet: Path, seed: int) -> int:
    """Pair the rows of two outputs of `generate --json`. Each is A in half of the pairs, as the key tells."""
    for path in (sheet, key_of(sheet)):
        if path.exists():
            raise UserError(f"{path} already exists, and may hold answers. Give another --out.")
    texts = [[row.text for row in _rows(path)] for path in (first, second)]
    prompts, others = ([row.text for row in _rows(path, text_column="prompt")] for path in (first, second))
    if prompts != others or not prompts:
        raise DataError(f"{first} and {second} must hold the same prompts in the same order.")
    for path, own in zip((first, second), texts, strict=True):
        if own == prompts:
            raise DataError(f"{path} holds prompts and no samples. Give what `steerlet generate --out` wrote.")
    if same := sum(a == b for a, b in zip(*texts, strict=True)):
        notice(f"The two sides are the same text in {same:,} of {len(prompts):,} pairs.")
    swapped = permutation((seed, "sides"), len(prompts)) % 2
    out, key = io.StringIO(), {}
    writer = csv.writer(out)
    writer.writerow(["id", "prompt", "A", "B", "choice"])
    for row in permutation((seed, "pairs"), len(prompts)).tolist():
        side = int(swapped[row])
        name = f"pair-{digest([seed, row, prompts[row], texts[0][row], texts[1][row]])[:10]}"
        key[name] = side
        writer.writerow([name, *map(_as_text, (prompts[row], texts[side][row], texts[1 - side][row])), ""])
    write_json(key_of(sheet), {"systems": [str(first), str(second)], "shown_as_a": key})
    write_text(sheet, "\ufeff" + out.getvalue())  # With no BOM, Excel would not read it as UTF-8.
    return len(key)


def read_sheet(sheet: Path, key: Path, encoding: str = "utf-8") -> dict[str, Any]:
    """The first system's share of the pairs in which one was preferred, with Wilson's 95% interval and a sign test."""
    if sheet.name.endswith(".key.json"):
        raise UserError(f"{sheet} is a key. Give the filled-in sheet, and its key with --key.")
    try:
        stored = json.loads(key.read_bytes())
        systems, sides = list(stored["systems"]), dict(stored["shown_as_a"])
    except (OSError, ValueError, KeyError, TypeError, RecursionError):
        problem = "is no key to a sheet" if key.exists() else "does not exist"
        raise UserError(f"{key} {problem}. Name the key that was written with the sheet, with --key.") from None
    wins, ties, seen = [0, 0], 0, set()
    for row in _rows(sheet, encoding, text_column="id", label_column="choice"):
        name, answer = row.text.strip(), (row.label or "").casefold()
        if not answer:
            continue
        if name not in sides or name in seen:
            raise DataError(f"{sheet}: the pair {name!r} {'comes twice' if name in seen else f'is not in {key}'}.")
        if answer not in _ANSWERS:
            raise DataError(f"{sheet}: the choice for {name} is {row.label!r}. Write A, B or tie, or leave it empty.")
        seen.add(name)
        if (chosen := _ANSWERS[answer]) is None:
            ties += 1
        else:
            wins[chosen ^ sides[name]] += 1
    if not (n := sum(wins)):
        raise DataError(f"{sheet} has no preference yet. Write A, B or tie in its choice column.")
    from scipy.stats import binomtest  # A second, which writing a sheet need not pay.

    test = binomtest(wins[0], n)
    interval = list(map(float, test.proportion_ci(method="wilson")))
    counts = {"wins": wins, "ties": ties, "unanswered": len(sides) - len(seen)}
    return {
        "systems": systems,
        **counts,
        "rate": wins[0] / n,
        "rate_interval": interval,
        "p_value": float(test.pvalue),
    }
