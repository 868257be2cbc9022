"""Score each text of a source with a guide, a line for each row. A policy tells where logs break its rules."""

import json
from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict
from itertools import tee
from textwrap import shorten
from typing import Any

from steerlet.cli.flags import add_model_flags, add_source_flags, open_source
from steerlet.console import counted, notice, printable, progress
from steerlet.data.corpus import describe
from steerlet.data.documents import Document, SkipCounter, in_runs
from steerlet.data.rows import Skipped
from steerlet.data.settings import LogSettings, ReadSettings
from steerlet.errors import UserError
from steerlet.parsing import new_parser
from steerlet.storage import is_export, kind_of_export

_CONVERSATIONS_AT_ONCE = 64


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

    def documents(tally: SkipCounter) -> Iterator[tuple[str, Document | None]]:
        """Each with its file's name. None is a broken row that is skipped, which keeps its line in the output."""
        for shard in (shard for shards in splits.values() for shard in shards):
            for row in shard.rows(corpus.settings):
                document = corpus.document(shard, row, tally, keep_empty=True)
                if not isinstance(row.content, Skipped):
                    yield shard.name, document

    # Reading costs little beside scoring, and finds a broken row before any model loads.
    tally = SkipCounter()
    files = Counter(name for name, _ in documents(tally))
    total, is_by_file = files.total(), len(files) == files.total() > 1
    if tally:
        notice(f"{corpus.name}: {describe(tally)}.")

    from steerlet.api import load
    from steerlet.guide_base.score import scores_of

    guide = load(flags.guide, device=flags.device, trust_remote_code=flags.trust_remote_code, lm=flags.lm)
    if hasattr(guide, "audit"):
        logs = (document or Document("") for _, document in documents(SkipCounter()))
        return _audit(guide.audit(), logs, total, flags.json)
    shown, scored = tee(documents(SkipCounter()))
    results = scores_of(guide, (document or Document("") for _, document in scored), total)
    for result, (name, document) in zip(results, shown, strict=True):
        value, reason = result.score, result.reason if document else "the row is broken"
        if flags.json:
            details: dict[str, Any] = {"against": dict(result.against)} if result.against else {}
            if result.transitions:
                details = {"transitions": result.transitions, "jumps": list(map(asdict, result.jumps))}
            print(json.dumps({"score": value, **({"reason": reason} if reason else details)}))
        elif value is None or document is None:
            print(f"null\t{reason}")
        else:
            told = " ".join(f"{k}={p:.3f}" for k, p in value.items()) if isinstance(value, dict) else f"{value:.4f}"
            jumps = [
                f"jump of {j.score:.1f} into sentence {j.sentence + 1}: {_short(j.after)}" for j in result.jumps[:1]
            ]
            against = [f"against it: {', '.join(word for word, _ in result.against[:5])}"] * bool(result.against)
            print(printable("\t".join([told, name if is_by_file else _short(document.text), *jumps, *against])))


def _audit(audit: Any, logs: Iterator[Document], total: int, as_json: bool) -> None:
    """A row for each rule, and then the conversations that break one, the worst first."""
    with progress("Scoring", total) as advance:
        for batch in in_runs(logs, _CONVERSATIONS_AT_ONCE):
            audit.add(batch)
            advance(len(batch))
    if as_json:
        print("\n".join(map(json.dumps, [*audit.summary.rows, *audit.worst_first])))
        return
    audit.summary.show()
    print(f"{counted(len(audit.broken), 'conversations')} broke a rule. The worst come first.")
    for conversation in audit.worst_first:
        print(printable(f"{conversation['place']}, of severity {conversation['severity']:.1f}"))
        for found in conversation["breaks"]:
            what = f"{found['rule']} {found['how']} at turn {found['turn']}"
            print(printable(f"  {what}\t{_short(found['request'])}\t{_short(found['reply'])}"))


def _short(text: str) -> str:
    return shorten(text[:200], 70, placeholder="…")
