"""Every command, flag and link in the README, the docs and the examples is real."""

import re
import shlex
import sys
from argparse import ArgumentParser
from importlib import import_module
from pathlib import Path

import pytest
from flags import flags_of

from steerlet.cli.main import COMMANDS, run
from steerlet.parsing import Parser
from steerlet.training.recipes import RECIPES
from steerlet.training.settings import parse_settings

ROOT = Path(__file__).parent.parent
PAGES = {
    path.name: path.read_text("utf-8").replace("\\\n", " ")
    for path in [ROOT / "README.md", *ROOT.glob("docs/*.md"), *ROOT.glob("examples/*.sbatch")]
}
_COMMAND = re.compile(
    r"(?:steerlet (?=[a-z-]+ )|python (?=train\.py|benchmarks/)|torchrun .*?(?=train\.py))([^`&>\n]*)"
)
_TRAINING = re.compile(r"(?:train\.py|steerlet train|steerlet prepare) (--[^`#&|\n]*)")
# Of pip, torchrun, SLURM and inference engines
LAUNCHERS_FLAGS = """--config-settings --nnodes --node-rank --nproc-per-node --master-addr --master-port --no-python
    --job-name --nodes --ntasks --ntasks-per-node --gpus-per-node --gpus-per-task --cpus-per-task --time --signal
    --requeue --open-mode --kill-on-bad-exit --lora --enable-lora --lora-modules --nodelist --exclude
    --data-parallel-size --max-model-len --control-vector --control-vector-scaled"""


class ParsedError(Exception):
    pass


def flags_in(text):
    return set(re.findall(r"(?<![\w-])--[a-z](?:[\w.-]*\w)?", text))


def commands(text):
    """Each as the program that takes it, and its arguments. Those that train count outside of a block too."""
    for block in re.findall(r"```sh\n(.*?)```", text, re.DOTALL):
        for line in _COMMAND.findall(re.sub(r"\$\(.*?\)", "", block)):
            program, *args = shlex.split(line, comments=True)
            yield "train" if program == "train.py" else program, args
    for line in _TRAINING.findall(text):
        yield "train", shlex.split(re.sub(r"\$\w+", "1", line))


def test_commands_are_found():
    programs = [program for text in PAGES.values() for program, _ in commands(text)]
    assert programs.count("train") > 5
    assert {"generate", "evaluate", "benchmarks/tone.py"} <= set(programs)


@pytest.mark.parametrize("page", sorted(PAGES))
def test_every_command_is_parsed(page, monkeypatch):
    def stopping(parse):
        def stop(self, *args, **options):
            raise ParsedError(parse(self, *args, **options))

        return stop

    for program, args in {(program, tuple(args)) for program, args in commands(PAGES[page])}:
        with monkeypatch.context() as patch:
            if program in ("train", "doctor", "prepare"):
                kept = [arg for arg in args if arg not in ("--help", "--print_config")]
                assert parse_settings(kept, program, "").recipe in RECIPES
            elif program.endswith(".py"):
                patch.setattr(ArgumentParser, "parse_known_args", stopping(ArgumentParser.parse_known_args))
                patch.setattr(sys, "argv", [program, *args])
                with pytest.raises(ParsedError) as stopped:
                    import_module(Path(program).stem).main()
                assert not stopped.value.args[0][1] or program.endswith("serving.py")  # It hands those to the server.
            else:
                patch.setattr(Parser, "parse_args", stopping(Parser.parse_args))
                with pytest.raises(ParsedError):
                    run([program, *args])


def test_every_flag_exists():
    known = {command: set(flags_of(command)) for command in COMMANDS.keys() - {"train"}}
    known["train"] = {flag for name in RECIPES for flag in flags_of(f"train --config {name}")}
    known["inspect"] |= known["train"]  # With --config
    scripts = "".join(path.read_text() for path in [*ROOT.glob("benchmarks/*.py"), ROOT / "tests/conftest.py"])
    ours = set().union(*known.values(), re.findall(r'"(--\w+)"', scripts))
    for page, whole in PAGES.items():
        # The first column of one table holds the authors' flags.
        text = (
            re.sub(r"^\| `--[^|]*\|(?=.*(?:--lm|--words`|--samples|--pplm))", "", whole, flags=re.MULTILINE)
            if page == "methods.md"
            else whole
        )
        parsed = {arg for program, args in commands(text) if program.startswith("benchmarks/") for arg in args}
        assert flags_in(text) <= ours | parsed | flags_in(LAUNCHERS_FLAGS), page
        for command, line in re.findall(rf"steerlet ({'|'.join(COMMANDS)}) ([^`|#\n]*)", text):
            assert flags_in(re.sub(r'"[^"]*"', "", line)) <= known[command], (page, line)


def test_every_link_leads_to_a_heading():
    for page, text in PAGES.items():
        for target, anchor in re.findall(r"\]\((?:docs/)?(\w+\.md)?(?:#([\w-]+))?\)", text):
            headings = re.findall(r"^#+ (.*)", PAGES.get(target or page) or (ROOT / target).read_text(), re.MULTILINE)
            assert anchor in {"", *(re.sub(r"[^\w -]", "", one).lower().replace(" ", "-") for one in headings)}, page
