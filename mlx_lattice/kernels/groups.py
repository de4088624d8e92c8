"""The table that attention reads."""

from __future__ import annotations

from functools import cached_property
from typing import Any

import numpy as np

from .tables import Frozen, RowMap, Segments


class AttentionGroups(Frozen):
    """Which rows attend to which: the queries of each segment meet the keys of the same segment.

    A row that is in no segment of queries, or whose segment has no keys, gets zeros.

    Args:
        queries: The rows of ``q`` in each segment. No row may occur twice.
        keys: The rows of ``k`` and ``v`` in each of as many segments. A row may occur in any
            number of them. By default they are the queries.
    """

    queries: Segments
    keys: Segments
    plans: dict[str, Any]

    def __init__(self, queries: Segments, keys: Segments | None = None) -> None:
        keys = queries if keys is None else keys
        if not (isinstance(queries, Segments) and isinstance(keys, Segments)):
            raise ValueError("queries and keys must be Segments")
        if queries.count != keys.count:
            raise ValueError(
                f"queries and keys need equally many segments, got {queries.count} and {keys.count}"
            )
        if (uses := np.bincount(np.asarray(queries.indices))).max(initial=0) > 1:
            raise ValueError(f"row {uses.argmax()} is a query twice, but can have only one result")
        vars(self).update(queries=queries, keys=keys, plans={})

    @classmethod
    def trusted(cls, queries: Segments, keys: Segments | None = None) -> AttentionGroups:
        """Groups that are known to be right, with no check.

        Args:
            queries: The rows of each group.
            keys: The rows that each group attends to; by default its own.
        """
        return cls._holding(queries=queries, keys=keys or queries, plans={})

    def pair_count(self) -> int:
        """The number of pairs of a query and a key."""
        lengths = (np.asarray(side.lengths, np.int64) for side in (self.queries, self.keys))
        return int(np.dot(*lengths))

    @cached_property
    def key_edges(self) -> Segments | None:
        """For each row of the keys, the edges that name it; None if edge i is simply row i."""
        if np.array_equal(np.asarray(self.keys.indices), np.arange(self.keys.sources)):
            return None
        return RowMap.trusted(self.keys.indices, self.keys.sources).readers
