"""One start of a run: check everything, train, then test and export the best weights.

Nothing in the run's folder changes until every check has passed, and checks that need no model come first.
"""

import math
from typing import Any

from steerlet.callbacks.checkpoint_files import load_checkpoint
from steerlet.callbacks.curves import held_out_metrics
from steerlet.callbacks.run_folder import RunFolder, Saved
from steerlet.callbacks.shards import read_shards
from steerlet.console import notice
from steerlet.data.corpus import describe
from steerlet.datamodules.ordered import OrderedDataModule
from steerlet.evaluation.carded import verdict_lines
from steerlet.exports.export import WEIGHTS
from steerlet.lightning_modules.base import GuideModule
from steerlet.lm.kernels import without_cudnn_attention
from steerlet.locations import without_path
from steerlet.storage import MANIFEST, write_json, write_text
from steerlet.training import changes, summary
from steerlet.training.building import build_data, build_module
from steerlet.training.ranks import end_children, is_first_rank
from steerlet.training.resuming import Resumption
from steerlet.training.retired import is_retired, open_retired
from steerlet.training.settings import Settings
from steerlet.training.trainer import RunTrainer, build_trainer

_LIMITS = ("trainer.max_steps", "trainer.max_epochs")


def run_training(settings: Settings) -> dict[str, Any]:
    """Give the run's results, on every rank."""
    folder = RunFolder(settings.run_dir)
    try:
        with without_cudnn_attention():
            _start(settings, folder)
    finally:
        folder.unlock()
    return folder.read_results() or {}


def _is_finished(saved: Saved, settings: Settings, folder: RunFolder, run: RunTrainer) -> bool:
    has_results = (folder.read_results() or {}).get("step") == saved.step
    has_export = (folder.export / MANIFEST).exists() and (folder.export / WEIGHTS).exists()
    has_same_limits = all(
        saved.header["settings"][name] == settings.values[name] for name in (*_LIMITS, "trainer.max_time")
    )
    return has_results and has_export and (has_same_limits or run.clock.is_over(saved.step, saved.epoch))


def _start(settings: Settings, folder: RunFolder) -> None:
    run = build_trainer(settings, folder)
    data = build_data(settings)
    if is_first_rank() and folder.path.exists():
        folder.lock()
    resumption = Resumption.find(settings, folder)
    if resumption.saved and is_retired(resumption.saved):
        if is_first_rank():
            open_retired(resumption.saved, settings, folder)
        return
    resumption.check_data(data)
    saved, changed = resumption.saved, resumption.changed
    if saved and _is_finished(saved, settings, folder, run) and not resumption.moved_a_model:
        for change in changed:
            notice(f"Changed, but no step is left to apply it to: {change}.")
        notice(f"The run in {folder.path} is finished, at step {saved.step}. More --trainer.max_steps extend it.")
        if is_first_rank():
            summary.show(folder, saved.header.get("usage", settings.parts.model.usage), folder.read_results() or {}, [])
        return

    module, callbacks = build_module(settings, data, run.trainer.strategy.root_device, resumption.commits)
    fingerprints = {**module.fingerprint(), "data": data.fingerprint}
    resumption.check_module(module, fingerprints)
    data.prepare(module.tokens)
    fingerprints["data"] = data.fingerprint  # A policy's data has only now been written.
    run.add(module, list(callbacks.values()))
    run.clock.plan(run.trainer, module, data)
    header = {"settings": settings.values, "fingerprints": fingerprints, "origin": resumption.origin}
    run.checkpoints.header = {
        **header,
        "usage": module.usage,
        **({"commits": module.commits} if module.commits else {}),
    }

    if is_first_rank():
        folder.lock()
        write_text(folder.config, settings.text)
    batch = data.batch_size * run.trainer.world_size * run.trainer.accumulate_grad_batches
    if coverage := data.coverage((run.clock.total_steps or math.inf) * batch):
        notice(summary.covering(coverage, "This run will train on"))
    notice(f"Training in {folder.path}.")
    if saved:
        changes.tell_resume(saved.step, changed, saved.header["ranks"], run.trainer.world_size)
    exit_code = 1
    try:
        run.wandb.start(settings.values)
        run.wandb.summarise("coverage", coverage)
        run.trainer.fit(module, datamodule=data, ckpt_path=saved.path if saved else None, weights_only=True)
        _finish(run, module, data, folder, callbacks.get("samples"))
        exit_code = 0
    except BaseException as error:
        exit_code = getattr(error, "exit_code", 1)
        raise
    finally:
        end_children(run.trainer, has_finished=exit_code == 0)
        run.wandb.finish(exit_code)


def _finish(run: RunTrainer, module: GuideModule, data: OrderedDataModule, folder: RunFolder, samples: Any) -> None:
    trainer = run.trainer
    results: dict[str, Any] = {**run.checkpoints.provenance(data), "step": trainer.global_step}
    results["best_step"] = trainer.global_step
    if folder.best.exists():
        best = read_shards(load_checkpoint(folder.best), folder.best, module.device_mesh, ["state_dict"])
        module.on_load_checkpoint(best)
        trainer.strategy.load_model_state_dict(best)
        results.update(best_step=best["global_step"], validation=best["steerlet"]["validation"])
    if data.held_out["test"] and trainer.limit_test_batches:
        trainer.test(module, datamodule=data, verbose=False)
        results["test"] = held_out_metrics(trainer, "test")
    data.gather()
    with module.gathered():
        if trainer.is_global_zero:
            _publish(run, module, data, folder, results)
        trainer.strategy.barrier()  # A program may go on to use the export, on any rank.
        if trainer.is_global_zero:
            (module if module.device_mesh else module.to(trainer.strategy.root_device)).eval()
            summary.show(folder, module.usage, results, samples.rows(module, data) if samples else [])


def _publish(
    run: RunTrainer, module: GuideModule, data: OrderedDataModule, folder: RunFolder, results: dict[str, Any]
) -> None:
    results.update(module.tables)
    for name, rows in module.tables.items():
        run.wandb.log_table(name, rows, run.trainer.global_step)
    if coverage := data.coverage():
        results["coverage"] = coverage
        run.wandb.summarise("coverage", coverage)
    results["skipped"] = dict(+data.tally)
    if data.streaming and results["skipped"]:
        notice(f"In what was streamed: {describe(data.tally)}.")
    module.export(folder.export, results)
    report = module.final_report()
    if report:  # The guide was exported first, since judging it takes minutes.
        results["verdict"] = verdict_lines(report)
        module.export(folder.export, results)
        report.write(folder.path / "report.html")
        for table in report.tables:
            run.wandb.log_table(table.title, table.flat_rows, run.trainer.global_step)
    write_json(folder.results, {**results, "data": without_path(results["data"])})
    run.wandb.log_artifact(folder.export)
