# ruff: noqa: E402
import os

# Before any library reads them. One thread makes this process round as its children do.
os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_PROGRESS_BARS="1", OMP_NUM_THREADS="1")
os.environ.update(WANDB_MODE="disabled", WANDB_ERROR_REPORTING="false", TOKENIZERS_PARALLELISM="false")
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # Or each of a hundred processes would compile all of steerlet.

import gc

gc.disable()  # Until the tests have been collected, as nearly all that imports make stays for good.

import json
import logging
from dataclasses import dataclass

import hypothesis
import pytest
import shortcuts
import simulated
import tiny
import torch

from steerlet.cli.main import run
from steerlet.shipping import plan, prompts

hypothesis.settings.register_profile("quick", derandomize=True, deadline=None, max_examples=60, database=None)
hypothesis.settings.load_profile("quick")
pytest.register_assert_rewrite("jobs")
shortcuts.take()


def pytest_addoption(parser):
    parser.addoption("--simulated", action="store_true", help="Run test_on_device.py on the simulated device.")


def pytest_configure(config):
    if config.getoption("--simulated"):
        simulated.install()


def pytest_collection_finish():
    gc.freeze()  # Walking the libraries' objects again and again would take a twentieth of the suite's time.
    gc.enable()


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not (torch.cuda.is_available() or item.config.getoption("--simulated")):
        pytest.skip("needs a CUDA GPU")


@pytest.fixture(scope="session", autouse=True)
def _own_folders(tmp_path_factory):
    for name in ("STEERLET_CACHE", "HF_DATASETS_CACHE", "WANDB_CACHE_DIR", "WANDB_DATA_DIR", "WANDB_CONFIG_DIR"):
        os.environ[name] = str(tmp_path_factory.mktemp(name.lower()))


@pytest.fixture(autouse=True)
def _nothing_deprecated():
    """transformers logs most of its deprecations, so no filter of warnings sees them."""
    told, handler = [], logging.Handler()
    handler.emit = lambda record: told.append(record.getMessage())
    logging.getLogger("transformers").addHandler(handler)
    yield
    logging.getLogger("transformers").removeHandler(handler)
    assert not [message for message in told if "deprecat" in message.lower()]


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    return tiny.build_models(tmp_path_factory.mktemp("models"))


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    """Three files of very different sizes."""
    folder, texts = tmp_path_factory.mktemp("corpus"), tiny.documents(120)
    for name, part in {"a": texts[:3], "b": texts[3:30], "c": texts[30:]}.items():
        tiny.write_jsonl(folder / f"{name}.jsonl", part)
    return folder


@pytest.fixture(scope="session")
def settings(models, corpus):
    return tiny.train_settings(models, corpus)


@pytest.fixture(scope="session")
def trained(settings, tmp_path_factory):
    """A finished run. Tests must not change it."""
    run_dir = tmp_path_factory.mktemp("trained")
    assert run(["train", *tiny.flags({**settings, "run_dir": run_dir, "trainer.max_steps": 30})]) == 0
    return run_dir


@pytest.fixture(scope="session")
def sections(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sections")
    for seed, (split, count) in enumerate({"train": 200, "validation": 20, "test": 20}.items()):
        tiny.write_rows(folder / f"{split}.jsonl", [{"sections": row} for row in tiny.sectioned(count, seed)])
    return folder


@pytest.fixture(scope="session")
def encoder(models, sections, tmp_path_factory):
    given = {
        **tiny.time_control_settings(models, sections, "bridge_encoder"),
        "run_dir": tmp_path_factory.mktemp("encoder"),
    }
    assert run(["train", *tiny.flags(given)]) == 0
    return given["run_dir"]


@pytest.fixture(scope="session")
def decoder(models, sections, encoder, tmp_path_factory):
    given = {
        **tiny.time_control_settings(models, sections, "bridge_decoder"),
        "run_dir": tmp_path_factory.mktemp("decoder"),
    }
    assert run(["train", *tiny.flags({**given, "model.encoder": encoder, "trainer.max_steps": 250})]) == 0
    return given["run_dir"]


@pytest.fixture
def short_check(monkeypatch):
    """Shrinks the check that `merge` makes, for a test that judges the file for itself."""

    def everyday_kinds(lm, is_chat):
        kinds = prompts.held_out_prompts(lm, is_chat)
        return {name: kinds[name] for name in ("requests", "openings")}

    monkeypatch.setattr(plan, "held_out_prompts", everyday_kinds)
    monkeypatch.setattr(prompts, "_REPLY_TOKENS", 2)
    monkeypatch.setattr(prompts, "_CHECKED_OF_A_KIND", 2)
    monkeypatch.setattr(prompts, "_LINES_IN_A_LONG_PROMPT", 1)


@dataclass
class Said:
    out: str
    err: str

    @property
    def rows(self):
        return [json.loads(line) for line in self.out.splitlines()]


@pytest.fixture
def cli(capsys, caplog, tmp_path, monkeypatch):
    """Runs a command in this process, in an empty folder, and checks its exit code."""
    monkeypatch.chdir(tmp_path)

    def call(*args, code=0):
        capsys.readouterr()
        caplog.clear()
        try:
            got = run([str(arg) for arg in args])
        except SystemExit as stop:
            got = stop.code
        out, err = capsys.readouterr()
        said = Said(out, "\n".join([*caplog.messages, err]))
        assert got == code, said.err
        return said

    return call


@pytest.fixture
def train(cli, settings):
    def call(run_dir, changes=None, code=0):
        return cli("train", *tiny.flags({**settings, "run_dir": run_dir, **(changes or {})}), code=code)

    return call
