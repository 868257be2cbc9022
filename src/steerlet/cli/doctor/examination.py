"""The order of `doctor`'s checks, and its report. Every rank runs each check, and the first prints for all."""

import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch.distributed
from lightning.pytorch.strategies import ParallelStrategy

from steerlet.callbacks.run_folder import RunFolder
from steerlet.cli.doctor import inputs, machine, trials
from steerlet.cli.doctor.memory import Estimate, Unknown
from steerlet.console import printable
from steerlet.errors import SteerletError, UserError, first_line
from steerlet.training.ranks import end_children, is_first_rank
from steerlet.training.settings import Settings
from steerlet.training.trainer import RunTrainer, build_trainer

_PATIENCE = timedelta(seconds=90)
_NETWORK = (
    "Check that every rank was started, and can reach MASTER_ADDR at MASTER_PORT. NCCL_SOCKET_IFNAME or "
    "GLOO_SOCKET_IFNAME names the interface, and NCCL_DEBUG=INFO tells more."
)
_BUG = "Check that torch was built for this device's driver. If so, report it with this output."


class Findings:
    def __init__(self) -> None:
        self.failures: dict[str, int] = {}
        self.skipped: list[str] = []

    def tell(self, mark: str, title: str, text: str) -> None:
        self.skipped += [title] if mark == "skip" else []
        if is_first_rank() or (mark == "FAIL" and not torch.distributed.is_initialized()):
            print(printable(f"{mark:6}{title:12}{text}".replace("\n", "\n" + " " * 18)), flush=True)

    def check(self, title: str, work: Callable[[], str], cure: str = _BUG) -> bool:
        """Whether it passed on every rank. Our own errors name their cure."""
        try:
            own = (0, work())
        except SteerletError as error:
            own = (error.exit_code, str(error))
        except Exception as error:
            own = (1, f"{type(error).__name__}: {first_line(error)}\n{cure}")
        found = machine.from_all_ranks(own)
        failed = [(rank, code, text) for rank, (code, text) in enumerate(found) if code]
        if not failed:
            self.tell("skip" if isinstance(own[1], Unknown) else "ok", title, own[1])
            return True
        rank, self.failures[title], text = failed[0]
        self.tell("FAIL", title, text if len(failed) == len(found) else f"on rank {rank}: {text}")
        return False

    def conclude(self) -> None:
        if self.failures:
            kind = UserError if UserError.exit_code in self.failures.values() else SteerletError
            raise kind(f"doctor found a fault in: {', '.join(self.failures)}.")
        if is_first_rank():
            print(
                f"No fault was found, but not checked: {', '.join(self.skipped)}." if self.skipped else "All is well."
            )


def _among_ranks(settings: Settings, run: RunTrainer, findings: Findings, cleanup: ExitStack) -> None:
    strategy = run.trainer.strategy
    if not findings.check("Ranks", lambda: machine.ranks(strategy), _NETWORK):
        return
    findings.check("Collective", lambda: machine.collective(strategy), _NETWORK)
    estimate, made = Estimate(settings.values, strategy.root_device, run.trainer.world_size), list[Path]()

    def models() -> str:
        if estimate.lm:
            inputs.check_models(settings.values)
        return estimate.methods()

    findings.check("Run", lambda: inputs.data_and_folder(settings))
    findings.check("LM", models)
    findings.check("Memory", lambda: estimate.memory(machine.capacity(run.trainer)))
    if settings.has_server:
        findings.check("Server", lambda: inputs.server(settings))

    def folder() -> str:
        made.append(machine.shared_scratch(settings.run_dir, cleanup))
        return machine.room(settings.run_dir, made[0], estimate.disk_bytes())

    is_writable = findings.check("Folder", folder)
    findings.check("Cache", machine.cache)
    findings.check("W&B", run.wandb.forecast, "Training goes on without W&B. --wandb.mode disabled silences it.")
    with tempfile.TemporaryDirectory() as own:
        findings.check("Back end", lambda: trials.back_ends(Path(own), strategy.root_device))
        if is_writable or run.trainer.world_size == 1:
            findings.check("Training", lambda: trials.training(settings, made[0] if made else Path(own)))
        else:
            findings.tell("skip", "Training", "It needs a folder that all ranks can write to.")


def examine(settings: Settings) -> None:
    findings, runs = Findings(), list[RunTrainer]()

    def launch() -> str:
        runs.append(build_trainer(settings, RunFolder(settings.run_dir)))
        return machine.launch(runs[0].trainer)

    findings.check("Versions", machine.versions)
    if findings.check("Launch", launch):
        trainer: Any = runs[0].trainer
        if isinstance(trainer.strategy, ParallelStrategy):
            trainer.strategy._timeout = _PATIENCE  # type: ignore[attr-defined]
            trainer.strategy.launcher.launch(lambda: None)  # type: ignore[union-attr]
        try:
            with ExitStack() as cleanup:
                _among_ranks(settings, runs[0], findings, cleanup)
        finally:
            end_children(trainer, has_finished=not findings.failures)
    findings.conclude()
