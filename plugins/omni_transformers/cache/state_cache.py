"""The states of a model's recurrent layers. A slot holds all that one sequence has at one position.

A step reads one slot and writes others, and no slot changes while it is held. So a step can be retried, a draft can be
taken back, and a slot that is published serves any later prompt that begins with the same tokens.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from math import ceil, prod

import numpy as np
from torch import Tensor

from omni_core import CacheFullError, DeviceOutOfMemoryError
from omni_transformers.attention.packing import Span
from omni_transformers.cache.page_pool import PagePool

NUM_STATE_COLUMNS = 4  # those of `StateSlots`
SLOTS_PER_SEQUENCE = 3  # before a step, after it, and after the step that is launched ahead
SPARE_SLOTS = 2  # one of zeros, from which a sequence starts, and one for states that are not kept
_RUNNING_SHARE = 7 / 8  # of the slots; the others are left to saved states


def slot_bytes(shapes: Sequence[tuple[int, ...]]) -> int:
    return 4 * sum(map(prod, shapes))


@dataclass(slots=True)
class _Holdings:
    """The slots of one sequence, by position."""

    slots: dict[int, int] = field(default_factory=dict)
    found: dict[int, int] = field(default_factory=dict)  # those that `find` holds until `skip_to`
    last_start: int = 0  # of the span that `reserve` last got
    reply_key: bytes | None = None  # under which it last published a state of its reply


class StateCache:
    """A tensor for each recurrent op of a pass, and the slots that each sequence holds in them."""

    def __init__(self, stores: list[Tensor], page_size: int, idle_share: float) -> None:
        self.stores = stores
        self._page_size = page_size
        num_slots = len(stores[0]) - SPARE_SLOTS
        self.pool = PagePool(num_slots, max_idle_pages=ceil(num_slots * idle_share))
        self._zeros, self._nowhere = num_slots, num_slots + 1
        for store in stores:
            store[self._zeros :].zero_()
        self._holdings: dict[int, _Holdings] = {}

    @property
    def padding(self) -> list[int]:
        """The columns of a token that belongs to no sequence."""
        return [self._zeros, 0, 1, self._nowhere]

    def without_room(self, tickets: Sequence[int]) -> set[int]:
        """Which of these sequences must wait, as those that have begun and the older ones need all the slots."""
        vacancies = max(int(self.pool.num_pages * _RUNNING_SHARE / SLOTS_PER_SEQUENCE), 1) - len(self._holdings)
        return set(sorted(ticket for ticket in tickets if ticket not in self._holdings)[max(vacancies, 0) :])

    def reserve(self, spans: Sequence[Span], is_ahead: bool = False) -> np.ndarray:
        """Find slots for a row, or raise `CacheFullError`. Return the columns of its `StateSlots`.

        With `is_ahead`, the step before is not over, so the states that it may retry from or publish are kept too.
        """
        holdings = [self._trimmed(span, is_ahead) for span in spans]
        needed = [range(_first_kept(span), span.end + 1) for span in spans]
        if sum(map(len, needed)) > self.pool.num_available:
            if len(self._holdings) == 1:
                raise DeviceOutOfMemoryError("the cache is too small for the states of one sequence")
            raise CacheFullError("the cache of recurrent states is full")
        for own, positions in zip(holdings, needed, strict=True):
            for position in positions:
                own.slots[position] = self.pool.allocate()

        lengths = np.array([span.num_tokens for span in spans])
        starts = lengths.cumsum() - lengths
        columns = np.zeros((NUM_STATE_COLUMNS, lengths.sum()), np.int64)
        sources = [
            own.slots[span.start] if span.start else self._zeros for span, own in zip(spans, holdings, strict=True)
        ]
        columns[0] = np.repeat(sources, lengths)
        columns[1] = np.arange(columns.shape[1]) - np.repeat(starts, lengths)
        columns[2, starts] = lengths
        columns[3] = self._nowhere
        for span, own, start in zip(spans, holdings, starts.tolist(), strict=True):
            for position in span.checkpoints:
                if span.start < position < span.end and position not in own.slots and self.pool.num_available:
                    own.slots[position] = self.pool.allocate()
            for position, slot in own.slots.items():
                if position > span.start:
                    columns[3, start + position - span.start - 1] = slot
        return columns

    def release(self, ticket: int) -> None:
        """Free the slots of a sequence, if it is known."""
        own = self._holdings.pop(ticket, None)
        if own:
            self.pool.release([*own.slots.values(), *own.found.values()])

    def _trimmed(self, span: Span, is_ahead: bool) -> _Holdings:
        """Release the slots that a sequence cannot go back to, and those of an attempt that has been dropped."""
        own = self._holdings.setdefault(span.ticket, _Holdings())
        earliest = span.start if span.rewinds_to is None else min(span.rewinds_to, span.start)
        if is_ahead:
            earliest = own.last_start
        for position in list(own.slots):
            if not earliest <= position <= span.start:
                self.pool.release([own.slots.pop(position)])
        own.last_start = span.start
        return own

    # Sharing states

    def publish(self, span: Span, keys: Sequence[bytes], unit: int) -> None:
        """Let other sequences find the states that a span has left at multiples of `unit`. `keys` are of its pages."""
        own = self._holdings[span.ticket]
        for position, slot in sorted(own.slots.items()):
            if position <= span.start or position % unit or position > len(keys) * self._page_size:
                continue
            key = keys[position // self._page_size - 1]
            if position > span.prompt_length:  # only a reply's latest is kept, or replies would evict every prompt
                earlier = self.pool.find(own.reply_key) if own.reply_key else None
                if earlier is not None:
                    self.pool.unpublish(earlier)
                own.reply_key = key
            self.pool.publish(slot, key)

    def unpublish(self, ticket: int) -> None:
        """Keep other sequences from finding any state of this one."""
        for slot in self._holdings.get(ticket, _Holdings()).slots.values():
            self.pool.unpublish(slot)

    def find(self, ticket: int, position: int, keys: Sequence[bytes]) -> np.ndarray:
        """For each count of pages from 0 to `len(keys)`, whether a later state than `position` is there at their end.

        The slots that were found are held until `skip_to` is called.
        """
        self.skip_to(ticket, position)
        own = self._holdings.setdefault(ticket, _Holdings())
        has_state = np.zeros(len(keys) + 1, dtype=bool)
        for count in range(position // self._page_size + 1, len(keys) + 1):
            slot = self.pool.find(keys[count - 1])
            if slot is not None:
                own.found[count * self._page_size] = slot
                has_state[count] = True
        self.pool.hold(own.found.values())
        return has_state

    def skip_to(self, ticket: int, position: int) -> None:
        """Take the state that `find` has held for this position, if there is one, and let the others go."""
        own = self._holdings.get(ticket)
        if own is None or not own.found:
            return
        if position in own.found:
            self.pool.release(list(own.slots.values()))
            own.slots = {position: own.found.pop(position)}
        self.pool.release(list(own.found.values()))
        own.found = {}


def _first_kept(span: Span) -> int:
    """The first position after a span's start whose state the sequence itself may need."""
    return span.end if span.rewinds_to is None else min(max(span.rewinds_to, span.start + 1), span.end)
