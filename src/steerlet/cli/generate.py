"""Continue prompts, plainly or with a guide."""

import json
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any

from steerlet.cli.parsing import add_model_flags, new_parser
from steerlet.console import printable
from steerlet.data.prompts import read_prompts
from steerlet.data.words import topics
from steerlet.errors import UserError
from steerlet.generation.options import Options
from steerlet.generation.steering.settings import Pplm


def command(args: list[str]) -> None:
    parser = new_parser("generate", __doc__)
    parser.add_argument("--prompt", help="The text to continue.")
    parser.add_argument("--prompts", metavar="FILE", help="One prompt a line, or JSONL with a prompt or text column.")
    parser.add_argument("--skeleton", metavar="FILE", help="Fixed sentences, one a line. Text is written between them.")
    parser.add_argument("--lm", help="A Hugging Face id or a folder. By default the LM that the guide was trained on.")
    parser.add_argument("--energy", metavar="DIR", help="A run folder or an export. Candidates are resampled by it.")
    several = "It may be given several times. A negative weight steers away."
    parser.add_argument("--attribute", action="append", metavar="DIR:LABEL[:WEIGHT]", help=f"A head's class. {several}")
    listed = f"A word list, or one of: {', '.join(topics())}. {several}"
    parser.add_argument("--words", action="append", metavar="FILE|TOPIC[:WEIGHT]", help=listed)
    parser.add_class_arguments(Options, skip={"greedy"}, as_group=False)
    parser.add_argument("--greedy", action="store_true", help="Take the likeliest token every time.")
    parser.add_class_arguments(Pplm, "pplm")
    add_model_flags(parser)
    flags = parser.parse_args(args)
    options, pplm = (
        Options(**{field.name: flags[field.name] for field in fields(Options)}),
        Pplm(**flags.pplm.as_dict()),
    )
    options.check_with(pplm, has_energy=flags.energy is not None, has_goals=bool(flags.attribute or flags.words))
    if [flags.prompt, flags.prompts, flags.skeleton].count(None) != 2:
        raise UserError("give one of --prompt TEXT, --prompts FILE and --skeleton FILE.")
    file = flags.skeleton if flags.prompts is None else flags.prompts
    texts = [flags.prompt] if file is None else read_prompts(Path(file).expanduser())

    from steerlet.generation.generate import stream
    from steerlet.generation.skeleton import fill

    guides = {name: flags[name] for name in ("lm", "energy", "attribute", "words", "device", "trust_remote_code")}
    outputs: Any = (stream if flags.skeleton is None else fill)(texts, **guides, **asdict(options), pplm=pplm)
    for number, output in enumerate(outputs):
        if flags.json:
            print(json.dumps(asdict(output)), flush=True)
        else:
            print(("\n---\n" if number else "") + printable(getattr(output, "prompt", "") + output.text), flush=True)
