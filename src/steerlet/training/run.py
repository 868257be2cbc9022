"""One start of a run: check everything, train, then test and export the best weights.

Nothing in the run's folder changes until every check has passed, and checks that need no model come first.
"""

from typing import Any

from steerlet.callbacks.checkpoint_files import load_checkpoint
from steerlet.callbacks.curves import held_out_metrics
from steerlet.callbacks.run_folder import RunFolder, Saved
from steerlet.console import notice
from steerlet.data.corpus import describe
from steerlet.datamodules.base import CorpusDataModule
from steerlet.errors import UserError
from steerlet.generation.export import WEIGHTS
from steerlet.lightning_modules.base import GuideModule
from steerlet.lm.names import split_revision
from steerlet.storage import MANIFEST, write_json, write_text
from steerlet.training import changes, summary
from steerlet.training.ranks import end_children, is_first_rank
from steerlet.training.recipes import RECIPES, build_data, build_module
from steerlet.training.settings import Settings
from steerlet.training.trainer import RunTrainer, build_trainer

_LIMITS = ("trainer.max_steps", "trainer.max_epochs")
_MODELS = ("model.lm", "model.encoder")


def train(settings: Settings) -> None:
    folder = RunFolder(settings.run_dir)
    try:
        _start(settings, folder)
    finally:
        folder.unlock()


def _choose_checkpoint(settings: Settings, folder: RunFolder) -> tuple[Saved | None, Any]:
    """The checkpoint to go on from, and the --ckpt_path that the run last took, as [path, step]."""
    latest = folder.latest()
    origin = latest.header["origin"] if latest else None
    if latest is None and not (settings.ckpt_path and folder.damaged):
        folder.check_is_free()
    if settings.ckpt_path is None:
        return latest, origin
    chosen = Saved.read(settings.ckpt_path)
    if latest and origin == [str(chosen.path.resolve()), chosen.step]:  # As when a job is requeued.
        notice(f"This run already started from {chosen.path}, and goes on from its own latest checkpoint.")
        return latest, origin
    if latest:  # The folder's run must be the same one, or its best checkpoint and export would be mixed up.
        changes.changed_settings(latest.header["settings"], settings.values, str(folder.path))
        changes.check_fingerprints(latest.header["fingerprints"], chosen.header["fingerprints"], {}, str(folder.path))
    return chosen, [str(chosen.path.resolve()), chosen.step]


def _is_finished(saved: Saved, settings: Settings, folder: RunFolder, rig: RunTrainer) -> bool:
    has_results = (folder.read_results() or {}).get("step") == saved.step
    has_export = (folder.export / MANIFEST).exists() and (folder.export / WEIGHTS).exists()
    has_same_limits = all(
        saved.header["settings"][name] == settings.values[name] for name in (*_LIMITS, "trainer.max_time")
    )
    return has_results and has_export and (has_same_limits or rig.clock.is_over(saved.step, saved.epoch))


def _start(settings: Settings, folder: RunFolder) -> None:
    rig = build_trainer(settings, folder)
    data = build_data(settings)
    if is_first_rank() and folder.path.exists():
        folder.lock()
    saved, origin = _choose_checkpoint(settings, folder)
    fingerprints = {"data": data.fingerprint}

    def check_against(saved: Saved) -> None:
        named = {"data": "data.source", "LM": "model.lm", "tokenizer": "model.lm", "frozen weights": "model.encoder"}
        named["encoder"] = "model.encoder"
        names = {what: (saved.header["settings"].get(key), settings.values.get(key)) for what, key in named.items()}
        changes.check_fingerprints(saved.header["fingerprints"], fingerprints, names, str(folder.path))

    changed: list[str] = []
    if saved:
        changed = changes.changed_settings(saved.header["settings"], settings.values, str(folder.path))
        check_against(saved)
        moved_model = any(change.startswith(("model.lm ", "model.encoder ")) for change in changed)
        if _is_finished(saved, settings, folder, rig) and not moved_model:
            for change in changed:
                notice(f"Changed, but no step is left to apply it to: {change}.")
            notice(f"The run in {folder.path} is finished, at step {saved.step}. More --trainer.max_steps extend it.")
            if is_first_rank():
                summary.show(folder, RECIPES[settings.recipe].usage, folder.read_results() or {}, [])
            return

    device = rig.trainer.strategy.root_device
    module, callbacks = build_module(settings, data, device, _commits_kept(saved, settings))
    fingerprints = {**module.fingerprint(), **fingerprints}
    if saved:
        check_against(saved)
        _check_shapes(module, saved)
    data.prepare(module.tokens)
    rig.add(module, list(callbacks.values()))
    rig.clock.plan(rig.trainer, module, data)
    rig.checkpoints.header = {"settings": settings.values, "fingerprints": fingerprints, "origin": origin}
    rig.checkpoints.header.update({"commits": module.commits} if module.commits else {})

    if is_first_rank():
        folder.lock()
        write_text(folder.config, settings.text)
    notice(f"Training in {folder.path}.")
    if saved:
        changes.tell_resume(saved.step, changed, saved.header["ranks"], rig.trainer.world_size)
    exit_code = 1
    try:
        rig.wandb.start(settings.values)
        rig.trainer.fit(module, datamodule=data, ckpt_path=saved.path if saved else None, weights_only=True)
        _finish(rig, module, data, folder, RECIPES[settings.recipe].usage, callbacks.get("samples"))
        exit_code = 0
    except BaseException as error:
        exit_code = getattr(error, "exit_code", 1)
        raise
    finally:
        end_children(rig.trainer, has_finished=exit_code == 0)
        rig.wandb.finish(exit_code)


def _commits_kept(saved: Saved | None, settings: Settings) -> dict[str, str]:
    """A run goes on with the Hub commits that it began with, but for a model whose setting has changed."""
    if saved is None:
        return {}
    same = [
        settings.values.get(key) for key in _MODELS if saved.header["settings"].get(key) == settings.values.get(key)
    ]
    kept = {split_revision(name)[0] for name in same if name}
    return {name: commit for name, commit in saved.header.get("commits", {}).items() if name in kept}


def _check_shapes(module: GuideModule, saved: Saved) -> None:
    checkpoint = load_checkpoint(saved.path)
    module.on_load_checkpoint(checkpoint)
    stored, wanted = (
        {name: t.shape for name, t in state.items()} for state in (checkpoint["state_dict"], module.state_dict())
    )
    if stored != wanted:
        name = min(set(stored.items()) ^ set(wanted.items()))[0]
        raise UserError(
            f"{saved.path} holds another network than these settings build: see {name}. Give another --run_dir."
        )


def _finish(
    rig: RunTrainer, module: GuideModule, data: CorpusDataModule, folder: RunFolder, usage: str, samples: Any
) -> None:
    trainer = rig.trainer
    results: dict[str, Any] = {**rig.checkpoints.provenance(data), "step": trainer.global_step}
    results["best_step"] = trainer.global_step
    if folder.best.exists():
        best = load_checkpoint(folder.best)
        module.on_load_checkpoint(best)
        module.load_state_dict(best["state_dict"])
        results.update(best_step=best["global_step"], validation=best["steerlet"]["validation"])
    if data.held_out["test"] and trainer.limit_test_batches:
        trainer.test(module, datamodule=data, verbose=False)
        results["test"] = held_out_metrics(trainer, "test")
    if not trainer.is_global_zero:
        return
    results.update(module.tables, **module.advice)
    for name, rows in module.tables.items():
        rig.wandb.log_table(name, rows, trainer.global_step)
    results["skipped"] = dict(+data.tally)
    if data.streaming and results["skipped"]:
        notice(f"In what was streamed: {describe(data.tally)}.")
    module.export(folder.export, results)
    write_json(folder.results, results)
    rig.wandb.log_artifact(folder.export)
    module.to(trainer.strategy.root_device).eval()
    summary.show(folder, usage, results, samples.rows(module, data) if samples else [])
