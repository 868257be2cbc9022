"""The Lightning Trainer of a run, with the callbacks and loggers that every recipe shares."""

from dataclasses import dataclass
from typing import Any

import torch
from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.strategies import DDPStrategy, SingleDeviceStrategy, Strategy, StrategyRegistry

from steerlet.callbacks.checkpoints import Checkpoints
from steerlet.callbacks.clock import ENDLESS, Clock
from steerlet.callbacks.curves import Curves
from steerlet.callbacks.metrics_csv import MetricsCsv
from steerlet.callbacks.run_folder import RunFolder
from steerlet.callbacks.trained import callbacks_of
from steerlet.callbacks.wandb_logger import Wandb
from steerlet.errors import UserError, first_line, require_at_least
from steerlet.models.devices import pick_device
from steerlet.networks.backbones import has_unused_weights
from steerlet.training.fsdp import FsdpStrategy
from steerlet.training.launch import Launch, has_own_environment
from steerlet.training.settings import Settings


@dataclass(frozen=True)
class RunTrainer:
    """A run's Trainer, and those of its callbacks and loggers that the run speaks to."""

    trainer: Trainer
    clock: Clock
    checkpoints: Checkpoints
    wandb: Wandb

    def add(self, module: LightningModule, callbacks: list[Callback]) -> None:
        """Add a recipe's callbacks, between the clock and all that logs or saves, and fit DDP to its module."""
        callbacks_of(self.trainer)[1:1] = callbacks
        if isinstance(self.trainer.strategy, DDPStrategy) and has_unused_weights(module):
            self.trainer.strategy._ddp_kwargs["find_unused_parameters"] = True


def _listed(value: Any) -> list[Any]:
    """The objects in a Trainer's argument that takes one, a list of them, or a switch."""
    if value is None or isinstance(value, bool):
        return []
    if isinstance(value, list):
        return list(value)
    return [value]


def _check_strategy(strategy: str | Strategy) -> None:
    """Refuse any strategy but a single device, our FSDP, and DDP whose ranks are started as new programs."""
    if isinstance(strategy, str):
        if strategy not in StrategyRegistry:  # Lightning chooses, or lists the names.
            return
        name = strategy
        strategy_class = StrategyRegistry[name]["strategy"]
        start_method = StrategyRegistry[name]["init_params"].get("start_method")
    else:
        strategy_class = type(strategy)
        name = strategy_class.__name__
        start_method = getattr(strategy, "_start_method", None)
    if strategy_class is FsdpStrategy:
        return
    # DeepSpeed's is a subclass of DDP's, so the nearest of Lightning's own classes decides.
    stock_class = next(base for base in strategy_class.__mro__ if base.__module__.startswith("lightning."))
    if stock_class not in (DDPStrategy, SingleDeviceStrategy) or start_method not in (None, "popen"):
        raise UserError(f"trainer.strategy is {name}, but must be auto, ddp or fsdp.")


def _accelerator(name: Any) -> Any:
    """The Trainer's `accelerator`. It is never Apple's MPS, which has no fp64."""
    if name == "auto":
        return "cuda" if torch.cuda.is_available() else "cpu"
    if name == "mps":
        pick_device("mps")  # It refuses, and says why.
    return name


def _launched_trainer(options: dict[str, Any], is_sharded: bool) -> Trainer:
    """A Trainer with these arguments, checked against how this process was launched, and on its device."""
    launch = None if has_own_environment(options) else Launch.from_environment()
    if launch:
        launch.fit(options)
    if is_sharded:
        options["strategy"] = FsdpStrategy()
    _check_strategy(options["strategy"])
    try:
        trainer = Trainer(**options, **ENDLESS)  # type: ignore[arg-type]
    except (MisconfigurationException, ValueError, TypeError, ImportError) as error:
        raise UserError(
            f"a --trainer setting cannot be used: {first_line(error)} Leave it out, or see --help."
        ) from error

    strategy = trainer.strategy
    _check_strategy(strategy)  # Lightning may have chosen it.
    if launch:
        launch.check(trainer)
    pick_device(strategy.root_device)
    strategy.accelerator.setup_device(strategy.root_device)  # type: ignore[union-attr]
    if trainer.precision not in ("32-true", "bf16-mixed"):
        raise UserError(f"trainer.precision is {trainer.precision}, but must be 32-true or bf16-mixed.")
    is_exact = options["accelerator"] == "cpu" or options["deterministic"]
    if isinstance(strategy, DDPStrategy) and trainer.world_size > 2 and is_exact:
        # DDP regroups its buckets after its first step, which changes the order in which three or more ranks' gradients
        # add up, so a resumed step would round differently. This is the one setting under which it does not regroup.
        strategy._ddp_kwargs["find_unused_parameters"] = True
    return trainer


def build_trainer(settings: Settings, folder: RunFolder) -> RunTrainer:
    """The run's Trainer, with the clock, the curves, the checkpoints and both loggers. It writes nothing."""
    options = settings.group("trainer")
    counts = {name: options[name] for name in ("accumulate_grad_batches", "num_nodes", "check_val_every_n_epoch")}
    require_at_least(1, "trainer", **counts)
    require_at_least(0, "trainer", gradient_clip_val=options["gradient_clip_val"])
    timing = {name: options.pop(name) for name in (*ENDLESS, "limit_train_batches")}
    clock = Clock(settings.seed, **timing)
    checkpoints = Checkpoints(folder, clock, **settings.group("checkpoint"))
    table = MetricsCsv(folder.metrics)
    wandb_options = settings.group("wandb")
    if options["logger"] is False:
        wandb_options["mode"] = "disabled"
    wandb = Wandb(folder, **wandb_options)
    curves = Curves(clock, table, show_progress=options["enable_progress_bar"] is not False)
    options.update(
        accelerator=_accelerator(options["accelerator"]),
        callbacks=[clock, curves, checkpoints, *_listed(options["callbacks"])],
        logger=[table, wandb, *_listed(options["logger"])],
        plugins=_listed(options["plugins"]),
        default_root_dir=folder.path,
        use_distributed_sampler=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
    )
    return RunTrainer(_launched_trainer(options, settings.is_sharded), clock, checkpoints, wandb)
