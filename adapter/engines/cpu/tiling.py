"""What the planners share: how activations are laid out, how to cut them up, and when to bypass the cache."""

from __future__ import annotations

from functools import cache
from pathlib import Path

from adapter.core.config import current
from adapter.engines.cpu.library import has
from adapter.layout import FormatTag, MemoryDesc
from adapter.layout.tag import channels_blocked_tag, channels_last_tag, plain_tag

_MOST_CACHES = 8  # that a process's threads may turn out to have between them


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def round_up(a: int, multiple: int) -> int:
    return ceil_div(a, multiple) * multiple


def even_piece(extent: int, most: int, multiple: int = 1) -> int:
    """The size, about `most` or less, of the fewest nearly equal pieces of `extent`."""
    extent, most = max(extent, 1), max(most // multiple, 1) * multiple
    return min(extent, round_up(ceil_div(extent, ceil_div(extent, most)), multiple))


def shared_piece(extent: int, most: int, multiple: int = 1, repeats: int = 1) -> int:
    """`even_piece`, or less if the threads would wait for a last task. Each piece makes `repeats` of those."""
    piece, threads = even_piece(extent, most, multiple), current().threads
    fewest = ceil_div(extent, piece)
    if not 1 < fewest * repeats < 2 * few_tasks():
        return piece
    sizes = (min(round_up(ceil_div(extent, count), multiple), piece) for count in range(fewest, 2 * fewest + 1))
    # Each task is taken to start in an eighth of the first size's time.
    return min(sizes, key=lambda size: ceil_div(ceil_div(extent, size) * repeats, threads) * (size + piece / 8))


def few_tasks() -> int:
    """How many a small problem is cut into: enough to even out the threads, but each costs some set-up."""
    return max(8, 2 * current().threads)


@cache
def _last_cache_bytes() -> int:
    sizes = Path("/sys/devices/system/cpu/cpu0/cache").glob("index*/size")
    return max((int(path.read_text().strip().rstrip("K")) << 10 for path in sizes), default=8 << 20)


def cache_bytes() -> int:
    """The last cache, or as much of a large one as a process can count on."""
    return min(_last_cache_bytes(), (16 if has("mesh") else 32) << 20)


def outgrows_cache(*descs: MemoryDesc) -> bool:
    """Whether these would push each other out. Other cores share the last cache, so count on half of it."""
    return sum(desc.nbytes for desc in descs) > cache_bytes() // 2


def stream_choices(nbytes: int) -> list[bool]:
    """Whether a call that moves so many writes past the cache. Where either could be faster, both, likelier first."""
    if nbytes <= cache_bytes() or has("slow_streams"):
        return [False]
    return [True, False] if nbytes <= _MOST_CACHES * cache_bytes() else [True]


def channel_block(desc: MemoryDesc, preferred: int) -> tuple[FormatTag, int]:
    """The nearest format that is (N, C / B, spatial, B), and its B: 1 for nchw, C for nhwc."""
    rank, channels = desc.ndim, desc.shape[1]
    plain, last, blocks = plain_tag(rank), channels_last_tag(rank), desc.format._blocks
    if len(blocks) == 1 and blocks[0][0] == 1:
        return channels_blocked_tag(rank, blocks[0][1]), blocks[0][1]
    if desc.strides is None:
        return channels_blocked_tag(rank, preferred), preferred
    steps = [abs(stride) for size, stride in zip(desc.shape[2:], desc.strides[2:], strict=True) if size > 1]
    return (last, channels) if channels > 1 and all(abs(desc.strides[1]) < step for step in steps) else (plain, 1)
