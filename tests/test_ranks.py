"""Several ranks, under each launcher, on loopback."""

import json
import shutil
import signal
from contextlib import ExitStack

import pytest
import tiny
from jobs import Job, assert_same_run, checkpoint, curve, free_port, slurm
from probes import callbacks, recorded


def test_two_torchrun_nodes_equal_one_rank_with_their_whole_batch(settings, train, tmp_path):
    """The light head has no dropout, so only rounding may differ."""
    light = {"model.network": "light"}
    args = {
        **settings,
        **light,
        "run_dir": "nodes",
        "data.batch_size": 2,
        "trainer.num_nodes": 2,
        "wandb.mode": "offline",
    }
    launcher = ["-m", "torch.distributed.run", "--nnodes=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    with ExitStack() as stack:
        nodes = [
            stack.enter_context(
                Job(["--config=ddp", *tiny.flags(args)], tmp_path / f"log{node}", [*launcher, f"--node-rank={node}"])
            )
            for node in range(2)
        ]
        assert [node.expect(0).count("Try it") for node in nodes] == [1, 0]
    train("single", light)
    for column in ("train/loss", "train/gradient_norm", "val/loss"):
        assert dict(curve(tmp_path / "nodes", column)) == pytest.approx(
            dict(curve(tmp_path / "single", column)), rel=1e-3
        )
    assert len(list((tmp_path / "nodes/wandb").glob("offline-run-*"))) == 1


@pytest.mark.parametrize(("ranks", "count"), [(2, 5), (3, 1)])
def test_held_out_metrics_are_equal_on_any_number_of_ranks(settings, train, tmp_path, ranks, count):
    """One split has a single row, and the other five."""
    rows = {"data.validation_examples": count, "data.test_examples": 6 - count}
    given = {**rows, "data.batch_size": 2, "model.network": "causal"}
    train("start", {**given, **callbacks(Signal={"step": 2})}, code=143)
    frozen = {**given, "model.lr": 0, "ckpt_path": "start/checkpoints/last.ckpt"}
    train("single", frozen)
    said = slurm({**settings, **frozen, "run_dir": "several"}, tmp_path, ranks, 0)
    assert f"ranks changed from 1 to {ranks}" in said
    assert "no longer bit-identical" in said
    single, several = (json.loads((tmp_path / name / "results.json").read_text()) for name in ("single", "several"))
    assert [single[split]["rows"] for split in ("validation", "test")] == list(rows.values())
    assert single["validation"]["energy_real"] != 0
    assert (several["validation"], several["test"]) == (single["validation"], single["test"])


def test_sigusr1_to_one_slurm_task_stops_all_and_another_number_of_ranks_goes_on(settings, train, tmp_path):
    stream = {"data.streaming": True, "data.shuffle_documents": 4, "data.batch_size": 16}
    stream.update({"trainer.max_steps": -1, "trainer.max_epochs": 1, "trainer.val_check_interval": 99})
    for name in ("mixed", "single"):
        (tmp_path / name).mkdir()
    record = {"folder": tmp_path / "mixed"}
    stop = callbacks(Record=record, Signal={"step": 2, "signum": int(signal.SIGUSR1), "rank": 1})
    slurm({**settings, **stream, **stop, "run_dir": "run"}, tmp_path, 2, 128 + signal.SIGUSR1)
    assert checkpoint(tmp_path / "run")["global_step"] == 3
    assert "from 2 to 1" in train("run", {**stream, **callbacks(Record=record)}).err
    train("other", {**stream, **callbacks(Record={"folder": tmp_path / "single"})})

    def seen(name):
        rows = (zip(x["ids"], x["epochs"], x["negatives"], strict=True) for x in recorded(tmp_path / name))
        return sorted((window, negatives) for batch in rows for window, epoch, negatives in batch if epoch == 0)

    assert len(seen("mixed")) > 200
    assert seen("mixed") == seen("single")


def test_a_broken_row_in_one_ranks_share_stops_all_of_them_with_a_checkpoint(settings, tmp_path):
    for split in ("validation", "test"):
        tiny.write_jsonl(tmp_path / f"data/{split}.jsonl", tiny.documents(3, seed=1))
    source = tiny.write_jsonl(tmp_path / "data/train.jsonl", tiny.documents(13))
    source.write_text(source.read_text() + "{broken\n")
    stream = {"data.source": source.parent, "data.streaming": True, "data.shuffle_documents": 2, "run_dir": "run"}
    said = slurm({**settings, **stream, "trainer.max_steps": 99, "trainer.val_check_interval": 99}, tmp_path, 2, 2)
    assert "train.jsonl, line 14" in said
    assert checkpoint(tmp_path / "run")["global_step"] > 0


def test_three_ranks_resume_exactly(settings, tmp_path):
    """Unlike two, three gradients give a sum that depends on their order."""
    slurm({**settings, "run_dir": "unbroken", "checkpoint.every_n_steps": 1}, tmp_path, 3, 0)
    assert checkpoint(tmp_path / "unbroken", "previous")["global_step"] == 5
    shutil.copytree(
        tmp_path / "unbroken", tmp_path / "broken", ignore=shutil.ignore_patterns("last.ckpt", "results.json")
    )
    assert "Resuming from step 5" in slurm({**settings, "run_dir": "broken"}, tmp_path, 3, 0)
    assert_same_run(tmp_path / "unbroken", tmp_path / "broken")
