"""Hooks that users and guides put on an LM's modules."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch.utils.hooks import RemovableHandle

from steerlet.lm.adapting import AdapterHook
from steerlet.lm.forward import note_states
from steerlet.lm.low_rank import LoraHook
from steerlet.lm.residual import VectorHook


def _hooks(model: Any) -> Iterator[tuple[dict[int, Any], int]]:
    """Each one's table and id. Those that `transformers` and `Forward` put there do not count."""
    for table in (x for module in model.modules() for x in (module._forward_pre_hooks, module._forward_hooks)):
        for key, hook in list(table.items()):
            is_ours = hook is note_states or isinstance(hook, VectorHook | AdapterHook | LoraHook)
            if not is_ours and not str(getattr(hook, "__module__", "")).startswith("transformers."):
                yield table, key


def has_hooks(model: Any) -> bool:
    return any(_hooks(model))


def hooks_since(model: Any, first: int) -> list[tuple[dict[int, Any], int]]:
    return [(table, key) for table, key in _hooks(model) if key >= first] if RemovableHandle.next_id > first else []


@contextmanager
def removing_new_hooks(model: Any) -> Iterator[list[int]]:
    """What a guide puts on the LM for one batch must not reach the next. It yields a list, to hold the ids removed."""
    first, removed = RemovableHandle.next_id, list[int]()
    try:
        yield removed
    finally:
        for table, key in hooks_since(model, first):
            removed.append(key)
            del table[key]
