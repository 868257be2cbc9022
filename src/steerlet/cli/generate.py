"""Continue prompts, plainly or with a guide."""

import json
from dataclasses import asdict, fields
from pathlib import Path

from steerlet.cli.parsing import add_model_flags, new_parser
from steerlet.console import printable
from steerlet.data.prompts import read_prompts
from steerlet.errors import UserError
from steerlet.generation.options import Options


def command(args: list[str]) -> None:
    parser = new_parser("generate", __doc__)
    parser.add_argument("--prompt", help="The text to continue.")
    parser.add_argument("--prompts", metavar="FILE", help="One prompt a line, or JSONL with a prompt or text column.")
    parser.add_argument("--lm", help="A Hugging Face id or a folder. By default the LM that the guide was trained on.")
    parser.add_argument("--energy", metavar="DIR", help="A run folder or an export. Candidates are resampled by it.")
    parser.add_class_arguments(Options, skip={"greedy"}, as_group=False)
    parser.add_argument("--greedy", action="store_true", help="Take the likeliest token every time.")
    add_model_flags(parser)
    flags = parser.parse_args(args)
    options = asdict(Options(**{field.name: flags[field.name] for field in fields(Options)}))
    if (flags.prompt is None) == (flags.prompts is None):
        raise UserError("give either --prompt TEXT or --prompts FILE.")
    prompts = [flags.prompt] if flags.prompts is None else read_prompts(Path(flags.prompts).expanduser())

    from steerlet.generation.generate import stream

    models = {name: flags[name] for name in ("lm", "energy", "device", "trust_remote_code")}
    for number, sample in enumerate(stream(prompts, **models, **options)):
        if flags.json:
            print(json.dumps(asdict(sample)), flush=True)
        else:
            print(("\n---\n" if number else "") + printable(sample.prompt + sample.text), flush=True)
