"""Fetch a run's models and data, and build its caches, for nodes with no network. It takes the flags of `train`."""

from steerlet.console import notice
from steerlet.data.hub import copy_from_hub
from steerlet.storage import cache_root
from steerlet.training.layers import read_layers


def command(args: list[str]) -> None:
    read_layers(args)  # A wrong --config is refused before the slow imports.

    from steerlet.datamodules.base import CorpusDataModule
    from steerlet.datamodules.featured import FeaturedDataModule
    from steerlet.models.devices import pick_device
    from steerlet.training.building import build_data, build_module
    from steerlet.training.settings import parse_settings

    settings = parse_settings(args, "prepare", __doc__)
    data = build_data(settings)
    if isinstance(data, CorpusDataModule) and data.is_remote:
        copy_from_hub(data.corpus.name, data.corpus.settings)
        data = build_data(settings)  # Again, so that it reads the copy
    data.check()
    module, *_ = build_module(settings, data, pick_device(None))
    data.prepare(module.tokens)
    if isinstance(data, FeaturedDataModule):
        data.build_features()
    notice(f"Ready. Nodes that share {cache_root()} and the Hugging Face cache can train with HF_HUB_OFFLINE=1.")
