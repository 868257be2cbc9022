"""`merge`: work out the guides' changes, write them, load the file again, and keep it only if it does their work."""

import json
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, get_args

import torch
from transformers import AutoModelForCausalLM

from steerlet.console import notice
from steerlet.errors import UserError, require_choices
from steerlet.generation.linear import LinearGuide, LowRankSteering
from steerlet.generation.options import Options
from steerlet.lm.activations import Activations
from steerlet.lm.frozen import FrozenLM
from steerlet.lm.loading import load_lm
from steerlet.lm.low_rank import Changes, stores_transposed
from steerlet.locations import without_path
from steerlet.models.adapters import base_of, import_peft
from steerlet.models.devices import dtype_of, pick_device, usual_precision
from steerlet.models.names import split_revision
from steerlet.models.pretrained import pretrained_weights
from steerlet.shipping import engines
from steerlet.shipping.adapter import write_adapter
from steerlet.shipping.base_files import copy_base_files
from steerlet.shipping.card import card
from steerlet.shipping.engines import Format
from steerlet.shipping.fidelity import Fidelity, everyday_trials, guided_replies
from steerlet.shipping.gguf_adapter import GgufAdapter, is_earlier_merge
from steerlet.shipping.model import Dtype, write_model
from steerlet.shipping.placement import placed
from steerlet.storage import exclusively, replacing, write_json

#: It lists a merged folder's files. Only a folder that holds no others is replaced.
RECORD = "steerlet_merge.json"
LEAST_KEPT = 0.5
_FITTED_PROMPTS, _CHECKED_PROMPTS = 96, 16


def _check_room(out: Path, lm_name: str, format: Format) -> None:
    if format == "gguf":
        if out.suffix != ".gguf" or (out.exists() and not is_earlier_merge(out)):
            raise UserError(f"--out must name a new .gguf file, or one that a merge wrote, and {out} is neither.")
    elif out.is_file():
        raise UserError(f"{out} is a file, which no merge wrote. Give a new or empty folder as --out.")
    elif out.exists():
        try:
            ours = {RECORD, *json.loads((out / RECORD).read_bytes())["files"]}
        except (OSError, ValueError, KeyError, TypeError):
            ours = set()
        others = sorted({path.name for path in out.iterdir()} - ours)
        if others or Path(lm_name) == out:
            held = f"{others[0]}, which no merge wrote" if others else "the LM that is being merged into"
            raise UserError(f"{out} holds {held}. Give a new or empty folder as --out.")


@dataclass(frozen=True)
class _Plan:
    """What is to be written. It holds no LM, so that the check's copy has the device to itself."""

    changes: Changes
    fidelity: Fidelity
    damage: dict[str, float]
    tokenizer: Any
    is_transposed: bool
    gguf: GgufAdapter | None


@dataclass(frozen=True)
class Merge:
    """`guides` have their weights folded in, and `parts` says what they were."""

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
        if self.format != "model":
            import_peft(f"the check of --format {self.format}")
            if self.dtype:
                raise UserError(f"--dtype is for --format model: {' or '.join(get_args(Dtype))}. Adapters are float32.")
            if base_of(self.lm):
                raise UserError(f"{self.lm} is an adapter itself, which this file would lack. Use --format model.")

    def _on_output(self, lm: FrozenLM) -> bool:
        if engines.loses_own_output_layer(lm.model):
            told = f"{lm.name} has an output layer of its own, which llama.cpp drops for this family, and vLLM may."
            if self.format == "gguf":
                raise UserError(f"{told} Use --format adapter, and serve it with transformers.")
            notice(f"{told} So serve it with transformers.")
        if self.output_layer and self.format == "gguf" and not engines.keeps_output_layer(lm.model, "gguf"):
            raise UserError(f"llama.cpp takes no adapter on the output layer of {lm.name}. Leave out --output_layer.")
        return engines.keeps_output_layer(lm.model, self.format) if self.output_layer is None else self.output_layer

    def _plan(self) -> _Plan:
        lm = load_lm(self.lm, device=self.device, trust_remote_code=self.trust_remote_code)
        gguf, on_output = GgufAdapter.of(lm.model) if self.format == "gguf" else None, self._on_output(lm)
        for guide in self.guides:
            guide.attach(lm, Options())
        notice("Working out the changes, and checking them. On a CPU that takes a minute or a few.")
        is_chat = any(guide.spec.chat for guide in self.guides)
        fitted = everyday_trials(lm, is_chat, "train", _FITTED_PROMPTS)
        tuned, tested = (everyday_trials(lm, is_chat, split, _CHECKED_PROMPTS) for split in ("validation", "test"))
        validation, test = (Fidelity.of(lm, self.guides, guided_replies(x, self.guides)) for x in (tuned, tested))
        if not (validation.has_effect and test.has_effect):
            raise UserError("at these weights the guides change nothing, so there is nothing to merge.")
        activations = Activations(lm, lambda: guided_replies(fitted, self.guides))
        most_rank = engines.MOST_RANK if self.format == "adapter" else None
        changes = placed(activations, self.guides, validation, on_output, most_rank)
        damage = tested.damage_of(LowRankSteering(changes))
        return _Plan(changes, test, damage, lm.tokens.tokenizer, stores_transposed(lm.model), gguf)

    def _kept(self, plan: _Plan, written: Path) -> float:
        """By plain `transformers` and `peft`. A GGUF file's tensors are read back, and given to those."""
        device, name = pick_device(self.device), str(written) if self.format == "model" else self.lm
        dtype = dtype_of(usual_precision(device))
        model = pretrained_weights(AutoModelForCausalLM, name, self.trust_remote_code, dtype, self.device)
        with TemporaryDirectory() as scratch:
            if plan.gguf:
                changes, written = plan.gguf.read(written, list(plan.changes)), Path(scratch)
                write_adapter(written, changes, self.lm, plan.is_transposed)
            if self.format != "model":
                try:
                    model = import_peft("the check").PeftModel.from_pretrained(model, written)
                except ValueError as error:
                    raise UserError(f"peft takes no such adapter for this LM ({error}). Use --format model.") from error
        return plan.fidelity.kept_by_model(model.eval())

    def _refusal(self, kept: float) -> UserError:
        fix = "Use --format model." if self.format != "model" else "Lower the weights."
        return UserError(
            f"this file would keep {max(kept, 0):.0%} of the guides' effect, so it is not written. {fix} For "
            "transformers alone, --output_layer true keeps a value guide or a voice exactly. --config distil trains "
            "an adapter on all layers."
        )

    def _fill(self, partial: Path, plan: _Plan) -> None:
        if plan.gguf:
            return plan.gguf.write(partial, plan.changes)
        shutil.rmtree(partial, ignore_errors=True)
        partial.mkdir()
        if self.format == "adapter":
            write_adapter(partial, plan.changes, without_path(split_revision(self.lm)[0]), plan.is_transposed)
        else:
            given = (plan.tokenizer, plan.changes, self.dtype, plan.fidelity, self.trust_remote_code)
            write_model(partial, self.lm, *given)
        copy_base_files(self.lm, partial)

    @torch.inference_mode(False)
    def write(self, out: Path) -> dict[str, Any]:
        """Give its record."""
        out, base = out.resolve(), split_revision(self.lm)[0]
        older = out.with_name(f".{out.name}.older")
        _check_room(out, self.lm, self.format)  # Before the lock too, which leaves a file beside it.
        with exclusively(out):
            _check_room(out, self.lm, self.format)
            plan = self._plan()
            shutil.rmtree(older, ignore_errors=True)
            with replacing(out, keep_old_as=None if plan.gguf else older) as partial:
                self._fill(partial, plan)
                if not (kept := self._kept(plan, partial)) >= LEAST_KEPT:
                    raise self._refusal(kept)
                record = {"lm": without_path(base), "format": self.format, "guides": self.parts, "kept": kept}
                record.update(damage=plan.damage, modules=list(plan.changes))
                text = card(record, base, out.name)
                if plan.gguf:
                    plan.gguf.write(partial, plan.changes, text, json.dumps(record))
                else:
                    (partial / "README.md").write_text(text, encoding="utf-8")
                    for weights in partial.glob("*.safetensors"):  # safetensors leaves them to the owner alone.
                        shutil.copymode(partial / "README.md", weights)
                    write_json(partial / RECORD, {**record, "files": sorted(x.name for x in partial.iterdir())})
            shutil.rmtree(older, ignore_errors=True)
        return record
