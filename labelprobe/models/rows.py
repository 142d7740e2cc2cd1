"""What a backbone is given: rows of tokens, the tensors that a batch of them becomes, and their grouping by length."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain
from typing import Any, NamedTuple

from jaxtyping import Int
from torch import Tensor

from labelprobe.encoding.vocabulary import Ids
from labelprobe.models.devices import is_out_of_memory


class Row(NamedTuple):
    """A sequence in chunks. A causal model may compute once the leading chunks that rows have in common.

    `types` are its segment ids, if it has any. With two stacks, the decoder's inputs begin at `target`.
    """

    chunks: tuple[Ids, ...]
    reads: Sequence[int]
    types: Ids = ()
    target: int = 0

    @property
    def ids(self) -> Ids:
        return tuple(chain.from_iterable(self.chunks))


class Inputs(NamedTuple):
    """A model's keyword arguments, and the row and column of every read position in the stack that is read.

    `virtual` has the number of the virtual token that each place holds, or -1. With `skips_padding`, linear maps
    leave the padding out.
    """

    arguments: dict[str, Any]
    reads: tuple[Tensor, Tensor]
    virtual: Int[Tensor, "row position"] | None = None
    skips_padding: bool = False

    @property
    def masks(self) -> list[Tensor]:
        """Which places hold a token, for each stack."""
        names = ("attention_mask", "decoder_attention_mask")
        return [self.arguments[name].bool() for name in names if name in self.arguments]


def by_budget(lengths: Sequence[int], budget: int, padded: bool) -> Iterator[list[int]]:
    """Indices in groups of at most `budget` tokens, like lengths together. A longer example goes alone."""
    group: list[int] = []
    total = 0
    for at in sorted(range(len(lengths)), key=lengths.__getitem__):
        total = (len(group) + 1) * lengths[at] if padded else total + lengths[at]
        if group and total > budget:
            yield group
            group, total = [], lengths[at]
        group.append(at)
    if group:
        yield group


def within_memory(groups: Iterable[list[int]], work: Callable[[list[int]], None]) -> None:
    """Call `work` on each group of indices, halving a group that does not fit in memory."""
    left = list(groups)
    while left:
        group = left.pop()
        try:
            work(group)
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error) or len(group) == 1:
                raise
            left += [group[: len(group) // 2], group[len(group) // 2 :]]
