"""A frozen LM at another precision, or with its steps compiled."""

import copy
import statistics
from contextlib import nullcontext
from typing import Any

import torch

from steerlet.console import notice
from steerlet.errors import UserError
from steerlet.lm.devices import dtype_of
from steerlet.lm.families import is_spread
from steerlet.lm.frozen import FrozenLM, around_weights
from steerlet.lm.int8 import has_int8
from steerlet.lm.probe_texts import JUDGING_TEXT, probe
from steerlet.lm.settings import Precision
from steerlet.lm.stock import StockPrefill
from steerlet.lm.widening import Widening

_STEPS_OF_A_LONG_JOB, _MOST_LAUNCH_BOUND_PARAMETERS = 20_000, 2 * 10**9


def _model_in(lm: FrozenLM, dtype: torch.dtype) -> Any:
    if dtype == lm.model.dtype:
        return lm.model
    if dtype == torch.float32 and lm.reload:  # Widening would not bring back what rounding took.
        return lm.reload().eval().requires_grad_(False)
    if is_spread(lm.model):
        raise UserError(f"{lm.name} is spread over devices in {lm.precision}. Load it in the precision that you want.")
    return around_weights(lm.model, dtype)


def kl_between(exact: FrozenLM | None, other: FrozenLM) -> float:
    """KL(exact ‖ other), in nats a token, over a short English text. None means the other's own weights in fp32."""
    first, *rest = probe(JUDGING_TEXT, other.tokens, other.limit)
    with other.running():
        given = torch.tensor([[rest]], device=other.device)
        with nullcontext() if exact else Widening():
            prefill = exact.prefill([[first]]) if exact else StockPrefill(other.model, [[first]], other.device, None)
            wanted = prefill.follow(given).row(0)[1]
        pairs = zip(wanted, other.prefill([[first]]).follow(given).row(0)[1], strict=True)
    laws = ([row.double().log_softmax(-1) for row in pair] for pair in pairs)  # A row at a time, as each is large.
    return statistics.fmean(float((p.exp() * (p - q)).nansum()) for p, q in laws)


def tell_kl(lm: FrozenLM, exact: FrozenLM | None) -> None:
    notice(f"In {lm.precision}, the KL of {lm.name} from fp32 is {kl_between(exact, lm):.2g} nats a token.")


def _twin(lm: FrozenLM) -> FrozenLM:
    twin = copy.copy(lm)
    twin.forget()
    twin.origin = lm
    return twin


def running_as(lm: FrozenLM, precision: Precision | None, compile: bool = False) -> FrozenLM:
    """Each variant is built once for an LM. A lower precision then tells its KL from fp32."""
    wanted = precision or lm.precision
    if wanted == lm.precision and (lm.is_compiled or not compile):
        return lm
    if lm.origin:
        return running_as(lm.origin, wanted, compile)
    if (wanted, compile) not in lm.variants:
        if (compile or wanted == "int8") and not lm.is_fused:
            raise UserError(f"int8 and compiling need the fused back end, which does not serve {lm.name}.")
        if wanted == "int8" and (compile or lm.device.type != "cpu"):
            raise UserError("int8 runs only on a CPU, and is not compiled. On a GPU, use bf16.")
        if wanted == "int8" and not has_int8():
            raise UserError("this build of torch has no 8-bit products that work on this CPU. Use fp32.")
        twin = _twin(lm)
        twin.is_int8, twin.is_compiled = wanted == "int8", compile
        if wanted != lm.precision:
            twin.model = _model_in(lm, dtype_of(wanted))
            if wanted != "fp32":
                tell_kl(twin, running_as(lm, "fp32"))
        lm.variants[wanted, compile] = twin
    return lm.variants[wanted, compile]


def repays_compiling(lm: FrozenLM, steps: float) -> bool:
    """Whether so many decoding steps would wait longer on kernel launches than on the compiler."""
    is_launch_bound = lm.device.type == "cuda" and lm.model.num_parameters() <= _MOST_LAUNCH_BOUND_PARAMETERS
    return is_launch_bound and lm.is_fused and steps >= _STEPS_OF_A_LONG_JOB
