"""What the process that forks the tests' jobs does once, for all of them."""

import gc
from importlib import import_module

gc.disable()
for name in ("steerlet.cli.main", "steerlet.training.entry", "peft", "wandb", "matplotlib.figure", "jobs", "probes"):
    import_module(name)
for name in ("auto", "gpt2", "llama", "roberta"):
    import_module(f"transformers.models.{name}.modeling_{name}")

import shortcuts  # noqa: E402

from steerlet.training.entry import DESCRIPTION  # noqa: E402
from steerlet.training.recipes import RECIPES  # noqa: E402
from steerlet.training.settings import parse_settings  # noqa: E402

shortcuts.take()
for name in RECIPES:
    parse_settings(["--config", name], "train", DESCRIPTION)
gc.freeze()
gc.enable()
