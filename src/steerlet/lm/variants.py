"""A frozen LM at another precision, or with its steps compiled."""

import copy
import statistics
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
    """KL(exact ‖ lm), in nats a token, over a short English text. With no `exact`, the LM's weights are upcast."""
    ids = probe(JUDGING_TEXT, lm.tokens, lm.limit)
    inputs = torch.tensor([ids], device=lm.device)
    with lm.running():
        if exact is None:
            with Upcast():
                output = lm.model(input_ids=inputs, use_cache=False)
        else:
            output = exact(input_ids=inputs, use_cache=False)
    exact_logits = output.logits[0, :-1]  # [tokens, vocabulary]
    logits = lm.logits_before(ids[:1], ids[1:])

    kls = []
    for exact_row, row in zip(exact_logits, logits, strict=True):  # A row at a time, as each is large.
        log_p = exact_row.double().log_softmax(-1)
        log_q = row.double().log_softmax(-1)
        kls.append(float((log_p.exp() * (log_p - log_q)).nansum()))
    return statistics.fmean(kls)


def tell_kl(exact: Any, lm: FrozenLM) -> None:
    """Print `kl_from_fp32` as a notice."""
    notice(f"In {lm.precision}, the KL of {lm.name} from fp32 is {kl_from_fp32(exact, lm):.2g} nats a token.")


def _model_in_fp32(lm: FrozenLM) -> Any:
    """The LM's model in fp32. Upcasting would not bring back what rounding took, so one with a name is loaded again."""
    if lm.precision == "fp32":
        return lm.model
    if lm.reload:
        return lm.reload().eval().requires_grad_(False)
    return sharing_weights(lm.model, torch.float32)


def _check_variant(lm: FrozenLM, precision: Precision, compile: bool) -> None:
    if precision == "int8" and (compile or lm.device.type != "cpu"):
        raise UserError("int8 runs only on a CPU, and is not compiled. On a GPU, use bf16.")
    is_loaded_again = precision == "fp32" and lm.reload is not None
    if precision != lm.precision and is_spread(lm.model) and not is_loaded_again:
        raise UserError(f"{lm.name} is spread over devices in {lm.precision}. Load it in {precision}.")


def _new_variant(lm: FrozenLM, precision: Precision, compile: bool) -> FrozenLM:
    variant = copy.copy(lm)
    variant.forget()
    variant.origin = lm
    variant.is_int8 = precision == "int8"
    variant.is_compiled = compile
    if precision == lm.precision:
        return variant

    exact = _model_in_fp32(lm)
    if precision == "fp32":
        variant.model = exact
        return variant
    if precision == "int8":
        variant.model = quantise(sharing_weights(exact))
    else:
        variant.model = sharing_weights(exact, dtype_of(precision))
    tell_kl(exact, variant)
    return variant


@torch.inference_mode(False)
def in_precision(lm: FrozenLM, precision: Precision | None, compile: bool = False) -> FrozenLM:
    """The LM in a precision, and perhaps compiled. Each variant is built once, and a lower one then tells its KL."""
    wanted = precision or lm.precision
    if wanted == lm.precision and (lm.is_compiled or not compile):
        return lm
    if lm.origin:
        return in_precision(lm.origin, wanted, compile)
    if (wanted, compile) not in lm.variants:
        _check_variant(lm, wanted, compile)
        lm.variants[wanted, compile] = _new_variant(lm, wanted, compile)
    return lm.variants[wanted, compile]
