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
    """A number from the environment. A variable that is empty counts as unset."""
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
    """How this process was started.

    Attributes:
        by: The launcher, as a message names it, or None where Lightning is to start the ranks.
        ranks: How many processes the launcher started in all.
        per_node: How many it started on each node, or None where it does not say.
    """

    by: str | None = None
    ranks: int = 1
    per_node: int | None = None

    @classmethod
    def from_environment(cls) -> "Launch":
        if not torch.distributed.is_torchelastic_launched():
            tasks = _srun_tasks()
            if tasks > 1:
                return cls("srun", tasks, _tasks_per_node(tasks))
        if "LOCAL_RANK" in os.environ and "WORLD_SIZE" in os.environ:
            per_node = _number("LOCAL_WORLD_SIZE", 0)
            return cls("the launcher", _number("WORLD_SIZE"), per_node if per_node else None)
        return cls()

    @property
    def line(self) -> str:
        """A command whose settings would fit these ranks."""
        per_node = self.per_node or self.ranks
        nodes = self.ranks // per_node
        if self.by == "srun":
            return _srun_line(nodes, per_node)
        return _torchrun_line(nodes, per_node)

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
        """Refuse a Trainer that would wait for ranks which never come, or leave some out."""
        if not self.by:
            _check_nodes_without_launcher(trainer)
            return
        nodes = trainer.num_nodes
        per_node = trainer.num_devices
        is_other_shape = self.by == "srun" and per_node != self.per_node
        if nodes * per_node != self.ranks or is_other_shape:
            raise UserError(
                f"{self.by} started {counted(self.ranks, 'ranks')}, and the settings ask for "
                f"{counted(nodes, 'nodes')} with {counted(per_node, 'ranks')}. Launch it as: {self.line}"
            )


def _check_nodes_without_launcher(trainer: Trainer) -> None:
    """Refuse a job of several nodes, unless the user has started each by hand. Lightning starts only local ranks."""
    strategy = trainer.strategy
    if not isinstance(strategy, ParallelStrategy) or type(strategy.cluster_environment) is not LightningEnvironment:
        return
    is_slurm = "SLURM_NTASKS" in os.environ
    nodes = trainer.num_nodes
    if is_slurm and not _is_interactive():
        nodes = max(nodes, _number("SLURM_NNODES"))
    knows_its_node = "NODE_RANK" in os.environ or "GROUP_RANK" in os.environ
    is_started_by_hand = knows_its_node or (not is_slurm and os.environ.get("MASTER_PORT"))
    if nodes > 1 and not is_started_by_hand:
        line = _srun_line if is_slurm else _torchrun_line
        raise UserError(
            f"the job has {nodes} nodes, and no launcher has started their ranks. "
            f"Launch it as: {line(nodes, trainer.num_devices)}"
        )


def has_own_environment(options: dict[str, Any]) -> bool:
    """Whether the user has told Lightning of a cluster, which is then theirs to get right."""
    candidates = [*options["plugins"], getattr(options["strategy"], "cluster_environment", None)]
    return any(isinstance(candidate, ClusterEnvironment) for candidate in candidates)


def _is_interactive() -> bool:
    """Whether this is an interactive SLURM shell, by Lightning's rule. It has a job's variables, and is one process."""
    return os.environ.get("SLURM_JOB_NAME") in ("bash", "interactive")


def _srun_tasks() -> int:
    """How many tasks srun started, or 1 where it did not start this process."""
    if _is_interactive():
        if _number("SLURM_PROCID", 0) > 0:
            tasks = _number("SLURM_NTASKS")
            line = Launch("srun", tasks, _tasks_per_node(tasks)).line.replace("srun", "SLURM_JOB_NAME=steerlet srun")
            raise UserError(f"srun started {tasks} tasks in a job that is named as a shell is. Launch it as: {line}")
        return 1
    is_batch_script = os.environ.get("ENVIRONMENT") == "BATCH" and "SLURM_STEP_ID" not in os.environ
    if is_batch_script or "SLURM_PROCID" not in os.environ:
        return 1
    return _number("SLURM_NTASKS")


def _tasks_per_node(tasks: int) -> int:
    """How many of srun's tasks each node has. All nodes must have as many."""
    implied_nodes = max(tasks // _number("SLURM_NTASKS_PER_NODE", tasks), 1)
    nodes = _number("SLURM_NNODES", implied_nodes)
    layout = os.environ.get("SLURM_TASKS_PER_NODE", "")  # 8(x2),4 means two nodes with 8 tasks, and one with 4.
    different_counts = set(re.sub(r"\(x\d+\)", "", layout).split(","))
    if tasks % nodes or len(different_counts) > 1:
        raise UserError(
            f"srun spread {tasks} tasks unevenly over {nodes} nodes. Launch it as: {_srun_line(nodes, tasks // nodes)}"
        )
    return tasks // nodes
