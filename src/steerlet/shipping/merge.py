"""`merge`: work out the guides' changes, write them, load the file again, and keep it only if it does their work."""

import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, get_args

import torch

from steerlet import private
from steerlet.console import notice
from steerlet.errors import UserError, first_line, require_choices
from steerlet.exports.peft_folder import write_adapter
from steerlet.generation.contract import has
from steerlet.guide_base.linear import LinearGuide
from steerlet.lm.frozen import FrozenLM
from steerlet.lm.loading import load_lm
from steerlet.locations import is_local, without_path
from steerlet.models.adapters import import_peft
from steerlet.models.devices import dtype_of, pick_device, usual_precision
from steerlet.models.names import split_revision
from steerlet.models.pretrained import lm_class, pretrained_weights
from steerlet.models.settings import Precision
from steerlet.shipping.base import GGUF_FORMATS, WEIGHT_FORMATS, Base, Format, check_format, stored_config
from steerlet.shipping.base_files import copy_base_files
from steerlet.shipping.card import card
from steerlet.shipping.control_vector import check_layers, write_control_vector
from steerlet.shipping.destination import check_replaceable, write_record
from steerlet.shipping.engines import Shipment
from steerlet.shipping.fidelity import KeptShare
from steerlet.shipping.float16 import check_fits_float16
from steerlet.shipping.gguf_adapter import write_gguf_adapter
from steerlet.shipping.gguf_file import import_gguf
from steerlet.shipping.model import Dtype, write_model
from steerlet.shipping.placement import Placement
from steerlet.shipping.plan import FidelityCheck, MergePlanner, Plan
from steerlet.storage import exclusively, replacing

#: The share of the effect that a file must keep: of the guides together and of each, on every kind of text
LEAST_KEPT = 0.9


class Merged(NamedTuple):
    """A file that was written: the `record` that is stored with it, and what engines need to know of it."""

    record: dict[str, Any]
    shipment: Shipment


class _Share(NamedTuple):
    """A share that a file keeps, with the words for what it is a share of."""

    subject: str
    kept: KeptShare

    @property
    def shortfall(self) -> str:
        """The first sentence of a refusal."""
        share = max(self.kept.lowest, 0)
        return f"this file would keep {share:.1%} of {self.subject} on {self.kept.where}, so it is not written."


def _passes(check: FidelityCheck) -> bool:
    return all(kept.lowest >= LEAST_KEPT for kept in (check.whole, *check.each))


@dataclass(frozen=True)
class Merge:
    """The settings of one merge, which `write` carries out. `steerlet.merge` describes them.

    Attributes:
        guides: With their weights folded in.
        descriptions: For the record, what each guide was.
    """

    guides: Sequence[LinearGuide]
    descriptions: list[dict[str, Any]]
    lm: str
    format: Format = "model"
    dtype: Dtype | None = None
    output_layer: bool | None = None
    device: str | None = None
    trust_remote_code: bool = False

    def __post_init__(self) -> None:
        require_choices(self)
        if self.dtype and self.format != "model":
            raise UserError(f"--dtype is for --format model: {' or '.join(get_args(Dtype))}. Adapters are float32.")
        if self.format in GGUF_FORMATS:
            import_gguf()
        if self.format == "control-vector":
            self._check_only_vectors()

    def _check_only_vectors(self) -> None:
        if self.output_layer:
            raise UserError("a control vector cannot change the output layer. Leave out --output_layer.")
        for guide in self.guides:
            if not has(guide, "vectors"):
                raise UserError(f"a control vector holds only vectors, and not {guide.title}. Use --format gguf.")

    def _subject(self, index: int) -> str:
        """What messages call one guide's effect."""
        if len(self.guides) == 1:
            return "the guide's effect"
        return f"the effect of guide {index + 1} ({self.guides[index].title})"

    def _lowest(self, check: FidelityCheck) -> _Share:
        """What a file keeps least of."""
        shares = [_Share(self._subject(index), kept) for index, kept in enumerate(check.each)]
        shares.append(_Share("the guides' effect", check.whole))
        return min(shares, key=lambda share: share.kept.lowest)

    def _precision(self, config: Any) -> Precision:
        """The precision in which the LM runs for the plan and the check."""
        # A whole model is compared with the LM's weights as they are stored, which bf16 may not hold.
        if self.format == "model" and config.dtype != torch.bfloat16:
            return "fp32"
        return usual_precision(pick_device(self.device))

    # Working out what to write

    def _check_output_layer(self, base: Base) -> None:
        if self.format in GGUF_FORMATS and base.loses_own_output_layer:
            raise UserError(
                f"{self.lm} has an output layer of its own, which llama.cpp drops for this family. "
                "Use --format adapter, and serve it with transformers."
            )
        if self.format == "gguf" and self.output_layer and not base.keeps_output_layer("gguf"):
            raise UserError(f"llama.cpp takes no adapter on the output layer of {self.lm}. Leave out --output_layer.")

    def _may_change_output(self, base: Base) -> bool:
        if self.output_layer is None:
            return base.keeps_output_layer(self.format)
        return self.output_layer

    def _what_would_work(self, base: Base, planner: MergePlanner, index: int) -> str:
        """Advice for a guide of which too little is kept. It names the output layer only once that has been tried."""
        distil = "`steerlet train --config distil` makes an adapter of any guide, which every format keeps whole."
        if self._may_change_output(base):
            return distil
        on_output = planner.place(index, on_output=True)
        if base.output_name not in on_output.changes or on_output.kept.lowest < LEAST_KEPT:
            return distil

        share = on_output.kept.overall
        formats = [f"--format {format}" for format in WEIGHT_FORMATS if base.keeps_output_layer(format)]
        if not formats:
            return f"--format model --output_layer true keeps {share:.0%}, for transformers alone. {distil}"
        flags = " or ".join(formats)
        if self.output_layer is not None:
            flags += ", without --output_layer"
        return f"Use {flags}, which keeps {share:.0%}. {distil}"

    def _place(self, base: Base, planner: MergePlanner, index: int) -> Placement:
        """One guide's changes, unless they keep too little of it."""
        placement = planner.place(index, self._may_change_output(base))
        if placement.kept.lowest < LEAST_KEPT:
            share = _Share(self._subject(index), placement.kept)
            raise UserError(f"{share.shortfall} {self._what_would_work(base, planner, index)}")
        return placement

    def _plan(self, base: Base, lm: FrozenLM) -> Plan:
        if self.format == "control-vector":
            plan = MergePlanner(lm, self.guides).plan_control_vector()
            check_layers(base, plan.vectors)
            return plan

        notice("Working out the changes, and checking them. On a CPU that takes a minute or a few.")
        planner = MergePlanner(lm, self.guides)
        if self.dtype == "float16":
            check_fits_float16(lm, planner.held_out, self.guides)
        placements = [self._place(base, planner, index) for index in range(len(self.guides))]
        plan = planner.plan_changes(placements)
        if not _passes(plan.unrounded):
            raise UserError(
                f"{self._lowest(plan.unrounded).shortfall} `steerlet train --config distil` makes one adapter of "
                "several guides, which every format keeps whole."
            )
        return plan

    # What is said of the file

    def _described(self, base: Base, plan: Plan, check: FidelityCheck, dtype: str | None = None) -> Merged:
        """The record and the shipment of a file that has passed its check. `dtype` is that of a whole model."""
        rank = max((change.rank for change in plan.changes.values()), default=0)
        changes_output = base.output_name in plan.changes
        shipment = Shipment(base, self.format, changes_output, rank, dtype)

        guides = []
        for description, kept in zip(self.descriptions, check.each, strict=True):
            guides.append({**description, "kept": kept.overall})
        lowest = self._lowest(check)
        repository, _ = split_revision(self.lm)
        record = {
            "lm": without_path(repository),
            "format": self.format,
            "guides": guides,
            "kept": check.whole.overall,
            "lowest": {"kept": lowest.kept.lowest, "of": lowest.subject, "on": lowest.kept.where},
            "damage": plan.damage,
            "modules": list(plan.changes),
            "engines": shipment.engines,
            "notes": [*plan.notes, *shipment.notes],
        }
        return Merged(record, shipment)

    def _card(self, merged: Merged, out: Path) -> str:
        """The file's card. It may be handed to others, so it has no local path."""
        repository, _ = split_revision(self.lm)
        if is_local(repository):
            return card(merged.record, merged.shipment.commands(merged.record["lm"], out.name), hub_id=None)
        return card(merged.record, merged.shipment.commands(self.lm, out.name), hub_id=repository)

    # Writing

    def _stock_model(self, auto_class: Any, name: str, dtype: torch.dtype) -> Any:
        """A model as plain `transformers` loads it."""
        return pretrained_weights(auto_class, name, self.trust_remote_code, dtype, self.device).eval()

    def _write_adapter(self, folder: Path, base: Base, plan: Plan) -> Merged:
        """Write a PEFT folder, and check it in `peft`."""
        repository, _ = split_revision(self.lm)
        write_adapter(folder, plan.changes, private.withheld(repository, folder), base.is_transposed)
        model = self._stock_model(base.published_class, self.lm, dtype_of(self._precision(base.config)))
        try:
            model = import_peft("the check").PeftModel.from_pretrained(model, folder)
        except ValueError as error:
            raise UserError(
                f"peft takes no such adapter for this LM ({first_line(error)}). Use --format model."
            ) from error
        check = plan.check(model.eval())
        if not _passes(check):
            raise UserError(f"{self._lowest(check).shortfall} Use --format model.")
        return self._described(base, plan, check)

    def _check_model(self, folder: Path, base: Base, plan: Plan, dtype: str) -> FidelityCheck:
        """The check of a whole model that was written in that dtype."""
        arithmetic = getattr(torch, dtype)  # Engines compute in a model's dtype.
        if dtype == "bfloat16":  # It has the range of fp32, so only its weights' rounding matters.
            arithmetic = dtype_of(self._precision(base.config))
        auto_class = lm_class(str(folder), self.trust_remote_code)
        return plan.check(self._stock_model(auto_class, str(folder), arithmetic))

    def _write_model(self, folder: Path, base: Base, plan: Plan, tokenizer: Any) -> Merged:
        """Write a whole model, and check it. Its default dtype is the LM's, unless rounding to that loses too much."""
        dtype = write_model(folder, base, plan.changes, tokenizer, self.dtype, self.trust_remote_code)
        check = self._check_model(folder, base, plan, dtype)
        if not _passes(check) and self.dtype is None and dtype != "float32":
            notice(f"Rounding to {dtype} would lose too much of the effect, so the model is saved in float32.")
            dtype = write_model(folder, base, plan.changes, tokenizer, "float32", self.trust_remote_code)
            check = self._check_model(folder, base, plan, dtype)

        if _passes(check):
            return self._described(base, plan, check, dtype)
        shortfall = self._lowest(check).shortfall
        if dtype == "float32":
            raise UserError(f"{shortfall} Use --format adapter.")
        raise UserError(f"in {dtype}, {shortfall} Use --dtype float32, or --format adapter.")

    def _write_folder(self, out: Path, base: Base, plan: Plan, tokenizer: Any) -> Merged:
        """Write a model or a PEFT folder beside `out`, and put it in that place once it has passed its check."""
        older = out.with_name(f".{out.name}.older")
        shutil.rmtree(older, ignore_errors=True)
        with replacing(out, keep_old_as=older) as partial:
            shutil.rmtree(partial, ignore_errors=True)
            partial.mkdir()
            if self.format == "adapter":
                merged = self._write_adapter(partial, base, plan)
            else:
                merged = self._write_model(partial, base, plan, tokenizer)
            copy_base_files(self.lm, partial)
            (partial / "README.md").write_text(self._card(merged, out), encoding="utf-8")
            write_record(partial, merged.record)
            check_replaceable(out, self.format, self.lm)  # Minutes have passed.
        shutil.rmtree(older, ignore_errors=True)
        return merged

    def _write_gguf(self, out: Path, base: Base, plan: Plan) -> Merged:
        # Reading the file back could only undo our own layout. That llama.cpp shares it is what `families` says.
        merged = self._described(base, plan, plan.unrounded)
        card_text = self._card(merged, out)
        with replacing(out) as partial:
            if self.format == "gguf":
                write_gguf_adapter(partial, base, plan.changes, card_text, merged.record)
            else:
                is_chat = any(guide.spec.chat for guide in self.guides)
                write_control_vector(partial, base, plan.vectors, is_chat, card_text, merged.record)
            check_replaceable(out, self.format, self.lm)  # Minutes have passed.
        return merged

    @torch.inference_mode(False)
    def write(self, out: Path) -> Merged:
        """Write the file as `out`. What was there stays as it is unless the new file passes its check."""
        out = out.resolve()
        with exclusively(out):
            check_replaceable(out, self.format, self.lm)
            config = stored_config(self.lm, self.trust_remote_code)
            check_format(self.format, self.lm, config)

            precision = self._precision(config)
            lm = load_lm(self.lm, device=self.device, precision=precision, trust_remote_code=self.trust_remote_code)
            base = Base.of(self.lm, config, lm)
            self._check_output_layer(base)
            plan = self._plan(base, lm)
            tokenizer = lm.tokens.tokenizer
            del lm  # The check loads a copy of its own.

            if self.format in GGUF_FORMATS:
                return self._write_gguf(out, base, plan)
            return self._write_folder(out, base, plan, tokenizer)
