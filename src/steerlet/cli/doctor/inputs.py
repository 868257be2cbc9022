"""What `train` would refuse of a run's own inputs, as far as that shows with no network and no weights loaded."""

from typing import Any

from transformers import AutoConfig

from steerlet.callbacks.run_folder import RunFolder
from steerlet.cli.doctor.memory import Unknown
from steerlet.data.corpus import is_hub_id
from steerlet.data.files import find_files
from steerlet.errors import UserError
from steerlet.lm.loading import check_is_causal, mapped_lm
from steerlet.models.adapters import base_of
from steerlet.models.names import local_file, portable_name
from steerlet.models.pretrained import pretrained
from steerlet.remote.client import Client
from steerlet.remote.identity import check_identity
from steerlet.storage import is_export
from steerlet.tokenization.tokens import Tokens
from steerlet.training.building import build_data
from steerlet.training.resuming import Resumption
from steerlet.training.settings import Settings

_SERVER_PATIENCE = 10.0

_WEIGHTS = ("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json")


def data_and_folder(settings: Settings) -> str:
    """Open the corpus, and hold it and the settings against the folder's checkpoint."""
    resumption = Resumption.find(settings, RunFolder(settings.run_dir))
    source = settings.values.get("data.source")
    start = f"It goes on from step {resumption.saved.step}" if resumption.saved else "It is a new run"
    if source and not find_files(source) and is_hub_id(source):
        return Unknown(f"{start}. {source} is no file here, so it must be a Hub dataset, which needs a network.")
    data = build_data(settings)
    resumption.check_data(data)
    return f"{start}, and {data.provenance['data']} can be read."


def check_models(values: dict[str, Any]) -> None:
    """Refuse an LM that is not causal or lacks its weights or tokenizer. Its config must have been downloaded."""
    is_trusted = values.get("model.trust_remote_code", False)
    lm_name = portable_name(values["model.lm"])
    name = portable_name(base_of(lm_name) or lm_name)  # An adapter's config and weights are those of its base.
    config = pretrained(AutoConfig, name, is_trusted, local_files_only=True)
    check_is_causal(config, name)
    weight_files = (*_WEIGHTS, getattr(config, "transformers_weights", _WEIGHTS[0]))
    needs_weights = values.get("model.pretrained") is not False
    if needs_weights and not any(local_file(name, file) for file in weight_files):
        raise UserError(
            f"{name} has no weights here. Save them beside its config, or fetch them by `steerlet prepare`."
        )
    Tokens.load(lm_name, is_trusted, local_files_only=True)
    if values.get("model.conditioning") == "bridge" and not is_export(values["model.encoder"]):
        raise UserError("give --model.encoder the folder of a finished run of: steerlet train --config bridge_encoder")


def server(settings: Settings) -> str:
    """Check that the sampling server runs the run's LM."""
    values = settings.values
    urls = [values.get(f"{group}.server") for group in settings.parts.callbacks]
    url = next(url for url in urls if url)
    lm = mapped_lm(values["model.lm"], values["model.trust_remote_code"])
    client = Client(url, _SERVER_PATIENCE)
    check_identity(client, lm)
    return f"{client.url} runs {lm.name} as {client.model!r}, and samples as it is asked to."
