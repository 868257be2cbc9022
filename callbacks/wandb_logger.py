"""Weights & Biases: one run over all ranks and restarts, which never prompts and never ends training."""

import os
import secrets
from collections.abc import Callable, Mapping
from itertools import chain
from pathlib import Path
from typing import Any, Literal

import wandb
from lightning.pytorch.loggers import Logger
from lightning.pytorch.utilities import rank_zero_only
from matplotlib.figure import Figure

from steerlet.callbacks.run_folder import RunFolder
from steerlet.console import notice
from steerlet.errors import first_line
from steerlet.private import public_settings
from steerlet.storage import write_text

# W&B's own step starts again with every offline restart, and it drops a row whose step is lower than the last.
_STEP = "trainer/global_step"
# Left alone, W&B waits for ever for a network that is down, and the job holds its nodes.
_FINISH_SECONDS = 600
# Left alone, W&B also sends the command line with its prompts, the program's paths, and git's remote.
_NOT_COLLECTED: dict[str, Any] = {"x_disable_meta": True, "disable_git": True, "disable_code": True, "save_code": False}


def _setting(value: str | None, variable: str, default: str) -> str:
    """The value if one is given, or else that of the environment's variable, or else the default."""
    return value or os.environ.get(variable) or default


class Wandb(Logger):
    """Weights & Biases.

    Lightning's WandbLogger is not used: it starts its run wherever it is first touched, and lets every failure through.
    """

    def __init__(
        self,
        folder: str | os.PathLike[str],
        project: str | None = None,
        entity: str | None = None,
        name: str | None = None,
        tags: list[str] | None = None,
        mode: Literal["online", "offline", "disabled"] | None = None,
        log_export: bool = False,
    ) -> None:
        """Weights & Biases.

        Args:
            project: By default WANDB_PROJECT, or else steerlet.
            entity: The user or team.
            name: By default the name of the run's folder.
            tags: Such as [news, baseline].
            mode: By default WANDB_MODE, or else online where you are logged in and offline where you are not.
            log_export: Log the final export as an artifact.
        """
        super().__init__()
        self.folder = RunFolder(folder)
        self.log_export = log_export
        self.mode = _setting(mode, "WANDB_MODE", "online")
        self.options: dict[str, Any] = {
            "project": _setting(project, "WANDB_PROJECT", "steerlet"),
            "entity": entity,
            "name": _setting(name, "WANDB_NAME", self.folder.path.resolve().name),
            "tags": tags,
        }
        #: W&B's run. None before the start, on other ranks, and once W&B has failed.
        self.run: Any = None
        self.has_started = False
        #: Whether a plain Trainer started the run, and so must end it
        self.ends_with_fit = False

    @property
    def name(self) -> str:
        return self.options["project"]

    @property
    def version(self) -> str | None:
        return self.run.id if self.run else None

    def _init(self, mode: Any, config: dict[str, Any]) -> None:
        if not self.folder.wandb_id.exists():  # A sweep's agent hands out the id.
            run_id = _setting(None, "WANDB_RUN_ID", secrets.token_hex(6))
            write_text(self.folder.wandb_id, f"{run_id}\n")
        self.run = wandb.init(
            id=self.folder.wandb_id.read_text().strip(),
            resume="allow",  # Offline too, or each start's folder would overwrite the one before when they are synced.
            mode=mode,
            dir=self.folder.path,
            config=public_settings(config),
            allow_val_change=True,
            settings=wandb.Settings(console="off", silent=True, finish_timeout=_FINISH_SECONDS, **_NOT_COLLECTED),
            **self.options,
        )
        self.run.define_metric(_STEP)
        self.run.define_metric("*", step_metric=_STEP, step_sync=True)

    def _why_offline(self) -> str | None:
        if self.mode in ("offline", "dryrun"):
            return "as asked"
        if not wandb.login(prompt=False, verify=False):
            return "as you are not logged in (`wandb login` does that)"
        return None

    def forecast(self) -> str:
        """What `start` will do, as far as is known with no network."""
        if self.mode == "disabled":
            return "It is off. metrics.csv will have the curves."
        reason = self._why_offline()
        if reason:
            return f"It will be offline, {reason}. `wandb sync` uploads a run later."
        return f"It will log to the project {self.name}, or go offline if it cannot be reached."

    @rank_zero_only
    def start(self, config: dict[str, Any]) -> None:
        """Start the run online, or else offline, or else go on without it."""
        self.has_started = True
        if self.mode == "disabled":
            return
        try:
            reason = self._why_offline()
            if not reason:
                self._init("online", config)
                notice(f"W&B: {self.run.url}")
                return
        except Exception as error:
            reason = f"as going online failed ({first_line(error)})"
        try:
            self._init("offline", config)
            notice(f"W&B is offline, {reason}. To upload later: wandb sync {self.folder.path / 'wandb'}/offline-run-*")
        except Exception as error:
            self._give_up(error)

    def _give_up(self, error: Exception) -> None:
        self.run = None
        notice(
            f"W&B failed, and training goes on without it: {first_line(error)}. {self.folder.metrics} has the curves."
        )

    def _try(self, action: Callable[[Any], object]) -> None:
        """Call `action` with W&B's run, if there is one. A failure ends the logging, and not the training."""
        if self.run is not None:
            try:
                action(self.run)
            except Exception as error:
                self._give_up(error)

    def log_hyperparams(self, params: Any, *args: Any, **kwargs: Any) -> None:
        """Start the run if nothing has, as under a plain Trainer. It then lasts as long as `fit` does."""
        if not self.has_started:
            self.ends_with_fit = True
            self.start(dict(params))

    def finalize(self, status: str) -> None:
        if self.ends_with_fit:
            self.finish(0 if status == "success" else 1)
            self.has_started = False

    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        self._try(lambda run: run.log({**metrics, _STEP: step}))

    def summarise(self, name: str, values: dict[str, Any] | None) -> None:
        """Add the values to the run's summary, each as `name/key`."""
        if values:
            entries = {f"{name}/{key}": value for key, value in values.items()}
            self._try(lambda run: run.summary.update(entries))

    def log_table(self, key: str, rows: list[dict[str, Any]], step: int) -> None:
        cells = [list(row.values()) for row in rows]
        self._try(lambda run: run.log({key: wandb.Table(columns=list(rows[0]), data=cells), _STEP: step}))

    def log_figure(self, key: str, figure: Figure, step: int) -> None:
        self._try(lambda run: run.log({key: wandb.Image(figure), _STEP: step}))

    def log_artifact(self, export: Path) -> None:
        if self.log_export:
            self._try(lambda run: run.log_artifact(str(export), name=f"export-{run.id}", type="model"))

    def finish(self, exit_code: int) -> None:
        self._try(lambda run: run.finish(exit_code))
        self.run = None


def _with_same_columns(rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """The rows, each with every column that any has, but for intervals. A cell that is missing is None."""
    names = dict.fromkeys(chain.from_iterable(rows))
    columns = [name for name in names if not name.endswith("_interval")]
    filled = []
    for row in rows:
        filled.append({name: row.get(name) for name in columns})
    return filled


def send_report(project: str, page: Path, tables: dict[str, list[dict[str, Any]]]) -> None:
    """Send a report's page and tables to W&B, as a run of its own in a folder beside the page."""
    logger = Wandb(page.with_name(f"{page.stem}-{secrets.token_hex(3)}"), project)
    logger.start({})
    for title, rows in tables.items():
        if rows:
            logger.log_table(title, _with_same_columns(rows), 0)
    logger._try(lambda run: run.log({"report": wandb.Html(page.read_text("utf-8"), inject=False)}))
    logger.finish(0)
