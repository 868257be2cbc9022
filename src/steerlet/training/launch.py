"""The processes that a launcher started, against the ranks that the settings ask for. Lightning trusts both."""

import os
import re
from dataclasses import dataclass
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.plugins.environments import ClusterEnvironment, LightningEnvironment
from lightning.pytorch.strategies import ParallelStrategy

from steerlet.console import counted, notice
from steerlet.errors import UserError


def _number(name: str, default: int = 1) -> int:
    return int(os.environ.get(name) or default)


def _srun_line(nodes: int, per_node: int) -> str:
    gpus = f" --gpus-per-node {per_node}" if torch.cuda.is_available() else ""
    return (
        f"srun --nodes {nodes} --ntasks-per-node {per_node}{gpus} steerlet train --config ddp "
        f"--trainer.num_nodes {nodes} --trainer.devices {per_node} ..."
    )


def _torchrun_line(nodes: int, per_node: int) -> str:
    across = f" --nnodes {nodes} --node-rank I --master-addr HOST" if nodes > 1 else ""
    return (
        f"torchrun{across} --nproc-per-node {per_node} train.py --config ddp "
        f"--trainer.num_nodes {nodes} --trainer.devices {per_node} ..."
    )


@dataclass(frozen=True)
class Launch:
    """`by` is the launcher, or None where Lightning is to start the ranks. `per_node` is None where it is not said."""

    by: str | None = None
    ranks: int = 1
    per_node: int | None = None

    @classmethod
    def found(cls) -> "Launch":
        if not torch.distributed.is_torchelastic_launched() and (tasks := _srun_tasks()) > 1:
            return cls("srun", tasks, _tasks_per_node(tasks))
        if "LOCAL_RANK" in os.environ and "WORLD_SIZE" in os.environ:
            return cls("the launcher", _number("WORLD_SIZE"), _number("LOCAL_WORLD_SIZE", 0) or None)
        return cls()

    @property
    def line(self) -> str:
        per_node = self.per_node or self.ranks
        return (_srun_line if self.by == "srun" else _torchrun_line)(self.ranks // per_node, per_node)

    def fit(self, options: dict[str, Any]) -> None:
        """Change the Trainer's arguments so that `devices: auto` means the launcher's ranks, or with none all cards."""
        if self.by == "srun":
            os.environ.setdefault("SLURM_NTASKS_PER_NODE", str(self.per_node))  # Lightning knows no --ntasks.
        elif "SLURM_NTASKS" in os.environ and not torch.distributed.is_torchelastic_launched():
            options["plugins"].append(LightningEnvironment())  # It would take this one process for the whole job.
        if not self.per_node:
            return
        cards = torch.cuda.device_count() if options["accelerator"] in ("cuda", "gpu") else None
        if cards and cards < self.per_node:
            raise UserError(
                f"{self.by} started {self.per_node} ranks on this node, and this one sees {counted(cards, 'GPUs')}. "
                f"Each must see all of its node's, so leave out --gpus-per-task and --gpu-bind: {self.line}"
            )
        if options["devices"] == "auto":
            options["devices"] = self.per_node
            options["num_nodes"] = max(options["num_nodes"], self.ranks // self.per_node)
            if cards and cards > self.per_node:
                notice(
                    f"Only {self.per_node} of this node's {cards} GPUs are used, as {self.by} started no more ranks."
                )

    def check(self, trainer: Trainer) -> None:
        nodes, per_node, strategy = trainer.num_nodes, trainer.num_devices, trainer.strategy
        is_other_shape = self.by == "srun" and per_node != self.per_node
        if self.by and (nodes * per_node != self.ranks or is_other_shape):
            raise UserError(
                f"{self.by} started {counted(self.ranks, 'ranks')}, and the settings ask for "
                f"{counted(nodes, 'nodes')} with {counted(per_node, 'ranks')}. Launch it as: {self.line}"
            )
        if (
            self.by
            or not isinstance(strategy, ParallelStrategy)
            or type(strategy.cluster_environment) is not LightningEnvironment
        ):
            return
        is_slurm, knows_its_node = "SLURM_NTASKS" in os.environ, {"NODE_RANK", "GROUP_RANK"} & os.environ.keys()
        wanted = max(nodes, _number("SLURM_NNODES") if is_slurm and not _is_interactive() else 1)
        if wanted > 1 and not knows_its_node and (is_slurm or not os.environ.get("MASTER_PORT")):
            raise UserError(
                f"the job has {wanted} nodes, and no launcher has started their ranks. "
                f"Launch it as: {(_srun_line if is_slurm else _torchrun_line)(wanted, per_node)}"
            )


def has_own_environment(options: dict[str, Any]) -> bool:
    """Whether the user has told Lightning of a cluster, which is then theirs to get right."""
    given = [*options["plugins"], getattr(options["strategy"], "cluster_environment", None)]
    return any(isinstance(one, ClusterEnvironment) for one in given)


def _is_interactive() -> bool:
    """Lightning's own rule. Such a shell has a job's variables, and is one process."""
    return os.environ.get("SLURM_JOB_NAME") in ("bash", "interactive")


def _srun_tasks() -> int:
    if _is_interactive() and _number("SLURM_PROCID", 0):
        tasks = _number("SLURM_NTASKS")
        line = Launch("srun", tasks, _tasks_per_node(tasks)).line.replace("srun", "SLURM_JOB_NAME=steerlet srun")
        raise UserError(f"srun started {tasks} tasks in a job that is named as a shell is. Launch it as: {line}")
    is_batch_script = os.environ.get("ENVIRONMENT") == "BATCH" and "SLURM_STEP_ID" not in os.environ
    return 1 if _is_interactive() or is_batch_script or "SLURM_PROCID" not in os.environ else _number("SLURM_NTASKS")


def _tasks_per_node(tasks: int) -> int:
    nodes = _number("SLURM_NNODES", tasks // _number("SLURM_NTASKS_PER_NODE", tasks) or 1)
    counts = set(re.sub(r"\(x\d+\)", "", os.environ.get("SLURM_TASKS_PER_NODE", "")).split(","))  # As in 8(x2),4
    if tasks % nodes or len(counts) > 1:
        raise UserError(
            f"srun spread {tasks} tasks unevenly over {nodes} nodes. Launch it as: {_srun_line(nodes, tasks // nodes)}"
        )
    return tasks // nodes
