"""Which checkpoint a start goes on from, and whether it may. Nothing here changes the run's folder."""

from dataclasses import dataclass
from typing import Any

from torch import Size, Tensor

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
_NAMED_BY = {
    "data": "data.source",
    "LM": "model.lm",
    "tokenizer": "model.lm",
    "adapter": "model.lm",
    "frozen weights": "model.encoder",
    "encoder": "model.encoder",
}

#: The --ckpt_path that a run last took, as its checkpoints store it: [path, step]
Origin = list[Any]


def _choose_checkpoint(settings: Settings, folder: RunFolder) -> tuple[Saved | None, Origin | None]:
    """The checkpoint to go on from, and the run's origin."""
    latest = folder.latest()
    origin = latest.header["origin"] if latest else None
    is_rescue = settings.ckpt_path and folder.damaged  # The user names a checkpoint in the place of damaged ones.
    if latest is None and not is_rescue:
        folder.check_is_free()
    if settings.ckpt_path is None:
        return latest, origin
    chosen = Saved.read(settings.ckpt_path)
    chosen_origin = [str(chosen.path.resolve()), chosen.step]
    if latest and origin == chosen_origin:  # As when a job is requeued.
        notice(f"This run already started from {chosen.path}, and goes on from its own latest checkpoint.")
        return latest, origin
    if latest:  # The folder's run must be the same one, or its best checkpoint and export would be mixed up.
        changes.changed_settings(latest.header["settings"], settings.values, str(folder.path))
        changes.check_fingerprints(latest.header["fingerprints"], chosen.header["fingerprints"], {}, str(folder.path))
    return chosen, chosen_origin


def _shapes(state_dict: dict[str, Tensor]) -> set[tuple[str, Size]]:
    return {(name, tensor.shape) for name, tensor in state_dict.items()}


@dataclass(frozen=True)
class Resumption:
    """Where a start goes on from, and the checks of whether it may.

    Attributes:
        settings: Those of this start.
        saved: The checkpoint, or None for a new run.
        origin: The --ckpt_path that the run last took, if any.
        changed: A description of each setting that has changed, and may.
    """

    settings: Settings
    saved: Saved | None
    origin: Origin | None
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
        """Whether the LM or the encoder has another name now, so that it must be loaded to be checked."""
        changed_names = [change.partition(" ")[0] for change in self.changed]
        return any(name in _MODELS for name in changed_names)

    @property
    def commits(self) -> dict[str, str]:
        """The Hub commits that the run began with, by repository, but for a model whose setting has changed."""
        if not self.saved:
            return {}
        unchanged = set()
        for setting in _MODELS:
            name = self.settings.values.get(setting)
            if name and name == self.saved.header["settings"].get(setting):
                repository, _ = split_revision(name)
                unchanged.add(repository)
        commits = self.saved.header.get("commits", {})
        return {repository: commit for repository, commit in commits.items() if repository in unchanged}

    def check_fingerprints(self, fingerprints: dict[str, str]) -> None:
        if not self.saved:
            return
        before = self.saved.header["settings"]
        now = self.settings.values
        names = {subject: (before.get(setting), now.get(setting)) for subject, setting in _NAMED_BY.items()}
        changes.check_fingerprints(self.saved.header["fingerprints"], fingerprints, names, str(self.settings.run_dir))

    def check_data(self, data: OrderedDataModule) -> None:
        """Refuse data that has changed since the checkpoint, or that cannot be trained on."""
        if self.saved:
            migrate_data_fingerprint(self.saved.header, data)
        self.check_fingerprints({"data": data.fingerprint})
        data.check()

    def check_module(self, module: GuideModule, fingerprints: dict[str, str]) -> None:
        """Refuse a module whose frozen parts or whose shapes are not those of the checkpoint."""
        if not self.saved:
            return
        migrate_teacher_fingerprint(self.saved.header, module)
        self.check_fingerprints(fingerprints)
        checkpoint = load_checkpoint(self.saved.path)
        module.on_load_checkpoint(checkpoint)
        mismatches = _shapes(checkpoint["state_dict"]) ^ _shapes(module.state_dict())
        if mismatches:
            name, _ = min(mismatches)
            raise UserError(
                f"{self.saved.path} holds another network than these settings build: see {name}. "
                "Give another --run_dir."
            )
