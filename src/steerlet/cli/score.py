"""Score each text of a source with a guide, a line for each row. A policy tells where logs break its rules."""

import json
from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict, replace
from itertools import chain, tee
from textwrap import shorten
from typing import TYPE_CHECKING, Any, NamedTuple

from steerlet.cli.flags import add_model_flags, add_source_flags, open_source
from steerlet.console import counted, notice, printable, progress
from steerlet.data.corpus import Corpus, describe
from steerlet.data.documents import Document, SkipCounter, in_runs
from steerlet.data.rows import Skipped
from steerlet.data.settings import LogSettings, ReadSettings
from steerlet.data.shards import Shard
from steerlet.errors import UserError
from steerlet.parsing import new_parser
from steerlet.storage import is_export, kind_of_export

if TYPE_CHECKING:  # These import torch, which waits until the source has been checked.
    from steerlet.guide_base.score import Score
    from steerlet.guides.policy.audit import Audit

_CONVERSATIONS_AT_ONCE = 64
_WORDS_SHOWN = 5


class _Row(NamedTuple):
    """A row of the source. Its document is None if it is broken and skipped, and it still gets a line of output."""

    file: str
    document: Document | None


def _rows(corpus: Corpus, shards: list[Shard], skipped: SkipCounter) -> Iterator[_Row]:
    for shard in shards:
        for row in shard.rows(corpus.settings):
            document = corpus.document(shard, row, skipped, keep_empty=True)
            if not isinstance(row.content, Skipped):
                yield _Row(shard.name, document)


def _documents(rows: Iterator[_Row]) -> Iterator[Document]:
    """A document for each row. A broken row's is empty, which keeps the others in their places."""
    for row in rows:
        yield row.document or Document("")


def _short(text: str) -> str:
    return shorten(text[:200], 70, placeholder="…")


def _as_json(score: "Score") -> str:
    fields: dict[str, Any] = {"score": score.score}
    if score.reason:
        fields["reason"] = score.reason
    elif score.transitions:
        fields["transitions"] = score.transitions
        fields["jumps"] = [asdict(jump) for jump in score.jumps]
    elif score.against:
        fields["against"] = dict(score.against)
    return json.dumps(fields)


def _as_line(score: "Score", name: str) -> str:
    """The score, the `name` of what was scored, and what weighs most against it, with tabs between."""
    if isinstance(score.score, dict):
        value = " ".join(f"{label}={probability:.3f}" for label, probability in score.score.items())
    else:
        value = f"{score.score:.4f}"
    columns = [value, name]
    if score.jumps:
        largest = score.jumps[0]
        columns.append(f"jump of {largest.score:.1f} into sentence {largest.sentence + 1}: {_short(largest.after)}")
    if score.against:
        words = [word for word, _ in score.against[:_WORDS_SHOWN]]
        columns.append(f"against it: {', '.join(words)}")
    return printable("\t".join(columns))


def _print_score(score: "Score", row: _Row, as_json: bool, names_files: bool) -> None:
    if row.document is None:
        score = replace(score, reason="the row is broken")
    if as_json:
        print(_as_json(score))
    elif score.score is None or row.document is None:
        print(f"null\t{score.reason}")
    else:
        print(_as_line(score, row.file if names_files else _short(row.document.text)))


def _print_audit(audit: "Audit", logs: Iterator[Document], total: int, as_json: bool) -> None:
    """Print a row for each of a policy's rules, and then the conversations that break one, the worst first."""
    with progress("Scoring", total) as advance:
        for batch in in_runs(logs, _CONVERSATIONS_AT_ONCE):
            audit.add(batch)
            advance(len(batch))
    if as_json:
        for row in (*audit.summary.rows, *audit.worst_first):
            print(json.dumps(row))
        return
    audit.summary.show()
    print(f"{counted(len(audit.broken), 'conversations')} broke a rule. The worst come first.")
    for conversation in audit.worst_first:
        print(printable(f"{conversation['place']}, of severity {conversation['severity']:.1f}"))
        for broken in conversation["breaks"]:
            what = f"{broken['rule']} {broken['how']} at turn {broken['turn']}"
            print(printable(f"  {what}\t{_short(broken['request'])}\t{_short(broken['reply'])}"))


def command(args: list[str]) -> None:
    parser = new_parser("score", __doc__)
    parser.add_argument("guide", help="A run folder or an export.")
    parser.add_argument("--lm", help="Where the guide's LM is, if it has moved.")
    add_source_flags(parser)
    add_model_flags(parser)
    flags = parser.parse_args(args)
    if is_export(flags.source) and not is_export(flags.guide):
        raise UserError(f"the guide comes first: steerlet score {flags.source} {flags.guide}")
    is_policy = kind_of_export(flags.guide) == "policy"
    corpus, splits = open_source(flags, keep_empty=True, settings=LogSettings if is_policy else ReadSettings)
    shards = list(chain.from_iterable(splits.values()))

    # Reading costs little beside scoring, and finds a broken row before any model loads.
    skipped = SkipCounter()
    rows_by_file = Counter(row.file for row in _rows(corpus, shards, skipped))
    total = rows_by_file.total()
    names_files = total > 1 and len(rows_by_file) == total  # Each text is a file.
    if skipped:
        notice(f"{corpus.name}: {describe(skipped)}.")

    from steerlet.api import load
    from steerlet.guide_base.score import scores_of

    guide = load(flags.guide, device=flags.device, trust_remote_code=flags.trust_remote_code, lm=flags.lm)
    rows = _rows(corpus, shards, SkipCounter())
    if hasattr(guide, "audit"):
        _print_audit(guide.audit(), _documents(rows), total, flags.json)
        return
    rows_to_show, rows_to_score = tee(rows)
    scores = scores_of(guide, _documents(rows_to_score), total)
    for score, row in zip(scores, rows_to_show, strict=True):
        _print_score(score, row, flags.json, names_files)
