# SPDX-License-Identifier: Apache-2.0
"""The indexers of the models that `bench indexer` knows."""

from typing import NamedTuple


class Indexer(NamedTuple):
    heads: int
    top_k: int
    tokens_per_key: int
    max_tokens: int


DEFAULT = "v4-flash"
INDEXERS = {
    DEFAULT: Indexer(64, 512, 4, 1 << 20),
    "v4-pro": Indexer(64, 1024, 4, 1 << 20),
    "v3.2": Indexer(64, 2048, 1, 163840),
    "glm-5": Indexer(32, 2048, 1, 202752),
    # Its first indexers, as far as our routes go. The later ones rank candidate blocks.
    "v4.1": Indexer(32, 512, 2, 1 << 19),
}
# Where a block of the cache has other than 64.
BLOCK_KEYS = {"v4.1": 32}
