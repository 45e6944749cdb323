"""Format tags such as `nChw8c`, and their one parser."""

from __future__ import annotations

import re
from functools import lru_cache
from typing import NoReturn

from adapter.errors import InvalidArgument

MAX_RANK = 12
_MAX_LENGTH = 64
_ABSTRACT = "abcdefghijkl"
_LOGICAL_ORDERS = ("x", "ncdhw", "goidhw", "tnc", "ldigo", "ldsnc")
_GRAMMAR = re.compile(r"([a-zA-Z]+)((?:[0-9]+[a-z])*)(_s8s8)?")
_PLAIN = ("scalar", "x", "nc", "ncw", "nchw", "ncdhw")
OPAQUE = ("wino_fmt", "rnn_packed")


class FormatTag(str):
    """Axes from outermost to innermost; a capital is split into the blocks that follow.

    `any`, `strided`, `wino_fmt` and `rnn_packed` are tags too, but spell no axes.
    """

    _letters: str  # one per axis, in logical order
    _order: tuple[int, ...]  # logical axes, outermost first
    _blocks: tuple[tuple[int, int], ...]  # (logical axis, size), outermost first

    def __new__(cls, text: str) -> FormatTag:
        if not isinstance(text, str):
            raise InvalidArgument(f"a format tag is a string such as 'nchw', not {text!r}")
        return text if isinstance(text, FormatTag) else _parse(str(text))

    def __reduce__(self) -> tuple[type[FormatTag], tuple[str]]:
        return FormatTag, (str(self),)

    @property
    def rank(self) -> int | None:
        """The number of axes, or None for a tag that spells none."""
        return None if self in ("any", "strided", *OPAQUE) else len(self._order)

    @property
    def is_blocked(self) -> bool:
        return bool(self._blocks)

    @property
    def is_plain(self) -> bool:
        """Whether it only permutes the axes, as a framework's array can."""
        return self.rank is not None and not self._blocks and not self.endswith("_s8s8")


@lru_cache(maxsize=1024)
def _parse(text: str) -> FormatTag:
    def reject(why: str) -> NoReturn:
        raise InvalidArgument(f"unknown format tag {text[:_MAX_LENGTH]!r}: {why}")

    tag = str.__new__(FormatTag, text)
    tag._letters, tag._order, tag._blocks = "", (), ()
    if text in ("any", "strided", "scalar", *OPAQUE):
        return tag
    if len(text) > _MAX_LENGTH:
        reject(f"the limit is {_MAX_LENGTH} characters")
    if not (match := _GRAMMAR.fullmatch(text)):
        reject("expected axis letters and then any blocks, as in 'nhwc' or 'nChw8c'")
    outer = match[1].lower()
    if len(set(outer)) < len(outer):
        reject("an axis appears twice")
    family = next((order for order in (_ABSTRACT[: len(outer)], *_LOGICAL_ORDERS) if set(outer) <= set(order)), None)
    if family is None:
        reject(f"its letters must come from one of {', '.join(_LOGICAL_ORDERS)}, or run from a onwards")
    blocks = [(letter, int(size)) for size, letter in re.findall(r"([0-9]+)([a-z])", match[2])]
    if unmatched := {letter.lower() for letter in match[1] if letter.isupper()} ^ {letter for letter, _ in blocks}:
        reject(f"axis {min(unmatched)} needs both a capital letter and a block size, or neither")
    if any(size == 0 for _, size in blocks):
        reject("a block has size 0")
    tag._letters = letters = "".join(letter for letter in family if letter in outer)
    if match[3] and "o" not in letters and family[0] != "a":
        reject("_s8s8 is for weights, which have an o axis")
    tag._order = tuple(letters.index(letter) for letter in outer)
    tag._blocks = tuple((letters.index(letter), size) for letter, size in blocks)
    return tag


def plain_tag(rank: int) -> FormatTag:
    """The tag of an array whose axes are in logical order."""
    if rank > MAX_RANK:
        raise InvalidArgument(f"rank {rank} is past the limit of {MAX_RANK}")
    return FormatTag(_PLAIN[rank] if rank < len(_PLAIN) else _ABSTRACT[:rank])


def spell(like: FormatTag, order: tuple[int, ...], blocks: tuple[tuple[int, int], ...] = ()) -> FormatTag:
    """The tag with this order and these blocks, in the letters of `like`."""
    letters, split = like._letters, {axis for axis, _ in blocks}
    outer = "".join(letters[axis].upper() if axis in split else letters[axis] for axis in order)
    return FormatTag(outer + "".join(f"{size}{letters[axis]}" for axis, size in blocks) or "scalar")


def channels_last_tag(rank: int) -> FormatTag:
    return spell(plain_tag(rank), (0, *range(2, rank), 1))


def channels_blocked_tag(rank: int, block: int) -> FormatTag:
    return spell(plain_tag(rank), tuple(range(rank)), ((1, block),))
