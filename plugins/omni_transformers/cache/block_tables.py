"""Which pages each sequence has, in the layers that share one window."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from math import ceil
from typing import NamedTuple

import numpy as np

from omni_core import CacheFullError, DeviceOutOfMemoryError
from omni_transformers.attention.packing import Span
from omni_transformers.attention.portable import slots_of
from omni_transformers.cache.page_pool import PagePool


class PastKeys(NamedTuple):
    """Where the past keys of some sequences are in the cache. Each list has an item for each sequence."""

    key_lengths: list[int]
    first_positions: list[int]  # of the first key; it is above 0 once a window has dropped pages
    pages: list[np.ndarray]  # of int32

    def block_table(self) -> np.ndarray:
        """The pages as the `block_table` of an `AttentionBatch`, in which each row is padded with its last page."""
        counts = np.fromiter(map(len, self.pages), np.int64, len(self.pages))[:, None]
        starts = counts.cumsum()[:, None] - counts
        return np.concatenate(self.pages)[starts + np.minimum(np.arange(counts.max()), counts - 1)]


@dataclass(slots=True)
class _Table:
    """The pages of one sequence. A block is a page's worth of its tokens: block `i` begins at `i * page_size`."""

    pages: np.ndarray = field(default_factory=lambda: np.empty(0, dtype=np.int32))
    first_block: int = 0  # that of `pages[0]`; the earlier ones are behind the window
    num_published: int = 0  # blocks, counted from the start of the sequence
    found: dict[int, int] = field(default_factory=dict)  # by block, the pages that `find` holds until `skip_to`
    found_at: int = 0  # the sequence's position at that time
    last_start: int = 0  # of the span that `reserve` last got
    share: int = 0  # what `share_of` last gave
    share_key: tuple[int, int] = (0, 0)  # its number of pages and the pool's `sharing_changes` at that time

    @property
    def end_block(self) -> int:
        return self.first_block + len(self.pages)


class BlockTables:
    """The block table of each sequence, by its ticket."""

    def __init__(self, pool: PagePool, page_size: int, keys_before: int | None) -> None:
        """`keys_before` is how far back these layers look, or None if they see the whole past."""
        self.pool = pool
        self._page_size = page_size
        self._keys_before = keys_before
        self._tables: dict[int, _Table] = {}

    def reserve(self, span: Span, is_ahead: bool = False) -> None:
        """Give a sequence the pages that a span reads and writes, and no others. A span may be retried.

        With `is_ahead`, the step before is not over, so the pages that it would need for a retry are kept too.
        """
        table = self._tables.get(span.ticket)
        if table is None:
            table = self._tables[span.ticket] = _Table()
        # Pages past the start are from an attempt that failed, and others may have begun to share them.
        first_block = self._first_block_seen_from(table.last_start if is_ahead else span.start)
        table.last_start = span.start
        self._keep_only(table, first_block, ceil(span.start / self._page_size))
        table.num_published = min(table.num_published, span.start // self._page_size)

        num_missing = ceil(span.end / self._page_size) - table.end_block
        if num_missing > self.pool.num_available:
            if len(self._tables) == 1:
                raise DeviceOutOfMemoryError(f"the KV cache is too small for {span.end} tokens")
            raise CacheFullError("the KV cache is full")
        if num_missing:
            new_pages = np.array([self.pool.allocate() for _ in range(num_missing)], dtype=np.int32)
            table.pages = np.concatenate([table.pages, new_pages])

    def reserve_tokens(self, spans: Sequence[Span], is_ahead: bool) -> list[int]:
        """Do what `reserve` and `slots` do, for spans of one token. Most of those go into the page that they have."""
        page_size = self._page_size
        slots = []
        for span in spans:
            block, place = divmod(span.start, page_size)
            table = self._tables.get(span.ticket)
            if table is None or table.end_block != block + 1 or not place or self._keys_before is not None:
                self.reserve(span, is_ahead)
                table = self._tables[span.ticket]
            slots.append(table.pages.item(-1) * page_size + place)
        return slots

    def slots(self, span: Span) -> np.ndarray | list[int]:
        """Where a span's own keys and values go."""
        table = self._tables[span.ticket]
        if span.num_tokens == 1:  # NumPy would be slow for this
            return [table.pages.item(-1) * self._page_size + span.start % self._page_size]
        indices = np.arange(span.start, span.end) - table.first_block * self._page_size
        return slots_of(table.pages, indices, self._page_size)

    def pasts(self, spans: Sequence[Span]) -> PastKeys:
        """The keys that each span's sequence has, up to the end of the span."""
        tables = [self._tables[span.ticket] for span in spans]
        first_positions = [table.first_block * self._page_size for table in tables]
        key_lengths = [span.end - first for span, first in zip(spans, first_positions, strict=True)]
        return PastKeys(key_lengths, first_positions, [table.pages for table in tables])

    def pasts_by_token(self, spans: Sequence[Span]) -> PastKeys:
        """The keys that each token of the spans has, up to its own."""
        tokens = [span._replace(end=position + 1) for span in spans for position in range(span.start, span.end)]
        pasts = self.pasts(tokens)
        pairs = zip(pasts.pages, pasts.key_lengths, strict=True)
        return pasts._replace(pages=[pages[: ceil(length / self._page_size)] for pages, length in pairs])

    def share_of(self, ticket: int) -> int:
        """How many tokens' worth of pages a sequence holds. A shared page is divided among its users."""
        table = self._tables.get(ticket)
        if table is None:
            return 0
        key = (len(table.pages), self.pool.sharing_changes)
        if key != table.share_key:
            table.share = ceil((1 / self.pool.num_users[table.pages]).sum() * self._page_size)
            table.share_key = key
        return table.share

    def release(self, ticket: int) -> None:
        """Free the pages of a sequence, if it is known."""
        table = self._tables.pop(ticket, None)
        if table:
            self.pool.release([*table.pages.tolist(), *table.found.values()])

    # Sharing pages

    def publish(self, ticket: int, keys: Sequence[bytes]) -> None:
        """Let other sequences find this one's first blocks, which are full and have these keys."""
        table = self._tables[ticket]
        for block in range(max(table.num_published, table.first_block), len(keys)):
            self.pool.publish(int(table.pages[block - table.first_block]), keys[block])
        table.num_published = len(keys)

    def unpublish(self, ticket: int) -> None:
        """Keep other sequences from finding any page of this one."""
        for page in self._tables.get(ticket, _Table()).pages.tolist():
            self.pool.unpublish(page)

    def find(self, ticket: int, position: int, keys: Sequence[bytes]) -> np.ndarray:
        """For each count of blocks from 0 to `len(keys)`, whether a sequence could skip ahead to the end of so many.

        The pages that were found are held until `skip_to` is called.
        """
        self.skip_to(ticket, position)
        table = self._tables.setdefault(ticket, _Table())
        table.found_at = position
        num_own_blocks = position // self._page_size
        can_skip = np.zeros(len(keys) + 1, dtype=bool)
        last_missing = -1
        for block in range(num_own_blocks, len(keys)):
            page = self.pool.find(keys[block])
            if page is None and self._keys_before is None:
                break
            if page is None:
                last_missing = block
            else:
                table.found[block] = page
                can_skip[block + 1] = self._first_block_seen_from((block + 1) * self._page_size) > last_missing
        self.pool.hold(table.found.values())
        return can_skip

    def skip_to(self, ticket: int, position: int) -> None:
        """Take the pages that `find` has held, if the sequence has skipped ahead to `position`, and let the rest go."""
        table = self._tables.get(ticket)
        if table is None or not table.found:
            return
        if position > table.found_at:
            known = dict(enumerate(table.pages.tolist(), start=table.first_block)) | table.found
            blocks = range(self._first_block_seen_from(position), position // self._page_size)
            pages = [known[block] for block in blocks]
            self.pool.hold(pages)
            self.pool.release(table.pages.tolist())
            table.pages = np.array(pages, dtype=np.int32)
            table.first_block = blocks.start
        self.pool.release(list(table.found.values()))
        table.found = {}

    def _first_block_seen_from(self, position: int) -> int:
        if self._keys_before is None:
            return 0
        return max(position - self._keys_before, 0) // self._page_size

    def _keep_only(self, table: _Table, first_block: int, end_block: int) -> None:
        if first_block <= table.first_block and end_block >= table.end_block:
            return
        start = first_block - table.first_block
        stop = end_block - table.first_block
        self.pool.release([*table.pages[:start].tolist(), *table.pages[stop:].tolist()])
        table.pages = table.pages[start:stop]
        table.first_block = first_block
