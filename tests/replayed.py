"""CUDA graphs for the simulated device, and counts of what a GPU would be asked to do."""

from collections import Counter

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

_READ_BACKS = ("_local_scalar_dense", "nonzero", "equal", "masked_select", "_unique2", "unique_consecutive")
_NO_KERNEL = ("empty", "new_empty", "empty_like", "empty_strided", "_unsafe_view", "lift_fresh", "scalar_tensor")


def _tensors(value):
    return [one for one in tree_leaves(value) if isinstance(one, torch.Tensor)]


def _kind(operator, args, result):
    name = operator.overloadpacket.__name__
    given, made = ({one.device.type for one in _tensors(x) if one.ndim or not one.is_cpu} for x in (args, result))
    if not (given | made) - {"cpu"} or operator.is_view or name in _NO_KERNEL:
        return None
    is_masked = name.startswith("index") and any(x.dtype == torch.bool for x in _tensors(args[1]))
    if name in _READ_BACKS or is_masked or "cpu" in made:
        return "read-backs"
    return "uploads" if "cpu" in given else "launches"


class Counting(TorchDispatchMode):
    """An operator counts as one launch, and so does a graph's replay."""

    seen = Counter()  # noqa: RUF012  The latest one's

    def __enter__(self):
        Counting.seen = self.seen = Counter()
        return super().__enter__()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        self.seen[_kind(operator, args, result)] += 1
        return result


class Graph(TorchDispatchMode):
    """As on CUDA: capturing changes no memory, a replay runs no Python, and neither may involve the host."""

    def capture_begin(self, pool=None, capture_error_mode="global"):
        self.calls, self.overwritten = [], []
        self.__enter__()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator._schema.is_mutable:
            self.overwritten.append((args[0], args[0].clone()))
        result = operator(*args, **(kwargs or {}))
        if _kind(operator, args, result) in ("read-backs", "uploads"):
            raise RuntimeError(f"{operator} is not permitted while a stream is capturing")
        if not operator.is_view:
            self.calls.append((operator, args, kwargs or {}, result))
        return result

    def capture_end(self):
        self.__exit__(None, None, None)
        for tensor, before in reversed(self.overwritten):
            tensor.copy_(before)

    def replay(self):
        Counting.seen.update(["launches", "replays"])
        with _disable_current_modes():
            for operator, args, kwargs, result in self.calls:
                for place, again in zip(_tensors(result), _tensors(operator(*args, **kwargs)), strict=True):
                    place.copy_(again)

    def pool(self):
        return None


class Stream:
    """Work is done as it is given, so there is nothing to wait for. It also stands for an event."""

    def __init__(self, *_, **__):
        pass

    def record_event(self):
        return self

    def wait_stream(self, *_):
        pass

    wait_event = record = wait = synchronize = wait_stream
