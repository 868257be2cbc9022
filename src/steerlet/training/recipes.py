"""What each recipe is made of. Its classes' constructors are its settings."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from lightning.pytorch import Callback, LightningDataModule

from steerlet.callbacks.habits import Habits
from steerlet.callbacks.negatives import Negatives
from steerlet.callbacks.sampler import Sampler
from steerlet.callbacks.samples import SampleTable, SteeredSamples
from steerlet.callbacks.trajectories import Trajectories
from steerlet.datamodules.contrasts import ContrastDataModule
from steerlet.datamodules.labelled import LabelledDataModule
from steerlet.datamodules.outlines import OutlineDataModule
from steerlet.datamodules.prompts import PromptDataModule, RequestDataModule
from steerlet.datamodules.prose import ProseDataModule
from steerlet.datamodules.texts import TextDataModule
from steerlet.datamodules.triplets import TripletDataModule
from steerlet.datamodules.windows import WindowDataModule
from steerlet.datamodules.written import WrittenDataModule
from steerlet.errors import UserError
from steerlet.lightning_modules.attribute import AttributeHead
from steerlet.lightning_modules.base import GuideModule
from steerlet.lightning_modules.bridge_decoder import BridgeDecoder
from steerlet.lightning_modules.bridge_encoder import BridgeEncoder
from steerlet.lightning_modules.distil import DistilModule
from steerlet.lightning_modules.energy import ResidualEnergy
from steerlet.lightning_modules.language_model import LanguageModel
from steerlet.lightning_modules.policy import PolicyModule
from steerlet.lightning_modules.residual_lm import ResidualLanguageModel
from steerlet.lightning_modules.value import ValueModule
from steerlet.lightning_modules.vector import VectorModule
from steerlet.lightning_modules.voice import VoiceModule

_DEFAULT, _OF_NEW_GUIDES = "energy", "language_model"


@dataclass(frozen=True)
class Recipe:
    """`callbacks` are by the name of their group of flags. `unused` are flags of theirs that it does not offer."""

    model: type[GuideModule]
    data: type[LightningDataModule]
    callbacks: dict[str, Callable[..., Callback]] = field(default_factory=dict)
    unused: frozenset[str] = frozenset()


def _without(group: str, *names: str) -> frozenset[str]:
    return frozenset(f"{group}.{name}" for name in names)


# The settings of the Sampler that one recipe alone has a use for
_OF_A_VOICE = ("prompts", "plain_steps")
_OF_A_VALUE = ("precision", "server", "patience")


RECIPES = {
    "energy": Recipe(ResidualEnergy, WindowDataModule, {"negatives": Negatives, "samples": SampleTable}),
    "attribute": Recipe(AttributeHead, LabelledDataModule),
    "language_model": Recipe(LanguageModel, TextDataModule),
    "residual_lm": Recipe(ResidualLanguageModel, TextDataModule),
    "bridge_encoder": Recipe(BridgeEncoder, TripletDataModule, {"plot": Trajectories}),
    "bridge_decoder": Recipe(BridgeDecoder, OutlineDataModule),
    "value": Recipe(
        ValueModule,
        PromptDataModule,
        {"rollouts": Sampler, "samples": SteeredSamples},
        _without("rollouts", *_OF_A_VOICE),
    ),
    "vector": Recipe(
        VectorModule,
        ContrastDataModule,
        {"pairs": Sampler, "samples": SteeredSamples},
        _without("pairs", "tokens", "count", *_OF_A_VOICE, *_OF_A_VALUE),
    ),
    "voice": Recipe(
        VoiceModule,
        ProseDataModule,
        {"negatives": Sampler, "samples": Habits},
        _without("negatives", "count", *_OF_A_VALUE),
    ),
    "policy": Recipe(PolicyModule, WrittenDataModule),
    "distil": Recipe(
        DistilModule,
        RequestDataModule,
        {"rollouts": Sampler, "samples": SteeredSamples},
        _without("rollouts", *_OF_A_VOICE, *_OF_A_VALUE),
    ),
}


def recipe_for(name: str | None, classes: dict[str, Any]) -> tuple[str, Recipe]:
    """With a user's `model` or `data` class in the place of its own. With no name, it is the one that they extend."""
    for part, base in {"model": GuideModule, "data": LightningDataModule}.items():
        if part in classes and not (isinstance(classes[part], type) and issubclass(classes[part], base)):
            raise UserError(f"--{part} must name a subclass of {base.__module__}.{base.__name__}, not {classes[part]}.")
    extended = (
        known
        for part in ("model", "data")
        for known, recipe in RECIPES.items()
        if issubclass(classes.get(part, object), getattr(recipe, part))
    )
    name = name or next(extended, _OF_NEW_GUIDES if "model" in classes else _DEFAULT)
    return name, replace(RECIPES[name], **classes)
