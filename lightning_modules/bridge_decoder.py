"""Time Control's decoder (Wang et al., ICLR 2022, arXiv 2203.11370). The paper's baselines are settings of it."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback
from torch import Tensor, nn

from steerlet.data.outline import Outline
from steerlet.datamodules.outlines import OutlineDataModule
from steerlet.errors import UserError, require_at_least
from steerlet.guide_base.saved import load_as
from steerlet.guides.time_control.bridge import Dynamics
from steerlet.guides.time_control.conditioning import PROGRESS_SIZE, Conditioning, DocumentPlace, Kind, Plans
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
    """Fine-tunes an LM on whole documents, with Linear(z) of each token's sentence added to its input embedding."""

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
        self.kind = conditioning
        self.lora_rank = lora_rank
        self.boundary_weight = boundary_weight
        self.encoder: Encoder | None = None
        if encoder is not None:
            self.encoder = load_as(encoder, Encoder, device=self.load_on, trust_remote_code=trust_remote_code)
        #: What is fitted to the training documents, by its name in the export. These lie outside the module's children,
        #: as they are no part of its state dict and never leave the CPU.
        self.fitted: dict[str, nn.Module]
        self.train_from(trainable_lm(lm, self.load_on, trust_remote_code), gradient_checkpointing)
        self.note_commit(lm)
        if dropout is not None:
            set_dropout(self.network, dropout)

    def task_of(self, data: OutlineDataModule, callbacks: Sequence[Callback]) -> dict[str, Any]:  # type: ignore[override]
        """The sections that get a tag, and how documents are split, shortened and cut."""
        data.read_for(self.kind, self.encoder)
        return {
            "sections": data.section_names(),
            "unit": data.splitter.unit,
            "language": data.splitter.language,
            "keep_share": data.keep_share,
            "max_tokens": data.max_tokens,
        }

    def build(self, sections: list[str], **cutting: Any) -> None:  # type: ignore[override]
        """Add the marks to the LM's vocabulary, and make the conditioning and any adapter."""
        self.check_room(cutting["max_tokens"])
        first_new_token = len(self.tokens.tokenizer)
        self.marks = Marks.added_to(self.network, self.tokens.tokenizer, sections)
        self.tokens = self.marks.tokens
        if self.kind != "bridge":
            self.encoder = None  # A baseline needed it only to split documents alike.
        self.latent_size = self.encoder.spec.latent_size if self.encoder else PROGRESS_SIZE
        embeddings = self.network.get_input_embeddings().weight.detach()  # [vocabulary, width]
        self.conditioning = Conditioning(
            self.kind, self.marks, self.latent_size, width=embeddings.shape[1], spread=float(embeddings.std())
        )
        if self.lora_rank:
            with_lora(self.network, self.lora_rank)
            train_new_rows(self.network, range(first_new_token, len(self.tokens.tokenizer)))
            self.default_lr = LORA_LR

    def new_parameters(self) -> list[nn.Parameter]:
        return list(self.conditioning.parameters())

    def fingerprint(self) -> dict[str, str]:
        parts = super().fingerprint()
        if self.encoder:
            parts["encoder"] = self.encoder.fingerprint
        return parts

    def place(self, device: torch.device) -> None:
        if self.encoder:
            self.encoder.reader.lm.to(device)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        checkpoint["fitted"] = (nn.ModuleDict(self.fitted).state_dict(), self.sentence_tokens)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_load_checkpoint(checkpoint)
        if "fitted" not in checkpoint:
            return
        state, self.sentence_tokens = checkpoint["fitted"]
        self.fitted = {"dynamics": Dynamics(self.latent_size)}
        if self.encoder:
            self.fitted["paths"] = TrainingPaths(self.latent_size)
        if "outlines.paths" in state:
            self.fitted["outlines"] = TrainingPaths(1)
        nn.ModuleDict(self.fitted).load_state_dict(state)

    def _fit_plans(self, outlines: Sequence[Outline], paths: Sequence[Tensor]) -> None:
        """Fit what generation draws its plans from. `paths` are the documents' latents, each [sentences, d]."""
        self.fitted = {"dynamics": Dynamics.of(paths)}
        if self.encoder:
            self.fitted["paths"] = TrainingPaths.of(paths)
        # Turns get no outlines, as stretching one would give a speaker two in a row.
        if self.marks.sections and self.data.splitter.unit == "sentence":
            section_numbers = [torch.tensor(self.marks.numbers(outline))[:, None] for outline in outlines]
            self.fitted["outlines"] = TrainingPaths.of(section_numbers)

    def on_fit_start(self) -> None:
        outlines = []
        paths = []
        sentence_lengths: list[int] = []
        for document in self.data.training_documents:
            outline, latents = self.data.planned(document)
            outlines.append(outline)
            paths.append(latents)
            sentence_lengths += map(len, self.marks.spelled(outline))
        self._fit_plans(outlines, paths)
        # The mean tokens of a sentence, and of a row of a batch
        self.sentence_tokens = sum(sentence_lengths) / len(sentence_lengths)
        self.piece_tokens = min(sum(sentence_lengths) / len(outlines), self.data.max_tokens)
        if self.conditioning.has_plan and self.global_step == 0:
            self.conditioning.standardised.fit(torch.cat(paths))

    def export(self, folder: str | os.PathLike[str], training: dict[str, Any] | None = None) -> None:
        spec = DecoderSpec(
            conditioning=self.kind,
            latent_size=self.latent_size,
            sentence_tokens=self.sentence_tokens,
            has_outlines="outlines" in self.fitted,
            **self.origin,
            **(self.task or {}),
        )
        parts = {"conditioning": self.conditioning, **self.fitted}
        model = merge_lora(self.network) if self.lora_rank else self.network
        write_decoder(Path(folder), model, self.marks, parts, self.encoder, spec, training or {})

    def logits(self, inputs: Tensor, present: Tensor, batch: dict[str, Any]) -> Tensor:
        """The LM's logits [rows, T, vocabulary], with the conditioning added to its input embeddings."""
        # A row's latents begin at its own first sentence, but the row may begin in the middle of a section.
        start = DocumentPlace(sentence=torch.zeros_like(batch["sections"]), section=batch["sections"])
        places = self.conditioning.locate(inputs, start)
        added = self.conditioning(inputs, places, Plans(batch["latents"], batch["counts"]))
        embedded = shifted(self.network.get_input_embeddings()(inputs), added)
        return self.network(inputs_embeds=embedded, attention_mask=present.long(), use_cache=False).logits

    def training_step(self, batch: dict[str, Any], batch_idx: int) -> dict[str, Tensor]:
        """The loss is Σ_t w_t · −log p(x_t | x_<t, z), with w = `boundary_weight` between sentences and 1 elsewhere."""
        nats, is_learned = self.token_nats(batch)  # Each [rows, T]

        # A position's weight depends on its input alone, which leaves the best prediction at each as it was.
        inputs = batch["tokens"][:, :-1]
        is_between_sentences = torch.isin(inputs, torch.tensor(self.marks.edges, device=nats.device))
        weights = torch.where(is_between_sentences, self.boundary_weight, 1)

        # Dividing by a batch's own tokens would weigh short documents more, and teach the LM to end too soon.
        expected_tokens = len(nats) * self.piece_tokens
        loss = (nats * weights).sum() / expected_tokens
        tokens = is_learned.sum()
        return {"loss": loss, "nats_per_token": nats.detach().sum() / tokens, "tokens": tokens}
