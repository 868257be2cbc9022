"""A steering vector: it starts as a difference of means at the best layer, is trained, and keeps whichever wins."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from lightning.pytorch import Callback
from torch import Tensor, nn

from steerlet.calibration.anchor import adapted_penalty
from steerlet.calibration.strength import KL_TOKENS, MostKl, StrengthBudget, most_kl
from steerlet.calibration.trials import TRIAL_PROMPTS, TrialPrompts
from steerlet.callbacks.media import log_figure, media_loggers
from steerlet.callbacks.sampler import ScoredReply
from steerlet.console import notice, progress
from steerlet.data.prompts import read_prompts
from steerlet.data.settings import Split
from steerlet.datamodules.chats import Room
from steerlet.datamodules.contrasts import ContrastDataModule
from steerlet.datamodules.loaders import ExampleBatch
from steerlet.errors import DataError, UserError
from steerlet.evaluation.held_out import HeldOut
from steerlet.evaluation.plots import over_layers
from steerlet.generation.prompts import Prompt
from steerlet.guides.probe import auroc, mean_states
from steerlet.guides.vector import learning
from steerlet.guides.vector.guide import Directions, Vector, VectorSpec
from steerlet.guides.vector.pairs import written_pairs
from steerlet.guides.vector.probe import best_probes
from steerlet.guides.vector.search import SIGNS, Search, candidate_layers, scaled
from steerlet.keys import digest, uniforms
from steerlet.lightning_modules.anchored import AnchoredModule
from steerlet.lm.replies import Reply
from steerlet.lm.residual import decoder_layers

#: With fewer validation prompts, as in a trial run, no effect could be told from chance, so none is refused.
_PROMPTS_FOR_A_VERDICT = 16
#: An effect must be this many standard errors above 0.
_STANDARD_ERRORS_FOR_AN_EFFECT = 2
#: A batch has one reply for the KL penalty to every so many that it learns from.
_REPLIES_FOR_A_PENALISED_ONE = 4
#: Each step scales the vectors by a factor in this range, so that they also work at weights other than 1.
_LEAST_STRENGTH = 0.7
_MOST_STRENGTH = 1.2
#: The weight of the KL penalty at the first step. It then follows the KL.
_FIRST_PENALTY_WEIGHT = 0.5
#: The probes and the difference of means come from so many replies.
_FIRST_REPLIES = 256
#: The least root mean square that is divided by
_LEAST_SIZE = 1e-12


class _Penalised(NamedTuple):
    """The replies along which a step holds the KL down.

    Attributes:
        log_p: [1, tokens, vocabulary]: the plain LM's log-probabilities before each of their tokens.
        tokens: How many tokens they have, as a mean over the ranks.
        budgets: [2]: the KL that each end may have there, in nats a token.
    """

    replies: list[Reply]
    log_p: Tensor
    tokens: Tensor
    budgets: Tensor


class _Effects(NamedTuple):
    """How far steered replies lie toward their end, under the vectors that are kept and the difference of means."""

    of_kept: Tensor
    of_means: Tensor


def _replies_of(batch: ExampleBatch) -> list[Reply]:
    """A batch's replies: those that the DataModule gave, or else the LM's own pairs."""
    if "samples" not in batch:
        return batch["replies"]
    replies = []
    for pair in batch["samples"]:
        replies += [scored.reply for scored in pair]
    return replies


class VectorModule(AnchoredModule):
    """Trains steering vectors.

    Each direction has two vectors, since what best adds a quality is seldom the negative of what best removes it.

    Attributes:
        vectors: [directions, 2, width]: what is trained, in `units`.
        units: [directions]: the size of an entry of the first vectors, so that one learning rate suits any LM.
        kept: [directions, 2, width]: the vectors that the export holds, at weight 1. Each validation chooses them.
        means: The same for the difference of means.
        penalties: [directions, 2]: the weight of each vector's KL penalty.
        layers: [directions]: the layer after which each direction is added.
        probes: [directions, width + 1]: a linear judge of each direction, which reads the layer `probe_layer`.
    """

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
        is_blank = instruction is not None and not instruction.strip()
        if is_blank or (opposite and not instruction):
            raise UserError('give an instruction, as in --model.instruction "Answer like a pirate."')
        if instruction and instruction == opposite:
            raise UserError("model.opposite is the instruction itself, so a pair's two replies would be the same.")
        self.user_prompts = None
        if prompts:
            self.user_prompts = read_prompts(Path(prompts).expanduser(), takes_conversations=True)

        layer_count = len(decoder_layers(self.lm.model))
        if layer is None:
            self.candidates = candidate_layers(layer_count)
        elif layer in range(layer_count):
            self.candidates = [layer]
        else:
            raise UserError(f"model.layer is {layer}, but {self.lm.name} has the layers 0 to {layer_count - 1}.")

        self.asked_kl = kl
        self.spec = VectorSpec(
            lm=self.lm.name,
            fingerprint=self.lm.fingerprint,
            width=self.lm.model.config.get_text_config().hidden_size,
            layers=[],
            labels=[],
            poles=[],
            instruction=instruction,
            opposite=opposite,
        )
        self.held_out = HeldOut(self._metrics)
        self._budgets: dict[tuple[Split, str | None], StrengthBudget] = {}
        #: The LM's own pairs that the vector starts from, by their prompt's id
        self._pairs: dict[int, list[Reply]] = {}
        #: The mean effects that the last choice of a strength found, by their names as metrics
        self._effects: dict[str, Tensor] = {}

    @property
    def _instructions(self) -> tuple[str | None, str | None]:
        """The instruction of each end."""
        return (self.spec.instruction, self.spec.opposite)

    def task_of(self, data: ContrastDataModule, callbacks: Sequence[Callback]) -> dict[str, Any]:  # type: ignore[override]
        if data.reads_prompts != bool(self.spec.instruction):
            raise UserError("an instruction goes with ContrastDataModule(as_prompts=True), and the reverse.")
        if self.spec.instruction and not self.uses_template(data):
            raise UserError(
                f"an instruction needs a chat model, and {self.lm.name} is not read as one. Give an instruction-tuned "
                "--model.lm, or labelled texts and no instruction."
            )
        data.room = Room(data.max_tokens, "--data.max_tokens", instructions=self._instructions)
        task = {
            "chat": self.uses_template(data),
            "labels": list(data.poles),
            "poles": [list(pole) for pole in data.poles.values()],
        }
        if data.poles and data.class_names:
            task["numbered"] = data.class_names
        return task

    def build(self, **task: Any) -> None:
        self.spec = replace(self.spec, **task)
        self.kl = most_kl(self.asked_kl, task["chat"])
        directions = 1 + max((direction for direction, _ in self.spec.poles), default=0)
        width = self.spec.width
        self.vectors = nn.Parameter(torch.zeros(directions, 2, width))
        self.register_buffer("units", torch.zeros(directions))
        self.register_buffer("probes", torch.zeros(directions, width + 1))
        self.register_buffer("kept", torch.zeros(directions, 2, width))
        self.register_buffer("means", torch.zeros(directions, 2, width))
        self.register_buffer("penalties", torch.full((directions, 2), _FIRST_PENALTY_WEIGHT))
        self.register_buffer("layers", torch.zeros(directions, dtype=torch.long))
        self.register_buffer("probe_layer", torch.tensor(0))

    def fingerprint(self) -> dict[str, str]:
        return {**super().fingerprint(), "prompts": digest(repr(self.user_prompts))}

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
        """The guide for the run's samples. With labels, it steers toward the last."""
        label = self.spec.labels[-1] if self.spec.labels else None
        return self.guide().toward(label).times(weight)

    def _direction_name(self, direction: int) -> str:
        """The label at a direction's first end, or "toward" if there are no labels."""
        for label, pole in zip(self.spec.labels, self.spec.poles, strict=True):
            if pole == [direction, 1]:
                return label
        return "toward"

    # Trials, in which the LM answers prompts under a vector

    def shown_prompts(self, count: int) -> list[Prompt]:
        return self._trial_prompts("validation")[:count]

    def _trial_prompts(self, split: Split, instruction: str | None = None) -> list[Prompt]:
        prompts = TrialPrompts(self.user_prompts, self.spec.chat, self.data.chat_template_kwargs)
        return prompts.of(split, self.lm, instruction)

    def _budget(self, split: Split, instruction: str | None = None) -> StrengthBudget:
        """The budget of damage on a split's trial prompts, for the end that has that instruction."""
        lm = self.running_lm
        budget = self._budgets.get((split, instruction))
        if budget is not None and budget.lm.model is lm.model:
            return budget

        # Trial prompts are not the held-out examples. Only a run that asks for few of those, to be quick, has fewer.
        rows = max(min(self.data.wanted["validation"], TRIAL_PROMPTS), 2)
        if split == "train":  # The KL penalty draws on these at every step.
            rows *= 2
        tokens = 5 * self.data.max_tokens // 4  # Loops show only in longer text than it learns from.
        instructed = self._trial_prompts(split, instruction) if instruction else ()
        budget = StrengthBudget(lm, self._trial_prompts(split), tokens, self.kl, rows, instructed)
        self._budgets[split, instruction] = budget
        return budget

    def _budgets_of_ends(self, split: Split) -> list[StrengthBudget]:
        return [self._budget(split, instruction) for instruction in self._instructions]

    def _searches(self, split: Split) -> list[Search]:
        """A search for each direction."""
        budgets = self._budgets_of_ends(split)
        tokens = min(self.data.max_tokens, KL_TOKENS)
        return [Search(budgets, probe, int(self.probe_layer), tokens) for probe in self.probes]

    # The pairs that the LM writes under an instruction

    def _written_pairs(self, examples: ExampleBatch) -> list[list[Reply]]:
        lm = self.writing_lm
        write = partial(self.sampler.write, lm, tokens=self.data.max_tokens)
        return written_pairs(lm, examples["chats"], self.sampler.keys(examples), self._instructions, write)

    def _first_batch(self) -> ExampleBatch:
        """The examples that the vector starts from. A resumed run writes the same pairs again, in the same batch."""
        batch = self.data.balanced_batch(_FIRST_REPLIES)
        if "chats" in batch:
            if not self._pairs:
                self._pairs = dict(zip(batch["ids"], self._written_pairs(batch), strict=True))
            batch["replies"] = []
            for prompt_id in batch["ids"]:
                batch["replies"] += self._pairs[prompt_id]
        return batch

    def samples_for(self, examples: ExampleBatch, is_held_out: bool) -> list[list[ScoredReply]]:
        """A pair for each prompt. Those of the first batch are not written again."""
        if not self._pairs and not is_held_out:
            self._first_batch()
        if all(prompt_id in self._pairs for prompt_id in examples["ids"]):
            pairs = [self._pairs[prompt_id] for prompt_id in examples["ids"]]
        else:
            pairs = self._written_pairs(examples)
        return [[ScoredReply(first), ScoredReply(second)] for first, second in pairs]

    # The start: probes, and the difference of means at the best layer

    def on_fit_start(self) -> None:
        if self.units.any():  # The run is resumed.
            return
        notice("Reading the examples.")
        batch = self._first_batch()
        states = mean_states(self.running_lm, batch["replies"], self.candidates).cpu()  # [replies, candidates, width]
        is_target = batch["signs"] > 0  # [replies, directions]
        self._fit_probes(states, is_target)

        self.tables["layers"] = []
        with progress("Trying layers", len(self.vectors) * len(self.candidates)) as advance:
            for direction, search in enumerate(self._searches("validation")):
                is_first_end = is_target[:, direction]
                differences = states[is_first_end].mean(0) - states[~is_first_end].mean(0)  # [candidates, width]
                self._start_direction(direction, search, differences.to(self.device), advance)
        self.copy_from_first_rank(self.vectors, *self.buffers())
        for logger in media_loggers(self.trainer):
            log_figure(logger, "layers", over_layers(self.tables["layers"]), 0)

    def _fit_probes(self, states: Tensor, is_target: Tensor) -> None:
        labels: list[str | None] = [None]
        if self.spec.labels:
            labels = [self._direction_name(direction) for direction in range(len(self.vectors))]
        best = best_probes(states, is_target, labels, self.spec.instruction)
        self.probe_layer.fill_(self.candidates[best.layer_index])
        self.probes.copy_(best.weights)

    def _start_direction(
        self, direction: int, search: Search, differences: Tensor, advance: Callable[[int], None]
    ) -> None:
        """Choose a direction's layer, and set its vectors to the difference of means there."""
        choice = search.best_layer(self.candidates, differences, advance)
        name = self._direction_name(direction)
        for layer, effect in zip(self.candidates, choice.effects, strict=True):
            self.tables["layers"].append({"direction": name, "kl": search.budget.kl, "layer": layer, "effect": effect})
        subject = f"The vector for {name!r}" if self.spec.labels else "The vector"
        notice(f"{subject} goes after layer {choice.layer}.")

        self.layers[direction] = choice.layer
        self.units[direction] = choice.pair.square().mean().sqrt().clamp(min=_LEAST_SIZE)
        self.vectors.data[direction] = choice.pair / self.units[direction]
        # Each validation sets the strength of these two.
        self.means[direction] = choice.pair
        self.kept[direction] = choice.pair

    # Training

    @cached_property
    def _everyday_replies(self) -> list[Reply]:
        """The plain LM's replies to the training split's trial prompts. Each has a token or more."""
        budget = self._budget("train")
        tokens = min(KL_TOKENS, self.data.max_tokens)
        replies = budget.replies([], range(len(budget.prompts)), tokens)
        return [Reply(reply.context, reply.ids or [0]) for reply in replies]

    def _penalised(self, batch_idx: int, count: int) -> _Penalised:
        """This rank's next `count` replies for the KL penalty: the anchor's, or with no anchor everyday ones."""
        if self.keep_kl is not None:
            replies = [row.reply for row in self.anchor_replies(batch_idx, count)]
            budgets = [self.keep_kl, self.keep_kl]
        else:
            pool = self._everyday_replies
            replies = [pool[place % len(pool)] for place in self.places_of_batch(batch_idx, count)]
            budgets = [budget.kl for budget in self._budgets_of_ends("validation")]
        log_p = learning.plain_log_probs(self.running_lm, replies)
        tokens = self.rank_mean(log_p.new_tensor(log_p.shape[1]))
        return _Penalised(replies, log_p, tokens, log_p.new_tensor(budgets))

    def _strength_of_step(self) -> float:
        draw = float(uniforms((self.data.seed, "strength", self.global_step), 1)[0])
        return _LEAST_STRENGTH + draw * (_MOST_STRENGTH - _LEAST_STRENGTH)

    def _trained_pair(self, direction: int, strength: float) -> Tensor:
        """[2, width]: what a direction's trained vectors add to the residual stream at that strength."""
        return strength * self.units[direction] * self.vectors[direction]

    def _preference_loss(
        self, batch: ExampleBatch, batch_idx: int, direction: int, layer: int, strength: float
    ) -> Tensor:
        """A direction's loss for making each reply likelier under its own end's vector than under the other."""
        replies = _replies_of(batch)
        batch_number = self.batch_number(batch_idx)
        readings = [self.data.with_opposing_prompt(replies, direction, sign, batch_number) for sign in SIGNS]
        ratios = learning.log_ratios(self.running_lm, readings, layer, self._trained_pair(direction, strength))
        signs = batch["signs"][:, direction]
        if self.spec.labels:
            return learning.labelled_preference_loss(ratios, signs, self.rank_mean)
        return learning.pair_preference_loss(ratios, signs)

    def _gradient_of(self, loss: Tensor) -> Tensor:
        """The loss's gradient at the vectors. Taking it frees the loss's graph."""
        return torch.autograd.grad(loss, self.vectors)[0]

    def training_step(self, batch: ExampleBatch, batch_idx: int) -> dict[str, Tensor]:
        """Lower each direction's preference loss and KL penalty.

        Every one of those terms has a graph through the whole LM. So that only one graph is held at a time, each
        term's gradient is taken as soon as the term is known, and not by one backward pass of their sum.
        """
        directions = len(self.vectors)
        strength = self._strength_of_step()
        gradient = torch.zeros_like(self.vectors)
        mean_loss = gradient.new_zeros(())
        mean_kl = gradient.new_zeros(())
        with torch.autocast(self.device.type, enabled=False):
            penalised = self._penalised(batch_idx, max(len(_replies_of(batch)) // _REPLIES_FOR_A_PENALISED_ONE, 1))
            for direction, layer in enumerate(self.layers.tolist()):
                loss = self._preference_loss(batch, batch_idx, direction, layer, strength)
                gradient += self._gradient_of(loss)
                mean_loss += loss.detach() / directions

                pair = self._trained_pair(direction, strength)
                moved = learning.kl_penalty(self.running_lm, penalised.replies, penalised.log_p, layer, pair)
                weighted_penalty = (self.penalties[direction] * moved.penalty).mean() / penalised.tokens
                gradient += self._gradient_of(weighted_penalty)

                # KL grows as the square of the strength, so this is each end's KL a token at strength 1.
                kl = self.rank_mean(moved.kl) / penalised.tokens / strength**2  # [2]
                self.penalties[direction] = adapted_penalty(self.penalties[direction], kl, penalised.budgets)
                mean_kl += kl.mean() / directions

        # Lightning still runs a backward pass, in which it averages over ranks and accumulates batches. This term
        # hands it the gradient: g · (v − stop_gradient(v)) has the value 0, and the gradient g.
        carrier = (gradient * (self.vectors - self.vectors.detach())).sum()
        return {"loss": mean_loss + carrier, "kl": mean_kl}

    # Validation

    def validation_step(self, batch: ExampleBatch, batch_idx: int) -> None:
        replies = _replies_of(batch)
        ratios_by_direction = []
        for direction, layer in enumerate(self.layers.tolist()):
            pair = self._trained_pair(direction, 1.0)
            ratios_by_direction.append(learning.log_ratios(self.running_lm, [replies, replies], layer, pair))
        ratios = torch.stack(ratios_by_direction, 1)  # [replies, directions]
        values = torch.stack([ratios, batch["signs"].to(ratios)], 2)  # [replies, directions, 2]
        replies_in_a_row = 1 if self.spec.labels else 2
        self.held_out.update(batch.get("rows"), values.view(len(replies) // replies_in_a_row, -1))

    def _metrics(self, values: Tensor) -> dict[str, Tensor]:
        """The held-out metrics, from the values of every `validation_step`.

        The `loss` is minus the `effect`, on so many `prompts`. `auroc` is of the likelihood ratio, on held-out rows.
        """
        aurocs = []
        for of_direction in values.view(-1, len(self.vectors), 2).unbind(1):
            ratios, signs = of_direction.unbind(1)
            aurocs.append(auroc(ratios, signs > 0))

        effects = self._effects
        if self.trainer.testing or self.trainer.sanity_checking:
            effects = {"effect": self._effect_on_test_prompts()}
        metrics = {"loss": -effects["effect"], **effects, "auroc": torch.stack(aurocs).mean()}
        if self.keep_kl is not None:
            split: Split = "test" if self.trainer.testing else "validation"
            metrics["keep_kl"] = values.new_tensor(self._highest_anchor_kl(split))
        metrics["prompts"] = values.new_tensor(len(self._budget("validation").prompts))
        return metrics

    def _effect_on_test_prompts(self) -> Tensor:
        effects = []
        for search, layer, pair in zip(self._searches("test"), self.layers.tolist(), self.kept, strict=True):
            effects.append(search.effects(layer, [pair]))
        return torch.cat(effects).mean()

    def _highest_anchor_kl(self, split: Split) -> float:
        """The KL on the anchor, of the end that has the most."""
        kls = []
        for layer, pair in zip(self.layers.tolist(), self.kept, strict=True):
            for vector in pair:
                kls.append(self.anchor().drift(scaled(layer, vector, 1.0), split).mean)
        return max(kls)

    # Choosing weight 1

    def choose_strength(self) -> None:
        """Each end keeps the trained vector or the difference of means, whichever has more effect at its weight 1."""
        vectors_in_a_direction = 4  # Two ends, each trained and untrained
        by_direction = []
        with progress("Choosing the strength", vectors_in_a_direction * len(self.vectors)) as advance:
            for direction, search in enumerate(self._searches("validation")):
                by_direction.append(self._keep_the_better(direction, search, advance))
        of_kept = torch.stack([effects.of_kept for effects in by_direction])  # [directions, 2, prompts]
        of_means = torch.stack([effects.of_means for effects in by_direction])
        self.copy_from_first_rank(self.kept, self.means, of_kept, of_means)
        self._effects = {"effect": of_kept.mean(), "effect_of_means": of_means.mean()}
        self._refuse_no_effect(of_kept)

    def _keep_the_better(self, direction: int, search: Search, advance: Callable[[int], None]) -> _Effects:
        """Set a direction's `means` and `kept` at weight 1, and give the effects [2, prompts] of both."""
        layer = int(self.layers[direction])
        # Back at the size of a unit, the search for a strength starts from the same place, whatever the last one found.
        sizes = self.means[direction].square().mean(-1, keepdim=True).sqrt()  # [2, 1]
        unit_means = self.units[direction] * self.means[direction] / sizes.clamp(min=_LEAST_SIZE)
        means = self._at_weight_one(search, layer, unit_means, advance)
        trained = self._at_weight_one(search, layer, self._trained_pair(direction, 1.0).detach(), advance)

        of_trained, of_means = search.effects(layer, [trained, means])
        trained_wins = (of_trained.mean(1) >= of_means.mean(1))[:, None]  # [2, 1]
        self.means[direction] = means
        self.kept[direction] = torch.where(trained_wins, trained, means)
        return _Effects(torch.where(trained_wins, of_trained, of_means), of_means)

    def _at_weight_one(self, search: Search, layer: int, pair: Tensor, advance: Callable[[int], None]) -> Tensor:
        """Each of two vectors at the largest scale that keeps to its end's KL, to the anchor, and to fluent text."""
        vectors = []
        for vector, budget in zip(pair, search.budgets, strict=True):
            guide_at = partial(scaled, layer, vector)
            scale = budget.scale_at_kl(guide_at, [1])
            if self.keep_kl is not None and scale:
                scale = self.anchor().strongest(guide_at, self.keep_kl, scale)
            vectors.append(vector * budget.fluent_scale(guide_at, [1], scale))
            advance(1)
        return torch.stack(vectors)

    def _refuse_no_effect(self, effects: Tensor) -> None:
        """Stop the run if a direction's effect may be chance. `effects` is [directions, 2, prompts]."""
        for direction, by_prompt in enumerate(effects.mean(1)):
            if len(by_prompt) < _PROMPTS_FOR_A_VERDICT:
                continue
            standard_error = by_prompt.std() / len(by_prompt) ** 0.5
            if by_prompt.mean() <= _STANDARD_ERRORS_FOR_AN_EFFECT * standard_error:
                ends = "a pair's replies apart"
                if self.spec.labels:
                    ends = f"{self._direction_name(direction)!r} from the rest"
                raise DataError(
                    f"{self.lm.name} can tell {ends}, but no vector moves its own text that way within the budget of "
                    f"damage: the effect is {by_prompt.mean():.2f}, which may be chance. Try more examples, "
                    "--model.prompts on which the difference can show, or a higher --model.keep_kl and --model.kl."
                )
