"""The cache of a step that several batches take together, as a server's requests do.

A batch's keys and values move into pages when it first joins such a step, and stay there until it steps alone or its
rows change. So a step costs the same few operators for any number of batches. The tables are built on the host.
"""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from steerlet.lm.cache import KeysValues, KVCache, with_room
from steerlet.lm.pages import PAGE_SLOTS, Addresses, Lease, PagePool

_NO_ROW = -1


@dataclass(frozen=True)
class PagePools:
    """The pages of `KVCache.own`, which have one reader each, and those of `KVCache.shared`, which have several."""

    own: PagePool = field(default_factory=PagePool)
    shared: PagePool = field(default_factory=PagePool)


class PagedCache:
    """A `KVCache` with no padding, while its keys and values lie in pages.

    Attributes:
        rows_of_contexts: [contexts, copies]: the rows that continue each shared context, and -1 where one has left.
    """

    def __init__(self, cache: KVCache, pools: PagePools) -> None:
        self.cache = cache
        self.pools = pools
        self.rows = len(cache.positions)
        self.own = self._moved_in(pools.own, cache.own, self.rows, cache.length - cache.shared_length)
        cache.own = []
        self.shared: Lease | None = None
        if cache.shared:  # The cache keeps these too. They belong to the prefill, so dropping them would free nothing.
            contexts = len(cache.shared[0].keys)
            self.shared = self._moved_in(pools.shared, cache.shared, contexts, cache.shared_length)
            grid = np.full(contexts * cache.copies, _NO_ROW)
            places = slice(None) if cache.places is None else cache.places.tolist()
            grid[places] = np.arange(self.rows)
            self.rows_of_contexts = grid.reshape(contexts, cache.copies)

    def _moved_in(self, pool: PagePool, layers: list[KeysValues], texts: int, length: int) -> Lease:
        room = layers[0].keys.shape[2] if layers else 0
        lease = pool.lease(texts, room)
        pool.extend(lease, length)
        if length:
            addresses = lease.addresses(self.cache.positions.device)
            for layer, (keys, values) in enumerate(layers):
                pool.write(layer, addresses, keys[:, :, :length], values[:, :, :length])
        return lease

    def move_out(self) -> None:
        """Give the cache its own keys and values back, with the room that they had."""
        addresses = self.own.addresses(self.cache.positions.device)
        room = max(self.own.room - self.own.length, 0)
        pool = self.pools.own
        self.cache.own = [with_room(pool.read(layer, addresses), room) for layer in range(len(pool.layers))]


class Readers(NamedTuple):
    """Which rows of a step attend to each page of a pool, and to which of its slots.

    Attributes:
        rows: [pages, most readers of a page]. Where a page has fewer, it holds the number of rows, which is no row.
        query_rows: [pages · most readers]: the same, with any true row in those places.
        columns: [pages, PAGE_SLOTS]: each slot's column in the family's mask.
        is_filled: [pages, PAGE_SLOTS]
    """

    rows: Tensor
    query_rows: Tensor
    columns: Tensor
    is_filled: Tensor


class _Reading(NamedTuple):
    """A lease in a step: the rows that read each of its texts [texts, readers], and the column of its first token."""

    lease: Lease
    rows: np.ndarray
    first_column: int


class JointCache(KVCache):
    """Several caches as one, for one step. To the family, all their texts end in the last slot of the longest.

    Attributes:
        sizes: How many rows each member has.
        biases: Attention's note of what it made of each of the family's masks, which layers share.
    """

    def __init__(self, members: Sequence[PagedCache], pools: PagePools) -> None:
        self.caches = [member.cache for member in members]
        self.__dict__.update(vars(self.caches[0]))
        self.shared = []
        self.sizes = [member.rows for member in members]
        self.length = max(cache.length for cache in self.caches)
        self.positions = torch.cat([cache.positions for cache in self.caches])
        self.vectors = self._joined_vectors()
        if self.has_recurrent_states:
            # `deepcopy` puts what its memo holds in the place of each of the first member's states.
            memo = {id(states[0]): torch.cat(states) for states in self._states_of_members()}
            self.layers = copy.deepcopy(self.caches[0].layers, memo)

        for member in members:
            pools.own.extend(member.own, 1)
        self.new_addresses = self._last_addresses(members)
        self.pools = [pools.own]
        own_readings, shared_readings = self._readings(members)
        self.readers = [self._readers(pools.own, own_readings)]
        if shared_readings:
            self.pools.append(pools.shared)
            self.readers.append(self._readers(pools.shared, shared_readings))
        self.biases: list[tuple[Tensor | None, list[Tensor]]] = []

    def append_to_pages(self, keys: Tensor, values: Tensor) -> list[KeysValues]:
        """Store the next attention layer's new keys and values. Give its pages, for each of `readers`."""
        layer = self.next_layer
        self.next_layer += 1
        self.pools[0].write(layer, self.new_addresses, keys, values)
        return [pool.in_use(layer) for pool in self.pools]

    def advance(self, count: int) -> None:
        """Hand each member its part of what the step has changed."""
        for joint_state, states in zip(self.recurrent_states(), self._states_of_members(), strict=True):
            torch.split_with_sizes_copy(joint_state, self.sizes, out=list(states))
        positions = (self.positions + count).split(self.sizes)
        for cache, its_positions in zip(self.caches, positions, strict=True):
            cache.length += count
            cache.positions = its_positions

    def _states_of_members(self) -> list[tuple[Tensor, ...]]:
        """For each recurrent state, that of every member."""
        by_member = [cache.recurrent_states() for cache in self.caches]
        return list(zip(*by_member, strict=True))

    def _joined_vectors(self) -> dict[int, Tensor]:
        """[rows, width] for each layer at which any member has a vector, with zeros for the others."""
        examples: dict[int, Tensor] = {}
        for cache in self.caches:
            examples.update(cache.vectors)
        joined = {}
        for layer, example in examples.items():
            zeros = example.new_zeros(max(self.sizes), example.shape[1])
            parts = []
            for cache, size in zip(self.caches, self.sizes, strict=True):
                parts.append(cache.vectors.get(layer, zeros[:size]))
            joined[layer] = torch.cat(parts)
        return joined

    def _uploaded(self, table: np.ndarray) -> Tensor:
        return torch.from_numpy(table).to(self.positions.device)

    def _last_addresses(self, members: Sequence[PagedCache]) -> Addresses:
        """[rows, 1]: where each row's new token goes."""
        pages = np.concatenate([member.own.pages[:, -1] for member in members])
        slots = np.repeat([(member.own.length - 1) % PAGE_SLOTS for member in members], self.sizes)
        return Addresses(self._uploaded(pages[:, None]), self._uploaded(slots[:, None]))

    def _readings(self, members: Sequence[PagedCache]) -> tuple[list[_Reading], list[_Reading]]:
        """Those of the rows' own pages, and those of the shared ones."""
        own = []
        shared = []
        first_row = 0
        for member in members:
            first_column = self.length - member.cache.length
            rows = first_row + np.arange(member.rows)
            own.append(_Reading(member.own, rows[:, None], first_column + member.cache.shared_length))
            if member.shared is not None:
                grid = member.rows_of_contexts
                shared.append(_Reading(member.shared, np.where(grid == _NO_ROW, _NO_ROW, rows[grid]), first_column))
            first_row += member.rows
        return own, shared

    def _readers(self, pool: PagePool, readings: list[_Reading]) -> Readers:
        """The pages of a batch that sits this step out have no reader."""
        most_readers = max(reading.rows.shape[1] for reading in readings)
        rows = np.full((pool.used, most_readers), _NO_ROW)
        first_columns = np.zeros(pool.used, dtype=np.int64)
        filled_slots = np.zeros(pool.used, dtype=np.int64)
        for lease, readers, first_column in readings:
            page_starts = PAGE_SLOTS * np.arange(lease.pages.shape[1])
            rows[lease.pages, : readers.shape[1]] = readers[:, None]
            first_columns[lease.pages] = first_column + page_starts
            filled_slots[lease.pages] = lease.length - page_starts
        slots = np.arange(PAGE_SLOTS)
        return Readers(
            rows=self._uploaded(np.where(rows == _NO_ROW, sum(self.sizes), rows)),
            query_rows=self._uploaded(rows.clip(min=0).ravel()),
            columns=self._uploaded((first_columns[:, None] + slots).clip(max=self.length)),
            is_filled=self._uploaded(slots < filled_slots[:, None]),
        )
