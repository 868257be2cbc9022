"""A frozen LM at another precision, or with its steps compiled."""

import copy
import statistics
from contextlib import nullcontext
from typing import Any

import torch

from steerlet.console import notice
from steerlet.errors import UserError
from steerlet.lm.frozen import FrozenLM, sharing_weights
from steerlet.lm.linear import quantise
from steerlet.lm.probe_texts import JUDGING_TEXT, probe
from steerlet.lm.upcast import Upcast
from steerlet.models.devices import dtype_of, is_spread
from steerlet.models.settings import Precision


def kl_from_fp32(exact: Any, lm: FrozenLM) -> float:
    """KL(exact ‖ lm), in nats a token, over a short English text. With no `exact`, its weights are upcast."""
    first, *rest = ids = probe(JUDGING_TEXT, lm.tokens, lm.limit)
    with lm.running(), Upcast() if exact is None else nullcontext():
        model = lm.model if exact is None else exact
        wanted = model(input_ids=torch.tensor([ids], device=lm.device), use_cache=False).logits[0, :-1]
    pairs = zip(wanted, lm.logits_before([first], rest), strict=True)
    laws = ([row.double().log_softmax(-1) for row in pair] for pair in pairs)  # A row at a time, as each is large.
    return statistics.fmean(float((p.exp() * (p - q)).nansum()) for p, q in laws)


def tell_kl(exact: Any, lm: FrozenLM) -> None:
    notice(f"In {lm.precision}, the KL of {lm.name} from fp32 is {kl_from_fp32(exact, lm):.2g} nats a token.")


def _in_fp32(lm: FrozenLM) -> Any:
    """Upcasting would not bring back what rounding took, so a model that has a name is loaded again."""
    if lm.precision == "fp32":
        return lm.model
    return lm.reload().eval().requires_grad_(False) if lm.reload else sharing_weights(lm.model, torch.float32)


@torch.inference_mode(False)
def in_precision(lm: FrozenLM, precision: Precision | None, compile: bool = False) -> FrozenLM:
    """Each variant is built once for an LM. A lower precision then tells its KL from fp32."""
    wanted = precision or lm.precision
    if wanted == lm.precision and (lm.is_compiled or not compile):
        return lm
    if lm.origin:
        return in_precision(lm.origin, wanted, compile)
    if (wanted, compile) not in lm.variants:
        if wanted == "int8" and (compile or lm.device.type != "cpu"):
            raise UserError("int8 runs only on a CPU, and is not compiled. On a GPU, use bf16.")
        if wanted != lm.precision and is_spread(lm.model) and not (wanted == "fp32" and lm.reload):
            raise UserError(f"{lm.name} is spread over devices in {lm.precision}. Load it in {wanted}.")
        twin = copy.copy(lm)
        twin.forget()
        twin.origin, twin.is_int8, twin.is_compiled = lm, wanted == "int8", compile
        if wanted != lm.precision:
            twin.model = exact = _in_fp32(lm)
            if wanted != "fp32":
                twin.model = (
                    quantise(sharing_weights(exact)) if twin.is_int8 else sharing_weights(exact, dtype_of(wanted))
                )
                tell_kl(exact, twin)
        lm.variants[wanted, compile] = twin
    return lm.variants[wanted, compile]
