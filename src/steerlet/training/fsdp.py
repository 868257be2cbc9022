"""Lightning's strategy for FSDP2, with all ranks in one group, and with checkpoints that are as safe as DDP's.

Lightning's own checkpoints are overwritten in place, and hold frozen weights. These have the layout of any other run's,
so a run may change between DDP and FSDP.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lightning.pytorch.strategies import ModelParallelStrategy, Strategy
from torch import Tensor
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.optim import Optimizer

from steerlet.callbacks.checkpoint_files import DamagedCheckpoint, load_checkpoint
from steerlet.callbacks.shards import SHARDS, remove_shards, take_shards, write_shards
from steerlet.errors import UserError


def _sharded_like(parameter: Tensor, stored: Tensor) -> Tensor:
    """A tensor that was saved whole, cut as its parameter is. Any other, such as a step count, stays as it is."""
    if isinstance(stored, DTensor) or not isinstance(parameter, DTensor) or stored.shape != parameter.shape:
        return stored
    return distribute_tensor(stored, parameter.device_mesh, parameter.placements, src_data_rank=None)


def _remove_unused_shards(beside: Path) -> None:
    """Delete the folders of shards that no checkpoint beside this one names."""
    in_use = []
    for path in beside.parent.glob("*.ckpt"):
        try:
            checkpoint = load_checkpoint(path)
        except DamagedCheckpoint:
            continue
        except UserError:  # A file that cannot be opened may name any of them.
            return
        if SHARDS in checkpoint:
            in_use.append(checkpoint[SHARDS]["folder"])
    remove_shards(beside, but=in_use)


class FsdpStrategy(ModelParallelStrategy):
    """FSDP2 over all ranks, whose checkpoints are one atomic file and a folder of shards."""

    restore_checkpoint_after_setup = False
    lightning_restore_optimizer = True
    lightning_module: Any
    checkpoint_io: Any
    # The last shards that were written: their step, and the entry by which a checkpoint names them
    _shards_step = -1
    _shards_entry: dict[str, Any]

    def setup_environment(self) -> None:
        self._setup_distributed()
        if self._device_mesh is None:
            names = ("data_parallel",)
            self._device_mesh = init_device_mesh(self.root_device.type, (self.world_size,), mesh_dim_names=names)
        if self.lightning_module:
            self.lightning_module._device_mesh = self._device_mesh

    def lightning_module_state_dict(self) -> dict[str, Any]:
        return self.lightning_module.state_dict()

    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        return Strategy.optimizer_state(self, optimizer)

    def save_checkpoint(self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None) -> None:
        """Write the shards, and then the file that names them. best.ckpt and last.ckpt of one step share theirs."""
        path = Path(filepath)
        step = checkpoint["global_step"]
        tensors = take_shards(checkpoint)
        if self._shards_step != step:
            self._shards_entry = write_shards(tensors, path, step)
            self._shards_step = step
        if self.is_global_zero:
            self.checkpoint_io.save_checkpoint({**checkpoint, SHARDS: self._shards_entry}, path, storage_options)
            _remove_unused_shards(path)

    def load_checkpoint(self, checkpoint_path: Any, weights_only: bool | None = None) -> dict[str, Any]:
        self.checkpoint_io.mesh = self.device_mesh
        return self.checkpoint_io.load_checkpoint(checkpoint_path)

    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        current = self.lightning_module.state_dict()
        sharded = {name: _sharded_like(current[name], stored) for name, stored in checkpoint["state_dict"].items()}
        self.lightning_module.load_state_dict(sharded)

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        (optimizer,) = self.optimizers
        (stored,) = checkpoint["optimizer_states"]
        parameters = []  # In the order by which torch numbers them
        for group in optimizer.param_groups:
            parameters.extend(group["params"])
        for index, state in stored["state"].items():
            for name, tensor in state.items():
                state[name] = _sharded_like(parameters[index], tensor)
        optimizer.load_state_dict(stored)
