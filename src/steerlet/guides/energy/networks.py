"""The energy networks that read a transformer's states (Deng et al., ICLR 2020, arXiv 2004.11714).

Each maps prefixes and their continuations, in the LM's token ids, to scores s = −E of shape
[prefixes, continuations]. None is told which continuation is real, so real and sampled text get the same treatment. A
continuation counts up to its first EOS: past that point real text has nothing to compare with.

Each starts with s = 0, which is the LM itself.
"""

from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from steerlet.guides.energy.encoder_input import EncoderInput, InputRow
from steerlet.guides.energy.lexical import LexicalEnergy
from steerlet.guides.standardised import Standardised
from steerlet.lm.forward import Forward
from steerlet.lm.frozen import FrozenLM
from steerlet.lm.linear import fuse_elementwise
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
    """A projection of zeros to one number, of states that are first standardised by the moments of `states`."""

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

    def layout(self, prefix: Ids, continuations: list[Ids]) -> list[InputRow]:
        """The backbone's input for each continuation."""
        raise NotImplementedError

    def _total_gain(self, length: int) -> float:
        """What the projection of the mean state is multiplied by, for a continuation of `length` tokens."""
        return self._GAIN_PER_TOKEN * length if self.sums else self._GAIN

    def score_like(self, other: "TransformerEnergy", length: int) -> None:
        """Copy the other's projection, scaled so that continuations of `length` tokens keep their scores."""
        scaled = {}
        for name, weights in other.projection.state_dict().items():
            scaled[name] = weights * other._total_gain(length) / self._total_gain(length)
        self.projection.load_state_dict(scaled)

    def visible_part(self, prefix: Ids) -> Ids:
        """The end of a prefix, which is all of it that the network reads."""
        if self.context_tokens is None:
            return prefix
        return prefix[max(len(prefix) - self.context_tokens, 0) :]

    def per_token(self, states: Tensor) -> Tensor:
        """With `sums`, each token's term of s, from top-layer states [..., width]."""
        with torch.autocast(states.device.type, enabled=False):
            return self._GAIN_PER_TOKEN * self.projection(states.float())[..., 0]

    def _states(self, prefixes: list[Ids], continuations: list[list[Ids]]) -> tuple[Tensor, Tensor]:
        """The top layer [rows, T, width], and which positions are pooled [rows, T]. Each continuation is a row."""
        rows = []
        for prefix, group in zip(prefixes, continuations, strict=True):
            rows += self.layout(self.visible_part(prefix), [self.tokens.through_eos(ids) for ids in group])
        device = self.projection.weight.device
        padding = getattr(self.backbone.config, "pad_token_id", None) or 0
        inputs = [torch.tensor(row.read + row.pooled) for row in rows]
        ids = pad_sequence(inputs, batch_first=True, padding_value=padding).to(device)

        starts = torch.tensor([len(row.read) for row in rows], device=device)
        ends = torch.tensor([len(row.read) + len(row.pooled) for row in rows], device=device)
        positions = torch.arange(ids.shape[1], device=device)
        present = positions < ends[:, None]
        is_pooled = present & (positions >= starts[:, None])
        return self._top_layer(ids, present, group_size=len(continuations[0])), is_pooled

    def _top_layer(self, ids: Tensor, present: Tensor, group_size: int) -> Tensor:
        return self.backbone(input_ids=ids, attention_mask=present.long()).last_hidden_state

    def forward(self, prefixes: list[Ids], continuations: list[list[Ids]]) -> Tensor:
        states, is_pooled = self._states(prefixes, continuations)
        if self.sums:
            return (self.per_token(states) * is_pooled).sum(1).view(len(prefixes), -1)
        with torch.autocast(states.device.type, enabled=False):  # In bf16, scores would tie.
            totals = (states.float() * is_pooled[..., None]).sum(1)  # [rows, width]
            means = totals / is_pooled.sum(1, keepdim=True).clamp(min=1)
            return self._GAIN * self.projection(means).view(len(prefixes), -1)


class BidirectionalEnergy(TransformerEnergy):
    """The paper's BiT: any Hugging Face encoder."""

    def __init__(
        self, backbone: Any, tokens: Tokens, context_tokens: int | None, encoder_tokens: Tokens, sums: bool = False
    ) -> None:
        if getattr(backbone, "pooler", None) is not None:
            backbone.pooler = None  # It would get no gradient, which DDP rejects.
        super().__init__(backbone, tokens, context_tokens, sums)
        self.input = EncoderInput(tokens, encoder_tokens, backbone.config)

    def layout(self, prefix: Ids, continuations: list[Ids]) -> list[InputRow]:
        return self.input.layout(prefix, continuations)


class CausalEnergy(TransformerEnergy):
    """The paper's UniT: a copy of the LM, without its output layer."""

    #: The fewest candidates whose prefix is read once. The number of passes then depends on the texts.
    least_sharing: float = 4

    def __init__(self, backbone: Any, tokens: Tokens, context_tokens: int | None, sums: bool = False) -> None:
        backbone.config.use_cache = False
        super().__init__(fuse_elementwise(backbone), tokens, context_tokens, sums)

    @classmethod
    def on_lm(cls, lm: FrozenLM, rank: int, context_tokens: int | None, sums: bool) -> Self:
        """An adapter on the frozen LM's own weights. Its last norm is shared too, so the projection standardises."""
        network = cls(sharing_lm(lm).base_model, lm.tokens, context_tokens, sums)
        network.projection = _StandardisedProjection(probe_states(network.backbone, lm.tokens))
        with_lora(network.backbone, rank)
        return network

    def layout(self, prefix: Ids, continuations: list[Ids]) -> list[InputRow]:
        return [InputRow(read=self.tokens.after_bos(prefix), pooled=ids) for ids in continuations]

    def _top_layer(self, ids: Tensor, present: Tensor, group_size: int) -> Tensor:
        """The top layer. In scoring, what a prefix's candidates all start with is read once."""
        if torch.is_grad_enabled() or group_size < self.least_sharing:
            return super()._top_layer(ids, present, group_size)
        # No mask is needed: padding comes last, and is never attended to.
        forward = Forward(self.backbone)
        groups = []
        for rows in ids.split(group_size):
            is_common = (rows == rows[0]).all(0)[:-1]  # The last position is left for each row's own pass.
            shared_tokens = int(is_common.cumprod(0).sum())
            cache = forward.new_cache(1, ids.device)
            states = []
            if shared_tokens:
                shared_states = forward(cache, rows[:1, :shared_tokens])[1]
                states.append(shared_states.expand(len(rows), -1, -1))
            states.append(forward(cache.branch(len(rows)), rows[:, shared_tokens:])[1])
            groups.append(torch.cat(states, dim=1))
        return torch.cat(groups)

    def running(self, prefixes: list[Ids], continuations: list[list[Ids]]) -> Tensor:
        """With `sums`, s after each token, as [prefixes, continuations, T]. It stays as it is past a text's end."""
        states, is_pooled = self._states(prefixes, continuations)
        totals = (self.per_token(states) * is_pooled).cumsum(1)  # [rows, prefix + T]
        # Prefixes differ in length, so each row is read from where its continuation starts.
        starts = is_pooled.int().argmax(1, keepdim=True)
        longest = int(is_pooled.sum(1).max())
        positions = starts + torch.arange(longest, device=is_pooled.device)
        running = totals.gather(1, positions.clamp(max=totals.shape[1] - 1))
        return running.unflatten(0, (len(prefixes), -1))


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
        text = prefix + continuation
        seen: set[tuple[int, ...]] = set()
        flags = []
        for end in range(1, len(text) + 1):
            is_repeat = [False] * len(self._REPEAT_LENGTHS)
            for column, n in enumerate(self._REPEAT_LENGTHS):
                if n <= end:
                    gram = tuple(text[end - n : end])
                    is_repeat[column] = gram in seen
                    seen.add(gram)
            flags.append(is_repeat)
        return flags[len(prefix) :]

    def forward(self, prefixes: list[Ids], continuations: list[list[Ids]], reading: Reading | None = None) -> Tensor:
        """The scores s. `reading` is the LM's teacher-forced pass over the continuations, if it was made already."""
        return self._per_token(prefixes, continuations, reading).sum(-1)

    def running(self, prefixes: list[Ids], continuations: list[list[Ids]], reading: Reading | None = None) -> Tensor:
        """s after each token, as [prefixes, continuations, T]. It stays as it is past a text's end."""
        return self._per_token(prefixes, continuations, reading).cumsum(-1)

    def _per_token(self, prefixes: list[Ids], continuations: list[list[Ids]], reading: Reading | None) -> Tensor:
        """Each token's term of s, as [prefixes, continuations, T]. It is 0 past a text's end."""
        device = self.projection.weight.device
        groups = []
        lengths = []
        for group in continuations:
            texts = [self.tokens.through_eos(ids) for ids in group]
            groups.append(texts)
            lengths.append([len(ids) for ids in texts])
        longest = reading.states.shape[2] if reading else max(map(max, lengths))

        padded = []
        repeats = []
        for prefix, group in zip(prefixes, groups, strict=True):
            rows = [ids + [0] * (longest - len(ids)) for ids in group]
            padded.append(rows)
            repeats.append([self._repeats(prefix, ids) for ids in rows])
        if reading is None:
            contexts = [self.tokens.after_bos(prefix) for prefix in prefixes]
            reading = self.lm.teacher_force(contexts, torch.tensor(padded, device=device))

        nats = torch.stack([reading.log_probs, reading.entropies], dim=-1) / self._NATS
        statistics = torch.cat([nats, torch.tensor(repeats, device=device)], dim=-1)  # [..., T, 2 + repeat lengths]
        with torch.autocast(device.type, enabled=False):
            hidden = self.from_state(self.norm(reading.states.asinh())) + self.from_statistics(statistics)
            per_token = self.projection(nn.functional.gelu(hidden))[..., 0]
        is_in_text = torch.arange(longest, device=device) < torch.tensor(lengths, device=device)[..., None]
        return per_token * is_in_text


EnergyNetwork = BidirectionalEnergy | CausalEnergy | LightEnergy | LexicalEnergy
