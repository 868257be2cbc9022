"""One start of a run: check everything, train, then test and export the best weights.

Nothing in the run's folder changes until every check has passed, and checks that need no model come first.
"""

import math
from typing import Any, Protocol, cast

from lightning.pytorch import Callback

from steerlet.callbacks.checkpoint_files import HEADER, load_checkpoint
from steerlet.callbacks.clock import examples_in_a_step
from steerlet.callbacks.curves import held_out_metrics
from steerlet.callbacks.run_folder import RunFolder, Saved
from steerlet.callbacks.shards import read_shards
from steerlet.console import notice
from steerlet.data.corpus import describe
from steerlet.datamodules.ordered import OrderedDataModule
from steerlet.evaluation.carded import verdict_lines
from steerlet.lightning_modules.base import GuideModule
from steerlet.lm.kernels import without_cudnn_attention
from steerlet.locations import without_path
from steerlet.storage import write_json, write_text
from steerlet.training import changes, summary
from steerlet.training.building import build_data, build_module
from steerlet.training.ranks import end_children, is_first_rank
from steerlet.training.resuming import Resumption
from steerlet.training.retired import is_retired, open_retired
from steerlet.training.settings import Settings
from steerlet.training.trainer import RunTrainer, build_trainer

_LIMITS = ("trainer.max_steps", "trainer.max_epochs", "trainer.max_time")


class _SampleTable(Protocol):
    """The callback that a recipe lists as `samples`."""

    def rows(self, module: GuideModule, data: OrderedDataModule) -> list[dict[str, str]]: ...


def run_training(settings: Settings) -> dict[str, Any]:
    """Train a run or go on with it, and return its results, on every rank."""
    folder = RunFolder(settings.run_dir)
    try:
        with without_cudnn_attention():
            _start(settings, folder)
    finally:
        folder.unlock()
    return folder.read_results() or {}


def _start(settings: Settings, folder: RunFolder) -> None:
    """Check and build all that a run needs, and train it unless it is finished."""
    run = build_trainer(settings, folder)
    data = build_data(settings)
    if is_first_rank() and folder.path.exists():
        folder.lock()
    resumption = Resumption.find(settings, folder)
    saved = resumption.saved
    if saved and is_retired(saved):
        if is_first_rank():
            open_retired(saved, settings, folder)
        return
    resumption.check_data(data)
    if saved and _is_finished(saved, settings, folder, run) and not resumption.moved_a_model:
        _tell_finished(saved, resumption, folder)
        return

    module, callbacks = build_module(settings, data, run.trainer.strategy.root_device, resumption.commits)
    fingerprints = {**module.fingerprint(), "data": data.fingerprint}
    resumption.check_module(module, fingerprints)
    data.prepare(module.tokens)
    fingerprints["data"] = data.fingerprint  # A policy's data has only now been written.
    run.add(module, list(callbacks.values()))
    run.clock.plan(run.trainer, module, data)
    run.checkpoints.header = {
        "settings": settings.values,
        "fingerprints": fingerprints,
        "origin": resumption.origin,
        "usage": module.usage,
    }
    if module.commits:
        run.checkpoints.header["commits"] = module.commits

    if is_first_rank():
        folder.lock()
        write_text(folder.config, settings.text)
    _train(run, module, data, resumption, callbacks)


def _is_finished(saved: Saved, settings: Settings, folder: RunFolder, run: RunTrainer) -> bool:
    """Whether the run has its results and its export, and today's limits ask for no further step."""
    results = folder.read_results()
    if not results or results.get("step") != saved.step or not folder.has_export():
        return False
    has_same_limits = all(saved.header["settings"][name] == settings.values[name] for name in _LIMITS)
    return has_same_limits or run.clock.is_over(saved.step, saved.epoch)


def _tell_finished(saved: Saved, resumption: Resumption, folder: RunFolder) -> None:
    for change in resumption.changed:
        notice(f"Changed, but no step is left to apply it to: {change}.")
    notice(f"The run in {folder.path} is finished, at step {saved.step}. More --trainer.max_steps extend it.")
    if is_first_rank():
        usage = saved.header.get("usage", resumption.settings.parts.model.usage)
        summary.show(folder, usage, folder.read_results() or {}, samples=[])


def _train(
    run: RunTrainer,
    module: GuideModule,
    data: OrderedDataModule,
    resumption: Resumption,
    callbacks: dict[str, Callback],
) -> None:
    """Fit, test and export. However that ends, W&B's run and the other ranks are ended too."""
    trainer = run.trainer
    saved = resumption.saved
    steps = run.clock.total_steps or math.inf
    coverage = data.coverage(steps * examples_in_a_step(trainer, data))
    if coverage:
        notice(summary.covering(coverage, "This run will train on"))
    notice(f"Training in {run.checkpoints.folder.path}.")
    if saved:
        changes.tell_resume(saved.step, resumption.changed, saved.header["ranks"], trainer.world_size)
    exit_code = 1
    try:
        run.wandb.start(resumption.settings.values)
        run.wandb.summarise("coverage", coverage)
        trainer.fit(module, datamodule=data, ckpt_path=saved.path if saved else None, weights_only=True)
        results = _test_best_weights(run, module, data)
        _finish(run, module, data, results, callbacks.get("samples"))
        exit_code = 0
    except BaseException as error:
        exit_code = getattr(error, "exit_code", 1)
        raise
    finally:
        end_children(trainer, has_finished=exit_code == 0)
        run.wandb.finish(exit_code)


def _test_best_weights(run: RunTrainer, module: GuideModule, data: OrderedDataModule) -> dict[str, Any]:
    """Load the best checkpoint's weights into the module, test them, and return the run's results so far."""
    trainer = run.trainer
    best_path = run.checkpoints.folder.best
    results = run.checkpoints.provenance(data)
    results["step"] = trainer.global_step
    results["best_step"] = trainer.global_step
    if best_path.exists():
        best = read_shards(load_checkpoint(best_path), best_path, module.device_mesh, parts=["state_dict"])
        module.on_load_checkpoint(best)
        trainer.strategy.load_model_state_dict(best)
        results["best_step"] = best["global_step"]
        results["validation"] = best[HEADER]["validation"]
    if data.held_out["test"] and trainer.limit_test_batches:
        trainer.test(module, datamodule=data, verbose=False)
        results["test"] = held_out_metrics(trainer, "test")
    return results


def _finish(
    run: RunTrainer,
    module: GuideModule,
    data: OrderedDataModule,
    results: dict[str, Any],
    sample_table: Callback | None,
) -> None:
    """On the first rank, write the export and the results, and print them with some samples. All ranks call it."""
    trainer = run.trainer
    data.gather()
    with module.gathered():
        if trainer.is_global_zero:
            _publish(run, module, data, results)
        trainer.strategy.barrier()  # A program may go on to use the export, on any rank.
        if not trainer.is_global_zero:
            return
        if not module.device_mesh:  # Lightning has moved it to the CPU.
            module.to(trainer.strategy.root_device)
        module.eval()
        samples = cast(_SampleTable, sample_table).rows(module, data) if sample_table else []
        summary.show(run.checkpoints.folder, module.usage, results, samples)


def _publish(run: RunTrainer, module: GuideModule, data: OrderedDataModule, results: dict[str, Any]) -> None:
    """Complete the results, and write them, the export and any report, to the run's folder and to W&B."""
    folder = run.checkpoints.folder
    step = run.trainer.global_step
    results.update(module.tables)
    for name, rows in module.tables.items():
        run.wandb.log_table(name, rows, step)
    coverage = data.coverage()
    if coverage:
        results["coverage"] = coverage
        run.wandb.summarise("coverage", coverage)
    results["skipped"] = {reason: count for reason, count in data.tally.items() if count > 0}
    if data.streaming and results["skipped"]:
        notice(f"In what was streamed: {describe(data.tally)}.")
    module.export(folder.export, results)
    report = module.final_report()
    if report:  # The guide was exported first, since judging it takes minutes.
        results["verdict"] = verdict_lines(report)
        module.export(folder.export, results)
        report.write(folder.path / "report.html")
        for table in report.tables:
            run.wandb.log_table(table.title, table.flat_rows, step)
    write_json(folder.results, {**results, "data": without_path(results["data"])})
    run.wandb.log_artifact(folder.export)
