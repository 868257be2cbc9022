"""The simulated device, in processes of its own: what it refuses, and all of test_on_device.py on it."""

import json
from pathlib import Path

import tiny
import torch
from jobs import IN_TURN, PATIENCE, Job, checkpoint, curve, srun

HERE = Path(__file__).parent
REFUSALS = """import datetime, threading, pytest, simulated, torch, torch.distributed as dist
simulated.install()
there, here = torch.ones(2, device="sim"), torch.ones(2)
assert (there + torch.tensor(2.0))[torch.tensor([1])].tolist() == [3.0]
for misuse in (lambda: there + here, lambda: here[there.long()], lambda: torch.cat([there, here])):
    pytest.raises(RuntimeError, misuse).match("mixes devices")
dist.init_process_group("sim", rank=0, world_size=1)
dist.all_reduce(there)
pytest.raises(RuntimeError, dist.all_reduce, here).match("NCCL")
told = []
thread = threading.Thread(target=lambda: told.append(pytest.raises(RuntimeError, there.neg).value))
thread.start(), thread.join()
assert "never selected" in str(told[0])
"""


def test_it_refuses_mixed_devices_host_tensors_in_collectives_and_threads_with_no_device(tmp_path):
    (tmp_path / "refusals.py").write_text(REFUSALS)
    with Job([], tmp_path / "log", script="refusals.py") as job:
        job.expect(0)


def test_all_that_runs_on_a_gpu_runs_on_it(tmp_path):
    """In one process, as most of those tests use the runs that the others have trained."""
    args = ["pytest", str(HERE / "test_on_device.py"), "--simulated", "-q", "--tb=short", "--show-capture=no"]
    args.append(f"--basetemp={tmp_path / 'inner'}")
    env = {"PYTEST_ADDOPTS": "-p no:cacheprovider"}
    with Job(args, tmp_path / "log", env=env, script="-m") as job:
        said = job.expect(0, 4 * PATIENCE)
    assert " passed" in said
    assert "skipped" not in said


def test_two_ranks_train_and_resume_every_recipe_on_it(models, sections, tmp_path):
    def command(recipe, steps, own):
        given = {"model.lm": models["gpt2"], "data.source": sections, "data.max_documents": 8, "run_dir": recipe}
        given.update({"trainer.accelerator": "sim", "trainer.max_steps": steps, **own})
        return ["train", "--config", recipe, "--config=smoke", "--config=ddp", *tiny.flags(given)]

    pieces, labelled = {"data.max_tokens": 16}, tiny.write_labelled(tmp_path / "labelled.jsonl")
    recipes = {
        "energy": {"model.encoder": models["roberta"], "data.prefix_tokens": 8, "data.continuation_tokens": 3},
        "attribute": {**pieces, "data.source": "null", "data.max_documents": 200},
        "language_model": pieces,
        "residual_lm": pieces,
        "bridge_encoder": pieces,
        "bridge_decoder": {**pieces, "model.encoder": "bridge_encoder"},
        "vector": {"data.source": labelled, "data.max_documents": 64, "data.max_tokens": 2, "model.kl": 0.01},
        "value": {"model.reward": "attribute:positive", "rollouts.tokens": 2, "samples.prompts": 0},
    }
    recipes["value"]["model.kl"] = 0.01
    recipes["vector"].update({"samples.prompts": 0, "model.layer": 0})
    recipes["energy"].update({"negatives.overlap": True, "samples.prompts": 0})
    runs = [command(recipe, steps, own) for recipe, own in recipes.items() for steps in (1, 2)]
    sharded = {**pieces, "trainer.strategy": "fsdp", "run_dir": "sharded"}
    runs += [command("language_model", steps, sharded) for steps in (1, 2)]
    said, _ = srun([json.dumps(runs)], tmp_path, 2, 0, script=IN_TURN)
    assert said.count("Resuming from step 1") == len(recipes) + 1
    torch.testing.assert_close(*(curve(tmp_path / x) for x in ("sharded", "language_model")), atol=1e-5, rtol=0)
    for recipe in recipes:
        assert checkpoint(tmp_path / recipe)["steerlet"]["ranks"] == 2
