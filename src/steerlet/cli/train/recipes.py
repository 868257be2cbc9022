"""What each recipe is made of. Its classes' constructors are its settings."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from lightning.pytorch import Callback

from steerlet.callbacks.negatives import Negatives
from steerlet.callbacks.samples import SampleTable
from steerlet.datamodules.base import CorpusDataModule
from steerlet.datamodules.labelled import LabelledDataModule
from steerlet.datamodules.texts import TextDataModule
from steerlet.datamodules.windows import WindowDataModule
from steerlet.keys import integer
from steerlet.lightning_modules.attribute import AttributeHead
from steerlet.lightning_modules.base import GuideModule
from steerlet.lightning_modules.energy import ResidualEnergy
from steerlet.lightning_modules.language_model import LanguageModel

if TYPE_CHECKING:
    from steerlet.cli.train.settings import Settings

DEFAULT_RECIPE = "energy"


@dataclass(frozen=True)
class Recipe:
    """`callbacks` are by the name of their group of flags. `connect` introduces the parts to each other."""

    module: type[GuideModule]
    data: type[CorpusDataModule]
    callbacks: dict[str, Callable[..., Callback]]
    connect: Callable[[Any, Any, dict[str, Any]], None]
    usage: str  # The flags of `generate` that use a run's folder


def _connect_energy(module: ResidualEnergy, data: WindowDataModule, callbacks: dict[str, Any]) -> None:
    module.set_task(data.prefix_tokens, data.continuation_tokens, callbacks["negatives"].sampling)


def _connect_attribute(module: AttributeHead, data: LabelledDataModule, callbacks: dict[str, Any]) -> None:
    module.set_task(data.label_counts, data.max_tokens)
    data.lm = module.lm


def _connect_language_model(module: LanguageModel, data: TextDataModule, callbacks: dict[str, Any]) -> None:
    module.set_task(data.max_tokens)


RECIPES = {
    "energy": Recipe(
        ResidualEnergy,
        WindowDataModule,
        {"negatives": Negatives, "samples": SampleTable},
        _connect_energy,
        "--energy {}",
    ),
    "attribute": Recipe(AttributeHead, LabelledDataModule, {}, _connect_attribute, "--attribute {}:LABEL"),
    "language_model": Recipe(LanguageModel, TextDataModule, {}, _connect_language_model, "--lm {}"),
}


def build_data(settings: "Settings") -> CorpusDataModule:
    return RECIPES[settings.recipe].data(**settings.group("data"), seed=settings.seed)


def build_module(settings: "Settings", data: CorpusDataModule) -> tuple[GuideModule, dict[str, Callback]]:
    recipe = RECIPES[settings.recipe]
    callbacks = {name: kind(**settings.group(name), seed=settings.seed) for name, kind in recipe.callbacks.items()}
    torch.manual_seed(integer(settings.seed, "weights"))
    module = recipe.module(**settings.group("model"))
    recipe.connect(module, data, callbacks)
    return module, callbacks
