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
    """The run's DataModule. One that does not extend ours is wrapped, so that it too has a position to resume from."""
    data_class: Any = settings.parts.data
    linked = {}
    if issubclass(data_class, OrderedDataModule):
        linked["seed"] = settings.seed
        linked.update(data_class.linked({**settings.values, "run_dir": settings.run_dir}))
    data = settings.live.get("data")
    if data is None:
        data = data_class(**settings.group("data"), **linked)
    if isinstance(data, OrderedDataModule):
        return data
    return Adopted(data, settings.seed)


def _takes(module_class: type[GuideModule], keyword: str) -> bool:
    """Whether the constructor takes this keyword. A user's may leave out those that a run sets."""
    parameters = inspect.signature(module_class).parameters.values()
    return any(parameter.kind is parameter.VAR_KEYWORD or parameter.name == keyword for parameter in parameters)


def _new_module(settings: Settings, device: torch.device, commits: dict[str, str]) -> GuideModule:
    arguments = settings.group("model")
    for keyword in ("lm", "encoder"):
        if isinstance(arguments.get(keyword), str):
            arguments[keyword] = pinned(arguments[keyword], commits)
    if _takes(settings.parts.model, "load_on"):
        # Under FSDP no device ever holds the whole network.
        arguments["load_on"] = "cpu" if settings.is_sharded else str(device)
    if _takes(settings.parts.model, "has_server"):
        arguments["has_server"] = settings.has_server
    return settings.parts.model(**arguments)


def build_module(
    settings: Settings, data: OrderedDataModule, device: torch.device, commits: dict[str, str] | None = None
) -> tuple[GuideModule, dict[str, Callback]]:
    """The run's module, connected to its data, and the recipe's callbacks by their groups' names.

    `commits` are the Hub commits to load, by repository.
    """
    callbacks = {}
    for group, callback_class in settings.parts.callbacks.items():
        callbacks[group] = callback_class(**settings.group(group), seed=settings.seed)
    torch.manual_seed(integer(settings.seed, "weights"))
    module = settings.live.get("model")
    if module is None:
        module = _new_module(settings, device, commits or {})
    if settings.is_sharded and not module.can_be_sharded:
        raise UserError(f"{type(module).__name__} trains no large network here, so it takes no FSDP. Use --config ddp.")
    module.picks_precision = settings.values["trainer.precision"] is None
    module.place(device)
    module.connect(data, list(callbacks.values()))
    return module, callbacks
