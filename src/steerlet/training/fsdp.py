"""Lightning's strategy for FSDP2, with all ranks in one group, and with checkpoints that are as safe as DDP's.

Lightning's own checkpoints are overwritten in place, and hold frozen weights. These have the layout of any other run's,
so a run may change between DDP and FSDP.
"""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from lightning.pytorch.strategies import ModelParallelStrategy, Strategy
from torch import Tensor
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, distribute_tensor

from steerlet.callbacks.checkpoint_files import DamagedCheckpoint, load_checkpoint
from steerlet.callbacks.shards import SHARDS, remove_shards, take_shards, write_shards
from steerlet.errors import UserError


def _like(parameter: Tensor, stored: Tensor) -> Tensor:
    """A tensor that was saved whole, cut as its parameter is."""
    if isinstance(stored, DTensor) or not isinstance(parameter, DTensor) or stored.shape != parameter.shape:
        return stored
    return distribute_tensor(stored, parameter.device_mesh, parameter.placements, src_data_rank=None)


def _named_shards(path: Path) -> str | None:
    with suppress(DamagedCheckpoint):
        return load_checkpoint(path).get(SHARDS, {}).get("folder")
    return None


class FsdpStrategy(ModelParallelStrategy):
    restore_checkpoint_after_setup, lightning_restore_optimizer = False, True
    lightning_module: Any
    checkpoint_io: Any
    _written: tuple[int, dict[str, Any]] = (-1, {})

    def setup_environment(self) -> None:
        self._setup_distributed()
        if self._device_mesh is None:
            names = ("data_parallel",)
            self._device_mesh = init_device_mesh(self.root_device.type, (self.world_size,), mesh_dim_names=names)
        if self.lightning_module:
            self.lightning_module._device_mesh = self._device_mesh

    def lightning_module_state_dict(self) -> dict[str, Any]:
        return self.lightning_module.state_dict()

    def optimizer_state(self, optimizer: Any) -> dict[str, Any]:
        return Strategy.optimizer_state(self, optimizer)

    def save_checkpoint(self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None) -> None:
        """best.ckpt and last.ckpt of one step share their shards."""
        path, step, tensors = Path(filepath), checkpoint["global_step"], take_shards(checkpoint)
        if self._written[0] != step:
            self._written = (step, write_shards(tensors, path, step))
        if self.is_global_zero:
            self.checkpoint_io.save_checkpoint({**checkpoint, SHARDS: self._written[1]}, path, storage_options)
            with suppress(UserError):  # A file that cannot be opened may name any of them.
                remove_shards(path, but=list(filter(None, map(_named_shards, path.parent.glob("*.ckpt")))))

    def load_checkpoint(self, checkpoint_path: Any, weights_only: bool | None = None) -> dict[str, Any]:
        self.checkpoint_io.mesh = self.device_mesh
        return self.checkpoint_io.load_checkpoint(checkpoint_path)

    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        own = self.lightning_module.state_dict()
        self.lightning_module.load_state_dict({x: _like(own[x], one) for x, one in checkpoint["state_dict"].items()})

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        (optimizer,), (stored,) = self.optimizers, checkpoint["optimizer_states"]
        parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        for index, state in stored["state"].items():
            state.update({name: _like(parameters[index], one) for name, one in state.items()})
        optimizer.load_state_dict(stored)
