"""How one model's prompts come back: from which endpoint, and after how long.

A conversation needs no id, as each turn's prompt begins with the blocks of the turn before. The
gaps between turns say what a cached token is worth. One that has been idle for longer than most
gaps is probably dead, and can be evicted for nothing.
"""

from bisect import bisect_left
from collections.abc import Sequence
from math import exp, inf
from typing import NamedTuple

from router.policy import tuning
from router.policy.model.lru import LruDict
from router.policy.types import Request

# The upper ends of the histogram's buckets, two to a doubling: from 0.25 s to over half an hour.
_GAPS_S = [0.25 * 2 ** (number / 2) for number in range(27)]
_MAX_SHARED_PREFIXES = 4096


class LastTurn(NamedTuple):
    endpoint: str
    used_at: float
    blocks: int
    prompt_bytes: int
    has_history: bool


class Conversations:
    def __init__(self) -> None:
        # Block hash -> the latest turn that had it. Dropping the old generation bounds the size.
        self._new: dict[int, LastTurn] = {}
        self._old: dict[int, LastTurn] = {}
        # The last blocks of prefixes that several conversations share, such as system prompts.
        self._shared: LruDict[int, None] = LruDict(_MAX_SHARED_PREFIXES)
        # Prompt tokens: all of them, and by bucket those that came back after a gap. Both decay.
        self._tokens = 0.0
        self._reused_tokens = [0.0] * len(_GAPS_S)
        self._hits_per_s = [0.0] * len(_GAPS_S)
        self._summarised_at = -inf
        self.has_reuse = False

    def use(self, blocks: Sequence[int], turn: LastTurn) -> None:
        """A request with these blocks has started or ended."""
        if len(self._new) > tuning.MAX_CACHE_BLOCKS:
            self._old, self._new = self._new, {}
        self._new.update(dict.fromkeys(blocks, turn))

    def recognise(self, request: Request, now: float, learn: bool) -> None:
        """Set what is known of a new request's conversation."""
        blocks, new, old = request.prefix_blocks, self._new, self._old
        self._tokens += request.input_tokens if learn else 0
        matched = bisect_left(blocks, True, key=lambda block: block not in new and block not in old)
        if matched:
            block = blocks[matched - 1]
            last = new.get(block) or old[block]
            request.warm_endpoint = last.endpoint
            # A first turn is known by its system prompt, which other conversations have used.
            request.in_conversation = request.has_history or last.has_history
            continues = matched >= tuning.SAME_CONVERSATION_SHARE * last.blocks
            if request.has_history and continues and block not in self._shared:
                request.last_endpoint = last.endpoint
                request.last_prompt_bytes = last.prompt_bytes
                request.repeated_bytes = last.prompt_bytes if matched == last.blocks else 0
            # A conversation only grows, so a first turn or a shorter prompt is another one's.
            if learn and (not request.has_history or request.prompt_bytes < last.prompt_bytes):
                self._shared.put(block, None)
            if learn and (bucket := bisect_left(_GAPS_S, now - last.used_at)) < len(_GAPS_S):
                self._reused_tokens[bucket] += request.input_tokens * matched / (len(blocks) + 0.5)
        if learn and new and now > self._summarised_at + tuning.GAP_SUMMARY_EVERY_S:
            self._summarise(now)

    def hits_per_s(self, idle_s: float) -> float:
        """The rate at which a cached token that has been idle for this long will be hit."""
        bucket = bisect_left(_GAPS_S, idle_s)
        return self._hits_per_s[bucket] if bucket < len(_GAPS_S) else 0.0

    def _summarise(self, now: float) -> None:
        # For each bucket, the share of tokens reused in it and the time that a token waits in it.
        reused = [tokens / self._tokens for tokens in self._reused_tokens]
        waits_s, unused, start_s = [], 1.0, 0.0
        for bucket, end_s in enumerate(_GAPS_S):
            waits_s.append(max(unused - reused[bucket] / 2, 1e-3) * (end_s - start_s))
            unused, start_s = unused - reused[bucket], end_s
        for bucket in range(len(_GAPS_S)):
            # A token whose turn is not due yet counts at the best mean rate from keeping it longer.
            hits = wait_s = best = 0.0
            for later in range(bucket, len(_GAPS_S)):
                hits, wait_s = hits + reused[later], wait_s + waits_s[later]
                best = max(best, hits / wait_s)
            self._hits_per_s[bucket] = best

        kept = exp(-min(now - self._summarised_at, tuning.GAP_WINDOW_S) / tuning.GAP_WINDOW_S)
        self._summarised_at, self.has_reuse = now, any(reused)
        self._tokens *= kept
        self._reused_tokens = [kept * tokens for tokens in self._reused_tokens]
