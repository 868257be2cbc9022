"""The command line as a whole."""

import re
import subprocess
import sys

import pytest

import steerlet
from steerlet.cli.main import COMMANDS


@pytest.mark.parametrize("command", COMMANDS)
def test_every_command_has_help(cli, command):
    assert command in cli("--help").out
    assert f"steerlet {command}" in cli(command, "--help").out


def test_an_unknown_command_lists_the_others(cli):
    assert "generate" in cli("genrate", code=2).err


def test_a_source_given_as_in_training_is_told_how_to_give_it(cli, corpus):
    assert "with no flag" in cli("inspect", "--data.source", corpus, code=2).err


@pytest.mark.parametrize(
    ("args", "told"),
    [
        (["generate", "The soup"], "with --prompt"),
        (["generate", "--promt=A"], "mean --prompt?"),
        (["evaluate", "run", "--resample", "blocks"], "--block_tokens"),
    ],
)
def test_a_slip_is_pointed_to_its_flag(cli, args, told):
    assert told in cli(*args, code=2).err


def test_print_config_shows_every_group(cli):
    printed = cli("train", "--config", "smoke", "--print_config").out
    assert {"model", "data", "negatives", "checkpoint", "wandb", "trainer"} <= set(
        re.findall(r"^(\w+):", printed, re.M)
    )
    assert "max_steps: 4" in printed


def test_every_public_name_loads():
    assert all(callable(getattr(steerlet, name)) for name in steerlet.__all__)


def test_commands_import_only_what_they_need(trained, corpus):
    script = f"""
import contextlib, sys
from steerlet.cli.main import COMMANDS, run
assert run(["inspect", {str(corpus)!r}]) == 0 and run(["generate", "--top_p", "7"]) == 2
assert [run([command, "--config", "smok"]) for command in ("train", "prepare", "doctor")] == [2] * 3
for command in COMMANDS.keys() - {{"train", "prepare", "doctor"}}:
    assert run([command, "--wrong"]) == 2
    with contextlib.suppress(SystemExit):
        run([command, "--help"])
assert "torch" not in sys.modules
assert run(["generate", "--energy", {str(trained)!r}, "--prompt", "The"]) == 0
assert not {{"lightning", "wandb", "datasets", "pyarrow"}} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True, capture_output=True)
