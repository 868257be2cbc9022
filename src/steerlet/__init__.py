"""Train a small guide on your own text and steer a language model with it.

The names in `__all__` are the public library. They load on first use, so that `import steerlet` needs no torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from steerlet.errors import UserError

if TYPE_CHECKING:
    from steerlet.api import (
        ban_processor,
        check_guide,
        check_scorer,
        compare,
        evaluate,
        fill,
        generate,
        infill,
        load,
        merge,
        score,
        steering,
        stream,
        stream_text,
    )
    from steerlet.generation.contract import Batch, Preferences, Wrapper
    from steerlet.generation.sample import Sample
    from steerlet.generation.skeleton import Story
    from steerlet.generation.streaming import Piece
    from steerlet.guide_base.saved import Guide, Spec
    from steerlet.guide_base.score import Score
    from steerlet.guides.pplm.imported import import_pplm
    from steerlet.guides.pplm.settings import Pplm
    from steerlet.guides.time_control.documents import PlannedSample
    from steerlet.lm.loading import load_lm
    from steerlet.training.entry import Run, train

__version__ = "0.1.0"
__all__ = [
    "Batch",
    "Guide",
    "Piece",
    "PlannedSample",
    "Pplm",
    "Preferences",
    "Run",
    "Sample",
    "Score",
    "Spec",
    "Story",
    "UserError",
    "Wrapper",
    "ban_processor",
    "check_guide",
    "check_scorer",
    "compare",
    "evaluate",
    "fill",
    "generate",
    "import_pplm",
    "infill",
    "load",
    "load_lm",
    "merge",
    "score",
    "steering",
    "stream",
    "stream_text",
    "train",
]

# The rest are in `api`.
_HOMES = {
    **dict.fromkeys(("Batch", "Preferences", "Wrapper"), "generation.contract"),
    **dict.fromkeys(("Guide", "Spec"), "guide_base.saved"),
    **dict.fromkeys(("Run", "train"), "training.entry"),
    "Piece": "generation.streaming",
    "PlannedSample": "guides.time_control.documents",
    "Pplm": "guides.pplm.settings",
    "Sample": "generation.sample",
    "Score": "guide_base.score",
    "Story": "generation.skeleton",
    "import_pplm": "guides.pplm.imported",
    "load_lm": "lm.loading",
}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'steerlet' has no attribute {name!r}")
    return getattr(import_module(f"steerlet.{_HOMES.get(name, 'api')}"), name)
