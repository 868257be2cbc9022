"""Tables and plots, for whichever loggers can take them: W&B's own kinds, or else files in a logger's folder."""

from pathlib import Path
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.loggers import Logger, WandbLogger
from matplotlib.figure import Figure

from steerlet.callbacks.wandb_logger import Wandb
from steerlet.storage import replacing, write_json


def is_wandb(logger: Logger) -> bool:
    return isinstance(logger, Wandb | WandbLogger)


def _takes_media(logger: Logger) -> bool:
    if isinstance(logger, Wandb):
        return bool(logger.run)
    return isinstance(logger, WandbLogger) or bool(logger.log_dir)


def media_loggers(trainer: Trainer) -> list[Logger]:
    """The loggers to which this rank sends tables and plots now."""
    if trainer.sanity_checking or not trainer.is_global_zero:
        return []
    return [logger for logger in trainer.loggers if _takes_media(logger)]


def _file_of(logger: Logger, name: str) -> Path:
    assert logger.log_dir
    return Path(logger.log_dir, name)


def log_table(logger: Logger, key: str, rows: list[dict[str, Any]], step: int) -> None:
    if isinstance(logger, Wandb):
        logger.log_table(key, rows, step)
    elif isinstance(logger, WandbLogger):
        cells = [list(row.values()) for row in rows]
        logger.log_table(key, columns=list(rows[0]), data=cells, step=step)
    else:
        write_json(_file_of(logger, f"{key}-{step}.json"), rows)


def log_figure(logger: Logger, key: str, figure: Figure, step: int) -> None:
    if isinstance(logger, Wandb):
        logger.log_figure(key, figure, step)
    elif isinstance(logger, WandbLogger):
        logger.log_image(key, [figure], step)
    else:
        with replacing(_file_of(logger, f"{key}-{step}.png")) as partial:
            figure.savefig(partial, format="png")
