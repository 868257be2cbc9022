"""Stopping, going on, and everything that can go wrong in between, in this process."""

import os
import shutil
import signal

import pytest
import tiny
import torch
from filelock import FileLock
from jobs import assert_same_run, checkpoint, curve
from probes import callbacks

# Dropout is on in the tiny encoder. An epoch is 4 steps and a bit, so the run crosses two epochs' ends.
HARD = {
    "data.max_documents": 8,
    "data.reuse": 2,
    "data.reuse_span": 6,
    "data.num_workers": 2,
    "trainer.accumulate_grad_batches": 2,
    "trainer.val_check_interval": 5,
    "trainer.max_steps": 10,
}


def snapshot(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.name != ".lock"}


@pytest.fixture
def stopped(train, tmp_path):
    """A run of 6 steps that was stopped after 3, with the checkpoint of step 2 as the one before."""
    train("run", {"checkpoint.every_n_steps": 2, **callbacks(Signal={"step": 2})}, code=143)
    return tmp_path / "run"


def test_stopped_at_every_step_and_in_every_validation_a_run_ends_the_same(train, tmp_path):
    train("unbroken", HARD)
    validated = [step for step, _ in curve(tmp_path / "unbroken", "val/loss")]
    assert validated == [3, 5, 8, 10]
    assert curve(tmp_path / "unbroken", "epoch")[-1][1] >= 2
    for step in range(10):
        signum = [signal.SIGTERM, signal.SIGINT, signal.SIGUSR1][step % 3]
        said = train("broken", {**HARD, **callbacks(Signal={"step": step, "signum": int(signum)})}, code=128 + signum)
        assert checkpoint(tmp_path / "broken")["global_step"] == step + 1
        assert signum.name in said.err
        if step + 1 in validated:
            train("broken", {**HARD, **callbacks(Signal={"step": step + 1, "in_validation": True})}, code=143)
    train("broken", HARD)
    assert_same_run(tmp_path / "unbroken", tmp_path / "broken")


@pytest.mark.parametrize("network", ["causal", "light"])
def test_the_other_networks_resume_exactly(train, tmp_path, network):
    choice = {"model.network": network, "data.streaming": True, "data.shuffle_documents": 3}
    train("unbroken", choice)
    train("broken", {**choice, **callbacks(Signal={"step": 3, "in_validation": False})}, code=143)
    train("broken", choice)
    assert_same_run(tmp_path / "unbroken", tmp_path / "broken")


def test_a_finished_run_says_so_and_more_steps_extend_it(train, tmp_path):
    constant = {"model.schedule": "constant"}
    train("run", constant)
    before = snapshot(tmp_path / "run")
    assert "is finished" in train("run", constant).err
    assert "is finished" in train("run", {**constant, "trainer.max_steps": 3}).err
    assert snapshot(tmp_path / "run") == before
    train("run", {**constant, "trainer.max_steps": 9})
    train("long", {**constant, "trainer.max_steps": 9})
    assert curve(tmp_path / "run") == curve(tmp_path / "long")


def test_a_deleted_export_is_written_again(train, tmp_path):
    train("run")
    before = snapshot(tmp_path / "run" / "export")
    shutil.rmtree(tmp_path / "run" / "export")
    train("run")
    assert snapshot(tmp_path / "run" / "export") == before


def test_a_changed_rate_is_named_and_applied(train, stopped):
    said = train("run", {"model.lr": 0.0})
    assert "model.lr from 0.002 to 0.0" in said.err
    assert [rate > 0 for _, rate in curve(stopped, "train/lr")] == [True] * 3 + [False] * 3
    assert len({loss for _, loss in curve(stopped, "val/loss")}) == 1


def test_what_would_make_it_another_run_is_refused_and_harms_nothing(train, stopped, models, corpus, tmp_path):
    edited = shutil.copytree(corpus, tmp_path / "edited")
    tiny.write_jsonl(edited / "a.jsonl", tiny.documents(3, seed=7))
    before = snapshot(stopped)
    for change, told in [
        ({"seed": 1}, "seed from 0 to 1"),
        ({"model.network": "light"}, "model.network"),
        ({"data.prefix_tokens": 9}, "data.prefix_tokens"),
        ({"negatives.top_k": 5}, "negatives.top_k"),
        ({"data.source": edited}, "the data changed"),
        ({"data.source": "missing.csv"}, "missing.csv"),
        ({"model.lm": models["other_gpt2"]}, f"it was {models['gpt2']}, and is {models['other_gpt2']}"),
        ({"model.encoder": models["bert"]}, "frozen weights changed"),
    ]:
        assert told in train("run", change, code=2).err
        assert snapshot(stopped) == before


def test_a_run_its_data_and_its_lm_can_all_be_moved(train, stopped, models, corpus, tmp_path):
    train("unbroken")
    stopped.rename(tmp_path / "moved")
    places = {"data.source": shutil.copytree(corpus, "data"), "model.lm": shutil.copytree(models["gpt2"], "lm")}
    assert "data.source from" in train("moved", places).err
    assert curve(tmp_path / "moved") == curve(tmp_path / "unbroken")
    assert {path.stem for path in (tmp_path / "moved/checkpoints").iterdir()} == {"last", "previous", "best"}


@pytest.mark.parametrize("damage", ["cut", "flipped", "missing"])
def test_a_damaged_checkpoint_falls_back_to_the_one_before(train, stopped, tmp_path, damage):
    last = stopped / "checkpoints/last.ckpt"
    content = bytearray(last.read_bytes())
    weights = checkpoint(stopped)["state_dict"]["network.projection.weight"]
    content[content.index(weights.numpy().tobytes())] ^= 1
    last.unlink()
    if damage != "missing":
        last.write_bytes(content[:999] if damage == "cut" else content)
    with (stopped / "metrics.csv").open("a") as file:
        file.write("1")  # The start of a row that a kill cut short
    assert "Falling back to previous.ckpt, from step 2" in train("run").err
    train("unbroken")
    assert_same_run(tmp_path / "unbroken", stopped)


def test_with_no_whole_checkpoint_nothing_is_overwritten(train, stopped):
    for path in (stopped / "checkpoints").iterdir():
        path.write_text("junk")
    before = snapshot(stopped)
    assert "every checkpoint" in train("run", code=2).err
    assert snapshot(stopped) == before


def test_a_folder_with_someone_elses_files_is_not_overwritten(train, tmp_path):
    (tmp_path / "config.yaml").write_text("mine: true\n")
    assert "config.yaml" in train(".", code=2).err
    assert (tmp_path / "config.yaml").read_text() == "mine: true\n"


def test_a_checkpoint_is_never_unpickled(train, tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save({"steerlet": Trap()}, tmp_path / "trap.ckpt")
    assert "no steerlet checkpoint" in train("run", {"ckpt_path": "trap.ckpt"}, code=2).err
    assert not (tmp_path / "ran").exists()


def test_a_checkpoint_with_a_missing_weight_is_refused(train, stopped):
    saved = checkpoint(stopped)
    del saved["state_dict"]["network.projection.bias"]
    torch.save(saved, "short.ckpt")
    assert "network.projection.bias" in train("other", {"ckpt_path": "short.ckpt"}, code=2).err


def test_ckpt_path_starts_from_the_chosen_checkpoint_once(train, stopped, tmp_path):
    chosen = {"ckpt_path": stopped / "checkpoints/previous.ckpt"}
    assert "Resuming from step 2" in train("fork", {**chosen, **callbacks(Signal={"step": 4})}, code=143).err
    assert "Resuming from step 5" in train("fork", chosen).err
    train("run")
    assert curve(tmp_path / "fork") == curve(stopped)[2:]


def test_checkpoints_are_saved_by_time(train, tmp_path):
    train("run", {"checkpoint.every_minutes": 0, **callbacks(Poison={"step": 3})}, code=1)
    assert [checkpoint(tmp_path / "run", name)["global_step"] for name in ("previous", "last")] == [2, 3]


def test_a_non_finite_loss_stops_the_run_before_it_is_saved(train, stopped):
    before = snapshot(stopped / "checkpoints")
    said = train("run", {"checkpoint.every_n_steps": 1, **callbacks(Poison={"step": 3})}, code=1)
    assert "not finite at step 4" in said.err
    assert snapshot(stopped / "checkpoints") == before


def test_a_full_disk_is_loud_and_leaves_the_old_checkpoint_whole(train, stopped, tmp_path):
    before = snapshot(stopped / "checkpoints")
    said = train("run", callbacks(FillDisk={"step": 3}), code=1)
    assert "could not write" in said.err
    assert "too large" in said.err
    assert snapshot(stopped / "checkpoints") == before
    train("run")
    train("unbroken")
    assert_same_run(tmp_path / "unbroken", stopped)


def test_two_jobs_cannot_write_to_one_folder(train, stopped):
    before = snapshot(stopped)
    with FileLock(stopped / ".lock"):
        assert "another job" in train("run", code=2).err
    assert snapshot(stopped) == before


@pytest.mark.parametrize("workers", [0, 1])
def test_a_broken_row_deep_in_a_stream_loses_no_work(train, tmp_path, workers):
    lines = tiny.write_jsonl(tmp_path / "data/train.jsonl", tiny.documents(30)).read_text().splitlines(True)
    (tmp_path / "data/train.jsonl").write_text("".join([*lines[:7], "{cut\n", *lines[7:]]))
    for split in ("validation", "test"):
        tiny.write_jsonl(tmp_path / f"data/{split}.jsonl", tiny.documents(3, seed=1))
    stream = {"data.source": "data", "data.streaming": True, "data.shuffle_documents": 3, "data.num_workers": workers}
    stream["trainer.max_steps"] = 9
    assert "train.jsonl, line 8" in train("run", stream, code=2).err
    assert checkpoint(tmp_path / "run")["global_step"] == curve(tmp_path / "run")[-1][0] > 1
    assert "1 broken row skipped" in train("run", {**stream, "data.on_bad_row": "skip"}).err
    train("unbroken", {**stream, "data.on_bad_row": "skip"})
    assert_same_run(tmp_path / "unbroken", tmp_path / "run")


def test_an_edit_of_the_same_size_in_a_large_file_is_noticed(train, tmp_path, monkeypatch):
    monkeypatch.setattr("steerlet.data.corpus._LARGE_BYTES", 0)
    source = tiny.write_jsonl(tmp_path / "large.jsonl", tiny.documents(3000))
    streamed = {"data.source": source, "data.streaming": True, "data.validation_share": 0.1}
    train("run", {**streamed, "trainer.max_steps": 1})
    text = source.read_text()
    source.write_text(text[:40_000] + text[40_000:].replace("Police", "POLICE", 1))
    assert "the data changed" in train("run", streamed, code=2).err


def test_a_signal_before_the_first_step_ends_a_run_at_once(train, tmp_path):
    assert "No step was taken" in train("run", callbacks(SignalAtStart={}), code=143).err
    assert not (tmp_path / "run/checkpoints").exists()
    assert "Try it" in train("run").out
