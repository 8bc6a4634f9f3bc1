"""The latest output items, so that an `item_reference` can name one.

On its default settings the Vercel AI SDK sends back the id of each earlier answer in place of its
text. It takes that id before the text exists, so the id cannot carry the text. This is only a small
in-memory cache, and a miss is an error that names the fix.
"""

import json
from collections import Counter, OrderedDict, defaultdict
from threading import Lock

from backends.replies import Json, encode

# What Python spends on an entry besides its JSON.
_ENTRY_BYTES = 250


class RecentItems:
    """A key sees only its own items. Eviction starts with the key that holds the most, so a busy
    key cannot evict a quiet one's conversations."""

    def __init__(self) -> None:
        self._max_bytes = self._total_bytes = 0
        self._bytes: Counter[str] = Counter()
        self._items: defaultdict[str, OrderedDict[str, bytes]] = defaultdict(OrderedDict)
        # A huge request is parsed in a thread.
        self._lock = Lock()

    def limit_to(self, max_bytes: int) -> None:
        with self._lock:
            self._max_bytes = max_bytes
            self._make_room()

    def keep(self, key_name: str, item: Json) -> None:
        data = encode(item)
        if len(data) + _ENTRY_BYTES <= self._max_bytes:
            with self._lock:
                self._items[key_name][item["id"]] = data
                self._count(key_name, len(data) + _ENTRY_BYTES)
                self._make_room()

    def recall(self, key_name: str, item_id: str) -> Json | None:
        with self._lock:
            items = self._items[key_name]
            if (data := items.get(item_id)) is None:
                return None
            items.move_to_end(item_id)
        item: Json = json.loads(data)
        return item

    def _make_room(self) -> None:
        while self._total_bytes > self._max_bytes:
            [(key_name, _)] = self._bytes.most_common(1)
            _, oldest = self._items[key_name].popitem(last=False)
            self._count(key_name, -len(oldest) - _ENTRY_BYTES)

    def _count(self, key_name: str, size_bytes: int) -> None:
        self._bytes[key_name] += size_bytes
        self._total_bytes += size_bytes
