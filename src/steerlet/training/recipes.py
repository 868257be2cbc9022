"""What each recipe is made of. Its classes' constructors are its settings."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from lightning.pytorch import Callback

from steerlet.callbacks.negatives import Negatives
from steerlet.callbacks.samples import SampleTable
from steerlet.callbacks.trajectories import Trajectories
from steerlet.datamodules.base import CorpusDataModule
from steerlet.datamodules.labelled import LabelledDataModule
from steerlet.datamodules.outlines import OutlineDataModule
from steerlet.datamodules.texts import TextDataModule
from steerlet.datamodules.triplets import TripletDataModule
from steerlet.datamodules.windows import WindowDataModule
from steerlet.guides.time_control.sentence_features import SentenceReader
from steerlet.keys import integer
from steerlet.lightning_modules.attribute import AttributeHead
from steerlet.lightning_modules.base import GuideModule
from steerlet.lightning_modules.bridge_decoder import BridgeDecoder
from steerlet.lightning_modules.bridge_encoder import BridgeEncoder
from steerlet.lightning_modules.causal import CausalModule
from steerlet.lightning_modules.energy import ResidualEnergy
from steerlet.lightning_modules.language_model import LanguageModel
from steerlet.lightning_modules.residual_lm import ResidualLanguageModel
from steerlet.lm.names import pinned

if TYPE_CHECKING:
    from steerlet.training.settings import Settings

_PROMPT = '--prompt "Some text"'


@dataclass(frozen=True)
class Recipe:
    """`callbacks` are by the name of their group of flags. `connect` introduces the parts to each other."""

    module: type[GuideModule]
    data: type[CorpusDataModule]
    callbacks: dict[str, Callable[..., Callback]]
    connect: Callable[[Any, Any, dict[str, Any]], None]
    usage: str  # A command that uses a run's guide


def _connect_energy(module: ResidualEnergy, data: WindowDataModule, callbacks: dict[str, Any]) -> None:
    module.set_task(data.prefix_tokens, data.continuation_tokens, callbacks["negatives"].sampling, data.is_conditional)


def _connect_attribute(module: AttributeHead, data: LabelledDataModule, callbacks: dict[str, Any]) -> None:
    module.set_task(data.label_counts, data.max_tokens)
    data.lm = module.lm


def _connect_causal(module: CausalModule, data: TextDataModule, callbacks: dict[str, Any]) -> None:
    module.check_room(data.max_tokens)


def _connect_encoder(module: BridgeEncoder, data: TripletDataModule, callbacks: dict[str, Any]) -> None:
    module.set_task(data.splitter, data.max_tokens)
    data.reader, data.history = SentenceReader(module.lm, data.splitter, data.max_tokens), module.history


def _connect_decoder(module: BridgeDecoder, data: OutlineDataModule, callbacks: dict[str, Any]) -> None:
    data.serve(module.kind, module.encoder)
    module.set_task(data.section_names(), data.max_tokens)
    data.marks = module.marks


RECIPES = {
    "energy": Recipe(
        ResidualEnergy,
        WindowDataModule,
        {"negatives": Negatives, "samples": SampleTable},
        _connect_energy,
        f"generate --energy {{}} {_PROMPT}",
    ),
    "attribute": Recipe(
        AttributeHead, LabelledDataModule, {}, _connect_attribute, f"generate --attribute {{}} {_PROMPT}"
    ),
    "language_model": Recipe(LanguageModel, TextDataModule, {}, _connect_causal, f"generate --lm {{}} {_PROMPT}"),
    "residual_lm": Recipe(
        ResidualLanguageModel, TextDataModule, {}, _connect_causal, f"generate --residual {{}} {_PROMPT}"
    ),
    "bridge_encoder": Recipe(BridgeEncoder, TripletDataModule, {"plot": Trajectories}, _connect_encoder, "evaluate {}"),
    "bridge_decoder": Recipe(BridgeDecoder, OutlineDataModule, {}, _connect_decoder, "generate --plan {}"),
}


def build_data(settings: "Settings") -> CorpusDataModule:
    return RECIPES[settings.recipe].data(**settings.group("data"), seed=settings.seed)


def build_module(
    settings: "Settings", data: CorpusDataModule, device: torch.device, commits: dict[str, str] | None = None
) -> tuple[GuideModule, dict[str, Callback]]:
    """`commits` are the Hub commits to load, by repository."""
    recipe, arguments = RECIPES[settings.recipe], settings.group("model")
    names = {key: pinned(arguments[key], commits or {}) for key in ("lm", "encoder") if arguments.get(key)}
    callbacks = {name: kind(**settings.group(name), seed=settings.seed) for name, kind in recipe.callbacks.items()}
    torch.manual_seed(integer(settings.seed, "weights"))
    module = recipe.module(**{**arguments, **names}, load_on=str(device))
    recipe.connect(module, data, callbacks)
    return module, callbacks
