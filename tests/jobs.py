"""Real `train.py` processes, and what they leave in a run's folder."""

import csv
import multiprocessing
import os
import runpy
import signal
import socket
import sys
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil
import tiny
import torch
from lightning.fabric.utilities.rank_zero import _get_rank, rank_zero_only

TRAIN = str(Path(__file__).parent.parent / "train.py")
IN_TURN = str(Path(__file__).with_name("in_turn.py"))
PATIENCE = 240

# Imports take far longer than a tiny run, so jobs are forked from a process that has made them.
_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload(["preloaded"])
# That process, and any new interpreter, must find the tests' modules. Python hands it no sys.path.
os.environ["PYTHONPATH"] = os.pathsep.join([str(Path(__file__).parent), *sys.path])


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def _become(command, env, log):
    os.setsid()
    os.chdir(log.parent)
    os.environ.clear()
    os.environ.update(env)
    with log.open("a") as out:
        for stream in (1, 2):
            os.dup2(out.fileno(), stream)
    if command[0] == sys.executable:
        os.execv(sys.executable, command)
    rank_zero_only.rank = _get_rank() or 0  # Lightning read it as it was imported.
    multiprocessing.set_start_method(None, force=True)
    if command[0] == "-m":
        sys.argv = command[1:]
        runpy.run_module(command[1], run_name="__main__", alter_sys=True)
    else:
        sys.argv = command
        runpy.run_path(command[0], run_name="__main__")


class Job:
    """A process group, which is killed when the `with` block ends.

    A `launcher` gets a new interpreter, and its imports take seconds. The `script` "-m" runs a module, as Python does.
    """

    def __init__(self, args, log, launcher=(), env=None, script=TRAIN):
        self.log = log
        loopback = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
        if sys.platform == "linux":
            loopback["GLOO_SOCKET_IFNAME"] = "lo"
        paths = os.pathsep.join([str(Path(__file__).parent), *sys.path])  # A test may have added to it.
        env = {**os.environ, **loopback, "PYTHONPATH": paths, **(env or {})}
        command = [sys.executable, *launcher, script, *args] if launcher else [script, *args]
        log.write_text("")
        self.process = _FORKS.Process(target=_become, args=(command, env, log))
        self.process.start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.signal_group(signal.SIGKILL)
        self.process.kill()
        self.process.join()

    @property
    def output(self):
        return self.log.read_text()

    def signal_group(self, signum):
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signum)

    def wait_until(self, condition, pause=0.02):
        deadline = time.monotonic() + PATIENCE
        while not condition():
            assert self.process.is_alive(), self.output
            assert time.monotonic() < deadline, self.output
            time.sleep(pause)

    def family(self):
        return psutil.Process(self.process.pid).children(recursive=True)

    def expect(self, exit_code, patience=PATIENCE):
        self.process.join(patience)
        assert self.process.exitcode == exit_code, self.output
        # torchrun's first node may leave its last barrier, and take the store along, before another has been answered.
        assert "Traceback" not in self.output.partition("Error waiting on exit barrier")[0], self.output
        return self.output


def srun(command, folder, ranks, exit_code, script=TRAIN, **changes):
    """Start tasks as srun does, and give what each said. A variable that is changed to None is left out."""
    job = {"SLURM_NTASKS": ranks, "SLURM_NTASKS_PER_NODE": ranks, "SLURM_JOB_ID": 1, "SLURM_JOB_NAME": "test"}
    job.update(SLURM_NODELIST="127.0.0.1", SLURM_NODEID=0, MASTER_PORT=free_port())
    with ExitStack() as stack:
        tasks = []
        for rank in range(ranks):
            env = {**job, "SLURM_PROCID": rank, "SLURM_LOCALID": rank, **changes}
            env = {name: str(value) for name, value in env.items() if value is not None}
            tasks.append(stack.enter_context(Job(command, folder / f"log{rank}", env=env, script=script)))
        return [task.expect(exit_code) for task in tasks]


def slurm(args, folder, ranks, exit_code):
    return srun(["--config=ddp", f"--trainer.devices={ranks}", *tiny.flags(args)], folder, ranks, exit_code)[0]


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
    return torch.load(run_dir / "checkpoints" / f"{name}.ckpt", "cpu", weights_only=True)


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
