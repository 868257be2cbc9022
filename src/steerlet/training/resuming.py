"""Which checkpoint a start goes on from, and whether it may. Nothing here changes the run's folder."""

from dataclasses import dataclass
from typing import Any

from steerlet.callbacks.checkpoint_files import load_checkpoint
from steerlet.callbacks.run_folder import RunFolder, Saved
from steerlet.console import notice
from steerlet.datamodules.ordered import OrderedDataModule
from steerlet.errors import UserError
from steerlet.lightning_modules.base import GuideModule
from steerlet.migrations import migrate_data_fingerprint, migrate_teacher_fingerprint
from steerlet.models.names import split_revision
from steerlet.training import changes
from steerlet.training.retired import is_retired
from steerlet.training.settings import Settings

_MODELS = ("model.lm", "model.encoder")
# The setting behind each fingerprint.
_NAMED_BY = {"data": "data.source", "LM": "model.lm", "tokenizer": "model.lm", "adapter": "model.lm"}
_NAMED_BY.update(dict.fromkeys(("frozen weights", "encoder"), "model.encoder"))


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


@dataclass(frozen=True)
class Resumption:
    """`saved` is None for a new run. `changed` describes each setting that has changed, and may."""

    settings: Settings
    saved: Saved | None
    origin: Any
    changed: list[str]

    @classmethod
    def find(cls, settings: Settings, folder: RunFolder) -> "Resumption":
        saved, origin = _choose_checkpoint(settings, folder)
        changed = []
        if saved and not is_retired(saved):
            changed = changes.changed_settings(saved.header["settings"], settings.values, str(folder.path))
        return cls(settings, saved, origin, changed)

    @property
    def moved_a_model(self) -> bool:
        return any(change.partition(" ")[0] in _MODELS for change in self.changed)

    @property
    def commits(self) -> dict[str, str]:
        """A run goes on with the Hub commits that it began with, but for a model whose setting has changed."""
        header, now = self.saved.header if self.saved else {"settings": {}}, self.settings.values
        kept = {
            split_revision(now[key])[0] for key in _MODELS if now.get(key) and header["settings"].get(key) == now[key]
        }
        return {name: commit for name, commit in header.get("commits", {}).items() if name in kept}

    def check_fingerprints(self, fingerprints: dict[str, str]) -> None:
        if self.saved:
            then, now = self.saved.header["settings"], self.settings.values
            names = {what: (then.get(key), now.get(key)) for what, key in _NAMED_BY.items()}
            changes.check_fingerprints(
                self.saved.header["fingerprints"], fingerprints, names, str(self.settings.run_dir)
            )

    def check_data(self, data: OrderedDataModule) -> None:
        if self.saved:
            migrate_data_fingerprint(self.saved.header, data)
        self.check_fingerprints({"data": data.fingerprint})
        data.check()

    def check_module(self, module: GuideModule, fingerprints: dict[str, str]) -> None:
        if not self.saved:
            return
        migrate_teacher_fingerprint(self.saved.header, module)
        self.check_fingerprints(fingerprints)
        checkpoint = load_checkpoint(self.saved.path)
        module.on_load_checkpoint(checkpoint)
        states = (checkpoint["state_dict"], module.state_dict())
        stored, wanted = ({name: tensor.shape for name, tensor in state.items()} for state in states)
        if stored != wanted:
            name = min(set(stored.items()) ^ set(wanted.items()))[0]
            raise UserError(
                f"{self.saved.path} holds another network than these settings build: see {name}. "
                "Give another --run_dir."
            )
