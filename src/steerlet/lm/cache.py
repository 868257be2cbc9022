"""The one cache: each context's keys and values once, and each row's own. No other module knows `transformers`' caches.

Contexts are padded on the left, so slots are as far apart as their tokens are, which a sliding window relies on.
"""

import copy
from collections.abc import Iterator
from typing import Any, NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import DynamicCache

_RECURRENT_STATES = ("conv_states", "recurrent_states")


class KeysValues(NamedTuple):
    """An attention layer's keys and values, each [texts, heads, slots, D]."""

    keys: Tensor
    values: Tensor


class Attended(NamedTuple):
    """What rows attend to in one layer: their own keys and values, and before those any that contexts share."""

    own: KeysValues
    shared: KeysValues | None


class KVCache(DynamicCache):
    """The keys and values of a batch of rows. Recurrent and convolutional layers keep their states in the base class.

    Rows that share contexts lie in a grid of [contexts, copies], in which rows that have left leave gaps.

    Attributes:
        shared: For each attention layer, [contexts, heads, slots, D], which are never written to.
        own: For each, [rows, heads, slots, D]. They follow `shared`, and may have room for more.
        length: The slots that are filled, of both.
        shared_length: Those of `shared` alone.
        next_layer: How many attention layers have appended in this pass.
        positions: [rows]: how many tokens each row has.
        padding_mask: [rows, slots], False where a context is padded. With no padding it is None.
        slot: With fixed shapes, `length` as a tensor. Attention then reads all slots, and masks the empty ones.
        is_read_by_family: The family has attention code of its own, to which `update` gives whole rows.
        family_cache: What a family with a cache of another kind returned. It is used in place of this one.
        vectors: [rows, width] for each layer after which steering vectors are added.
        inputs: The embeddings of all tokens so far, where the LM will have to read them again.
        copies: The width of the grid.
        places: [rows]: each row's place in the flattened grid. With no gaps it is None.
        first_rows: The first row of each context.
    """

    def __init__(self, config: Any, positions: Tensor, is_read_by_family: bool) -> None:
        super().__init__(config=config)
        self.shared: list[KeysValues] = []
        self.own: list[KeysValues] = []
        self.length = 0
        self.shared_length = 0
        self.next_layer = 0
        self.positions = positions
        self.padding_mask: Tensor | None = None
        self.slot: Tensor | None = None
        self.is_read_by_family = is_read_by_family
        self.family_cache: Any = None
        self.vectors: dict[int, Tensor] = {}
        self.inputs: Tensor | None = None
        self.copies = 1
        self.places: Tensor | None = None
        self.first_rows: slice | Tensor = slice(None)

    def append(self, keys: Tensor, values: Tensor) -> Attended:
        """Store the next attention layer's new keys and values [rows, heads, T, D], and give all that it has."""
        layer = self.next_layer
        self.next_layer += 1
        shared = self.shared[layer] if self.shared else None
        if layer == len(self.own):  # The first pass
            self.own.append(KeysValues(keys, values))
            return Attended(self.own[layer], shared)

        own_keys, own_values = self.own[layer]
        if self.slot is not None:
            own_keys.index_copy_(2, self.own_slot, keys)
            own_values.index_copy_(2, self.own_slot, values)
            return Attended(KeysValues(own_keys, own_values), shared)

        start = self.length - self.shared_length
        end = start + keys.shape[2]
        if end > own_keys.shape[2]:  # There is no room, so they grow by a copy.
            filled = KeysValues(own_keys[:, :, :start], own_values[:, :, :start])
            self.own[layer] = _joined(filled, KeysValues(keys, values))
            return Attended(self.own[layer], shared)

        own_keys[:, :, start:end] = keys
        own_values[:, :, start:end] = values
        return Attended(KeysValues(own_keys[:, :, :end], own_values[:, :, :end]), shared)

    def update(self, key_states: Tensor, value_states: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        """What a family calls with a layer's new keys and values.

        Our attention function appends them itself, after whatever else the family does to them.
        """
        if not self.is_read_by_family:
            return key_states, value_states
        own, shared = self.append(key_states, value_states)
        return own if shared is None else self._whole_rows(shared, own)

    def get_seq_length(self, layer_idx: int = 0) -> Any:
        return self.length if self.slot is None else self.slot

    def get_mask_sizes(self, query_length: int, layer_idx: int = 0) -> tuple[int, int]:
        """How many slots the family's mask is to cover, and the first of them."""
        if self.slot is None:
            return self.length + query_length, 0
        slots = 0
        for layers in (self.shared, self.own):
            if layers:
                slots += layers[0].keys.shape[2]
        return slots, 0

    @property
    def is_compileable(self) -> bool:
        return self.slot is not None

    def by_context(self, of_rows: Tensor) -> Tensor:
        """[rows, heads, Q, D] as [contexts, heads, copies · Q, D], with zeros in the grid's gaps."""
        grid = of_rows
        if self.places is not None:
            contexts = len(self.shared[0][0])
            zeros = of_rows.new_zeros(contexts * self.copies, *of_rows.shape[1:])
            grid = zeros.index_copy(0, self.places.to(of_rows.device), of_rows)
        if self.copies == 1:
            return grid
        return grid.unflatten(0, (-1, self.copies)).transpose(1, 2).flatten(2, 3)

    def by_row(self, of_contexts: Tensor) -> Tensor:
        """The inverse of `by_context`."""
        grid = of_contexts
        if self.copies > 1:
            grid = of_contexts.unflatten(2, (self.copies, -1)).transpose(1, 2).flatten(0, 1)
        if self.places is None:
            return grid
        return grid[self.places.to(grid.device)]

    def first_of_each_context(self, of_rows: Tensor) -> Tensor:
        """[rows, ...] as [contexts, ...], for what is the same in all of a context's rows."""
        if isinstance(self.first_rows, slice):
            return of_rows[self.first_rows]
        return of_rows[self.first_rows.to(of_rows.device)]

    def _contexts(self) -> Tensor:
        """[rows]: each row's context."""
        places = self.places
        if places is None:
            places = torch.arange(len(self.positions), device=self.positions.device)
        return places // self.copies

    def _whole_rows(self, shared: KeysValues, own: KeysValues) -> KeysValues:
        """Each row's context, followed by its own."""
        keys, values = shared
        if self.copies > 1:
            contexts = self._contexts().to(keys.device)
            keys = keys[contexts]
            values = values[contexts]
        return _joined(KeysValues(keys, values), own)

    def recurrent_states(self) -> Iterator[Tensor]:
        """What recurrent and convolutional layers keep for each row, and overwrite in place."""
        holder = self if self.family_cache is None else self.family_cache
        for layer in holder.layers:
            for name in _RECURRENT_STATES:
                for state in getattr(layer, name, {}).values():
                    if state is not None:
                        yield state

    @property
    def has_recurrent_states(self) -> bool:
        return any(True for _ in self.recurrent_states())

    def branch(self, copies: int = 1, room: int = 0) -> Self:
        """A cache with `copies` rows for each of this one's, and room for so many more tokens.

        This one stays as it is. It must have no shared part itself.
        """
        twin = copy.copy(self)
        twin.own = []
        twin.family_cache = copy.deepcopy(self.family_cache)
        if any(hasattr(layer, _RECURRENT_STATES[0]) for layer in self.layers):
            twin.layers = copy.deepcopy(self.layers)
        if copies > 1:
            rows = torch.arange(len(self.positions), device=self.positions.device)
            twin._take(rows.repeat_interleave(copies))

        if copies == 1 and room:  # Nothing is shared, so one call of the kernel will do.
            twin.own = [with_room(layer, room) for layer in self.own]
        elif self.own:
            twin.shared = self.own
            twin.shared_length = self.length
            twin.copies = copies
            twin.first_rows = slice(None, None, copies)
            if room:
                twin.own = [_empty(layer, copies, room) for layer in self.own]
        return twin

    def fix_shapes(self) -> None:
        """From now on a step of one token reads and writes the same memory, as a CUDA graph needs."""
        self.slot = self.positions.new_full((), self.length)
        self.own_slot = self.slot[None] - self.shared_length  # [1]: where in `own` the next token goes
        self.positions = self.positions.clone()

    def free_shapes(self) -> None:
        """Undo `fix_shapes`, if it was called."""
        if self.slot is not None:
            self.length = int(self.slot)
            self.slot = None

    def advance(self, count: int) -> None:
        """Note that every layer has appended so many tokens."""
        if self.slot is None:
            self.length += count
            self.positions = self.positions + count  # Not in place: branches share this tensor.
        else:
            for counter in (self.slot, self.own_slot, self.positions):
                counter += count

    def unshare(self) -> None:
        """Give each row a whole copy of its context. The cache must have no room left."""
        if self.shared:
            own = self.own
            if not own:
                own = [_empty(layer, self.copies, 0) for layer in self.shared]
            self.own = list(map(self._whole_rows, self.shared, own))
        self.shared = []
        self.shared_length = 0
        self.copies = 1
        self.places = None
        self.first_rows = slice(None)

    def select(self, rows: Tensor) -> None:
        """Go on with these rows. They may repeat, but contexts keep their order."""
        if self.shared:
            self._lay_out_grid(rows)
        self.own = _rows_of(self.own, rows)
        self._take(rows)

    def _lay_out_grid(self, rows: Tensor) -> None:
        """Make the grid as small as these rows allow, and drop the contexts that none of them continues."""
        old_contexts = self._contexts()[rows]
        remaining, contexts, counts = old_contexts.unique_consecutive(return_inverse=True, return_counts=True)
        if len(remaining) < len(self.shared[0][0]):
            self.shared = _rows_of(self.shared, remaining)
        self.copies = int(counts.max())
        first_rows = counts.cumsum(0) - counts
        self.first_rows = first_rows
        places = contexts * self.copies + torch.arange(len(rows), device=rows.device) - first_rows[contexts]
        has_gaps = len(rows) < len(remaining) * self.copies
        self.places = places if has_gaps else None

    def _take(self, rows: Tensor) -> None:
        """Select all that is kept for each row, but for its keys and values."""
        self.reorder_cache(rows)
        if self.family_cache is not None:
            self.family_cache.reorder_cache(rows)
        self.positions = self.positions[rows]
        self.vectors = {layer: vector[rows] for layer, vector in self.vectors.items()}
        if self.padding_mask is not None:
            self.padding_mask = self.padding_mask[rows]
        if self.inputs is not None:
            self.inputs = self.inputs[rows]


def with_room(layer: KeysValues, slots: int) -> KeysValues:
    """A copy, with so many empty slots at its end."""
    keys, values = layer
    padding = (0, 0, 0, slots)
    return KeysValues(F.pad(keys, padding), F.pad(values, padding))


def _empty(like: KeysValues, copies: int, slots: int) -> KeysValues:
    """Zeros, for `copies` rows to each of those of `like`."""
    keys, values = like
    contexts, heads = keys.shape[:2]
    shape = (contexts * copies, heads, slots)
    return KeysValues(keys.new_zeros(*shape, keys.shape[3]), values.new_zeros(*shape, values.shape[3]))


def _joined(first: KeysValues, second: KeysValues) -> KeysValues:
    return KeysValues(torch.cat([first.keys, second.keys], 2), torch.cat([first.values, second.values], 2))


def _rows_of(layers: list[KeysValues], rows: Tensor) -> list[KeysValues]:
    selected = []
    for keys, values in layers:
        on_device = rows.to(keys.device)
        selected.append(KeysValues(keys[on_device], values[on_device]))
    return selected
