"""A launch works or is refused with the right line, in real processes. `doctor` tells the same beforehand."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import families
import pytest
import stand_ins
import tiny
import torch
import transformers
from jobs import IN_TURN, TRAIN, Job, checkpoint, free_port, srun
from lightning.pytorch.strategies import DDPStrategy, DeepSpeedStrategy
from probes import callbacks

from steerlet.cli.doctor import trials
from steerlet.cli.doctor.memory import Estimate
from steerlet.lm.cache import KVCache
from steerlet.models import devices
from steerlet.training.settings import parse_settings

STEERLET = "import sys\nfrom steerlet.cli.main import main\nmain(sys.argv[1:])\n"
TWO = ["--config=ddp", "--trainer.devices=2"]


@pytest.fixture
def short(settings):
    return tiny.flags({**settings, "trainer.max_steps": 2, "run_dir": "run"})


def ranks_of(tmp_path):
    return checkpoint(tmp_path / "run")["steerlet"]["ranks"]


@pytest.mark.parametrize(
    "slurm", [{}, {"SLURM_NTASKS": 2, "SLURM_NTASKS_PER_NODE": 2, "ENVIRONMENT": "BATCH"}], ids=["one task", "no srun"]
)
def test_a_single_slurm_process_starts_the_ranks_itself(short, tmp_path, slurm):
    assert srun([*TWO, *short], tmp_path, 1, 0, **slurm)[0].count("Try it") == 1
    assert ranks_of(tmp_path) == 2


def test_ntasks_works_and_ddp_takes_the_launchers_ranks(short, tmp_path):
    srun(["--config=ddp", *short], tmp_path, 2, 0, SLURM_NTASKS_PER_NODE=None)
    assert ranks_of(tmp_path) == 2


@pytest.mark.parametrize(
    ("tasks", "flags", "slurm", "line"),
    [
        (2, [], {}, "--ntasks-per-node 2"),
        (2, ["--config=ddp", "--trainer.devices=3"], {}, "--trainer.num_nodes 1 --trainer.devices 2"),
        (2, TWO, {"SLURM_NNODES": 2, "SLURM_NTASKS_PER_NODE": 1}, "--trainer.num_nodes 2 --trainer.devices 1"),
        (1, TWO, {"SLURM_NTASKS": 3, "SLURM_NNODES": 2, "SLURM_NTASKS_PER_NODE": None}, "unevenly"),
        (1, TWO, {"SLURM_NTASKS": 4, "SLURM_NNODES": 2, "ENVIRONMENT": "BATCH"}, "srun --nodes 2 --ntasks-per-node 2"),
        (1, TWO, {"SLURM_NTASKS": 2, "SLURM_PROCID": 1, "SLURM_JOB_NAME": "bash"}, "SLURM_JOB_NAME=steerlet srun"),
        (1, ["--trainer.num_nodes=2"], {"SLURM_NTASKS": None, "MASTER_PORT": ""}, "torchrun --nnodes 2"),
    ],
)
def test_a_wrong_launch_exits_2_with_the_right_line(short, tmp_path, tasks, flags, slurm, line):
    for said in srun([*flags, *short], tmp_path, tasks, 2, **slurm):
        assert line in said
    assert not (tmp_path / "run").exists()


def test_torchrun_without_ddp_is_refused(short, tmp_path):
    loopback = ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    torchrun = ["torch.distributed.run", "--nproc-per-node=2", *loopback]
    forked = ["--start-method=fork", "--run-path"]  # So that the ranks need no imports of their own
    with Job([*torchrun, *forked, TRAIN, *short], tmp_path / "log", script="-m") as job:
        job.process.join(120)
    assert "torchrun --nproc-per-node 2 train.py --config ddp" in job.output
    assert "exitcode  : 2" in job.output
    assert not (tmp_path / "run").exists()


class Installed(DeepSpeedStrategy):
    """As DeepSpeed's strategy is where its package is installed."""

    def __init__(self):
        DDPStrategy.__init__(self)


@pytest.mark.parametrize(
    ("changes", "told"),
    [
        ({"trainer.strategy": "deepspeed_stage_2"}, "must be auto, ddp or fsdp"),
        ({"trainer.strategy": '{"class_path": "test_launches.Installed"}'}, "must be auto, ddp or fsdp"),
        ({"trainer.strategy": "fsdp_cpu_offload"}, "must be auto, ddp or fsdp"),
        ({"trainer.accelerator": "mps"}, "MPS has no 64-bit floats"),
        ({"run_dir": "s3://bucket/run"}, "must be a path on this machine"),
        ({"ckpt_path": "https://host/last.ckpt"}, "must be a path on this machine"),
    ],
)
def test_what_cannot_work_is_refused(train, tmp_path, changes, told):
    assert told in train("run", changes, code=2).err
    assert not list(tmp_path.iterdir())


def test_two_ranks_train_a_multimodal_lm(models, corpus, tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained(models["gpt2"])
    lm = tiny.save(tmp_path / "lm", families.build("gemma3", len(tokenizer)), tokenizer)
    given = {
        "model.lm": lm,
        "data.source": corpus,
        "data.max_tokens": 8,
        "trainer.accelerator": "cpu",
        "run_dir": "run",
    }
    srun(["--config=language_model", "--config=smoke", *TWO, *tiny.flags(given)], tmp_path, 2, 0)
    assert checkpoint(tmp_path / "run")["global_step"] == 4


def marks(said):
    return {line[6:18].strip(): line[:6].strip() for line in said.splitlines() if line[:6].strip() in ("ok", "FAIL")}


def test_doctor_passes_on_one_rank_and_leaves_nothing(cli, short, tmp_path):
    said = cli("doctor", *short).out
    assert list(marks(said).values()) == ["ok"] * 12
    assert all(told in said for told in ("cached log-probabilities", "to the same weights", "It is off", "All is well"))
    assert not list(tmp_path.iterdir())


def test_doctor_passes_on_two_ranks(short, tmp_path):
    (tmp_path / "steer.py").write_text(STEERLET)
    with Job(["doctor", *TWO, *short], tmp_path / "log", script="steer.py") as job:
        said = job.expect(0)
    assert list(marks(said).values()) == ["ok"] * 12
    assert all(said.count(told) == 1 for told in ("rank 1: ", "A sum over 2 ranks is right", "All is well"))


def test_doctor_fails_on_a_wrong_launch(short, tmp_path):
    (tmp_path / "steer.py").write_text(STEERLET)
    for said in srun(["doctor", *short], tmp_path, 2, 2, script="steer.py"):
        assert marks(said)["Launch"] == "FAIL"
        assert "Launch it as: srun" in said


def test_doctor_fails_on_an_unwritable_folder_too_little_memory_and_a_wrong_back_end(cli, short, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setattr(KVCache, "by_row", lambda self, x, by_row=KVCache.by_row: by_row(self, x).flip(0))
    monkeypatch.setattr(trials, "training", lambda *_: "")
    said = cli("doctor", *short, "--run_dir=file/run", "--data.batch_size=1000000000", code=2)
    assert [name for name, mark in marks(said.out).items() if mark == "FAIL"] == ["Memory", "Folder", "Back end"]
    assert all(cure in said.out for cure in ("Give another --run_dir", "Lower --data.batch_size"))


def test_the_8b_recipe_fits_an_80_gb_card_by_its_shapes(tmp_path, monkeypatch):
    flags = ["--config=energy_8b"]
    for setting, name in {"lm": "qwen3_8b", "encoder": "roberta_large"}.items():
        stand_ins.config_of(name).save_pretrained(tmp_path / name)
        flags.append(f"--model.{setting}={tmp_path / name}")
    monkeypatch.setattr(devices, "has_bf16", lambda _: True)
    estimate = Estimate(parse_settings(flags, "train", None).values, torch.device("cuda"), ranks=8)
    assert estimate.lm.parameters == 8_190_735_360
    parts = estimate.parts()
    assert 2 * estimate.lm.parameters == parts["frozen LM"] < sum(parts.values()) < 60e9

    def estimate_with(*more):
        return Estimate(parse_settings([*flags, *more], "train", None).values, torch.device("cuda"), ranks=8)

    def with_flags(*more):
        return estimate_with(*more).parts()

    assert not with_flags("--negatives.server=http://127.0.0.1:1").keys() & {"frozen LM", "sampling"}
    whole, sharded = (with_flags("--model.network=causal", f"--config={name}") for name in ("ddp", "fsdp"))
    assert sharded["gradients and optimiser"] < 80e9 < whole["gradients and optimiser"]
    causal = ["--model.network=causal"]
    assert estimate_with(*causal).trained == 6_946_075_648  # All but the two tables of tokens
    assert estimate_with(*causal, "--model.lora_rank=16").trained == 43_646_976


def test_doctors_estimate_is_near_the_bytes_that_two_ranks_allocate(models, corpus, tmp_path):
    """The LM is Llama's, whose layers the estimate of activations is modelled on."""
    windows = {"data.prefix_tokens": 8, "data.continuation_tokens": 6, "samples.prompts": 0}
    runs = {
        "ddp": ("language_model", "ddp", {"data.max_tokens": 16}),
        "fsdp": ("language_model", "fsdp", {"data.max_tokens": 16}),
        "lora": ("energy", "ddp", {**windows, "model.network": "causal", "model.lora_rank": 16}),
    }
    flags = {}
    for name, (recipe, strategy, changes) in runs.items():
        given = {"model.lm": models["llama"], "data.source": corpus, "trainer.accelerator": "cpu", "run_dir": name}
        given.update({"trainer.precision": "32-true", "trainer.max_steps": 2, **changes})
        given.update(callbacks(Allocated={"path": tmp_path / f"{name}.json"}))
        flags[name] = [f"--config={recipe}", "--config=smoke", f"--config={strategy}", *tiny.flags(given)]
    srun([json.dumps([["train", *args] for args in flags.values()])], tmp_path, 2, 0, script=IN_TURN)

    for name, args in flags.items():
        parts = Estimate(parse_settings(args, "train", None).values, torch.device("cpu"), ranks=2).parts()
        allocated = json.loads((tmp_path / f"{name}.json").read_text())
        assert parts["trained network"] == pytest.approx(allocated["weights"], rel=0.02), name
        assert parts["gradients and optimiser"] == pytest.approx(allocated["gradients and optimiser"], rel=0.02), name
        # It also counts what the backward pass makes, so it may lie above what the forward pass keeps.
        assert 1 <= parts["activations"] / allocated["activations"] < 2, name


@pytest.mark.parametrize(
    ("flags", "check"),
    [
        (["--data.source=gone.jsonl"], "Run"),
        (["--ckpt_path=gone.ckpt"], "Run"),
        (["--run_dir={trained}", "--seed=5"], "Run"),
        (["--model.lm={bert}"], "LM"),
        (["--model.lm=no_weights"], "LM"),
        (["--model.lm=no_tokenizer"], "LM"),
    ],
)
def test_doctor_fails_where_train_would_refuse(cli, short, models, trained, monkeypatch, flags, check):
    monkeypatch.setattr(trials, "training", lambda *_: "")
    for name, left_out in {"no_weights": "model.*", "no_tokenizer": "tokenizer*"}.items():
        shutil.copytree(models["gpt2"], name, ignore=shutil.ignore_patterns(left_out))
    flags = [*short, *(flag.format(trained=trained, **models) for flag in flags)]
    assert [name for name, mark in marks(cli("doctor", *flags, code=2).out).items() if mark == "FAIL"] == [check]
    cli("train", *flags, code=2)


def test_doctor_says_what_it_could_not_check(cli, short, monkeypatch):
    monkeypatch.setattr(trials, "training", lambda *_: "")
    said = cli("doctor", *short, "--model.lm=lab/misspelt", "--data.source=lab/corpus").out
    assert said.endswith("not checked: Run, LM, Memory.\n")


WARNED = "trap 'exit 143' USR1; sleep 0.3; kill -USR1 $PPID; for _ in {1..100}; do sleep 0.05; done"


@pytest.mark.parametrize(("srun", "is_requeued"), [("exit 143", False), ("exit 0", False), (WARNED, True)])
def test_the_slurm_script_requeues_only_at_its_time_limit(tmp_path, srun, is_requeued):
    for name, body in {"srun": srun, "scontrol": f'echo "$@" > {tmp_path}/asked'}.items():
        (tmp_path / name).write_text(f"#!/bin/bash\n{body}\n")
        (tmp_path / name).chmod(0o755)
    env = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "SLURM_JOB_ID": "7"}
    done = subprocess.run(["bash", Path(__file__).parent.parent / "examples/slurm.sbatch"], env=env, check=False)
    assert (done.returncode, (tmp_path / "asked").exists()) == (0 if srun == "exit 0" else 143, is_requeued)
