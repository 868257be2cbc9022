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
from steerlet.shipping.fidelity import Kept
from steerlet.shipping.float16 import check_fits_float16
from steerlet.shipping.gguf_adapter import write_gguf_adapter
from steerlet.shipping.gguf_file import import_gguf
from steerlet.shipping.model import Dtype, write_model
from steerlet.shipping.plan import Check, Plan, Planner
from steerlet.storage import exclusively, replacing

#: Of the guides together and of each, on every kind of text
LEAST_KEPT = 0.9


class Merged(NamedTuple):
    record: dict[str, Any]
    shipment: Shipment


def _shortfall(subject: str, kept: Kept) -> str:
    return f"this file would keep {max(kept.lowest, 0):.1%} of {subject} on {kept.where}, so it is not written."


@dataclass(frozen=True)
class Merge:
    """`guides` have their weights folded in, and `parts` says what each was."""

    guides: Sequence[LinearGuide]
    parts: list[dict[str, Any]]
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
        if len(self.guides) == 1:
            return "the guide's effect"
        return f"the effect of guide {index + 1} ({self.guides[index].title})"

    def _lowest(self, check: Check) -> tuple[str, Kept]:
        """What a file keeps least of."""
        named = {self._subject(index): kept for index, kept in enumerate(check.each)}
        named["the guides' effect"] = check.whole
        return min(named.items(), key=lambda item: item[1].lowest)

    def _passes(self, check: Check) -> bool:
        return all(kept.lowest >= LEAST_KEPT for kept in (check.whole, *check.each))

    def _precision(self, config: Any) -> Precision:
        """A whole model is compared with the LM's weights as they are stored, which bf16 may not hold."""
        if self.format == "model" and config.dtype != torch.bfloat16:
            return "fp32"
        return usual_precision(pick_device(self.device))

    def _may_change_output(self, base: Base) -> bool:
        if self.format in GGUF_FORMATS and base.loses_own_output_layer:
            raise UserError(
                f"{self.lm} has an output layer of its own, which llama.cpp drops for this family. "
                "Use --format adapter, and serve it with transformers."
            )
        if self.format == "gguf" and self.output_layer and not base.keeps_output_layer("gguf"):
            raise UserError(f"llama.cpp takes no adapter on the output layer of {self.lm}. Leave out --output_layer.")
        if self.output_layer is None:
            return base.keeps_output_layer(self.format)
        return self.output_layer

    def _what_would_work(self, base: Base, planner: Planner, index: int) -> str:
        """For a guide of which too little is kept. The output layer is named only once it has been tried."""
        distil = "`steerlet train --config distil` makes an adapter of any guide, which every format keeps whole."
        if self._may_change_output(base):
            return distil
        changes, kept = planner.place(index, on_output=True)
        if base.output_name not in changes or kept.lowest < LEAST_KEPT:
            return distil
        formats = [f"--format {format}" for format in WEIGHT_FORMATS if base.keeps_output_layer(format)]
        if not formats:
            return f"--format model --output_layer true keeps {kept.overall:.0%}, for transformers alone. {distil}"
        without = "" if self.output_layer is None else ", without --output_layer"
        return f"Use {' or '.join(formats)}{without}, which keeps {kept.overall:.0%}. {distil}"

    def _plan(self, base: Base, lm: FrozenLM) -> Plan:
        on_output = self._may_change_output(base)
        if self.format == "control-vector":
            plan = Planner(lm, self.guides).plan_control_vector()
            check_layers(base, plan.vectors)
            return plan
        notice("Working out the changes, and checking them. On a CPU that takes a minute or a few.")
        planner = Planner(lm, self.guides)
        if self.dtype == "float16":
            check_fits_float16(lm, planner.held_out, self.guides)
        placements = []
        for index in range(len(self.guides)):
            placements.append(planner.place(index, on_output))
            if placements[-1].kept.lowest < LEAST_KEPT:
                shortfall = _shortfall(self._subject(index), placements[-1].kept)
                raise UserError(f"{shortfall} {self._what_would_work(base, planner, index)}")
        plan = planner.plan(placements)
        if not self._passes(plan.unrounded):
            raise UserError(
                f"{_shortfall(*self._lowest(plan.unrounded))} `steerlet train --config distil` makes one adapter of "
                "several guides, which every format keeps whole."
            )
        return plan

    def _stock_model(self, auto_class: Any, name: str, dtype: torch.dtype) -> Any:
        return pretrained_weights(auto_class, name, self.trust_remote_code, dtype, self.device).eval()

    def _write_adapter(self, folder: Path, base: Base, plan: Plan) -> Check:
        repository, _ = split_revision(self.lm)
        write_adapter(folder, plan.changes, private.withheld(repository, folder), base.is_transposed)
        model = self._stock_model(base.published_class, self.lm, dtype_of(self._precision(base.config)))
        try:
            model = import_peft("the check").PeftModel.from_pretrained(model, folder)
        except ValueError as error:
            raise UserError(
                f"peft takes no such adapter for this LM ({first_line(error)}). Use --format model."
            ) from error
        check = plan.check(plan.whole.held_out.stock_log_probs(model.eval()))
        if not self._passes(check):
            raise UserError(f"{_shortfall(*self._lowest(check))} Use --format model.")
        return check

    def _write_model(self, folder: Path, base: Base, plan: Plan, tokenizer: Any) -> tuple[Check, str]:
        """Give the dtype too. By default it is the LM's own, unless rounding to that would lose too much."""
        wanted = self.dtype
        while True:
            dtype = write_model(folder, base, plan.changes, tokenizer, wanted, self.trust_remote_code)
            # Engines compute in a model's dtype. bf16 has the range of fp32, so only its weights' rounding matters.
            arithmetic = dtype_of(self._precision(base.config)) if dtype == "bfloat16" else getattr(torch, dtype)
            model = self._stock_model(lm_class(str(folder), self.trust_remote_code), str(folder), arithmetic)
            check = plan.check(plan.whole.held_out.stock_log_probs(model))
            del model  # The next round loads another.
            if self._passes(check):
                return check, dtype
            shortfall = _shortfall(*self._lowest(check))
            if dtype == "float32":
                raise UserError(f"{shortfall} Use --format adapter.")
            if wanted:
                raise UserError(f"in {dtype}, {shortfall} Use --dtype float32, or --format adapter.")
            notice(f"Rounding to {dtype} would lose too much of the effect, so the model is saved in float32.")
            wanted = "float32"

    def _described(self, base: Base, plan: Plan, check: Check, dtype: str | None) -> Merged:
        rank = max((change.rank for change in plan.changes.values()), default=0)
        shipment = Shipment(base, self.format, base.output_name in plan.changes, rank, dtype)
        subject, lowest = self._lowest(check)
        record = {
            "lm": without_path(split_revision(self.lm)[0]),
            "format": self.format,
            "guides": [{**part, "kept": kept.overall} for part, kept in zip(self.parts, check.each, strict=True)],
            "kept": check.whole.overall,
            "lowest": {"kept": lowest.lowest, "of": subject, "on": lowest.where},
            "damage": plan.damage,
            "modules": list(plan.changes),
            "engines": shipment.engines,
            "notes": [*plan.notes, *shipment.notes],
        }
        return Merged(record, shipment)

    def _card(self, merged: Merged, out: Path) -> str:
        """It may be handed to others, so it has no local path."""
        repository, _ = split_revision(self.lm)
        if is_local(repository):
            return card(merged.record, merged.shipment.commands(merged.record["lm"], out.name), hub_id=None)
        return card(merged.record, merged.shipment.commands(self.lm, out.name), hub_id=repository)

    def _fill(self, partial: Path, out: Path, base: Base, plan: Plan, tokenizer: Any) -> Merged:
        if self.format == "gguf":
            # Reading the file back could only undo our own layout. That llama.cpp shares it is what `families` says.
            merged = self._described(base, plan, plan.unrounded, None)
            write_gguf_adapter(partial, base, plan.changes, self._card(merged, out), merged.record)
            return merged
        if self.format == "control-vector":
            merged = self._described(base, plan, plan.unrounded, None)
            is_chat = any(guide.spec.chat for guide in self.guides)
            write_control_vector(partial, base, plan.vectors, is_chat, self._card(merged, out), merged.record)
            return merged
        shutil.rmtree(partial, ignore_errors=True)
        partial.mkdir()
        if self.format == "adapter":
            merged = self._described(base, plan, self._write_adapter(partial, base, plan), None)
        else:
            merged = self._described(base, plan, *self._write_model(partial, base, plan, tokenizer))
        copy_base_files(self.lm, partial)
        (partial / "README.md").write_text(self._card(merged, out), encoding="utf-8")
        write_record(partial, merged.record)
        return merged

    @torch.inference_mode(False)
    def write(self, out: Path) -> Merged:
        out = out.resolve()
        with exclusively(out):
            check_replaceable(out, self.format, self.lm)
            config = stored_config(self.lm, self.trust_remote_code)
            check_format(self.format, self.lm, config)

            precision = self._precision(config)
            lm = load_lm(self.lm, device=self.device, precision=precision, trust_remote_code=self.trust_remote_code)
            base = Base.of(self.lm, config, lm)
            plan = self._plan(base, lm)
            tokenizer = lm.tokens.tokenizer
            del lm  # The check loads a copy of its own.

            older = out.with_name(f".{out.name}.older")
            shutil.rmtree(older, ignore_errors=True)
            with replacing(out, keep_old_as=None if self.format in GGUF_FORMATS else older) as partial:
                merged = self._fill(partial, out, base, plan, tokenizer)
                check_replaceable(out, self.format, self.lm)  # Minutes have passed.
            shutil.rmtree(older, ignore_errors=True)
        return merged
