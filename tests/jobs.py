"""Real `train.py` processes, and what they leave in a run's folder."""

import csv
import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
import torch

TRAIN = str(Path(__file__).parent.parent / "train.py")
PATIENCE = 240


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


class Job:
    """A process group, which is killed when the `with` block ends."""

    def __init__(self, args, log, launcher=(), env=None, script=TRAIN):
        self.log = log
        loopback = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
        if sys.platform == "linux":
            loopback["GLOO_SOCKET_IFNAME"] = "lo"
        env = {
            **os.environ,
            **loopback,
            "PYTHONPATH": os.pathsep.join([str(Path(__file__).parent), *sys.path]),
            **(env or {}),
        }
        with log.open("w") as out:
            command = [sys.executable, *launcher, script, *args]
            self.process = subprocess.Popen(
                command,
                env=env,
                cwd=log.parent,
                stdin=subprocess.DEVNULL,
                stdout=out,
                stderr=out,
                start_new_session=True,
            )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.signal_group(signal.SIGKILL)
        self.process.wait()

    @property
    def output(self):
        return self.log.read_text()

    def signal_group(self, signum):
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signum)

    def wait_until(self, condition, pause=0.02):
        deadline = time.monotonic() + PATIENCE
        while not condition():
            assert self.process.poll() is None, self.output
            assert time.monotonic() < deadline, self.output
            time.sleep(pause)

    def family(self):
        return psutil.Process(self.process.pid).children(recursive=True)

    def expect(self, exit_code):
        assert self.process.wait(PATIENCE) == exit_code, self.output
        assert "Traceback" not in self.output, self.output
        return self.output


def survivors(processes, seconds=10):
    def is_alive(process):
        try:
            return process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    deadline = time.monotonic() + seconds
    while any(map(is_alive, processes)) and time.monotonic() < deadline:
        time.sleep(0.05)
    return list(filter(is_alive, processes))


def checkpoint(run_dir, name="last"):
    return torch.load(run_dir / "checkpoints" / f"{name}.ckpt", weights_only=True)


def curve(run_dir, column="train/loss"):
    with (run_dir / "metrics.csv").open() as file:
        return [(int(row["step"]), float(row[column])) for row in csv.DictReader(file) if row.get(column)]


def assert_same_run(one, other):
    """Bit-identical weights, exports and curves, with each step once."""
    for name in ("last", "best"):
        first, second = checkpoint(one, name), checkpoint(other, name)
        assert first["global_step"] == second["global_step"]
        torch.testing.assert_close(first["state_dict"], second["state_dict"], rtol=0, atol=0)
    assert [step for step, _ in curve(one)] == list(range(1, checkpoint(one)["global_step"] + 1))
    for column in ("train/loss", "val/loss", "epoch"):
        assert curve(one, column) == curve(other, column)
    for name in ("export/weights.safetensors", "results.json"):
        assert (one / name).read_bytes() == (other / name).read_bytes()
