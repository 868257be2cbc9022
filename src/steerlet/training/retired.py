"""Runs of the trainers that changed the output layer. They cannot go on, and they give the guide that they hold."""

from functools import partial
from typing import Any

from steerlet.calibration.strength import StrengthBudget, most_kl
from steerlet.calibration.trials import TRIAL_PROMPTS, TrialPrompts
from steerlet.callbacks.checkpoint_files import HEADER, load_checkpoint
from steerlet.callbacks.run_folder import RunFolder, Saved
from steerlet.console import notice
from steerlet.guide_base.output_shift import LowRank, OutputShift
from steerlet.guides.value.guide import Value, ValueSpec
from steerlet.guides.voice.output_layer import OutputVoice, OutputVoiceSpec
from steerlet.lightning_modules.base import parts_of_lm
from steerlet.lm.frozen import FrozenLM
from steerlet.lm.loading import load_lm
from steerlet.models.names import pinned
from steerlet.training import changes
from steerlet.training.settings import Settings

_TRIAL_TOKENS = 48


def is_retired(saved: Saved) -> bool:
    """Whether a checkpoint is from one of those trainers. They had no anchor, and so no `model.keep_kl`."""
    settings = saved.header["settings"]
    return settings["recipe"] in ("voice", "value") and "model.keep_kl" not in settings


def _guide_at(checkpoint: dict[str, Any], lm: FrozenLM, gain: float) -> OutputShift:
    """The guide that a retired checkpoint holds, at this strength."""
    state = checkpoint["state_dict"]
    settings = checkpoint[HEADER]["settings"]
    task = checkpoint.get("task") or {}
    is_chat = task.get("chat", bool(settings.get("data.chat")))
    # The shift was stored in whitened coordinates.
    down = state["network.of_states"] @ state["network.down"]  # [width, rank]
    up = state["network.of_tokens"] @ state["network.up"]  # [width, rank]
    width, rank = down.shape
    if settings["recipe"] == "value":
        kl = settings["model.kl"]
        if kl:
            kl = most_kl(kl, is_chat)
        rewards = (settings["model.reward"], settings["model.against"])
        return Value(LowRank(down, gain * up), ValueSpec(lm.name, lm.fingerprint, width, rank, *rewards, kl, is_chat))
    scale = gain / lm.output_layer.scale
    bias = state["bias"]  # [vocabulary]
    spec = OutputVoiceSpec(lm.name, lm.fingerprint, width, len(bias), rank, is_chat, gain, state["poles"].tolist())
    return OutputVoice(LowRank(down, scale * up, scale * bias), spec)


def _strongest_gain(checkpoint: dict[str, Any], lm: FrozenLM) -> float:
    """The gain that the budget allows, for a run that stopped before a validation had chosen one."""
    settings = checkpoint[HEADER]["settings"]
    guide_at = partial(_guide_at, checkpoint, lm)
    prompts = TrialPrompts(None, guide_at(1.0).spec.chat, None).of("validation", lm)
    budget = StrengthBudget(lm, prompts, _TRIAL_TOKENS, settings["model.kl"] or "auto", TRIAL_PROMPTS)
    if settings["recipe"] == "voice":
        return budget.strongest(guide_at, [1], most=1.0)
    return budget.strongest(guide_at)


def _export(saved: Saved, settings: Settings, folder: RunFolder) -> None:
    commits = saved.header.get("commits", {})
    name = pinned(settings.values["model.lm"], commits)
    lm = load_lm(name, device="cpu", trust_remote_code=settings.values["model.trust_remote_code"])
    changes.check_fingerprints(saved.header["fingerprints"], parts_of_lm(lm.fingerprint), {}, str(folder.path))
    checkpoint = load_checkpoint(saved.path)
    gain = float(checkpoint["state_dict"]["network.gain"])
    if gain == 0:
        gain = _strongest_gain(checkpoint, lm)
    training = {"data": saved.header["settings"]["data.source"], "best_step": saved.step, "commits": commits}
    _guide_at(checkpoint, lm, gain).save(folder.export, training)


def open_retired(saved: Saved, settings: Settings, folder: RunFolder) -> None:
    """Write a retired run's export if that is missing, and say what the run is."""
    if not folder.has_export():
        _export(folder.best_saved() or saved, settings, folder)
    notice(
        f"The run in {folder.path} is finished, at step {saved.step}, and cannot go on: an earlier release began it, "
        f"whose guide changes the output layer. That guide is in {folder.export}. "
        "To train an adapter, give another --run_dir."
    )
