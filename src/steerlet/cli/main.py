"""`steerlet COMMAND`: finds the command, and turns failures into messages and exit codes."""

import os
import signal
import sys
from importlib import import_module
from typing import NoReturn

import steerlet
from steerlet.console import printable
from steerlet.errors import SteerletError, Stopped, UserError
from steerlet.processes import stop_at_once_on_signals

COMMANDS = {
    "train": "train a guide, or go on with a run",
    "generate": "continue prompts, plainly or with guides",
    "serve": "serve an LM with its guides, by OpenAI's routes",
    "score": "score each text of a source with a guide",
    "evaluate": "run the experiments of a guide's paper, and write a report",
    "compare": "compare ways of generating on the same prompts, and write a report",
    "merge": "write guides as a merged model, an adapter or a GGUF file",
    "push": "upload an export to the Hugging Face Hub",
    "sheet": "write two sets of samples as a blind A/B sheet",
    "tally": "give the preference rate of a filled-in sheet",
    "import-pplm": "turn a head from the PPLM authors' trainer into an export",
    "inspect": "show what would be read from a source",
    "doctor": "try this machine and this launch, before a job is queued",
    "prepare": "fetch a run's models and data and build its caches, for nodes with no network",
}
_USAGE = "usage: steerlet COMMAND [--help]\n\n" + "\n".join(f"  {name:13}{what}" for name, what in COMMANDS.items())


def _run_command(args: list[str]) -> None:
    """Each command is the function `command` in the module of its name, which is imported only when it is run."""
    if not args:
        raise UserError(f"give a command.\n{_USAGE}")
    name, *flags = args
    if name in ("-h", "--help"):
        print(_USAGE)
    elif name == "--version":
        print(f"steerlet {steerlet.__version__}")
    elif name in COMMANDS:
        module = import_module(f"steerlet.cli.{name.replace('-', '_')}")
        module.command(flags)
    else:
        raise UserError(f"there is no command {name!r}.\n{_USAGE}")


def run(args: list[str]) -> int:
    """Run a command line in this process, and give its exit code."""
    try:
        _run_command(args)
        sys.stdout.flush()
    except (SteerletError, Stopped) as error:
        print(f"steerlet: {printable(str(error))}", file=sys.stderr)
        return error.exit_code
    except BrokenPipeError:  # As after `| head`.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    return 0


def main(args: list[str] | None = None) -> NoReturn:
    stop_at_once_on_signals()
    # What transformers says while loading is about heads that we leave out on purpose. Real gaps are our own errors.
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    sys.exit(run(sys.argv[1:] if args is None else args))
