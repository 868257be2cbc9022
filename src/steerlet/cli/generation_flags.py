"""The flags that say how to generate, which `generate` and each arm of `compare` share."""

from dataclasses import asdict, fields
from typing import Any

from jsonargparse import Namespace

from steerlet.cli.parsing import Parser
from steerlet.data.words import topics
from steerlet.generation.options import Options
from steerlet.generation.steering.settings import Pplm

_GUIDES = ("lm", "plan", "attribute", "words", "residual", "energy", "coherence", "scorer")
_SWITCHES = {
    "greedy": "Take the likeliest token every time.",
    "infill": "Write the sentence that ___ stands for in the prompt.",
    "force_length": "Ban EOS, and stretch the plan over --max_new_tokens.",
    "chat": "Give each prompt as a user's turn, in the LM's chat template.",
    "compile": "Compile the LM's steps with fixed shapes. It is meant for long jobs on a GPU.",
}


def add_generation_flags(parser: Parser) -> None:
    several = "It may be given several times. A negative weight steers away."
    parser.add_argument("--lm", help="A Hugging Face id or a folder. By default the LM that the guide was trained on.")
    parser.add_argument("--plan", metavar="DIR", help="A decoder, which writes a whole document along a plan.")
    parser.add_argument("--attribute", action="append", metavar="DIR:LABEL[:WEIGHT]", help=f"A head's class. {several}")
    listed = f"A word list, or one of: {', '.join(topics())}. {several}"
    parser.add_argument("--words", action="append", metavar="FILE|TOPIC[:WEIGHT]", help=listed)
    parser.add_argument("--residual", metavar="DIR", help="A residual LM, whose logits are added to the LM's.")
    parser.add_argument("--energy", metavar="DIR[:WEIGHT]", help="An energy. Candidates are resampled by it.")
    parser.add_argument("--coherence", metavar="DIR[:WEIGHT]", help="An encoder. Smoother --candidates are preferred.")
    scorer = f"A Hugging Face classifier or reward model, as an energy. {several}"
    parser.add_argument("--scorer", action="append", metavar="MODEL[:LABEL][:WEIGHT]", help=scorer)
    parser.add_class_arguments(Options, skip={*_SWITCHES, "last"}, as_group=False)
    parser.add_argument("--last", help="The sentence that a planned document ends with.")
    for name, meaning in _SWITCHES.items():
        parser.add_argument(f"--{name}", action="store_true", help=meaning)
    parser.add_class_arguments(Pplm, "pplm")


def generation_arguments(flags: Namespace) -> dict[str, Any]:
    """The keywords of `generate`, checked as far as can be with no model."""
    options, pplm = (
        Options(**{field.name: flags[field.name] for field in fields(Options)}),
        Pplm(**flags.pplm.as_dict()),
    )
    guides = {name: flags[name] for name in _GUIDES if flags[name] is not None}
    options.check_with(pplm, set(guides))
    return {**guides, **asdict(options), "pplm": pplm}
