"""The order of `doctor`'s checks, and its report. Every rank runs each check, and the first prints for all."""

import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from datetime import timedelta
from pathlib import Path
from typing import NamedTuple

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
# A line of the report is a mark, a title and a text, in columns.
_MARK_WIDTH = 6
_TITLE_WIDTH = 12


class _Outcome(NamedTuple):
    """How a check ended on one rank. `exit_code` is 0 if it passed."""

    exit_code: int
    text: str


def _outcome_of(work: Callable[[], str], cure: str) -> _Outcome:
    try:
        return _Outcome(0, work())
    except SteerletError as error:  # Our own errors name their cure.
        return _Outcome(error.exit_code, str(error))
    except Exception as error:
        return _Outcome(1, f"{type(error).__name__}: {first_line(error)}\n{cure}")


class Findings:
    """Runs checks, prints a line for each, and remembers those that failed or were skipped."""

    def __init__(self) -> None:
        #: The exit code of each check that failed, by its title
        self.failures: dict[str, int] = {}
        self.skipped: list[str] = []

    def tell(self, mark: str, title: str, text: str) -> None:
        """Print a check's line. Until the ranks are connected, each prints its own failures."""
        if mark == "skip":
            self.skipped.append(title)
        if is_first_rank() or (mark == "FAIL" and not torch.distributed.is_initialized()):
            indented = text.replace("\n", "\n" + " " * (_MARK_WIDTH + _TITLE_WIDTH))
            print(printable(f"{mark:{_MARK_WIDTH}}{title:{_TITLE_WIDTH}}{indented}"), flush=True)

    def check(self, title: str, work: Callable[[], str], cure: str = _BUG) -> bool:
        """Run a check, and return whether it failed on no rank.

        `work` returns the text of its line, or an `Unknown` to be skipped. If it raises, `cure` is the advice.
        """
        outcome = _outcome_of(work, cure)
        by_rank = machine.from_all_ranks(outcome)
        failed_ranks = [rank for rank in range(len(by_rank)) if by_rank[rank].exit_code]
        if not failed_ranks:
            self.tell("skip" if isinstance(outcome.text, Unknown) else "ok", title, outcome.text)
            return True
        rank = failed_ranks[0]
        self.failures[title] = by_rank[rank].exit_code
        text = by_rank[rank].text
        if len(failed_ranks) < len(by_rank):
            text = f"on rank {rank}: {text}"
        self.tell("FAIL", title, text)
        return False

    def conclude(self) -> None:
        """Raise if any check failed, and otherwise print the last line."""
        if self.failures:
            error_class = UserError if UserError.exit_code in self.failures.values() else SteerletError
            raise error_class(f"doctor found a fault in: {', '.join(self.failures)}.")
        if not is_first_rank():
            return
        if self.skipped:
            print(f"No fault was found, but not checked: {', '.join(self.skipped)}.")
        else:
            print("All is well.")


def _check_on_all_ranks(settings: Settings, run: RunTrainer, findings: Findings, cleanup: ExitStack) -> None:
    """The checks that follow the launch."""
    strategy = run.trainer.strategy
    if not findings.check("Ranks", lambda: machine.ranks(strategy), _NETWORK):
        return
    findings.check("Collective", lambda: machine.collective(strategy), _NETWORK)
    estimate = Estimate(settings.values, strategy.root_device, run.trainer.world_size)

    def check_models() -> str:
        if estimate.lm:
            inputs.check_models(settings.values)
        return estimate.methods()

    findings.check("Run", lambda: inputs.data_and_folder(settings))
    findings.check("LM", check_models)
    findings.check("Memory", lambda: estimate.memory(machine.capacity(run.trainer)))
    if settings.has_server:
        findings.check("Server", lambda: inputs.server(settings))

    shared_folder: Path | None = None

    def check_folder() -> str:
        nonlocal shared_folder
        shared_folder = machine.shared_scratch(settings.run_dir, cleanup)
        return machine.room(settings.run_dir, shared_folder, estimate.disk_bytes())

    is_writable = findings.check("Folder", check_folder)
    findings.check("Cache", machine.cache)
    findings.check("W&B", run.wandb.forecast, "Training goes on without W&B. --wandb.mode disabled silences it.")
    with tempfile.TemporaryDirectory() as local_folder:
        findings.check("Back end", lambda: trials.back_ends(Path(local_folder), strategy.root_device))
        if is_writable or run.trainer.world_size == 1:
            training_folder = Path(local_folder) if shared_folder is None else shared_folder
            findings.check("Training", lambda: trials.training(settings, training_folder))
        else:
            findings.tell("skip", "Training", "It needs a folder that all ranks can write to.")


def examine(settings: Settings) -> None:
    """Make every check, in order, and raise at the end if any failed."""
    findings = Findings()
    run: RunTrainer | None = None

    def check_launch() -> str:
        nonlocal run
        run = build_trainer(settings, RunFolder(settings.run_dir))
        return machine.launch(run.trainer)

    findings.check("Versions", machine.versions)
    if findings.check("Launch", check_launch):
        assert run
        strategy = run.trainer.strategy
        if isinstance(strategy, ParallelStrategy):
            strategy._timeout = _PATIENCE  # type: ignore[attr-defined]
            # With no outside launcher, this starts the other ranks.
            strategy.launcher.launch(lambda: None)  # type: ignore[union-attr]
        try:
            with ExitStack() as cleanup:
                _check_on_all_ranks(settings, run, findings, cleanup)
        finally:
            end_children(run.trainer, has_finished=not findings.failures)
    findings.conclude()
