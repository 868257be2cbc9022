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

_DEFAULT_RECIPE = "energy"
# A user's module that extends none of ours gets this recipe's DataModule and settings.
_RECIPE_OF_NEW_GUIDES = "language_model"


@dataclass(frozen=True)
class Recipe:
    """The classes of one kind of training. Its default settings are in the YAML file of its name, in configs/.

    Attributes:
        model: Its LightningModule, whose constructor gives the `--model.` flags.
        data: Its DataModule, whose constructor gives the `--data.` flags.
        callbacks: Its own callbacks, each by the name of its group of flags.
        unused: The flags of those classes that the recipe has no use for, and does not offer.
    """

    model: type[GuideModule]
    data: type[LightningDataModule]
    callbacks: dict[str, Callable[..., Callback]] = field(default_factory=dict)
    unused: tuple[str, ...] = ()


RECIPES = {
    "energy": Recipe(
        model=ResidualEnergy,
        data=WindowDataModule,
        callbacks={"negatives": Negatives, "samples": SampleTable},
    ),
    "attribute": Recipe(model=AttributeHead, data=LabelledDataModule),
    "language_model": Recipe(model=LanguageModel, data=TextDataModule),
    "residual_lm": Recipe(model=ResidualLanguageModel, data=TextDataModule),
    "bridge_encoder": Recipe(model=BridgeEncoder, data=TripletDataModule, callbacks={"plot": Trajectories}),
    "bridge_decoder": Recipe(model=BridgeDecoder, data=OutlineDataModule),
    "value": Recipe(
        model=ValueModule,
        data=PromptDataModule,
        callbacks={"rollouts": Sampler, "samples": SteeredSamples},
        unused=("rollouts.prompts", "rollouts.plain_steps"),
    ),
    "vector": Recipe(
        model=VectorModule,
        data=ContrastDataModule,
        callbacks={"pairs": Sampler, "samples": SteeredSamples},
        unused=(
            "pairs.tokens",
            "pairs.count",
            "pairs.prompts",
            "pairs.plain_steps",
            "pairs.precision",
            "pairs.server",
            "pairs.patience",
        ),
    ),
    "voice": Recipe(
        model=VoiceModule,
        data=ProseDataModule,
        callbacks={"negatives": Sampler, "samples": Habits},
        unused=("negatives.count", "negatives.precision", "negatives.server", "negatives.patience"),
    ),
    "policy": Recipe(model=PolicyModule, data=WrittenDataModule),
    "distil": Recipe(
        model=DistilModule,
        data=RequestDataModule,
        callbacks={"rollouts": Sampler, "samples": SteeredSamples},
        unused=(
            "rollouts.prompts",
            "rollouts.plain_steps",
            "rollouts.precision",
            "rollouts.server",
            "rollouts.patience",
        ),
    ),
}


def _recipe_of_classes(classes: dict[str, Any]) -> str:
    """The first recipe whose module the user's extends, or else whose DataModule the user's extends."""
    for group in ("model", "data"):
        for name, recipe in RECIPES.items():
            if group in classes and issubclass(classes[group], getattr(recipe, group)):
                return name
    return _RECIPE_OF_NEW_GUIDES if "model" in classes else _DEFAULT_RECIPE


def recipe_for(name: str | None, classes: dict[str, Any]) -> tuple[str, Recipe]:
    """A recipe's name, and the recipe with the user's `model` or `data` class in the place of its own.

    With no name, it is the recipe that those classes extend.
    """
    for group, base in {"model": GuideModule, "data": LightningDataModule}.items():
        if group not in classes:
            continue
        users_class = classes[group]
        if not (isinstance(users_class, type) and issubclass(users_class, base)):
            raise UserError(f"--{group} must name a subclass of {base.__module__}.{base.__name__}, not {users_class}.")
    if name is None:
        name = _recipe_of_classes(classes)
    return name, replace(RECIPES[name], **classes)
