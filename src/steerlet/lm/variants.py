"""A frozen LM at another precision, or with its steps compiled."""

import copy
from typing import Any

import torch

from steerlet.console import notice
from steerlet.errors import UserError
from steerlet.lm.frozen import FrozenLM, around_weights
from steerlet.lm.int8 import has_int8
from steerlet.lm.probe_texts import JUDGING_TEXT, probe
from steerlet.lm.settings import Precision


def _model_in(lm: FrozenLM, dtype: torch.dtype) -> Any:
    if dtype == lm.model.dtype:
        return lm.model
    if dtype == torch.float32 and lm.reload:  # Widening would not bring back what rounding took.
        return lm.reload().to(lm.device).eval().requires_grad_(False)
    return around_weights(lm.model, dtype)


def kl_between(exact: FrozenLM, other: FrozenLM) -> float:
    """KL(exact ‖ other), in nats a token, over a short English text."""
    first, *rest = probe(JUDGING_TEXT, exact.tokens, exact.limit)
    with exact.running():
        given = torch.tensor([[rest]], device=exact.device)
        p, q = (lm.prefill([[first]]).follow(given).row(0)[1].double().log_softmax(-1) for lm in (exact, other))
    return float((p.exp() * (p - q)).nansum(-1).mean())


def running_as(lm: FrozenLM, precision: Precision | None, compile: bool = False) -> FrozenLM:
    """Each variant is built once for an LM. A lower precision then tells its KL from fp32."""
    wanted = precision or lm.precision
    if wanted == lm.precision and (lm.is_compiled or not compile):
        return lm
    if lm.origin:
        return running_as(lm.origin, wanted, compile)
    if (wanted, compile) not in lm.variants:
        if (compile or wanted == "int8") and not lm.is_tuned:
            raise UserError(f"int8 and compiling need a GPT-2 or Llama-style LM, and {lm.name} is neither.")
        if wanted == "int8" and (compile or lm.device.type != "cpu"):
            raise UserError("int8 runs only on a CPU, and is not compiled. On a GPU, use bf16.")
        if wanted == "int8" and not has_int8():
            raise UserError("this build of torch has no 8-bit products that work on this CPU. Use fp32.")
        twin = copy.copy(lm)
        twin.forget()
        twin.origin, twin.is_int8, twin.is_compiled = lm, wanted == "int8", compile
        if wanted != lm.precision:
            twin.model = _model_in(lm, torch.bfloat16 if wanted == "bf16" else torch.float32)
            if wanted != "fp32":
                nats = kl_between(running_as(lm, "fp32"), twin)
                notice(f"In {wanted}, the KL of {lm.name} from fp32 is {nats:.2g} nats a token.")
        lm.variants[wanted, compile] = twin
    return lm.variants[wanted, compile]
