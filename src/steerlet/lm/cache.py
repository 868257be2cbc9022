"""The one cache: each context's keys and values once, and each row's own. No other module knows `transformers`' caches.

Contexts are padded on the left, so slots are as far apart as their tokens are, which a sliding window relies on.
"""

import copy
from collections.abc import Iterator, Sequence
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import DynamicCache

from steerlet.lm.kernels import aligned

KeysValues = tuple[Tensor, Tensor]
_RECURRENT = ("conv_states", "recurrent_states")


class KVCache(DynamicCache):
    """Recurrent and convolutional layers keep their states in the base class, a copy for each row.

    Attributes:
        shared: For each attention layer, [contexts, heads, slots, D], which are never written to.
        own: For each, [rows, heads, slots, D]. They follow `shared`, and may have room for more.
        length: The slots that are filled, of both.
        positions: [rows]: how many tokens each row has.
        padding_mask: [rows, slots], False where a context is padded. With no padding it is None.
        slot: With fixed shapes, `length` as a tensor. Attention then reads all slots, and masks the empty ones.
        is_read_by_family: The family has attention code of its own, to which `update` gives whole rows.
        family_cache: What a family with a cache of another kind returned. It is used in place of this one.
        vectors: [rows, width] for each layer after which steering vectors are added.
        inputs: The embeddings of all tokens so far, where the LM will have to read them again.
    """

    def __init__(self, config: Any, positions: Tensor, is_read_by_family: bool) -> None:
        super().__init__(config=config)
        self.positions, self.is_read_by_family = positions, is_read_by_family
        self.shared: list[KeysValues] = []
        self.own: list[KeysValues] = []
        self.length = self.shared_length = self.next_layer = 0
        self.padding_mask: Tensor | None = None
        self.slot: Tensor | None = None
        self.inputs: Tensor | None = None
        self.family_cache: Any = None
        self.vectors: dict[int, Tensor] = {}
        # Rows lie in a grid of [contexts, copies]. Once some have left, `places` are those of the others.
        self.copies = 1
        self.places: Tensor | None = None
        self.firsts: Any = slice(None)

    def append(self, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor, KeysValues | None]:
        """Store the next attention layer's new keys and values. Give all of the rows' own, and the shared ones."""
        layer, self.next_layer = self.next_layer, self.next_layer + 1
        shared = self.shared[layer] if self.shared else None
        if layer == len(self.own):
            self.own.append((keys, values))
            return keys, values, shared
        own_keys, own_values = self.own[layer]
        if self.slot is not None:
            return (
                own_keys.index_copy_(2, self.own_slot, keys),
                own_values.index_copy_(2, self.own_slot, values),
                shared,
            )
        start = self.length - self.shared_length
        if (end := start + keys.shape[2]) > own_keys.shape[2]:
            self.own[layer] = _joined((own_keys[:, :, :start], own_values[:, :, :start]), (keys, values))
            return *self.own[layer], shared
        own_keys[:, :, start:end], own_values[:, :, start:end] = keys, values
        return own_keys[:, :, :end], own_values[:, :, :end], shared

    def update(self, key_states: Tensor, value_states: Tensor, *_: Any, **__: Any) -> KeysValues:
        """Our attention function appends them itself, after whatever else the family does to them."""
        if not self.is_read_by_family:
            return key_states, value_states
        keys, values, shared = self.append(key_states, value_states)
        return (keys, values) if shared is None else self._whole(shared, (keys, values))

    def get_seq_length(self, layer_idx: int = 0) -> Any:
        return self.length if self.slot is None else self.slot

    def get_mask_sizes(self, query_length: int, layer_idx: int = 0) -> tuple[int, int]:
        if self.slot is None:
            return self.length + query_length, 0
        return sum(part[0][0].shape[2] for part in (self.shared, self.own) if part), 0

    @property
    def is_compileable(self) -> bool:
        return self.slot is not None

    def by_context(self, x: Tensor) -> Tensor:
        """[rows, heads, Q, D] as [contexts, heads, copies · Q, D]."""
        if self.places is not None:
            grid = x.new_zeros(len(self.shared[0][0]) * self.copies, *x.shape[1:])
            x = grid.index_copy(0, self.places.to(x.device), x)
        return x if self.copies == 1 else x.unflatten(0, (-1, self.copies)).transpose(1, 2).flatten(2, 3)

    def by_row(self, x: Tensor) -> Tensor:
        """The inverse of `by_context`."""
        x = x if self.copies == 1 else x.unflatten(2, (self.copies, -1)).transpose(1, 2).flatten(0, 1)
        return x if self.places is None else x[self.places.to(x.device)]

    def first_of_each_context(self, x: Tensor) -> Tensor:
        return x[self.firsts if isinstance(self.firsts, slice) else self.firsts.to(x.device)]

    def _contexts(self) -> Tensor:
        """[rows]: each one's context."""
        places = torch.arange(len(self.positions), device=self.positions.device) if self.places is None else self.places
        return places // self.copies

    def _whole(self, shared: KeysValues, own: KeysValues) -> KeysValues:
        rows: Any = slice(None) if self.copies == 1 else self._contexts().to(shared[0].device)
        return _joined((shared[0][rows], shared[1][rows]), own)

    def recurrent_states(self) -> Iterator[Tensor]:
        """What recurrent and convolutional layers keep, and overwrite in place."""
        for layer in (self if self.family_cache is None else self.family_cache).layers:
            yield from (x for name in _RECURRENT for x in getattr(layer, name, {}).values() if x is not None)

    def branch(self, copies: int = 1, room: int = 0) -> Self:
        """`copies` rows for each of its own, with room for so many more tokens. It must have no shared part itself."""
        twin = copy.copy(self)
        twin.own, twin.family_cache = [], copy.deepcopy(self.family_cache)
        if any(hasattr(layer, _RECURRENT[0]) for layer in self.layers):
            twin.layers = copy.deepcopy(self.layers)
        if copies > 1:
            twin._take(torch.arange(len(self.positions), device=self.positions.device).repeat_interleave(copies))
        if copies == 1 and room:  # Nothing is shared, so one call of the kernel will do.
            twin.own = [(F.pad(k, (0, 0, 0, room)), F.pad(v, (0, 0, 0, room))) for k, v in self.own]
        elif self.own:
            twin.shared, twin.shared_length = self.own, self.length
            twin.copies, twin.firsts = copies, slice(None, None, copies)
            twin.own = [(_empty(k, copies, room), _empty(v, copies, room)) for k, v in self.own if room]
        return twin

    def fix_shapes(self) -> None:
        """From now on a step of one token reads and writes the same memory, as a CUDA graph needs."""
        self.slot, self.positions = self.positions.new_full((), self.length), self.positions.clone()
        self.own_slot = self.slot[None] - self.shared_length

    def free_shapes(self) -> None:
        if self.slot is not None:
            self.length, self.slot = int(self.slot), None

    def advance(self, count: int) -> None:
        """Every layer has appended so many tokens."""
        if self.slot is None:
            self.length, self.positions = self.length + count, self.positions + count
        else:
            for counter in (self.slot, self.own_slot, self.positions):
                counter += count

    def unshare(self) -> None:
        """Give each row a whole copy. It must have no room left."""
        if self.shared:
            own = self.own or [(_empty(k, self.copies, 0), _empty(v, self.copies, 0)) for k, v in self.shared]
            self.own = list(map(self._whole, self.shared, own))
        self.shared, self.shared_length, self.copies, self.places, self.firsts = [], 0, 1, None, slice(None)

    def _take(self, rows: Tensor) -> None:
        """All that is kept for each row, but for its keys and values."""
        self.reorder_cache(rows)
        if self.family_cache is not None:
            self.family_cache.reorder_cache(rows)
        self.positions = self.positions[rows]
        self.vectors = {layer: vector[rows] for layer, vector in self.vectors.items()}
        self.padding_mask, self.inputs = (x if x is None else x[rows] for x in (self.padding_mask, self.inputs))

    def select(self, rows: Tensor) -> None:
        """Go on with these rows. They may repeat, but contexts keep their order."""
        if self.shared:
            kept, contexts, counts = self._contexts()[rows].unique_consecutive(return_inverse=True, return_counts=True)
            if len(kept) < len(self.shared[0][0]):
                self.shared = _rows_of(self.shared, kept)
            self.copies, self.firsts = int(counts.max()), counts.cumsum(0) - counts
            places = contexts * self.copies + torch.arange(len(rows), device=rows.device) - self.firsts[contexts]
            self.places = None if len(rows) == len(kept) * self.copies else places
        self.own = _rows_of(self.own, rows)
        self._take(rows)


class JointCache(KVCache):
    """Several caches with no padding, for one step. Each keeps its own keys and values, so none is copied."""

    def __init__(self, members: list[KVCache]) -> None:
        self.__dict__.update(vars(first := members[0]), shared=[], own=[])
        self.members, self.sizes = members, [len(one.positions) for one in members]
        self.length, self.positions = max(x.length for x in members), torch.cat([x.positions for x in members])
        self.vectors = {}
        for layer, like in {layer: x[:1] for one in members for layer, x in one.vectors.items()}.items():
            zeros = (torch.zeros_like(like).expand(size, -1) for size in self.sizes)
            self.vectors[layer] = torch.cat(
                [x.vectors.get(layer, none) for x, none in zip(members, zeros, strict=True)]
            )
        if any(True for _ in first.recurrent_states()):
            states = zip(*(one.recurrent_states() for one in members), strict=True)
            self.layers = copy.deepcopy(first.layers, {id(same[0]): torch.cat(same) for same in states})
        for one in members:
            one.next_layer = 0
        self._cut_masks: list[tuple[Tensor, list[Tensor]]] = []

    def masks_of_members(self, mask: Tensor | None) -> Sequence[Tensor | None]:
        """Each member's part of a mask [rows, 1, 1, slots]. Layers share their masks, so each is cut once."""
        if mask is None:
            return [None] * len(self.members)
        for whole, parts in self._cut_masks:
            if whole is mask:
                return parts
        parts = []
        for member, rows in zip(self.members, self.sizes, strict=True):
            # All texts end in the last slot, so the end of the longest one's mask is that of each.
            parts.append(aligned(mask[:rows, ..., -member.length - 1 :]))
        self._cut_masks.append((mask, parts))
        return parts

    def advance(self, count: int) -> None:
        for joint, *own in zip(*(one.recurrent_states() for one in (self, *self.members)), strict=True):
            for state, part in zip(own, joint.split(self.sizes), strict=True):
                state.copy_(part)
        for one in self.members:
            one.advance(count)


def _empty(like: Tensor, copies: int, slots: int) -> Tensor:
    return like.new_zeros(len(like) * copies, like.shape[1], slots, like.shape[3])


def _joined(first: KeysValues, second: KeysValues) -> KeysValues:
    return torch.cat([first[0], second[0]], 2), torch.cat([first[1], second[1]], 2)


def _rows_of(layers: list[KeysValues], rows: Tensor) -> list[KeysValues]:
    return [(keys[rows.to(keys.device)], values[rows.to(keys.device)]) for keys, values in layers]
