"""From a run's settings to its DataModule, its LightningModule and their callbacks."""

import inspect
from typing import Any

import torch
from lightning.pytorch import Callback

from steerlet.datamodules.adopted import Adopted
from steerlet.datamodules.ordered import OrderedDataModule
from steerlet.errors import UserError
from steerlet.keys import integer
from steerlet.lightning_modules.base import GuideModule
from steerlet.models.names import pinned
from steerlet.training.settings import Settings


def build_data(settings: Settings) -> OrderedDataModule:
    kind: Any = settings.parts.data
    linked = (
        {"seed": settings.seed, **kind.linked({**settings.values, "run_dir": settings.run_dir})}
        if issubclass(kind, OrderedDataModule)
        else {}
    )
    data = settings.live.get("data") or kind(**settings.group("data"), **linked)
    return data if isinstance(data, OrderedDataModule) else Adopted(data, settings.seed)


def build_module(
    settings: Settings, data: OrderedDataModule, device: torch.device, commits: dict[str, str] | None = None
) -> tuple[GuideModule, dict[str, Callback]]:
    """`commits` are the Hub commits to load, by repository."""
    kinds = settings.parts.callbacks
    callbacks = {name: kind(**settings.group(name), seed=settings.seed) for name, kind in kinds.items()}
    torch.manual_seed(integer(settings.seed, "weights"))
    if (module := settings.live.get("model")) is None:
        given = settings.group("model")
        names = {key: pinned(given[key], commits or {}) for key in ("lm", "encoder") if isinstance(given.get(key), str)}
        takes = inspect.signature(settings.parts.model).parameters.values()
        # Under FSDP no device ever holds the whole network.
        placing = {"load_on": "cpu" if settings.is_sharded else str(device), "has_server": settings.has_server}
        taken = {k: v for k, v in placing.items() if any(x.kind is x.VAR_KEYWORD or x.name == k for x in takes)}
        module = settings.parts.model(**{**given, **names, **taken})
    if settings.is_sharded and not module.can_be_sharded:
        raise UserError(f"{type(module).__name__} trains no large network here, so it takes no FSDP. Use --config ddp.")
    module.picks_precision = settings.values["trainer.precision"] is None
    module.place(device)
    module.connect(data, list(callbacks.values()))
    return module, callbacks
