"""Score each text of a source with a guide: one line for each row, in order."""

import json
from collections.abc import Iterator
from itertools import tee
from textwrap import shorten

from steerlet.cli.parsing import add_model_flags, add_source_flags, new_parser, open_source
from steerlet.console import notice, printable
from steerlet.data.corpus import describe
from steerlet.data.documents import Tally
from steerlet.data.rows import Skipped


def command(args: list[str]) -> None:
    parser = new_parser("score", __doc__)
    parser.add_argument("guide", help="A run folder or an export.")
    add_source_flags(parser)
    add_model_flags(parser)
    flags = parser.parse_args(args)
    corpus, splits = open_source(flags, keep_empty=True)

    def texts(tally: Tally) -> Iterator[str | None]:
        """None for a broken row that is skipped, which keeps its line in the output."""
        for shard in (shard for shards in splits.values() for shard in shards):
            for row in shard.rows(corpus.settings):
                document = corpus.document(shard, row, tally, keep_empty=True)
                if not isinstance(row.content, Skipped):
                    yield document.text if document else None

    # Reading costs little beside scoring, and finds a broken row before any model loads.
    tally = Tally()
    total = sum(1 for _ in texts(tally))
    if tally:
        notice(f"{corpus.name}: {describe(tally)}.")

    from steerlet.generation.score import scores_of
    from steerlet.models.guides import load

    guide = load(flags.guide, device=flags.device, trust_remote_code=flags.trust_remote_code)
    shown, scored = tee(texts(Tally()))
    for result, text in zip(scores_of(guide, (text or "" for text in scored), total), shown, strict=True):
        reason = "the row is broken" if text is None else result.reason
        if flags.json:
            print(json.dumps({"score": result.score, **({"reason": reason} if reason else {})}))
        elif result.score is None:
            print(f"null\t{reason}")
        else:
            value = result.score
            told = " ".join(f"{k}={p:.3f}" for k, p in value.items()) if isinstance(value, dict) else f"{value:.4f}"
            print(printable(f"{told}\t{shorten((text or '')[:200], 70, placeholder='…')}"))
