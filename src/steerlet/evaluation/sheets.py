"""Blind A/B sheets: shuffled pairs for people to judge, and what their answers show. It imports no torch."""

import csv
import io
import json
from collections.abc import Collection
from pathlib import Path
from typing import Any, NamedTuple

from steerlet.console import notice, printable
from steerlet.data.corpus import Corpus
from steerlet.data.documents import Document, SkipCounter
from steerlet.data.settings import ReadSettings
from steerlet.errors import DataError, UserError
from steerlet.keys import digest, permutation
from steerlet.storage import write_json, write_text

_ANSWERS = ("a", "b", "tie")


def _rows(path: Path, encoding: str = "utf-8", **columns: Any) -> list[Document]:
    """Every row of a file, empty ones too. `columns` are the reader's settings that name them."""
    corpus = Corpus(str(path), ReadSettings(encoding=encoding, **columns))
    return list(corpus.documents(corpus.splits["train"], SkipCounter(), keep_empty=True))


def _texts(path: Path, **columns: str) -> list[str]:
    return [row.text for row in _rows(path, **columns)]


def _as_text(text: str) -> str:
    """A cell that a rater sees as it is. A spreadsheet would run one that starts like a formula."""
    text = printable(text.replace("\r\n", "\n"))
    if text.startswith("\t") or text.lstrip().startswith(("=", "+", "-", "@")):
        return f"'{text}"
    return text


def key_of(sheet: Path) -> Path:
    """The file beside a sheet that says which system each pair shows as A."""
    return sheet.with_suffix(".key.json")


class _Pair(NamedTuple):
    """A prompt, and the two systems' texts for it."""

    prompt: str
    first: str
    second: str


def _read_pairs(first: Path, second: Path) -> list[_Pair]:
    first_texts = _texts(first)
    second_texts = _texts(second)
    prompts = _texts(first, text_column="prompt")
    if prompts != _texts(second, text_column="prompt") or not prompts:
        raise DataError(f"{first} and {second} must hold the same prompts in the same order.")
    for path, texts in ((first, first_texts), (second, second_texts)):
        if texts == prompts:
            raise DataError(f"{path} holds prompts and no samples. Give what `steerlet generate --out` wrote.")
    pairs = [_Pair(*row) for row in zip(prompts, first_texts, second_texts, strict=True)]
    alike = [pair for pair in pairs if pair.first == pair.second]
    if alike:
        notice(f"The two sides are the same text in {len(alike):,} of {len(pairs):,} pairs.")
    return pairs


def write_sheet(first: Path, second: Path, sheet: Path, seed: int) -> int:
    """Pair the rows of two outputs of `generate --json`, and give their number. Each is A in half of the pairs."""
    for path in (sheet, key_of(sheet)):
        if path.exists():
            raise UserError(f"{path} already exists, and may hold answers. Give another --out.")
    pairs = _read_pairs(first, second)
    systems_as_a = (permutation((seed, "sides"), len(pairs)) % 2).tolist()  # 0 is the first system, and 1 the second.
    system_shown_as_a = {}
    table = io.StringIO()
    writer = csv.writer(table)
    writer.writerow(["id", "prompt", "A", "B", "choice"])
    for row in permutation((seed, "pairs"), len(pairs)).tolist():
        pair = pairs[row]
        name = f"pair-{digest([seed, row, pair.prompt, pair.first, pair.second])[:10]}"
        system_shown_as_a[name] = systems_as_a[row]
        sides = [_as_text(pair.first), _as_text(pair.second)]
        if systems_as_a[row] == 1:
            sides.reverse()
        writer.writerow([name, _as_text(pair.prompt), *sides, ""])
    write_json(key_of(sheet), {"systems": [str(first), str(second)], "system_shown_as_a": system_shown_as_a})
    write_text(sheet, "\ufeff" + table.getvalue())  # With no BOM, Excel would not read it as UTF-8.
    return len(system_shown_as_a)


class _Key(NamedTuple):
    """The two systems' files, and for each pair's name the place of the one that is shown as A."""

    systems: list[str]
    system_shown_as_a: dict[str, int]


def _read_key(path: Path) -> _Key:
    try:
        stored = json.loads(path.read_bytes())
        return _Key(list(stored["systems"]), dict(stored["system_shown_as_a"]))
    except (OSError, ValueError, KeyError, TypeError, RecursionError):
        problem = "is no key to a sheet" if path.exists() else "does not exist"
        raise UserError(f"{path} {problem}. Name the key that was written with the sheet, with --key.") from None


def _read_answers(sheet: Path, encoding: str, names: Collection[str], key: Path) -> dict[str, str]:
    """One of `_ANSWERS` for each pair that has been answered. `names` are the pairs that the key knows."""
    answers = {}
    for row in _rows(sheet, encoding, text_column="id", label_column="choice"):
        if not row.label:
            continue
        name = row.text.strip()
        answer = row.label.casefold()
        if name in answers:
            raise DataError(f"{sheet}: the pair {name!r} comes twice.")
        if name not in names:
            raise DataError(f"{sheet}: the pair {name!r} is not in {key}.")
        if answer not in _ANSWERS:
            raise DataError(f"{sheet}: the choice for {name} is {row.label!r}. Write A, B or tie, or leave it empty.")
        answers[name] = answer
    return answers


def read_sheet(sheet: Path, key: Path, encoding: str = "utf-8") -> dict[str, Any]:
    """The first system's share of the pairs in which one was preferred, with Wilson's 95% interval and a sign test."""
    if sheet.name.endswith(".key.json"):
        raise UserError(f"{sheet} is a key. Give the filled-in sheet, and its key with --key.")
    systems, system_shown_as_a = _read_key(key)
    answers = _read_answers(sheet, encoding, system_shown_as_a, key)
    wins = [0, 0]  # By system
    ties = 0
    for name, answer in answers.items():
        if answer == "a":
            wins[system_shown_as_a[name]] += 1
        elif answer == "b":
            wins[1 - system_shown_as_a[name]] += 1
        else:
            ties += 1
    decided = sum(wins)
    if not decided:
        raise DataError(f"{sheet} has no preference yet. Write A, B or tie in its choice column.")
    from scipy.stats import binomtest  # Its import takes a second, and writing a sheet does not need it.

    test = binomtest(wins[0], decided)
    return {
        "systems": systems,
        "wins": wins,
        "ties": ties,
        "unanswered": len(system_shown_as_a) - len(answers),
        "rate": wins[0] / decided,
        "rate_interval": [float(end) for end in test.proportion_ci(method="wilson")],
        "p_value": float(test.pvalue),
    }
