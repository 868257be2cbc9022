"""Hooks that users and guides put on an LM's modules."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from torch.utils.hooks import RemovableHandle

from steerlet.lm.adapting import AdapterHook
from steerlet.lm.forward import note_states
from steerlet.lm.low_rank import LoraHook
from steerlet.lm.residual import VectorHook


class HookEntry(NamedTuple):
    """Where a module keeps a hook: one of its tables of hooks, and the hook's id. Ids rise as hooks are made."""

    table: dict[int, Any]
    id: int


def _is_foreign(hook: Any) -> bool:
    """Whether a hook is a user's or a guide's, and was not put there by `transformers` or by our forward pass."""
    if hook is note_states or isinstance(hook, VectorHook | AdapterHook | LoraHook):
        return False
    return not str(getattr(hook, "__module__", "")).startswith("transformers.")


def _foreign_hooks(model: Any) -> Iterator[HookEntry]:
    for module in model.modules():
        for table in (module._forward_pre_hooks, module._forward_hooks):
            for hook_id, hook in list(table.items()):
                if _is_foreign(hook):
                    yield HookEntry(table, hook_id)


def has_hooks(model: Any) -> bool:
    """Whether a user or a guide has put a hook on the model."""
    return any(_foreign_hooks(model))


def hooks_since(model: Any, first: int) -> list[tuple[dict[int, Any], int]]:
    """The table and the id of each hook of a user or a guide whose id is `first` or later."""
    if RemovableHandle.next_id <= first:  # None has been made, so the modules need not be walked.
        return []
    return [entry for entry in _foreign_hooks(model) if entry.id >= first]


@contextmanager
def removing_new_hooks(model: Any) -> Iterator[list[int]]:
    """At its end, remove the hooks that were put on meanwhile, so that none of one batch reaches the next.

    It yields a list, which then holds the ids of those removed.
    """
    first = RemovableHandle.next_id
    removed: list[int] = []
    try:
        yield removed
    finally:
        for table, hook_id in hooks_since(model, first):
            removed.append(hook_id)
            del table[hook_id]
