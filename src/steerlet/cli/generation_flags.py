"""The flags that say how to generate, which `generate` and each arm of `compare` share."""

from dataclasses import fields
from typing import Any

from jsonargparse import Namespace

from steerlet.arguments import GUIDES, AllOptions, Arguments
from steerlet.data.words import WordList, are_plain_words, read_ban, read_words, topics
from steerlet.guides.pplm.settings import Pplm
from steerlet.parsing import Parser


def add_generation_flags(parser: Parser) -> None:
    several = "It may be given several times. A negative weight steers away."
    parser.add_argument("--lm", help="A Hugging Face id or a folder. By default the LM that the guide was trained on.")
    parser.add_argument(
        "--plan", metavar="DIR", help="A decoder to write a document, or an encoder to choose its sentences."
    )
    parser.add_argument("--attribute", action="append", metavar="DIR:LABEL[:WEIGHT]", help=f"A head's class. {several}")
    listed = f"A word list, or one of: {', '.join(topics())}. {several}"
    parser.add_argument("--words", action="append", metavar="FILE|TOPIC[:WEIGHT]", help=listed)
    parser.add_argument("--residual", metavar="DIR", help="A residual LM, whose logits are added to the LM's.")
    parser.add_argument("--energy", metavar="DIR[:WEIGHT]", help="An energy. Candidates are resampled by it.")
    parser.add_argument("--coherence", metavar="DIR[:WEIGHT]", help="An encoder. Smoother --candidates are preferred.")
    scorer = f"A Hugging Face classifier or reward model, or package.module:function, as an energy. {several}"
    parser.add_argument("--scorer", action="append", metavar="MODEL[:LABEL][:WEIGHT]", help=scorer)
    anything = "Any guide: a folder, a word list, a Hub classifier, or package.module:name"
    parser.add_argument("--guide", action="append", metavar="GUIDE[:LABEL][:WEIGHT]", help=f"{anything}. {several}")
    banned = "A list of words and phrases, none of which will appear. It may be given several times."
    parser.add_argument("--ban", action="append", metavar="FILE", help=banned)
    parser.add_options(AllOptions)
    parser.add_class_arguments(Pplm, "pplm")


def generation_arguments(flags: Namespace) -> dict[str, Any]:
    """The keywords of `generate`, checked as far as can be with no model."""
    keywords = {field.name: flags[field.name] for field in fields(AllOptions)}
    for name in ("lm", *GUIDES):
        flag = "guide" if name == "guides" else name
        if flags[flag] is not None:
            keywords[name] = flags[flag]
    if are_plain_words(flags.words):
        # The library would take these for the words themselves. Here each must name a list, so reading tells a typo.
        for name in flags.words:
            read_words(name)
    if flags.ban:
        keywords["ban"] = [WordList(name, read_ban(name)) for name in flags.ban]
    keywords["pplm"] = Pplm(**flags.pplm.as_dict())

    arguments = Arguments(**keywords)
    if not arguments.guides:  # Their kinds are known only once they are found.
        arguments.check()
    return keywords
