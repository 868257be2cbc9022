"""The flags that several commands share."""

from jsonargparse import Namespace

from steerlet.console import notice
from steerlet.data.corpus import Corpus
from steerlet.data.settings import SPLITS, ReadSettings, Split
from steerlet.data.shards import Shard
from steerlet.errors import UserError
from steerlet.parsing import Parser

DEVICE_HELP = "Where models run. By default, a CUDA GPU if there is one. `auto` spreads an LM over all of them."


def add_model_flags(parser: Parser) -> None:
    parser.add_argument("--device", type=str, help=DEVICE_HELP)
    parser.add_argument("--trust_remote_code", action="store_true", help="Let code that comes with a model run.")
    parser.add_argument("--json", action="store_true", help="Print one JSON object a line.")


def add_source_flags(parser: Parser) -> None:
    parser.add_argument("source", help="A file, a glob, a folder or a Hub dataset.")
    parser.add_argument("--split", choices=SPLITS, help="Read only this one of the source's own splits.")
    parser.add_class_arguments(ReadSettings, "data")


def open_source(
    flags: Namespace, keep_empty: bool = False, settings: type[ReadSettings] = ReadSettings
) -> tuple[Corpus, dict[Split, list[Shard]]]:
    """The corpus that the flags name, checked, and the files of those of its splits that are wanted."""
    corpus = Corpus(flags.source, settings(**flags.data.as_dict()))
    if flags.split and flags.split not in corpus.splits:
        raise UserError(f"{corpus.name} gives no {flags.split} split; it has {', '.join(corpus.splits)}.")
    corpus.check(keep_empty)
    for note in corpus.notes:
        notice(note)
    return corpus, {split: shards for split, shards in corpus.splits.items() if flags.split in (None, split)}
