"""Keys and values of texts of any lengths, in equal pages of one tensor, so that one kernel can read them all.

Padding every text to the longest would cost rows × longest, in memory and in work. Here a text wastes less than a page
(PagedAttention, Kwon et al., 2023). The pages in use are always the first ones, so attention reads a plain slice. Every
empty slot is zero, since a mask would not hide a NaN that an earlier text had left there.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple
from weakref import WeakSet

import numpy as np
import torch
from torch import Tensor

from steerlet.lm.cache import KeysValues

#: Smaller pages waste fewer slots, and larger ones spend less on the kernel's work for each page.
PAGE_SLOTS = 32
# Resizing copies the pool, so it leaves room to grow, and is not undone until most of the pool is empty.
_GROWTH = 1.5
_MOST_OVERSIZE = 3


class Addresses(NamedTuple):
    """Where tokens lie: the page of each, and its slot in that page. The two broadcast against each other."""

    pages: Tensor
    slots: Tensor


@dataclass(eq=False)
class Lease:
    """The pages of some equally long texts. They are free again once nothing refers to the lease.

    Attributes:
        pages: [texts, pages of each], in the order of the tokens.
        room: How many tokens each text may come to have.
        length: How many it has.
    """

    pages: np.ndarray
    room: int
    length: int = 0

    def addresses(self, device: torch.device) -> Addresses:
        """Those of all its tokens, [texts, length]."""
        page_numbers, slots = np.divmod(np.arange(self.length), PAGE_SLOTS)
        pages = self.pages[:, page_numbers]
        return Addresses(torch.from_numpy(pages).to(device), torch.from_numpy(slots).to(device))


class PagePool:
    """The pages of every attention layer.

    Attributes:
        layers: Each one's keys and values, [capacity, heads, PAGE_SLOTS, D].
        used: How many pages are leased, or were at the last call of `compact`.
    """

    def __init__(self) -> None:
        self.layers: list[KeysValues] = []
        self.leases: WeakSet[Lease] = WeakSet()
        self.used = 0

    def lease(self, texts: int, room: int) -> Lease:
        """A lease for so many texts, which have no tokens yet."""
        lease = Lease(np.empty((texts, 0), dtype=np.int64), room)
        self.leases.add(lease)
        return lease

    def extend(self, lease: Lease, tokens: int) -> None:
        """Make each of a lease's texts longer by so many tokens, which are then to be written."""
        lease.length += tokens
        texts, held = lease.pages.shape
        missing = math.ceil(lease.length / PAGE_SLOTS) - held
        if missing > 0:
            new_pages = self.used + np.arange(texts * missing).reshape(texts, missing)
            lease.pages = np.concatenate([lease.pages, new_pages], axis=1)
            self.used += new_pages.size

    def write(self, layer: int, addresses: Addresses, keys: Tensor, values: Tensor) -> None:
        """Store keys and values [texts, heads, T, D] at addresses [texts, T]."""
        if layer == len(self.layers):
            self.layers.append(KeysValues(_no_pages(keys), _no_pages(values)))
        self._resize(layer)
        pages = addresses.pages.to(keys.device)
        slots = addresses.slots.to(keys.device)
        self.layers[layer].keys[pages, :, slots] = keys.transpose(1, 2)
        self.layers[layer].values[pages, :, slots] = values.transpose(1, 2)

    def read(self, layer: int, addresses: Addresses) -> KeysValues:
        """A copy of the keys and values at addresses [texts, T], as [texts, heads, T, D]."""
        keys, values = self.layers[layer]
        pages = addresses.pages.to(keys.device)
        slots = addresses.slots.to(keys.device)
        keys = keys[pages, :, slots].transpose(1, 2)
        values = values[pages, :, slots].transpose(1, 2)
        return KeysValues(keys.contiguous(), values.contiguous())

    def in_use(self, layer: int) -> KeysValues:
        """A layer's pages, [used, heads, PAGE_SLOTS, D]."""
        keys, values = self.layers[layer]
        return KeysValues(keys[: self.used], values[: self.used])

    def compact(self) -> None:
        """Move the last pages into those that have become free."""
        leases = list(self.leases)
        if not leases:
            self.layers = []
            self.used = 0
            return
        leased = np.concatenate([lease.pages.ravel() for lease in leases])
        count = len(leased)
        if count == self.used:
            return
        sources = leased[leased >= count]
        targets = np.setdiff1d(np.arange(count), leased)
        self._copy_pages(sources, targets)

        new_numbers = np.arange(self.used)
        new_numbers[sources] = targets
        for lease in leases:
            lease.pages = new_numbers[lease.pages]
        freed = slice(count, self.used)
        self.used = count
        for layer, (keys, values) in enumerate(self.layers):
            keys[freed].zero_()
            values[freed].zero_()
            self._resize(layer)

    @property
    def slots_to_come(self) -> int:
        """By how many slots it may yet grow, if every text fills its room."""
        wanted = sum(len(lease.pages) * math.ceil(lease.room / PAGE_SLOTS) for lease in self.leases)
        capacity = len(self.layers[0].keys) if self.layers else 0
        if wanted <= capacity:
            return 0
        return PAGE_SLOTS * (math.ceil(_GROWTH * wanted) - capacity)

    def _copy_pages(self, sources: np.ndarray, targets: np.ndarray) -> None:
        if not len(sources) or not self.layers:
            return
        moves = torch.from_numpy(np.stack([sources, targets])).to(self.layers[0].keys.device)
        for layer in self.layers:
            for pages in layer:
                from_pages, to_pages = moves.to(pages.device)
                pages.index_copy_(0, to_pages, pages.index_select(0, from_pages))

    def _resize(self, layer: int) -> None:
        """Fit a layer to the pages in use. One layer at a time, so that there is never a second copy of the pool."""
        keys, values = self.layers[layer]
        if not self.used <= len(keys) <= _MOST_OVERSIZE * self.used:
            self.layers[layer] = KeysValues(self._resized(keys), self._resized(values))

    def _resized(self, pages: Tensor) -> Tensor:
        resized = pages.new_zeros(math.ceil(_GROWTH * self.used), *pages.shape[1:])
        copied = min(len(pages), self.used)
        resized[:copied] = pages[:copied]
        return resized


def _no_pages(like: Tensor) -> Tensor:
    """An empty layer of a pool, for keys or values like these, [texts, heads, T, D]."""
    return like.new_zeros(0, like.shape[1], PAGE_SLOTS, like.shape[3])
