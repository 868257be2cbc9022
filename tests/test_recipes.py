"""Every recipe, shrunk by `smoke`, trains on one rank and on two, resumes, exports, and is used."""

import json
import shlex
from contextlib import ExitStack

import pytest
import tiny
from jobs import IN_TURN, Job, checkpoint, free_port

from steerlet import configs
from steerlet.training.layers import read_layers

NAMES = [name for name in configs.names() if name not in ("ddp", "fsdp", "full", "smoke")]


def recipe_of(name):
    return read_layers(["--config", name]).recipe or "energy"


@pytest.fixture
def command(models, corpus, encoder, tmp_path):
    def build(name, ranks, steps, more=None):
        given = {"model.lm": models["gpt2"], "trainer.accelerator": "cpu", "trainer.precision": "32-true"}
        given.update({"trainer.strategy": "ddp" if ranks > 1 else "auto", "trainer.devices": ranks})
        if (recipe := recipe_of(name)) == "energy":
            given.update({"model.encoder": models["roberta"], "data.prefix_tokens": 8, "data.continuation_tokens": 6})
        elif recipe == "value":
            given.update({"model.reward": "values:e_count", "rollouts.tokens": 4, "model.kl": 0.02})
        elif recipe == "voice":
            given.update({"data.source": corpus, "data.max_tokens": 16, "negatives.tokens": 4})
            given.update(tiny.QUICK_VOICE)
        elif recipe == "distil":
            given.update({"model.guides": "[values:e_count]", "model.teacher": "{candidates: 2}", "rollouts.tokens": 2})
        elif recipe == "policy":
            given.update(tiny.policy_settings(models, tmp_path))
        elif recipe == "vector":
            given.update({"data.source": tiny.write_labelled(tmp_path / "labelled.jsonl"), "data.max_tokens": 4})
        else:
            given.update({"data.max_tokens": 16}, **({"model.encoder": encoder} if recipe == "bridge_decoder" else {}))
        if (name.startswith("paper") and recipe != "attribute") or recipe == "bridge_decoder":
            given["data.source"] = corpus
        given.update({"trainer.max_steps": steps, "run_dir": name, **(more or {})})
        return ["train", "--config", name, "--config=smoke", *tiny.flags(given)]

    return build


def test_two_ranks_start_every_recipe_and_one_rank_resumes_and_uses_it(cli, command, corpus, tmp_path):
    variants = [
        ("bridge_decoder", {"model.lora_rank": 2, "model.conditioning": "section", "run_dir": "lora"}),
        ("bridge_encoder", {"model.objective": "implicit", "run_dir": "implicit"}),
        ("bridge_encoder", {"model.objective": "vae", "run_dir": "vae"}),
    ]
    runs = [command(name, 2, 2) for name in NAMES] + [command(name, 2, 2, more) for name, more in variants]
    runs += [command(name, 2, 3) for name in ("bridge_encoder", "bridge_decoder", "residual_lm")]
    shared = {"WORLD_SIZE": "2", "MASTER_PORT": str(free_port())}
    with ExitStack() as stack:
        ranks = [
            stack.enter_context(
                Job([json.dumps(runs)], tmp_path / f"log{rank}", env={**shared, "LOCAL_RANK": rank}, script=IN_TURN)
            )
            for rank in "01"
        ]
        said, _ = (rank.expect(0) for rank in ranks)
    assert (said.count("Try it"), said.count("Resuming from step 2")) == (len(runs), 3)

    for name in NAMES:
        said = cli(*command(name, 1, 4))
        assert "ranks changed from 2 to 1" in said.err
        assert checkpoint(tmp_path / name)["global_step"] == 4
        usage = shlex.split(said.out.partition("Try it: steerlet")[2].partition(" --prompt")[0])
        use = (
            [*usage, "--prompt=A", "--max_new_tokens=3"]
            if usage[0] == "generate"
            else ["score", name, corpus / "a.jsonl"]
        )
        assert cli(*use, "--json").rows
