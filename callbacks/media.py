"""Tables and plots, for whichever loggers can take them: W&B's own kinds, or else files in a logger's folder."""

from pathlib import Path
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.loggers import WandbLogger

from steerlet.callbacks.wandb_logger import Wandb
from steerlet.storage import replacing, write_json


def is_wandb(logger: Any) -> bool:
    return isinstance(logger, Wandb | WandbLogger)


def media_loggers(trainer: Trainer) -> list[Any]:
    if trainer.sanity_checking or not trainer.is_global_zero:
        return []
    return [x for x in trainer.loggers if (x.run if isinstance(x, Wandb) else isinstance(x, WandbLogger) or x.log_dir)]


def log_table(logger: Any, key: str, rows: list[dict[str, Any]], step: int) -> None:
    if isinstance(logger, Wandb):
        logger.log_table(key, rows, step)
    elif isinstance(logger, WandbLogger):
        logger.log_table(key, list(rows[0]), [list(row.values()) for row in rows], step=step)
    else:
        write_json(Path(logger.log_dir, f"{key}-{step}.json"), rows)


def log_figure(logger: Any, key: str, figure: Any, step: int) -> None:
    if isinstance(logger, Wandb):
        logger.log_figure(key, figure, step)
    elif isinstance(logger, WandbLogger):
        logger.log_image(key, [figure], step)
    else:
        with replacing(Path(logger.log_dir, f"{key}-{step}.png")) as partial:
            figure.savefig(partial, format="png")
