"""A steering vector: it starts as a difference of means at the best layer, is trained, and keeps whichever wins."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback
from torch import Tensor, nn

from steerlet.calibration.anchor import adapted_penalty
from steerlet.calibration.strength import KL_TOKENS, Budget, MostKl, most_kl
from steerlet.calibration.trials import TRIAL_PROMPTS, TrialPrompts
from steerlet.callbacks.media import log_figure, media_loggers
from steerlet.callbacks.sampler import ScoredReply
from steerlet.console import notice, progress
from steerlet.data.prompts import read_prompts
from steerlet.data.settings import Split
from steerlet.datamodules.chats import Room
from steerlet.datamodules.loaders import Batch as Examples
from steerlet.errors import DataError, UserError
from steerlet.evaluation.held_out import HeldOut
from steerlet.evaluation.plots import over_layers
from steerlet.generation.prompts import Prompt
from steerlet.guides.probe import auroc, mean_states
from steerlet.guides.vector import learning
from steerlet.guides.vector.guide import Directions, Vector, VectorSpec
from steerlet.guides.vector.pairs import written_pairs
from steerlet.guides.vector.probe import probes_of
from steerlet.guides.vector.search import SIGNS, Search, candidate_layers, scaled
from steerlet.keys import digest, uniforms
from steerlet.lightning_modules.anchored import AnchoredModule
from steerlet.lm.replies import Reply
from steerlet.lm.residual import decoder_layers

_PROMPTS_FOR_A_VERDICT = 16
_REPLIES_FOR_AN_EVERYDAY_ONE = 4
_LEAST_STRENGTH, _MOST_STRENGTH = 0.7, 1.2
_FIRST_PENALTY = 0.5
_FIRST_REPLIES = 256


def _replies_of(batch: Examples) -> list[Reply]:
    """Those that the DataModule gave, or else the LM's own pairs."""
    if "samples" not in batch:
        return batch["replies"]
    return [scored.reply for pair in batch["samples"] for scored in pair]


class VectorModule(AnchoredModule):
    """Each direction has two vectors, since what best adds a quality is seldom the negative of what best removes it."""

    default_lr = 0.2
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
        layer: int | None = None,
        kl: MostKl = "auto",
        prompts: str | None = None,
        **kwargs: Any,
    ) -> None:
        """The LM and its vector.

        Args:
            instruction: Learn from this alone, as in "Answer like a pirate." The LM writes its own pairs, for the
                prompts of --data.source or for built-in ones.
            opposite: The instruction for the other side of each pair. By default there is none.
            layer: Add the vector after this layer, counted from 0. By default the best of four.
            kl: Weight 1 is set to this KL from the LM, in nats a token, or to less if that would ruin the text. `auto`
                is 0.3 in a chat, and otherwise 1. An instruction's own KL is added to it.
            prompts: A file of prompts like those that it will meet, on which the layer and weight 1 are chosen.
                By default, everyday ones in English.
        """
        super().__init__(**kwargs)
        if (instruction is not None and not instruction.strip()) or (opposite and not instruction):
            raise UserError('give an instruction, as in --model.instruction "Answer like a pirate."')
        if instruction and instruction == opposite:
            raise UserError("model.opposite is the instruction itself, so a pair's two replies would be the same.")
        self.own_prompts = read_prompts(Path(prompts).expanduser(), takes_conversations=True) if prompts else None
        count, width = len(decoder_layers(self.lm.model)), self.lm.model.config.get_text_config().hidden_size
        if layer is not None and layer not in range(count):
            raise UserError(f"model.layer is {layer}, but {self.lm.name} has the layers 0 to {count - 1}.")
        self.candidates = candidate_layers(count) if layer is None else [layer]
        self.asked_kl = kl
        self.spec = VectorSpec(
            self.lm.name, self.lm.fingerprint, width, [], [], [], instruction=instruction, opposite=opposite
        )
        self.held_out = HeldOut(self._metrics)
        self._budgets: dict[tuple[Split, str | None], Budget] = {}
        #: The LM's own pairs that the vector starts from, by their prompt's id
        self._pairs: dict[int, list[Reply]] = {}
        #: The effects that the last choice of a strength found
        self._effects: dict[str, Tensor] = {}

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

    def shown_prompts(self, count: int) -> list[Prompt]:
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

    def _written_pairs(self, examples: Examples) -> list[list[Reply]]:
        lm = self.writing_lm
        write = partial(self.sampler.write, lm, tokens=self.data.max_tokens)
        instructions = (self.spec.instruction, self.spec.opposite)
        return written_pairs(lm, examples["chats"], self.sampler.keys(examples), instructions, write)

    def _first_batch(self) -> Examples:
        """What the vector starts from. A resumed run writes the same pairs again, in the same batch."""
        batch = self.data.first_batch(_FIRST_REPLIES)
        if "chats" in batch:
            self._pairs = self._pairs or dict(zip(batch["ids"], self._written_pairs(batch), strict=True))
            batch["replies"] = [reply for identity in batch["ids"] for reply in self._pairs[identity]]
        return batch

    def samples_for(self, examples: Examples, is_held_out: bool) -> list[list[ScoredReply]]:
        if not (self._pairs or is_held_out):
            self._first_batch()
        if all(identity in self._pairs for identity in examples["ids"]):
            pairs = [self._pairs[identity] for identity in examples["ids"]]
        else:
            pairs = self._written_pairs(examples)
        return [[ScoredReply(reply) for reply in pair] for pair in pairs]

    def on_fit_start(self) -> None:
        if self.units.any():
            return
        notice("Reading the examples.")
        batch = self._first_batch()
        states = mean_states(self.running_lm, batch["replies"], self.candidates).cpu()
        is_target = batch["signs"] > 0
        names = [self._name(direction) if self.spec.labels else None for direction in range(len(self.vectors))]
        place, probes = probes_of(states, is_target, names, self.spec.instruction)
        self.probe_layer.fill_(self.candidates[place])
        self.probes.copy_(probes)
        self.tables["layers"] = []
        with progress("Trying layers", len(self.vectors) * len(self.candidates)) as advance:
            for direction, (search, side) in enumerate(zip(self._searches("validation"), is_target.T, strict=True)):
                differences = states[side].mean(0) - states[~side].mean(0)
                self._start(direction, search, differences.to(self.device), advance)
        self.as_on_the_first_rank(self.vectors, *self.buffers())
        for logger in media_loggers(self.trainer):
            log_figure(logger, "layers", over_layers(self.tables["layers"]), 0)

    def _start(self, direction: int, search: Search, differences: Tensor, advance: Callable[[int], None]) -> None:
        layer, pair, effects = search.best_layer(self.candidates, differences, advance)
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

    def _held_replies(self, batch_idx: int, count: int) -> tuple[list[Reply], list[float]]:
        """This rank's share of those along which the KL is held down, and each end's budget for it."""
        if self.keep_kl is not None:
            return [row.reply for row in self.anchor_replies(batch_idx, count)], [self.keep_kl] * 2
        pool = self._everyday_replies
        replies = [pool[place % len(pool)] for place in self.places_of_batch(batch_idx, count)]
        return replies, [budget.kl for budget in self._ends("validation")]

    def _preference_loss(self, ratios: Tensor, signs: Tensor) -> Tensor:
        """The two ends count alike, and what all texts share is taken out of their ratios."""
        if not self.spec.labels:
            return learning.preference_losses((ratios[::2] - ratios[1::2]) / 2, signs[::2]).mean()
        counts = self.rank_mean(torch.stack([signs > 0, signs < 0]).sum(1).float())
        weights = counts.all() * 0.5 / counts.clamp(min=1e-6)[(signs < 0).long()]
        return weights @ learning.preference_losses(ratios - self.rank_mean(weights @ ratios), signs)

    def _losses(self, batch: dict[str, Any], batch_idx: int) -> Iterator[tuple[Tensor, dict[str, Tensor]]]:
        """One at a time, so that only one graph is held, each with what it adds to the step's metrics."""
        lm = self.running_lm
        replies = _replies_of(batch)
        turn = self.batch_number(batch_idx)
        draw = float(uniforms((self.data.seed, "strength", self.global_step), 1)[0])
        strength = _LEAST_STRENGTH + draw * (_MOST_STRENGTH - _LEAST_STRENGTH)
        everyday, budgets = self._held_replies(batch_idx, max(len(replies) // _REPLIES_FOR_AN_EVERYDAY_ONE, 1))
        log_p = learning.plain_log_probs(lm, everyday)
        tokens = self.rank_mean(log_p.new_tensor(log_p.shape[1]))
        allowed = log_p.new_tensor(budgets)
        for direction, layer in enumerate(self.layers.tolist()):
            scale = strength * self.units[direction]
            readings = [self.data.against_the_grain(replies, direction, sign, turn) for sign in SIGNS]
            ratios = learning.log_ratios(lm, readings, layer, scale * self.vectors[direction])
            loss = self._preference_loss(ratios, batch["signs"][:, direction])
            yield loss, {"loss": loss}
            kl, penalty = learning.drift(lm, everyday, log_p, layer, scale * self.vectors[direction])
            kl = self.rank_mean(kl) / tokens / strength**2
            yield (self.penalties[direction].clone() * penalty).mean() / tokens, {"kl": kl.mean()}
            self.penalties[direction] = adapted_penalty(self.penalties[direction], kl, allowed)

    def training_step(self, batch: dict[str, Any], batch_idx: int) -> dict[str, Tensor]:
        gradient, metrics = torch.zeros_like(self.vectors), dict[str, Tensor]()
        with torch.autocast(self.device.type, enabled=False):
            for loss, own in self._losses(batch, batch_idx):
                gradient += torch.autograd.grad(loss, self.vectors)[0]
                metrics.update({name: metrics.get(name, 0) + x.detach() / len(gradient) for name, x in own.items()})
        return {**metrics, "loss": metrics["loss"] + (gradient * (self.vectors - self.vectors.detach())).sum()}

    def validation_step(self, batch: dict[str, Any], batch_idx: int) -> None:
        each = zip(self.layers.tolist(), self.units[:, None, None] * self.vectors, strict=True)
        ratios = torch.stack([learning.log_ratios(self.running_lm, [_replies_of(batch)] * 2, *one) for one in each], 1)
        values = torch.stack([ratios, batch["signs"].to(ratios)], 2)
        self.held_out.update(batch.get("rows"), values.view(len(values) // (1 if self.spec.labels else 2), -1))

    def _metrics(self, values: Tensor) -> dict[str, Tensor]:
        """The loss is minus the effect, on so many `prompts`. `auroc` is of the likelihood ratio, on held-out rows."""
        sides = values.view(-1, len(self.vectors), 2).unbind(1)
        metrics = {"auroc": torch.stack([auroc(one[:, 0], one[:, 1] > 0) for one in sides]).mean()}
        effects = self._effects
        if self.trainer.testing or self.trainer.sanity_checking:
            each = zip(self._searches("test"), self.layers.tolist(), self.kept, strict=True)
            effects = {"effect": torch.cat([search.effects([(layer, pair)]) for search, layer, pair in each]).mean()}
        if self.keep_kl is not None:
            metrics["keep_kl"] = values.new_tensor(self._worst_drift("test" if self.trainer.testing else "validation"))
        metrics["prompts"] = values.new_tensor(len(self._budget("validation").prompts))
        return {"loss": -effects["effect"], **effects, **metrics}

    def _worst_drift(self, split: Split) -> float:
        """The KL on the anchor, of the end that has the most."""
        drifts = []
        for layer, pair in zip(self.layers.tolist(), self.kept, strict=True):
            drifts += [self.anchor().drift(scaled(layer, vector, 1.0), split).mean for vector in pair]
        return max(drifts)

    def _of_unit_size(self, direction: int, pair: Tensor) -> Tensor:
        """A search for a strength then starts from the same place, whatever the last one found."""
        sizes = pair.square().mean(-1, keepdim=True).sqrt()
        return self.units[direction] * pair / sizes.clamp(min=1e-12)

    def _strongest(self, search: Search, layer: int, pair: Tensor, advance: Callable[[int], None]) -> Tensor:
        """Each of two vectors at its weight 1."""
        vectors = []
        for vector, budget in zip(pair, search.budgets, strict=True):
            guide_at = partial(scaled, layer, vector)
            scale = budget.scale_at_kl(guide_at, [1])
            if self.keep_kl is not None and scale:
                scale = self.anchor().strongest(guide_at, self.keep_kl, scale)
            vectors.append(vector * budget.fluent_scale(guide_at, [1], scale))
            advance(1)
        return torch.stack(vectors)

    def choose_strength(self) -> None:
        """Each end keeps the trained vector or the difference of means, whichever has more effect at its weight 1."""
        with progress("Choosing the strength", 4 * len(self.vectors)) as advance:
            effects, of_means = self._keep_the_best(advance)
        self._effects = {"effect": effects.mean(), "effect_of_means": of_means.mean()}
        self._refuse_no_effect(effects)

    def _keep_the_best(self, advance: Callable[[int], None]) -> tuple[Tensor, Tensor]:
        """The effects [directions, 2, prompts] of what it keeps, and of the difference of means."""
        found = []
        for direction, search in enumerate(self._searches("validation")):
            layer = int(self.layers[direction])
            means = self._strongest(search, layer, self._of_unit_size(direction, self.means[direction]), advance)
            trained = self._strongest(search, layer, self.units[direction] * self.vectors.detach()[direction], advance)
            self.means[direction] = means
            of_trained, of_means = search.effects([(layer, trained), (layer, means)])
            wins = (of_trained.mean(1) >= of_means.mean(1))[:, None]
            self.kept[direction] = trained.where(wins, means)
            found.append(torch.stack([of_trained.where(wins, of_means), of_means]))
        effects, of_means = torch.stack(found, 1)
        self.as_on_the_first_rank(self.kept, self.means, effects, of_means)
        return effects, of_means

    def _refuse_no_effect(self, effects: Tensor) -> None:
        for direction, own in enumerate(effects.mean(1)):
            if len(own) >= _PROMPTS_FOR_A_VERDICT and own.mean() <= 2 * own.std() / len(own) ** 0.5:
                ends = f"{self._name(direction)!r} from the rest" if self.spec.labels else "a pair's replies apart"
                raise DataError(
                    f"{self.lm.name} can tell {ends}, but no vector moves its own text that way within the budget of "
                    f"damage: the effect is {own.mean():.2f}, which may be chance. Try more examples, --model.prompts "
                    "on which the difference can show, or a higher --model.keep_kl and --model.kl."
                )
