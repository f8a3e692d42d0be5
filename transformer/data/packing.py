"""Plans which examples share a row, from their lengths alone."""

import numpy as np
from jaxtyping import Int, Integer

_PILE = 2048
_PILES_AT_ONCE = 256


def pack(lengths: Integer[np.ndarray, "examples 2"], row_lengths: tuple[int, int]) -> Int[np.ndarray, " examples"]:
    """The row of each example, by first-fit decreasing on both sides at once.

    First-fit is sequential and quadratic. So the examples are dealt into piles with the same mix of lengths, and NumPy
    packs many piles in step. That takes linear time, and wastes at most one row in each pile.
    """
    # Ties are mixed, so that examples longer on one side share a row with examples longer on the other.
    room = np.array([row_lengths[0] or row_lengths[1], row_lengths[1]], np.int16)
    sizes = np.maximum(lengths[:, 0], lengths[:, 1].astype(np.int32) * room[0] // room[1]).astype(np.int16)
    order = np.random.RandomState(0).permutation(len(lengths))
    order = order[np.argsort(-sizes[order], kind="stable")]
    piles = -(-len(order) // _PILE)
    dealt = np.pad(lengths[order].astype(np.int16), ((0, -len(order) % piles), (0, 0))).reshape(-1, piles, 2)
    groups = [_first_fit(dealt[:, pile : pile + _PILES_AT_ONCE], room) for pile in range(0, piles, _PILES_AT_ONCE)]
    rows_in_pile = np.concatenate(groups, axis=1)
    counts = rows_in_pile.max(axis=0) + 1
    rows = np.empty(len(order), np.int64)
    rows[order] = (rows_in_pile + np.cumsum(counts) - counts).ravel()[: len(order)]
    return rows


def _first_fit(lengths: Int[np.ndarray, "turns piles 2"], room: Int[np.ndarray, "2"]) -> Int[np.ndarray, "turns piles"]:
    turns, piles, _ = lengths.shape
    source_room, target_room = np.full((2, piles, turns + 1), room[:, None, None], np.int16)
    rows, every_pile, opened = np.empty((turns, piles), np.int32), np.arange(piles), 0
    for turn, (source, target) in enumerate(lengths.transpose(0, 2, 1)):
        fits = (source_room[:, : opened + 1] >= source[:, None]) & (target_room[:, : opened + 1] >= target[:, None])
        rows[turn] = row = fits.argmax(axis=1)
        source_room[every_pile, row] -= source
        target_room[every_pile, row] -= target
        opened = max(opened, row.max() + 1)
    return rows
