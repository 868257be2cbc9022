"""Whether an LM's activations fit float16. Those of Gemma 3, among others, pass its largest value of 65,504."""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from steerlet.errors import UserError
from steerlet.lm.frozen import FrozenLM
from steerlet.shipping.fidelity import HeldOutReplies, SteersAModel

#: The largest activation that passes. It leaves room, since other prompts than the check's may go higher.
_LARGEST = torch.finfo(torch.float16).max / 2


def check_fits_float16(lm: FrozenLM, held_out: HeldOutReplies, guides: Sequence[SteersAModel]) -> None:
    """Refuse float16 if the guided LM's activations come near its largest value, along the held-out replies."""
    peaks = []

    def note_peak(module: Any, inputs: tuple[Any, ...], output: Any) -> None:
        for values in (*inputs[:1], output):
            if isinstance(values, Tensor) and values.is_floating_point() and values.numel():
                peaks.append(float(values.abs().max()))

    with ExitStack() as hooks:
        for module in lm.model.modules():
            if hasattr(module, "weight"):  # Norms read the residual stream, and linear maps all else that is large.
                hooks.enter_context(module.register_forward_hook(note_peak))
        held_out.log_probs(lm, guides)
    if max(peaks) > _LARGEST:
        raise UserError(
            f"the activations of {lm.name} reach {max(peaks):,.0f}, and float16 overflows at 65,504, so its logits "
            "may not be finite. Use --dtype bfloat16."
        )
