"""A steering vector: it starts as a difference of means at the best layer, is trained, and keeps whichever wins."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback
from torch import Tensor, nn

from steerlet.callbacks.media import log_figure, media_loggers
from steerlet.callbacks.pairs import PairWriter
from steerlet.console import notice, progress
from steerlet.data.prompts import read_prompts
from steerlet.data.settings import Split
from steerlet.datamodules.chats import Room
from steerlet.errors import DataError, UserError
from steerlet.evaluation.held_out import HeldOut
from steerlet.evaluation.plots import over_layers
from steerlet.generation.calibration import KL_TOKENS, Budget, MostKl, most_kl
from steerlet.generation.prompts import Prompt
from steerlet.generation.trials import TRIAL_PROMPTS, TrialPrompts
from steerlet.guides.vector import learning
from steerlet.guides.vector.guide import Directions, Vector, VectorSpec
from steerlet.guides.vector.probe import auroc, mean_states, probes_of
from steerlet.guides.vector.search import SIGNS, Search, candidate_layers
from steerlet.keys import digest, uniforms
from steerlet.lightning_modules.base import FrozenLmModule
from steerlet.lm.loading import Model
from steerlet.lm.replies import Reply
from steerlet.lm.residual import decoder_layers
from steerlet.models.settings import DEFAULT_LM, Precision

_PROMPTS_FOR_A_VERDICT = 16
_REPLIES_FOR_AN_EVERYDAY_ONE = 4
_LEAST_STRENGTH, _MOST_STRENGTH = 0.7, 1.2
_FIRST_PENALTY, _PENALTY_RATE = 0.5, 0.25


class VectorModule(FrozenLmModule):
    """Each direction has two vectors, since what best adds a quality is seldom the negative of what best removes it."""

    default_lr = 0.2
    brings = PairWriter
    layers: Tensor
    probe_layer: Tensor
    units: Tensor
    penalties: Tensor
    kept: Tensor
    means: Tensor
    probes: Tensor

    def __init__(
        self,
        instruction: str | None = None,
        opposite: str | None = None,
        lm: Model = DEFAULT_LM,
        layer: int | None = None,
        kl: MostKl = "auto",
        prompts: str | None = None,
        precision: Precision | None = None,
        trust_remote_code: bool = False,
        **kwargs: Any,
    ) -> None:
        """The LM and its vector.

        Args:
            instruction: Learn from this alone, as in "Answer like a pirate." The LM writes its own pairs, for the
                prompts of --data.source or for built-in ones.
            opposite: The instruction for the other side of each pair. By default there is none.
            lm: The frozen causal LM: a Hugging Face id or a folder.
            layer: Add the vector after this layer, counted from 0. By default the best of five.
            kl: Weight 1 is set to this KL from the LM, in nats a token, or to less if that would ruin the text. `auto`
                is 0.3 in a chat, and otherwise 1. An instruction's own KL is added to it.
            prompts: A file of prompts like those that it will meet, on which the layer and weight 1 are chosen, and
                damage is kept down. By default, everyday ones in English.
            precision: Of the LM while the vector learns. By default bf16, on a GPU and on a CPU that is built for it.
            trust_remote_code: Let code that comes with the model run.
        """
        super().__init__(**kwargs)
        if (instruction is not None and not instruction.strip()) or (opposite and not instruction):
            raise UserError('give an instruction, as in --model.instruction "Answer like a pirate."')
        if instruction and instruction == opposite:
            raise UserError("model.opposite is the instruction itself, so a pair's two replies would be the same.")
        self.own_prompts = read_prompts(Path(prompts).expanduser(), takes_conversations=True) if prompts else None
        self.hold(lm, trust_remote_code)
        count, width = len(decoder_layers(self.lm.model)), self.lm.model.config.get_text_config().hidden_size
        if layer is not None and layer not in range(count):
            raise UserError(f"model.layer is {layer}, but {self.lm.name} has the layers 0 to {count - 1}.")
        self.candidates = candidate_layers(count) if layer is None else [layer]
        self.asked_kl, self.lm_precision = kl, precision
        self.spec = VectorSpec(
            self.lm.name, self.lm.fingerprint, width, [], [], [], instruction=instruction, opposite=opposite
        )
        self.held_out = HeldOut(self._metrics)
        self._budgets: dict[tuple[Split, str | None], Budget] = {}

    def task_of(self, data: Any, callbacks: Sequence[Callback]) -> dict[str, Any]:
        if data.reads_prompts != bool(self.spec.instruction):
            raise UserError("an instruction goes with ContrastDataModule(as_prompts=True), and the reverse.")
        if self.spec.instruction and not self.uses_template(data):
            raise UserError(
                f"an instruction needs a chat model, and {self.lm.name} is not read as one. Give an instruction-tuned "
                "--model.lm, or labelled texts and no instruction."
            )
        data.room = Room(data.max_tokens, "--data.max_tokens", instructions=(self.spec.instruction, self.spec.opposite))
        task = {
            "chat": self.uses_template(data),
            "labels": list(data.poles),
            "poles": list(map(list, data.poles.values())),
        }
        return {**task, **({"numbered": data.class_names} if data.poles and data.class_names else {})}

    def build(self, **task: Any) -> None:
        self.spec, self.kl = replace(self.spec, **task), most_kl(self.asked_kl, task["chat"])
        count, width = 1 + max((direction for direction, _ in self.spec.poles), default=0), self.spec.width
        #: In `units`, which are such that its entries start at a size of about 1 on any LM.
        self.vectors = nn.Parameter(torch.zeros(count, 2, width))
        shapes = {"units": (count,), "probes": (count, width + 1)}
        for name, shape in {**shapes, "kept": (count, 2, width), "means": (count, 2, width)}.items():
            self.register_buffer(name, torch.zeros(shape))
        self.register_buffer("penalties", torch.full((count, 2), _FIRST_PENALTY))
        self.register_buffer("layers", torch.zeros(count, dtype=torch.long))
        self.register_buffer("probe_layer", torch.tensor(0))

    def fingerprint(self) -> dict[str, str]:
        return {**super().fingerprint(), "prompts": digest(repr(self.own_prompts))}

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        checkpoint["search"] = self.tables.get("layers", [])

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_load_checkpoint(checkpoint)
        self.tables["layers"] = checkpoint["search"]

    def guide(self) -> Vector:
        spec = replace(self.spec, layers=self.layers.tolist(), probe_layer=int(self.probe_layer))
        return Vector(Directions(self.kept, self.means, self.probes), spec)

    def guide_at(self, weight: float) -> Vector:
        return self.guide().toward(self.spec.labels[-1] if self.spec.labels else None).times(weight)

    def shown_prompts(self, data: Any, count: int) -> list[Prompt]:
        return self._prompts("validation")[:count]

    def _prompts(self, split: Split, instruction: str | None = None) -> list[Prompt]:
        trials = TrialPrompts(self.own_prompts, self.spec.chat, self.data.chat_template_kwargs)
        return trials.of(split, self.lm, instruction)

    def _budget(self, split: Split, instruction: str | None = None) -> Budget:
        """Its prompts are not the held-out examples. Only a run that asks for few of those, as a trial, has fewer."""
        key, lm = (split, instruction), self.running_lm
        if key not in self._budgets or self._budgets[key].lm.model is not lm.model:
            rows = max(min(self.data.wanted["validation"], TRIAL_PROMPTS), 2) * (1 + (split == "train"))
            tokens = 5 * self.data.max_tokens // 4  # Loops show only in longer text than it learns from.
            told = self._prompts(split, instruction) if instruction else ()
            self._budgets[key] = Budget(lm, self._prompts(split), tokens, self.kl, rows, told)
        return self._budgets[key]

    def _ends(self, split: Split) -> list[Budget]:
        return [self._budget(split, one) for one in (self.spec.instruction, self.spec.opposite)]

    def _searches(self, split: Split) -> list[Search]:
        tokens = min(self.data.max_tokens, KL_TOKENS)
        return [Search(self._ends(split), probe, int(self.probe_layer), tokens) for probe in self.probes]

    def _name(self, direction: int) -> str:
        pairs = zip(self.spec.labels, self.spec.poles, strict=True)
        return next((label for label, pole in pairs if pole == [direction, 1]), "toward")

    def on_fit_start(self) -> None:
        if self.units.any():
            return
        with progress("Finding the layer", 1 + len(self.vectors)) as advance:
            batch = self.generation_callback.first_batch(self)
            states = mean_states(self.running_lm, batch["replies"], self.candidates).cpu()
            is_target = batch["signs"] > 0
            names = [self._name(direction) if self.spec.labels else None for direction in range(len(self.vectors))]
            place, probes = probes_of(states, is_target, names, self.spec.instruction)
            self.probe_layer.fill_(self.candidates[place])
            self.probes.copy_(probes)
            advance(1)
            self.tables["layers"] = []
            for direction, (search, side) in enumerate(zip(self._searches("validation"), is_target.T, strict=True)):
                self._start(direction, search, (states[side].mean(0) - states[~side].mean(0)).to(self.device))
                advance(1)
        self.as_on_the_first_rank(self.vectors, *self.buffers())
        for logger in media_loggers(self.trainer):
            log_figure(logger, "layers", over_layers(self.tables["layers"]), 0)

    def _start(self, direction: int, search: Search, differences: Tensor) -> None:
        layer, pair, effects = search.best_layer(self.candidates, differences)
        name, kl, tried = self._name(direction), search.budget.kl, zip(self.candidates, effects, strict=True)
        self.tables["layers"] += [{"direction": name, "kl": kl, "layer": x, "effect": y} for x, y in tried]
        notice(f"The vector{f' for {name!r}' * bool(self.spec.labels)} goes after layer {layer}.")
        self.layers[direction], self.units[direction] = layer, pair.square().mean().sqrt().clamp(min=1e-12)
        self.vectors.data[direction] = pair / self.units[direction]
        self.means[direction] = self.kept[direction] = pair  # Each validation sets their strength.

    @cached_property
    def _everyday_replies(self) -> list[Reply]:
        budget = self._budget("train")
        return [
            Reply(x.context, x.ids or [0])
            for x in budget.replies([], range(len(budget.prompts)), min(KL_TOKENS, self.data.max_tokens))
        ]

    def _over_ranks(self, own: Tensor) -> Tensor:
        return self.trainer.strategy.reduce(own.detach().clone(), reduce_op="sum") / self.trainer.world_size

    def _preference_loss(self, ratios: Tensor, signs: Tensor) -> Tensor:
        """The two ends count alike, and what all texts share is taken out of their ratios."""
        if not self.spec.labels:
            return learning.preference_losses((ratios[::2] - ratios[1::2]) / 2, signs[::2]).mean()
        counts = self._over_ranks(torch.stack([signs > 0, signs < 0]).sum(1).float())
        weights = counts.all() * 0.5 / counts.clamp(min=1e-6)[(signs < 0).long()]
        return weights @ learning.preference_losses(ratios - self._over_ranks(weights @ ratios), signs)

    def _losses(self, batch: dict[str, Any], batch_idx: int) -> Iterator[tuple[Tensor, dict[str, Tensor]]]:
        """One at a time, so that only one graph is held, each with what it adds to the step's metrics."""
        trainer, lm = self.trainer, self.running_lm
        turn = self.global_step * trainer.accumulate_grad_batches + batch_idx % trainer.accumulate_grad_batches
        draw = float(uniforms((self.data.seed, "strength", self.global_step), 1)[0])
        strength = _LEAST_STRENGTH + draw * (_MOST_STRENGTH - _LEAST_STRENGTH)
        count, pool = max(len(batch["replies"]) // _REPLIES_FOR_AN_EVERYDAY_ONE, 1), self._everyday_replies
        first = (turn * trainer.world_size + trainer.global_rank) * count
        everyday = [pool[place % len(pool)] for place in range(first, first + count)]
        log_p = learning.plain_log_probs(lm, everyday)
        tokens = self._over_ranks(log_p.new_tensor(log_p.shape[1]))
        allowed = log_p.new_tensor([budget.kl for budget in self._ends("validation")])
        for direction, layer in enumerate(self.layers.tolist()):
            scale = strength * self.units[direction]
            readings = [self.data.against_the_grain(batch["replies"], direction, sign, turn) for sign in SIGNS]
            ratios = learning.log_ratios(lm, readings, layer, scale * self.vectors[direction])
            loss = self._preference_loss(ratios, batch["signs"][:, direction])
            yield loss, {"loss": loss}
            kl, penalty = learning.drift(lm, everyday, log_p, layer, scale * self.vectors[direction])
            kl = self._over_ranks(kl) / tokens / strength**2
            yield (self.penalties[direction].clone() * penalty).mean() / tokens, {"kl": kl.mean()}
            # Dual ascent: each penalty rises while its vector's KL is over the budget.
            self.penalties[direction] *= (kl / allowed).clamp(0.5, 2) ** _PENALTY_RATE

    def training_step(self, batch: dict[str, Any], batch_idx: int) -> dict[str, Tensor]:
        gradient, metrics = torch.zeros_like(self.vectors), dict[str, Tensor]()
        with torch.autocast(self.device.type, enabled=False):
            for loss, own in self._losses(batch, batch_idx):
                gradient += torch.autograd.grad(loss, self.vectors)[0]
                metrics.update({name: metrics.get(name, 0) + x.detach() / len(gradient) for name, x in own.items()})
        return {**metrics, "loss": metrics["loss"] + (gradient * (self.vectors - self.vectors.detach())).sum()}

    def validation_step(self, batch: dict[str, Any], batch_idx: int) -> None:
        each = zip(self.layers.tolist(), self.units[:, None, None] * self.vectors, strict=True)
        ratios = torch.stack([learning.log_ratios(self.running_lm, [batch["replies"]] * 2, *one) for one in each], 1)
        values = torch.stack([ratios, batch["signs"].to(ratios)], 2)
        self.held_out.update(batch.get("rows"), values.view(len(values) // (1 if self.spec.labels else 2), -1))

    def _metrics(self, values: Tensor) -> dict[str, Tensor]:
        """The loss is minus the effect, on so many `prompts`. `auroc` is of the likelihood ratio, on held-out rows."""
        sides = values.view(-1, len(self.vectors), 2).unbind(1)
        metrics = {"auroc": torch.stack([auroc(one[:, 0], one[:, 1] > 0) for one in sides]).mean()}
        if self.trainer.testing or self.trainer.sanity_checking:
            each = zip(self._searches("test"), self.layers.tolist(), self.kept, strict=True)
            effect = torch.cat([search.effects([(layer, pair)]) for search, layer, pair in each]).mean()
        else:
            effect, metrics["effect_of_means"] = self._keep_the_best()
        prompts = effect.new_tensor(len(self._budget("validation").prompts))
        return {"loss": -effect, "effect": effect, **metrics, "prompts": prompts}

    def _of_unit_size(self, direction: int, pair: Tensor) -> Tensor:
        """A search for a strength then starts from the same place, whatever the last one found."""
        sizes = pair.square().mean(-1, keepdim=True).sqrt()
        return self.units[direction] * pair / sizes.clamp(min=1e-12)

    def _keep_the_best(self) -> tuple[Tensor, Tensor]:
        """It gives the effect of what it keeps, and that of the difference of means."""
        found = []
        for direction, search in enumerate(self._searches("validation")):
            layer = int(self.layers[direction])
            means = self.means[direction] = search.strongest(
                layer, self._of_unit_size(direction, self.means[direction])
            )
            trained = search.strongest(layer, self.units[direction] * self.vectors.detach()[direction])
            of_trained, of_means = search.effects([(layer, trained), (layer, means)])
            wins = (of_trained.mean(1) >= of_means.mean(1))[:, None]
            self.kept[direction] = trained.where(wins, means)
            found.append(torch.stack([of_trained.where(wins, of_means), of_means]))
        effects, of_means = torch.stack(found, 1)
        self.as_on_the_first_rank(self.kept, self.means, effects, of_means)
        for direction, own in enumerate(effects.mean(1)):
            if len(own) >= _PROMPTS_FOR_A_VERDICT and own.mean() <= 2 * own.std() / len(own) ** 0.5:
                ends = f"{self._name(direction)!r} from the rest" if self.spec.labels else "a pair's replies apart"
                raise DataError(
                    f"{self.lm.name} can tell {ends}, but no vector moves its own text that way within the budget of "
                    f"damage: the effect is {own.mean():.2f}, which may be chance. Try more examples, --model.prompts "
                    "on which the difference can show, or a higher --model.kl."
                )
        return effects.mean(), of_means.mean()
