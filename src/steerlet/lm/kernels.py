"""What torch's attention kernels need on a CUDA GPU."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

_ALIGNMENT = 16  # Elements


@contextmanager
def without_cudnn_attention() -> Iterator[None]:
    """A context in which SDPA takes any kernel but cuDNN's.

    On an H100 it prefers cuDNN's, which builds a plan for each new shape. Decoding meets a new one at every token, and
    training at most batches. The switch is the whole process's, so it is put back for the caller's own models.
    """
    was_enabled = torch.backends.cuda.cudnn_sdp_enabled()
    torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        if was_enabled:  # Otherwise it is the caller's, or another thread's, to turn on.
            torch.backends.cuda.enable_cudnn_sdp(True)


def aligned(mask: Tensor) -> Tensor:
    """A copy of a mask [..., slots] in which every row starts at an aligned address, as the efficient kernel demands.

    SDPA would pad a mask whose strides are not aligned, but it does not look at the address of one that was sliced
    from the left. `contiguous()` does not copy a single row.
    """
    slots = mask.shape[-1]
    padding = -slots % _ALIGNMENT
    padded = mask.new_zeros(*mask.shape[:-1], slots + padding)
    return padded[..., :slots].copy_(mask)
