"""FSDP against DDP, and its checkpoints against a kill, damage and another number of ranks."""

import json
import pickle
import shutil
import signal
from contextlib import ExitStack

import pytest
import tiny
import torch
from jobs import IN_TURN, Job, curve, free_port, srun
from probes import callbacks
from safetensors.torch import load_file

from steerlet.callbacks.checkpoint_files import load_checkpoint
from steerlet.callbacks.shards import read_shards
from steerlet.errors import SteerletError
from steerlet.lightning_modules.language_model import LanguageModel


@pytest.fixture
def command(models, corpus, tmp_path):
    def build(strategy, run_dir, recipe="language_model", **more):
        given = {"model.lm": models["llama"], "data.source": corpus, "run_dir": tmp_path / run_dir, "model.lr": 1e-3}
        given.update({"trainer.accelerator": "cpu", "trainer.max_steps": 3, "data.batch_size": 3})
        given.update({"data.max_tokens": 16} if recipe not in ("energy", "distil") else {})
        given.update({name.replace("_", ".", 1): value for name, value in more.items()})
        return ["train", "--config", recipe, "--config=smoke", "--config", strategy, *tiny.flags(given)]

    return build


def on_ranks(ranks, runs, folder):
    return srun([json.dumps(runs)], folder, ranks, 0, script=IN_TURN)[0]


def whole(run):
    return read_shards(load_checkpoint(path := run / "checkpoints/last.ckpt"), path)


def assert_alike(one, other, atol):
    for column in ("train/loss", "val/loss", "train/gradient_norm"):
        torch.testing.assert_close(curve(one, column)[-3:], curve(other, column)[-3:], atol=atol, rtol=atol)
    exports = [load_file(run / "export/weights.safetensors") for run in (one, other)]
    torch.testing.assert_close(*exports, atol=100 * atol, rtol=0)  # Adam blows up the rounding of a gradient of 0.


def test_its_losses_and_exports_are_those_of_ddp(cli, command, models, encoder, sections, tmp_path):
    windows = {"data_prefix_tokens": 8, "data_continuation_tokens": 4, "negatives_count": 3}
    taught = {"model_guides": "[values:e_count]", "model_teacher": "{candidates: 2}", "rollouts_tokens": 2}
    voiced = {"negatives_tokens": 2, "negatives_plain_steps": 0, "samples_prompts": 0, "model_lr": 0.05}
    voiced.update(
        {"data_batch_size": 16, "data_validation_examples": 64, "model_keep_kl": 1, "model_lm": models["gpt2"]}
    )
    runs = {
        "lm": {"trainer_accumulate_grad_batches": 2, "model_gradient_checkpointing": True},
        "lm_lora": {"model_lora_rank": 2, "model_gradient_checkpointing": True},
        "residual": {"recipe": "residual_lm", "model_lora_rank": 2},
        "encoder": {"recipe": "energy", "model_encoder": models["roberta"], **windows},
        "causal": {"recipe": "energy", "model_network": "causal", "model_lora_rank": 2, **windows},
        "decoder": {"recipe": "bridge_decoder", "model_encoder": encoder, "data_source": sections},
        "distil": {"recipe": "distil", **taught},
        "voice": {"recipe": "voice", **voiced},
    }
    runs["decoder"]["model_lm"] = models["gpt2"]
    on_ranks(2, [command(x, f"{x}-{name}", **own) for name, own in runs.items() for x in ("fsdp", "ddp")], tmp_path)
    for name in runs:
        assert_alike(tmp_path / f"fsdp-{name}", tmp_path / f"ddp-{name}", 1e-5)
    for name, flag in {"lm": "--lm", "lm_lora": "--lm", "residual": "--residual", "causal": "--energy"}.items():
        one, other = (cli("generate", flag, f"{x}-{name}", "--prompt=A", "--max_new_tokens=3") for x in ("fsdp", "ddp"))
        assert one.out == other.out
    sizes = [path.stat().st_size for path in tmp_path.glob("fsdp-lm/checkpoints/shards/step-3-*/*.distcp")]
    assert len(sizes) == 2 and max(sizes) < 0.6 * sum(sizes)
    assert all(".lora." in name for name in whole(tmp_path / "fsdp-lm_lora")["state_dict"])
    said = cli("train", "--config=attribute", "--config=fsdp", "--model.lm", models["gpt2"], code=2)
    assert "takes no FSDP" in said.err


def test_in_bf16_no_rank_keeps_a_copy_of_the_layers(command, models, tmp_path):
    mixed = {"trainer_precision": "bf16-mixed", "model_lm": models["gpt2"]}
    probe = tiny.flags(callbacks(KeptWeights={"shape": [32, 128], "path": tmp_path / "held"}))  # Those of the MLPs
    on_ranks(2, [command("fsdp", "fsdp", **mixed) + probe, command("ddp", "ddp", **mixed)], tmp_path)
    assert (tmp_path / "held").read_text() == "0 of 4"
    assert_alike(tmp_path / "fsdp", tmp_path / "ddp", 1e-2)
    assert {tensor.dtype for tensor in whole(tmp_path / "fsdp")["state_dict"].values()} == {torch.float32}


def test_a_lora_with_new_rows_resumes_exactly_in_bf16(command, sections, tmp_path):
    own = {"recipe": "bridge_decoder", "model_conditioning": "section", "data_source": sections}
    own.update(model_lora_rank=2, model_gradient_checkpointing=True)
    own.update(trainer_precision="bf16-mixed", model_schedule="constant", model_warmup_steps=0)
    runs = [
        command("fsdp", "whole", **own),
        command("fsdp", "broken", **own, trainer_max_steps=1),
        command("fsdp", "broken", **own),
        command("ddp", "ddp", **own),
    ]
    assert "Resuming from step 1" in on_ranks(2, runs, tmp_path)
    resumed = whole(tmp_path / "broken")["state_dict"]
    torch.testing.assert_close(resumed, whole(tmp_path / "whole")["state_dict"], atol=0, rtol=0)
    assert_alike(tmp_path / "whole", tmp_path / "ddp", 1e-2)


def test_a_killed_run_resumes_exactly_and_on_any_ranks(cli, command, tmp_path):
    own = {"trainer_max_steps": 6, "checkpoint_every_n_steps": 1, "trainer_val_check_interval": 2}
    kill = tiny.flags(callbacks(Signal={"step": 3, "signum": int(signal.SIGKILL), "rank": 1}))
    with ExitStack() as stack:
        args, shared = (
            [*command("fsdp", "killed", **own)[1:], *kill],
            {"WORLD_SIZE": "2", "MASTER_PORT": str(free_port())},
        )
        envs = ({**shared, "LOCAL_WORLD_SIZE": "2", "LOCAL_RANK": rank} for rank in "01")
        ranks = [stack.enter_context(Job(args, tmp_path / f"log{env['LOCAL_RANK']}", env=env)) for env in envs]
        ranks[1].expect(-signal.SIGKILL)
    for copy in ("one", "three", "plain", "damaged"):
        shutil.copytree(tmp_path / "killed", tmp_path / copy)
    next(tmp_path.glob("damaged/checkpoints/shards/step-3-*/__1_0.distcp")).write_bytes(b"cut")
    said = on_ranks(2, [command("fsdp", name, **own) for name in ("killed", "whole", "damaged")], tmp_path)
    assert "Resuming from step 3" in said and "Falling back to previous.ckpt, from step 2" in said
    for name in ("killed", "damaged"):
        torch.testing.assert_close(*(whole(tmp_path / x)["state_dict"] for x in (name, "whole")), atol=0, rtol=0)
        assert_alike(tmp_path / name, tmp_path / "whole", 0)
    assert len(list(tmp_path.glob("whole/checkpoints/shards/*"))) <= 3

    on_ranks(3, [command("fsdp", "three", **own, data_batch_size=2)], tmp_path)
    cli(*command("ddp", "plain", **{**own, "trainer_strategy": "auto"}, data_batch_size=6, trainer_devices=1))
    longer = command("fsdp", "plain", **{**own, "trainer_max_steps": 7})
    said = on_ranks(1, [command("fsdp", "one", **own, data_batch_size=6), longer], tmp_path)
    assert "Resuming from step 6" in said
    for name in ("one", "three", "plain"):
        found, wanted = (curve(tmp_path / x)[:6] for x in (name, "whole"))
        torch.testing.assert_close(found, wanted, atol=1e-5, rtol=0)

    LanguageModel.load_from_checkpoint(tmp_path / "whole/checkpoints/best.ckpt").export(tmp_path / "again")
    torch.testing.assert_close(*(load_file(tmp_path / x / "weights.safetensors") for x in ("again", "whole/export")))
    for index in tmp_path.glob("whole/checkpoints/shards/*/.metadata"):
        index.write_bytes(pickle.dumps(print))
    with pytest.raises(SteerletError, match=r"builtins\.print, so it is not read"):
        whole(tmp_path / "whole")
