"""The Lightning Trainer of a run, with the callbacks and loggers that every recipe shares."""

from dataclasses import dataclass
from typing import Any

import torch
from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.strategies import DDPStrategy, SingleDeviceStrategy, StrategyRegistry

from steerlet.callbacks.checkpoints import Checkpoints
from steerlet.callbacks.clock import ENDLESS, Clock
from steerlet.callbacks.curves import Curves
from steerlet.callbacks.metrics_csv import MetricsCsv
from steerlet.callbacks.run_folder import RunFolder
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
        """A recipe's callbacks come after the clock, and before anything logs or saves."""
        self.trainer.callbacks[1:1] = callbacks  # type: ignore[attr-defined]
        if isinstance(self.trainer.strategy, DDPStrategy) and has_unused_weights(module):
            self.trainer.strategy._ddp_kwargs["find_unused_parameters"] = True


def _listed(value: Any) -> list[Any]:
    return [] if value is None or isinstance(value, bool) else list(value) if isinstance(value, list) else [value]


def _check_strategy(given: Any) -> None:
    """A name or a strategy. DeepSpeed's is a subclass of DDP's, so the nearest of Lightning's own classes decides."""
    if isinstance(given, str):
        if given not in StrategyRegistry:  # Lightning chooses, or lists the names.
            return
        kind, method = StrategyRegistry[given]["strategy"], StrategyRegistry[given]["init_params"].get("start_method")
    else:
        kind, method = type(given), getattr(given, "_start_method", None)
    if kind is FsdpStrategy:
        return
    stock = next(one for one in kind.__mro__ if one.__module__.startswith("lightning."))
    if stock not in (DDPStrategy, SingleDeviceStrategy) or method not in (None, "popen"):
        raise UserError(
            f"trainer.strategy is {given if isinstance(given, str) else kind.__name__}, but must be auto, ddp or fsdp."
        )


def build_trainer(settings: Settings, folder: RunFolder) -> RunTrainer:
    options = settings.group("trainer")
    counts = {name: options[name] for name in ("accumulate_grad_batches", "num_nodes", "check_val_every_n_epoch")}
    require_at_least(1, "trainer", **counts)
    require_at_least(0, "trainer", gradient_clip_val=options["gradient_clip_val"])
    clock = Clock(settings.seed, **{name: options.pop(name) for name in (*ENDLESS, "limit_train_batches")})
    checkpoints = Checkpoints(folder, clock, **settings.group("checkpoint"))
    table = MetricsCsv(folder.metrics)
    wandb = Wandb(folder, **{**settings.group("wandb"), **({"mode": "disabled"} if options["logger"] is False else {})})
    curves = Curves(clock, table, show_progress=options["enable_progress_bar"] is not False)
    if options["accelerator"] == "auto":  # Not Apple's MPS, which has no fp64.
        options["accelerator"] = "cuda" if torch.cuda.is_available() else "cpu"
    elif options["accelerator"] == "mps":
        pick_device("mps")
    options.update(
        callbacks=[clock, curves, checkpoints, *_listed(options["callbacks"])],
        logger=[table, wandb, *_listed(options["logger"])],
        plugins=_listed(options["plugins"]),
        default_root_dir=folder.path,
        use_distributed_sampler=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
    )
    launch = None if has_own_environment(options) else Launch.found()
    if launch:
        launch.fit(options)
    if settings.is_sharded:
        options["strategy"] = FsdpStrategy()
    _check_strategy(options["strategy"])
    try:
        trainer = Trainer(**options, **ENDLESS)  # type: ignore[arg-type]
    except (MisconfigurationException, ValueError, TypeError, ImportError) as error:
        raise UserError(
            f"a --trainer setting cannot be used: {first_line(error)} Leave it out, or see --help."
        ) from error

    strategy = trainer.strategy
    _check_strategy(strategy)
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
    return RunTrainer(trainer, clock, checkpoints, wandb)
