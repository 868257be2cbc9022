"""Time Control's decoder: an LM fine-tuned with a plan added to its input embeddings. Its baselines are settings."""

from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback
from torch import Tensor, nn

from steerlet.data.outline import Outline
from steerlet.errors import UserError, require_at_least
from steerlet.guide_base.saved import load_as
from steerlet.guides.time_control.bridge import Dynamics
from steerlet.guides.time_control.conditioning import PROGRESS_SIZE, Conditioning, Cursor, Kind, Plans
from steerlet.guides.time_control.decoder import DecoderSpec, write_decoder
from steerlet.guides.time_control.encoder import Encoder
from steerlet.guides.time_control.marks import Marks
from steerlet.guides.time_control.training_paths import TrainingPaths
from steerlet.lightning_modules.causal import CausalModule
from steerlet.lm.forward import shifted
from steerlet.lm.loading import Model, trainable_lm
from steerlet.models.settings import DEFAULT_LM
from steerlet.networks.backbones import set_dropout
from steerlet.networks.lora import LORA_LR, merge_lora, train_new_rows, with_lora


class BridgeDecoder(CausalModule):
    default_lr = 3e-4
    usage = "generate --plan {}"

    def __init__(
        self,
        encoder: Model | None = None,
        lm: Model = DEFAULT_LM,
        conditioning: Kind = "bridge",
        lora_rank: int = 0,
        boundary_weight: float = 8.0,
        dropout: float | None = 0.0,
        gradient_checkpointing: bool = False,
        trust_remote_code: bool = False,
        **kwargs: Any,
    ) -> None:
        """The LM that is fine-tuned, and what it is given.

        Args:
            encoder: A bridge_encoder run or export. Only the bridge needs one.
            lm: A causal LM to start from: a Hugging Face id or a folder.
            conditioning: The encoder's latents, or a baseline: t/T alone, the section's embedding at every token or at
                its start, nothing, or nothing on texts in the ILM form, for infilling.
            lora_rank: Train adapters of this rank in place of the LM's weights.
            boundary_weight: The weight in the loss of what follows a sentence: a tag, EOS, or another sentence. Those
                few choices make a document's structure, and at a weight of 1 a short run does not learn them.
            dropout: The LM's dropout; null keeps its own. Within one epoch there is nothing to overfit.
            gradient_checkpointing: Save memory by computing activations twice.
            trust_remote_code: Let code that comes with a model run.
        """
        super().__init__(**kwargs)
        require_at_least(0, "model", lora_rank=lora_rank)
        require_at_least(1, "model", boundary_weight=boundary_weight)
        if conditioning == "bridge" and encoder is None:
            raise UserError("give --model.encoder DIR. To train one: steerlet train --config bridge_encoder")
        loading = {"device": self.load_on, "trust_remote_code": trust_remote_code}
        self.kind, self.lora_rank, self.boundary_weight = conditioning, lora_rank, boundary_weight
        self.encoder = None if encoder is None else load_as(encoder, Encoder, **loading)
        self.train_from(trainable_lm(lm, self.load_on, trust_remote_code), gradient_checkpointing)
        self.note_commit(lm)
        if dropout is not None:
            set_dropout(self.network, dropout)

    def task_of(self, data: Any, callbacks: Sequence[Callback]) -> dict[str, Any]:
        data.read_for(self.kind, self.encoder)
        cutting = {"keep_share": data.keep_share, "max_tokens": data.max_tokens}
        return {"sections": data.section_names(), **asdict(data.splitter), **cutting}

    def build(self, sections: list[str], **cutting: Any) -> None:  # type: ignore[override]
        self.check_room(cutting["max_tokens"])
        known = len(self.tokens.tokenizer)
        self.marks = Marks.added_to(self.network, self.tokens.tokenizer, sections)
        self.tokens = self.marks.tokens
        self.encoder = self.encoder if self.kind == "bridge" else None
        self.latent_size = self.encoder.spec.latent_size if self.encoder else PROGRESS_SIZE
        table = self.network.get_input_embeddings().weight.detach()
        self.conditioning = Conditioning(self.kind, self.marks, self.latent_size, table.shape[1], float(table.std()))
        if self.lora_rank:
            with_lora(self.network, self.lora_rank)
            train_new_rows(self.network, range(known, len(self.tokens.tokenizer)))
            self.default_lr = LORA_LR

    def new_parameters(self) -> list[nn.Parameter]:
        return list(self.conditioning.parameters())

    def fingerprint(self) -> dict[str, str]:
        return {**super().fingerprint(), **({"encoder": self.encoder.fingerprint} if self.encoder else {})}

    def place(self, device: torch.device) -> None:
        if self.encoder:
            self.encoder.reader.lm.to(device)

    def _keep(self, **parts: nn.Module | None) -> None:
        """Outside the module's children, as they are no part of its state dict and never leave the CPU."""
        self.fitted: dict[str, nn.Module] = {name: part for name, part in parts.items() if part}

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        checkpoint["fitted"] = (nn.ModuleDict(self.fitted).state_dict(), self.sentence_tokens)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_load_checkpoint(checkpoint)
        if "fitted" in checkpoint:
            self._keep(
                dynamics=Dynamics(self.latent_size),
                paths=TrainingPaths(self.latent_size) if self.encoder else None,
                outlines=TrainingPaths(1) if "outlines.paths" in checkpoint["fitted"][0] else None,
            )
            nn.ModuleDict(self.fitted).load_state_dict(checkpoint["fitted"][0])
            self.sentence_tokens = checkpoint["fitted"][1]

    def _outlines(self, documents: Sequence[Outline]) -> TrainingPaths | None:
        """Turns have none, as stretching would give a speaker two in a row."""
        if not (self.marks.sections and self.data.splitter.unit == "sentence"):
            return None
        return TrainingPaths.of([torch.tensor(self.marks.numbers(one))[:, None] for one in documents])

    def on_fit_start(self) -> None:
        outlines, paths = zip(*map(self.data.planned, self.data.training_documents), strict=True)
        lengths = [len(ids) for outline in outlines for ids in self.marks.spelled(outline)]
        self._keep(
            dynamics=Dynamics.of(paths),
            paths=TrainingPaths.of(paths) if self.encoder else None,
            outlines=self._outlines(outlines),
        )
        self.sentence_tokens = sum(lengths) / len(lengths)
        self.piece_tokens = min(sum(lengths) / len(outlines), self.data.max_tokens)
        if self.conditioning.has_plan and self.global_step == 0:
            self.conditioning.standardised.fit(torch.cat(paths))

    def export(self, folder: Any, training: dict[str, Any] | None = None) -> None:
        known = {"conditioning": self.kind, "latent_size": self.latent_size, "sentence_tokens": self.sentence_tokens}
        known["has_outlines"] = "outlines" in self.fitted
        spec = DecoderSpec(**self.origin, **known, **(self.task or {}))  # type: ignore[arg-type]
        parts = {"conditioning": self.conditioning, **self.fitted}
        model = merge_lora(self.network) if self.lora_rank else self.network
        write_decoder(Path(folder), model, self.marks, parts, self.encoder, spec, training or {})

    def logits(self, inputs: Tensor, present: Tensor, batch: dict[str, Any]) -> Tensor:
        places = self.conditioning.locate(inputs, Cursor(torch.zeros_like(batch["sections"]), batch["sections"]))
        added = self.conditioning(inputs, places, Plans(batch["latents"], batch["counts"]))
        embedded = shifted(self.network.get_input_embeddings()(inputs), added)
        return self.network(inputs_embeds=embedded, attention_mask=present.long(), use_cache=False).logits

    def training_step(self, batch: dict[str, Any], batch_idx: int) -> dict[str, Tensor]:
        """A position's weight depends on its input alone, which leaves the best prediction at each as it was.

        Dividing by a batch's own tokens would weigh short documents more, and teach the LM to end too soon.
        """
        nats, learned = self.token_nats(batch)
        is_between = torch.isin(batch["tokens"][:, :-1], torch.tensor(self.marks.edges, device=nats.device))
        loss = (nats * torch.where(is_between, self.boundary_weight, 1)).sum() / (len(nats) * self.piece_tokens)
        return {"loss": loss, "nats_per_token": nats.detach().sum() / learned.sum(), "tokens": learned.sum()}
