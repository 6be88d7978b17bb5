"""Hands out the numbers of pages, counts their users, and keeps unused ones for a later prompt to find."""

import heapq
from collections import OrderedDict
from collections.abc import Iterable

import numpy as np


class PagePool:
    """A page is in use, idle or free. An idle page has no user, and holds tokens that can be found by their key."""

    def __init__(self, num_pages: int, max_idle_pages: int) -> None:
        self.num_pages = num_pages
        self.num_users = np.zeros(num_pages, dtype=np.int32)
        self.sharing_changes = 0  # how often a page that is shared, or becomes so, has gained or lost a user
        self._max_idle_pages = max_idle_pages
        self._free = list(range(num_pages))  # a heap: the lowest go first, so that little host memory is touched
        self._idle: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._pages_by_key: dict[bytes, int] = {}
        self._keys_by_page: dict[int, bytes] = {}

    @property
    def num_available(self) -> int:
        return len(self._free) + len(self._idle)

    def allocate(self) -> int:
        """Return a page with one user. If none is free, the least recently used idle page is evicted."""
        if not self._free:
            self.unpublish(next(iter(self._idle)))
        page = heapq.heappop(self._free)
        self.num_users[page] = 1
        return page

    def hold(self, pages: Iterable[int]) -> None:
        """Add a user to each of these pages, which are in use or idle."""
        for page in pages:
            self.num_users[page] += 1
            self._idle.pop(page, None)
            self.sharing_changes += 1

    def release(self, pages: list[int]) -> None:
        """Take a user from each of a sequence's pages. The later ones will be evicted first, as fewer share them."""
        for page in reversed(pages):
            self.num_users[page] -= 1
            if self.num_users[page]:
                self.sharing_changes += 1
                continue
            if page in self._keys_by_page:
                self._idle[page] = None
            else:
                heapq.heappush(self._free, page)
        while len(self._idle) > self._max_idle_pages:
            self.unpublish(next(iter(self._idle)))

    def find(self, key: bytes) -> int | None:
        return self._pages_by_key.get(key)

    def publish(self, page: int, key: bytes) -> None:
        """Let a full page be found by its key, unless another page has the same tokens already."""
        if key not in self._pages_by_key:
            self._pages_by_key[key] = page
            self._keys_by_page[page] = key

    def unpublish(self, page: int) -> None:
        """Forget a page's key. If it is idle, it becomes free."""
        if page in self._keys_by_page:
            del self._pages_by_key[self._keys_by_page.pop(page)]
        if page in self._idle:
            del self._idle[page]
            heapq.heappush(self._free, page)
