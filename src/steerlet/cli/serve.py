"""Serve an LM with its guides, by OpenAI's routes for completions and chat. Flags of `generate` are the defaults."""

import os
from dataclasses import fields
from importlib.util import find_spec

from steerlet.cli.flags import DEVICE_HELP
from steerlet.cli.generation_flags import add_generation_flags, generation_arguments
from steerlet.errors import UserError
from steerlet.parsing import new_parser
from steerlet.serving.settings import Serving


def command(args: list[str]) -> None:
    parser = new_parser("serve", __doc__)
    parser.add_options(Serving)
    add_generation_flags(parser)
    parser.add_argument("--device", type=str, help=DEVICE_HELP)
    parser.add_argument("--trust_remote_code", action="store_true", help="Let code that comes with a model run.")
    flags = parser.parse_args(args)
    arguments = generation_arguments(flags)
    settings = Serving(**{field.name: flags[field.name] for field in fields(Serving)})
    if flags.seed != 0 or flags.samples != 1:
        raise UserError("each request gives its own seed and n. Leave out --seed and --samples.")
    if flags.server:
        raise UserError("`serve` runs the LM itself. Leave out --server.")
    if not all(map(find_spec, ("fastapi", "uvicorn", "greenlet"))):
        raise UserError(
            'serving needs FastAPI, uvicorn and greenlet. In steerlet\'s folder, run: pip install ".[serve]"'
        )

    # On a CPU, oneDNN and torch each keep a kernel of half a megabyte for the last 1,024 shapes that they have met.
    for name in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(name, "64")

    from steerlet.serving.server import serve

    serve({**arguments, "device": flags.device, "trust_remote_code": flags.trust_remote_code}, settings)
