"""The command line as a whole, and the commands that the docs show."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

import steerlet
from steerlet.cli.main import COMMANDS
from steerlet.training.recipes import RECIPES
from steerlet.training.settings import parse_settings

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md")), ROOT / "examples/slurm.sbatch"]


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
assert not {{"lightning", "wandb", "datasets"}} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True, capture_output=True)


# The flags of other programs that the docs call or compare with.
OTHERS_FLAGS = {
    "pip, pytest": "--config-settings --simulated",
    "torchrun": "--nnodes --node-rank --nproc-per-node --master-addr --master-port --no-python",
    "SLURM": "--job-name --nodes --ntasks --ntasks-per-node --gpus-per-node --gpus-per-task --cpus-per-task --time "
    "--signal --requeue --open-mode --kill-on-bad-exit",
    "benchmarks": "--from_config --repeats --no_plan --rows --requests --tokens --tuned --targets",
    "run_pplm.py": "--pretrained_model --cond_text --uncond --bag_of_words --discrim --class_label --length --sample "
    "--num_samples --stepsize --num_iterations --gamma --kl_scale --gm_scale --window_length --decay --horizon_length "
    "--grad_length",
}


def flags_in(text):
    return set(re.findall(r"(?<![\w-])--[a-z](?:[\w.-]*\w)?", text))


def test_every_flag_in_the_docs_exists(cli):
    commands = [*([command] for command in COMMANDS), *(["train", "--config", recipe] for recipe in RECIPES)]
    known = {name: set() for name in COMMANDS}
    for command in commands:
        known[command[0]] |= flags_in(" ".join(re.findall(r"^  -.*", cli(*command, "--help").out, re.M)))
    known["inspect"] |= known["train"]  # With --config
    anywhere = set().union(*known.values(), *map(flags_in, OTHERS_FLAGS.values()))
    for page in PAGES:
        text = page.read_text().replace("\\\n", " ")
        assert flags_in(text) <= anywhere, page
        for command, line in re.findall(rf"steerlet ({'|'.join(COMMANDS)}) ([^`|#\n]*)", text):
            assert flags_in(re.sub(r'"[^"]*"', "", line)) <= known[command], (page, line)


def test_every_training_command_in_the_docs_parses():
    text = "\n".join(page.read_text() for page in PAGES).replace("\\\n", " ")
    commands = re.findall(r"(?:train\.py|steerlet train|steerlet prepare) (--[^`#&|\n]*)", text)
    assert len(commands) > 5
    for command in commands:
        if "--help" not in command and "--print_config" not in command:
            assert parse_settings(shlex.split(re.sub(r"\$\w+", "1", command)), "train", "").recipe in RECIPES
