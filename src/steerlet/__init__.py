"""Train a small guide on your own text and steer a language model with it.

The names in `__all__` are the public library. They load on first use, so that `import steerlet` needs no torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from steerlet.errors import UserError

if TYPE_CHECKING:
    from steerlet.evaluation.comparison import compare
    from steerlet.evaluation.evaluate import evaluate
    from steerlet.generation.generate import PlannedSample, Sample, generate, infill, stream
    from steerlet.generation.score import Score, score
    from steerlet.generation.scorers import check_scorer
    from steerlet.generation.skeleton import Story, fill
    from steerlet.generation.steering.settings import Pplm
    from steerlet.lm.loading import load_lm
    from steerlet.models.guides import load
    from steerlet.models.pplm_import import import_pplm

__version__ = "0.1.0"
__all__ = [
    "PlannedSample",
    "Pplm",
    "Sample",
    "Score",
    "Story",
    "UserError",
    "check_scorer",
    "compare",
    "evaluate",
    "fill",
    "generate",
    "import_pplm",
    "infill",
    "load",
    "load_lm",
    "score",
    "stream",
]

_HOMES = {
    "Pplm": "generation.steering.settings",
    "Sample": "generation.generate",
    "Score": "generation.score",
    "Story": "generation.skeleton",
    "evaluate": "evaluation.evaluate",
    "PlannedSample": "generation.generate",
    "check_scorer": "generation.scorers",
    "compare": "evaluation.comparison",
    "infill": "generation.generate",
    "fill": "generation.skeleton",
    "generate": "generation.generate",
    "import_pplm": "models.pplm_import",
    "load": "models.guides",
    "load_lm": "lm.loading",
    "score": "generation.score",
    "stream": "generation.generate",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'steerlet' has no attribute {name!r}")
    return getattr(import_module(f"steerlet.{_HOMES[name]}"), name)
