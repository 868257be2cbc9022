"""Real `train.py` processes, killed in mid-epoch."""

import signal

import pytest
import tiny
from jobs import Job, assert_same_run, checkpoint, slurm, survivors
from probes import callbacks


@pytest.mark.parametrize(("ranks", "is_streamed"), [(1, False), (1, True), (2, True)])
def test_after_sigterm_and_sigkill_a_run_is_bit_identical(settings, train, tmp_path, ranks, is_streamed):
    hard = {
        "data.streaming": is_streamed,
        "data.shuffle_documents": 5,
        "data.num_workers": 1,
        "data.reuse": 2,
        "data.reuse_span": 12,
        "trainer.accumulate_grad_batches": 2,
        "trainer.val_check_interval": 8,
        "trainer.max_steps": 14,
        "trainer.devices": ranks,
    }
    hold = tmp_path / "hold"

    def start(run_dir, hold_at):
        probe = callbacks(Hold={"step": hold_at, "path": hold})
        overlay = ["--config", "ddp"] if ranks > 1 else []
        return Job([*overlay, *tiny.flags({**settings, **hard, "run_dir": run_dir, **probe})], tmp_path / "log")

    with start("broken", hold_at=4) as job:
        job.wait_until(hold.exists)
        family = job.family()
        assert len(family) >= 2 * ranks - 1
        assert "another job" in train("broken", {**hard, "trainer.devices": 1}, code=2).err
        job.signal_group(signal.SIGTERM)
        hold.unlink()
        assert "Step 5 is saved" in job.expect(143)
        assert not survivors(family)
    assert checkpoint(tmp_path / "broken")["epoch"] == 0

    with start("broken", hold_at=10) as job:
        job.wait_until(hold.exists)
        family = job.family()
        job.process.kill()  # Only rank 0: the others must follow by themselves.
        assert not survivors(family)
    assert checkpoint(tmp_path / "broken")["global_step"] == 8

    for run_dir in ("broken", "unbroken"):
        if ranks == 1:
            train(run_dir, hard)
        else:
            assert slurm({**settings, **hard, "run_dir": run_dir}, tmp_path, ranks, 0).count("Try it") == 1
    assert_same_run(tmp_path / "unbroken", tmp_path / "broken")
