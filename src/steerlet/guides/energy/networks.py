"""The energy networks that read a transformer's states.

Each maps prefixes and their continuations, in the LM's token ids, to scores s = −E of shape
[prefixes, continuations]. None is told which continuation is real, so real and sampled text get the same treatment. A
continuation counts up to its first EOS: past that point real text has nothing to compare with.

Each starts with s = 0, which is the LM itself.
"""

from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from steerlet.guides.energy.encoder_input import EncoderInput
from steerlet.guides.energy.lexical import LexicalEnergy
from steerlet.guides.standardised import Standardised
from steerlet.lm.forward import Forward
from steerlet.lm.frozen import FrozenLM
from steerlet.lm.linear import fuse_activations
from steerlet.lm.reading import Reading
from steerlet.networks.backbones import probe_states
from steerlet.networks.lora import sharing_lm, with_lora
from steerlet.tokenization.tokens import Ids, Tokens


def _zero_projection(width: int) -> nn.Linear:
    projection = nn.Linear(width, 1)
    nn.init.zeros_(projection.weight)
    nn.init.zeros_(projection.bias)
    return projection


class _StandardisedProjection(nn.Linear):
    def __init__(self, states: Tensor) -> None:
        super().__init__(states.shape[1], 1, device=states.device)
        self.load_state_dict(_zero_projection(states.shape[1]).state_dict())
        self.standardised = Standardised(states.shape[1]).to(states.device).fit(states)

    def forward(self, states: Tensor) -> Tensor:
        return super().forward(self.standardised(states))


class TransformerEnergy(nn.Module):
    """A transformer's top layer, mean-pooled over the continuation and projected to one number.

    With `sums`, tokens add up in place of being averaged, as the log-ratio of a prefix grows with its length.
    """

    # The projection starts at 0 and learns at the backbone's low rate. The gain lets it reach a log-ratio's scale soon.
    _GAIN = 4.0
    _GAIN_PER_TOKEN = 0.2

    def __init__(self, backbone: Any, tokens: Tokens, context_tokens: int | None, sums: bool = False) -> None:
        super().__init__()
        self.sums = sums
        self.backbone = backbone
        self.tokens = tokens
        self.context_tokens = context_tokens
        self.projection = _zero_projection(backbone.config.get_text_config().hidden_size)

    def layout(self, prefix: Ids, continuations: list[Ids]) -> list[tuple[Ids, Ids]]:
        """For each continuation, the backbone's ids that are only read, and those that are pooled as well."""
        raise NotImplementedError

    def score_like(self, other: "TransformerEnergy", tokens: int) -> None:
        """Take its projection, scaled so that continuations of so many tokens keep their scores."""
        own, theirs = (self._GAIN_PER_TOKEN * tokens if one.sums else self._GAIN for one in (self, other))
        self.projection.load_state_dict({name: p * theirs / own for name, p in other.projection.state_dict().items()})

    def seen(self, prefix: Ids) -> Ids:
        return prefix if self.context_tokens is None else prefix[max(len(prefix) - self.context_tokens, 0) :]

    def per_token(self, states: Tensor) -> Tensor:
        with torch.autocast(states.device.type, enabled=False):
            return self._GAIN_PER_TOKEN * self.projection(states.float())[..., 0]

    def _states(self, prefixes: list[Ids], continuations: list[list[Ids]]) -> tuple[Tensor, Tensor]:
        """The top layer, and which of its positions are pooled."""
        rows = []
        for prefix, group in zip(prefixes, continuations, strict=True):
            rows += self.layout(self.seen(prefix), [self.tokens.through_eos(ids) for ids in group])
        device = self.projection.weight.device
        padding = getattr(self.backbone.config, "pad_token_id", None) or 0
        ids = pad_sequence([torch.tensor(read + pooled) for read, pooled in rows], True, padding).to(device)
        starts, ends = torch.tensor([(len(read), len(read + pooled)) for read, pooled in rows], device=device).T
        positions = torch.arange(ids.shape[1], device=device)
        present = positions < ends[:, None]
        return self._top_layer(ids, present, len(continuations[0])), present & (positions >= starts[:, None])

    def _top_layer(self, ids: Tensor, present: Tensor, group_size: int) -> Tensor:
        return self.backbone(input_ids=ids, attention_mask=present.long()).last_hidden_state

    def forward(self, prefixes: list[Ids], continuations: list[list[Ids]]) -> Tensor:
        states, pooled = self._states(prefixes, continuations)
        if self.sums:
            return (self.per_token(states) * pooled).sum(1).view(len(prefixes), -1)
        with torch.autocast(states.device.type, enabled=False):  # In bf16, scores would tie.
            mean = (states.float() * pooled[..., None]).sum(1) / pooled.sum(1, keepdim=True).clamp(min=1)
            return self._GAIN * self.projection(mean).view(len(prefixes), -1)


class BidirectionalEnergy(TransformerEnergy):
    """The paper's BiT: any Hugging Face encoder."""

    def __init__(
        self, backbone: Any, tokens: Tokens, context_tokens: int | None, encoder_tokens: Tokens, sums: bool = False
    ) -> None:
        if getattr(backbone, "pooler", None) is not None:
            backbone.pooler = None  # It would get no gradient, which DDP rejects.
        super().__init__(backbone, tokens, context_tokens, sums)
        self.input = EncoderInput(tokens, encoder_tokens, backbone.config)

    def layout(self, prefix: Ids, continuations: list[Ids]) -> list[tuple[Ids, Ids]]:
        return self.input.layout(prefix, continuations)


class CausalEnergy(TransformerEnergy):
    """The paper's UniT: a copy of the LM, without its output layer."""

    #: The fewest candidates whose prefix is read once. The number of passes then depends on the texts.
    least_sharing: float = 4

    def __init__(self, backbone: Any, tokens: Tokens, context_tokens: int | None, sums: bool = False) -> None:
        backbone.config.use_cache = False
        super().__init__(fuse_activations(backbone), tokens, context_tokens, sums)

    @classmethod
    def on_lm(cls, lm: FrozenLM, rank: int, context_tokens: int | None, sums: bool) -> Self:
        """An adapter on the frozen LM's own weights. Its last norm is shared too, so the projection standardises."""
        network = cls(sharing_lm(lm).base_model, lm.tokens, context_tokens, sums)
        network.projection = _StandardisedProjection(probe_states(network.backbone, lm.tokens))
        with_lora(network.backbone, rank)
        return network

    def layout(self, prefix: Ids, continuations: list[Ids]) -> list[tuple[Ids, Ids]]:
        return [(self.tokens.after_bos(prefix), ids) for ids in continuations]

    def _top_layer(self, ids: Tensor, present: Tensor, group_size: int) -> Tensor:
        """In scoring, what a prefix's candidates all start with is read once. Padding comes last, and is never seen."""
        if torch.is_grad_enabled() or group_size < self.least_sharing:
            return super()._top_layer(ids, present, group_size)
        groups, forward = [], Forward(self.backbone)
        for rows in ids.split(group_size):
            shared, cache = int((rows == rows[0]).all(0)[:-1].cumprod(0).sum()), forward.new_cache(1, ids.device)
            parts = [forward(cache, rows[:1, :shared])[1].expand(len(rows), -1, -1)] if shared else []
            groups.append(torch.cat([*parts, forward(cache.branch(len(rows)), rows[:, shared:])[1]], dim=1))
        return torch.cat(groups)

    def running(self, prefixes: list[Ids], continuations: list[list[Ids]]) -> Tensor:
        """With `sums`, s after each token, as [prefixes, continuations, T]. It stays as it is past a text's end."""
        states, pooled = self._states(prefixes, continuations)
        totals = (self.per_token(states) * pooled).cumsum(1)
        places = pooled.int().argmax(1, keepdim=True) + torch.arange(int(pooled.sum(1).max()), device=pooled.device)
        return totals.gather(1, places.clamp(max=totals.shape[1] - 1)).unflatten(0, (len(prefixes), -1))


class LightEnergy(nn.Module):
    """A sum over tokens of an MLP on the frozen LM's state, log-probability and entropy, and on what repeats."""

    sums = True
    _REPEAT_LENGTHS = (1, 2, 4)
    _NATS = 5.0  # Brings log-probabilities and entropies near the scale of the normalised state.

    def __init__(self, lm: FrozenLM, width: int = 256) -> None:
        super().__init__()
        self.lm = lm
        self.tokens = lm.tokens
        state_width = lm.width
        # LMs have a few state dimensions that dwarf the rest, so the state is squashed before it is normalised.
        self.norm = nn.LayerNorm(state_width)
        self.from_state = nn.Linear(state_width, width)
        self.from_statistics = nn.Linear(2 + len(self._REPEAT_LENGTHS), width)
        self.projection = _zero_projection(width)

    def _repeats(self, prefix: Ids, continuation: Ids) -> list[list[bool]]:
        """For each token of the continuation, whether the n-grams that end in it came before."""
        text, seen, flags = prefix + continuation, set[tuple[int, ...]](), []
        for end in range(1, len(text) + 1):
            grams = [tuple(text[end - n : end]) if end >= n else () for n in self._REPEAT_LENGTHS]
            flags.append([gram in seen for gram in grams])
            seen.update(filter(None, grams))
        return flags[len(prefix) :]

    def forward(self, prefixes: list[Ids], continuations: list[list[Ids]], reading: Reading | None = None) -> Tensor:
        """`reading` is what the LM made of the continuations, where that is known already."""
        return self._per_token(prefixes, continuations, reading).sum(-1)

    def running(self, prefixes: list[Ids], continuations: list[list[Ids]], reading: Reading | None = None) -> Tensor:
        """s after each token, as [prefixes, continuations, T]. It stays as it is past a text's end."""
        return self._per_token(prefixes, continuations, reading).cumsum(-1)

    def _per_token(self, prefixes: list[Ids], continuations: list[list[Ids]], reading: Reading | None) -> Tensor:
        device = self.projection.weight.device
        cut = [[self.tokens.through_eos(ids) for ids in group] for group in continuations]
        lengths = torch.tensor([[len(ids) for ids in group] for group in cut], device=device)
        longest = reading.states.shape[2] if reading else max(len(ids) for group in cut for ids in group)
        padded = [[ids + [0] * (longest - len(ids)) for ids in group] for group in cut]
        contexts = [self.tokens.after_bos(prefix) for prefix in prefixes]
        reading = reading or self.lm.teacher_force(contexts, torch.tensor(padded, device=device))
        repeats = [
            [self._repeats(prefix, ids) for ids in group] for prefix, group in zip(prefixes, padded, strict=True)
        ]
        nats = torch.stack([reading.log_probs, reading.entropies], dim=-1) / self._NATS
        statistics = torch.cat([nats, torch.tensor(repeats, device=device)], dim=-1)
        with torch.autocast(device.type, enabled=False):
            hidden = self.from_state(self.norm(reading.states.asinh())) + self.from_statistics(statistics)
            per_token = self.projection(nn.functional.gelu(hidden))[..., 0]
        return per_token * (torch.arange(longest, device=device) < lengths[..., None])


EnergyNetwork = BidirectionalEnergy | CausalEnergy | LightEnergy | LexicalEnergy
