"""Copies: rows that are the same but for case, spacing and punctuation, or but for a few words.

A scan reports them, and a split that labelprobe makes keeps them on one side.
"""

import re
import unicodedata
from collections.abc import Iterator
from itertools import pairwise

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray
from scipy import sparse
from scipy.sparse.csgraph import connected_components

Ints = NDArray[np.int64]

UNSPACED = r"\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3000-\u30ff\u3400-\u9fff\uff00-\uffef"
is_unspaced = re.compile(f"[{UNSPACED}]").match  # Of a script that is written without spaces.
SHINGLE, CHUNK, TABLE_BITS = 5, 1 << 18, 22
WHOLE, RARE, BAND = 24, 12, 2  # Minimum hashes of all shingles and of the uncommon ones; how many make a bucket.
LARGEST_FAMILY = 6  # More texts than this that are alike share a template; they are not copies.
_FOLDED = np.array(
    [ord(chr(byte).lower()) if chr(byte).isalnum() and byte < 128 else byte * (byte > 127) for byte in range(256)],
    dtype=np.uint8,
)
_MULTIPLIERS = np.random.default_rng(0).integers(1 << 31, size=WHOLE, dtype=np.uint32) * np.uint32(2) + np.uint32(1)
_NONE = np.iinfo(np.uint32).max


def is_prose(cells: pa.Array) -> bool:
    """Running text, and not a name, a number, a date or one of a few phrases."""
    texts = [text for text in cells.take(np.arange(0, len(cells), len(cells) // 500 + 1)).to_pylist() if text]
    words = [
        sum(not any(map(str.isdigit, word)) for word in text[:200].split())
        + sum(map(bool, map(is_unspaced, text[:20]))) / 2
        for text in texts
    ]
    return bool(texts) and sum(words) >= 3 * len(words) and len(set(texts)) >= min(50, len(texts) / 4)


def copy_groups(*columns: pa.Array, near: bool = True) -> Ints:
    """A number for each row, which copies share. Without `near`, no word of a copy may differ."""
    folded = list(map(_folded_beyond_ascii, columns))
    cells = pc.binary_join_element_wise(*folded, pa.scalar("\x80", pa.large_string())) if folded[1:] else folded[0]
    keys = np.concatenate([np.add.reduceat(shingles, starts) for shingles, starts in _shingles(cells)])
    groups = pd.factorize(keys)[0]
    if not near:
        return groups
    distinct = np.unique(groups, return_index=True)[1]
    return _near(cells.take(distinct) if len(distinct) < len(cells) else cells)[groups]


def _folded_beyond_ascii(cells: pa.Array) -> pa.Array:
    """The rows that are not ASCII, in one case and Unicode form, without punctuation, spaces or unseen characters."""
    wide = pc.invert(pc.string_is_ascii(cells))
    if not pc.any(wide).as_py():
        return cells
    texts = (unicodedata.normalize("NFC", text).casefold() for text in cells.filter(wide).to_pylist())
    lowered = pa.array(texts, pa.large_string())
    # ASCII is left to `_shingles`, which is far quicker.
    letters = pc.replace_substring_regex(lowered, r"[^\x00-\x7f\P{P}]|[^\x00-\x7f\P{Z}]|\p{Cf}", "")
    return pc.replace_with_mask(cells, wide, pc.if_else(pc.equal(letters, ""), lowered, letters))


def _shingles(cells: pa.Array) -> Iterator[tuple[NDArray[np.uint64], Ints]]:
    """A run of rows at a time: a hash of the few letters from each place on, and each row's first place."""
    _, offsets, data = cells.buffers()
    offsets = np.frombuffer(offsets, dtype=np.int64)[cells.offset : cells.offset + len(cells) + 1]
    data = np.frombuffer(data or b"", dtype=np.uint8)
    cuts = np.unique([0, *np.searchsorted(offsets, np.arange(offsets[0], offsets[-1], CHUNK)), len(cells)])
    for low, high in pairwise(cuts):
        raw, bounds = data[offsets[low] : offsets[high]], offsets[low : high + 1] - offsets[low]
        folded = _FOLDED[raw]
        # A text with no letters is compared as it is.
        bare = np.diff(np.searchsorted(np.flatnonzero(folded), bounds)) == 0
        folded = np.where(np.repeat(bare, np.diff(bounds)), raw, folded) if bare.any() else folded
        kept = np.flatnonzero(folded)
        ends = np.searchsorted(kept, bounds)
        # Each row ends in padding, so that no shingle reaches into the next row's letters.
        padded = np.zeros(len(kept) + SHINGLE * (high - low + 1), dtype=np.uint64)
        padded[np.arange(len(kept)) + SHINGLE * np.repeat(np.arange(high - low), np.diff(ends))] = folded[kept]
        hashes = padded[:-SHINGLE].copy()
        for at in range(1, SHINGLE):
            hashes |= padded[at : at - SHINGLE] << np.uint64(8 * at)
        hashes *= padded[:-SHINGLE] > 0
        for multiplier in (0x9E3779B97F4A7C15, 0xD6E8FEB86659FD93):
            hashes *= np.uint64(multiplier)
            hashes ^= hashes >> np.uint64(32)
        yield hashes, ends[:-1] + SHINGLE * np.arange(high - low)


def _common(cells: pa.Array) -> NDArray[np.bool_]:
    """Which shingles many rows have. Two rows that share only those share a template."""
    sample = cells.take(np.arange(0, len(cells), max(1, len(cells) // 2000, cells.nbytes // 4_000_000)))
    counts = np.zeros(1 << TABLE_BITS, dtype=np.int32)
    for shingles, starts in _shingles(sample):
        rows = np.repeat(np.arange(len(starts)), np.diff(starts, append=len(shingles)))
        pairs = pd.unique((shingles >> np.uint64(64 - TABLE_BITS)).astype(np.int64) | rows << TABLE_BITS)
        np.add.at(counts, pairs & (len(counts) - 1), np.int32(1))
    counts[0] = len(sample) + 3
    return counts > max(2, len(sample) // 100)


def _near(cells: pa.Array) -> Ints:
    """By minimum hashes, after Broder. Copies share about 70% of their shingles, and half of the uncommon ones."""
    common, done = _common(cells), 0
    whole, rare = (np.empty((size, len(cells)), dtype=np.uint32) for size in (WHOLE, RARE))
    for shingles, starts in _shingles(cells):
        padding = (shingles == 0) * np.uint32(_NONE)
        usual = common[shingles >> np.uint64(64 - TABLE_BITS)] * np.uint32(_NONE)
        short = shingles.astype(np.uint32)
        for at, multiplier in enumerate(_MULTIPLIERS):
            mixed = short * multiplier
            whole[at, done : done + len(starts)] = np.minimum.reduceat(mixed | padding, starts)
            if at < RARE:
                rare[at, done : done + len(starts)] = np.minimum.reduceat(mixed | usual, starts)
        done += len(starts)
    rows, links = np.flatnonzero(rare[0] != _NONE), []
    for band in range(0, RARE, BAND):
        buckets = pd.factorize(rare[band, rows].astype(np.uint64) << np.uint64(32) | rare[band + 1, rows])[0]
        order = np.argsort(buckets, kind="stable")
        alike = np.flatnonzero(np.diff(buckets[order]) == 0)
        one, other = rows[order[alike]], rows[order[alike + 1]]
        for signature, share in ((whole, 0.7), (rare, 0.5)):
            close = sum(hashes[one] == hashes[other] for hashes in signature) >= share * len(signature)
            one, other = one[close], other[close]
        links.append([one, other])
    one, other = np.concatenate(links, axis=1)
    graph = sparse.coo_array((np.ones(len(one), dtype=bool), (one, other)), shape=(len(cells), len(cells)))
    groups = connected_components(graph, directed=False)[1].astype(np.int64)
    alone = np.bincount(groups)[groups] > LARGEST_FAMILY
    return pd.factorize(np.where(alone, -1 - np.arange(len(cells)), groups))[0]
