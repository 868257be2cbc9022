"""What may change when a run goes on. Every change is named, and then applied or refused."""

from fnmatch import fnmatchcase
from typing import Any

from steerlet.console import notice
from steerlet.errors import UserError

# How long, where and how visibly a run trains. These leave the default folder's name alone, so that the same run can
# be extended or moved to other hardware.
_CIRCUMSTANCES = (
    "wandb.*",
    "checkpoint.*",
    "samples.*",
    "plot.*",
    "trainer.*",
    "data.num_workers",
    "data.on_bad_row",
    "model.gradient_checkpointing",
    "model.trust_remote_code",
    "negatives.compile",
    "negatives.overlap",
    "negatives.server",
    "negatives.patience",
    "rollouts.server",
    "rollouts.patience",
)
# These name a new default folder, as a sweep needs. Within one --run_dir they are applied from the next step on.
_TUNING = (
    "model.lr",
    "model.schedule",
    "model.warmup_steps",
    "model.weight_decay",
    "model.kl",
    "model.keep_kl",
    "data.batch_size",
    "data.test_examples",
    "trainer.accumulate_grad_batches",
    "trainer.gradient_clip_val",
    "trainer.precision",
    "trainer.limit_train_batches",
)
# These may move. Fingerprints tell whether they still hold the same thing.
_LOCATIONS = (
    "data.source",
    "model.lm",
    "model.encoder",
    "model.prompts",
    "model.ban",
    "model.keep",
    "model.writer",
    "model.policy",
    "negatives.prompts",
)


def _is_among(name: str, patterns: tuple[str, ...]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)


def defines_run(name: str) -> bool:
    """Whether a setting is part of the name of a run's default folder."""
    return _is_among(name, _TUNING) or not _is_among(name, _CIRCUMSTANCES)


def changed_settings(before: dict[str, Any], now: dict[str, Any], run: str) -> list[str]:
    """Describe each change, or refuse those that would make it another run. A setting newer than the run is none."""
    allowed = []
    refused = []
    for name, value in now.items():
        if name not in before or before[name] == value:
            continue
        change = f"{name} from {before[name]} to {value}"
        if _is_among(name, _CIRCUMSTANCES + _TUNING + _LOCATIONS):
            allowed.append(change)
        else:
            refused.append(change)
    if refused:
        raise UserError(
            f"the run in {run} cannot go on with a change of {', '.join(refused)}. Undo it, or give another --run_dir."
        )
    return allowed


def check_fingerprints(
    before: dict[str, str], now: dict[str, str], names: dict[str, tuple[Any, Any]], run: str
) -> None:
    """Refuse to go on if any fingerprint has changed.

    `names` says, for some of the fingerprints, what the thing was called then and what it is called now.
    """
    for subject, fingerprint in now.items():
        if subject not in before or before[subject] == fingerprint:
            continue
        old_name, new_name = names.get(subject, (None, None))
        which = ""
        if old_name != new_name:
            which = f" (it was {old_name}, and is {new_name})"
        elif new_name:
            which = f" ({new_name})"
        raise UserError(
            f"the {subject} changed since the run in {run} was saved{which}. "
            "Put back what it trained with, or give another --run_dir."
        )


def tell_resume(step: int, changes: list[str], ranks_before: int, ranks: int) -> None:
    notice(f"Resuming from step {step}.")
    for change in changes:
        notice(f"Changed, and applied: {change}.")
    if ranks != ranks_before:
        notice(
            f"The number of ranks changed from {ranks_before} to {ranks}. No document is lost or repeated, "
            "but the run is no longer bit-identical to an unbroken one."
        )
