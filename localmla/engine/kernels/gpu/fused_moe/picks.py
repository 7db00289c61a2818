"""How both kernels read a pick."""

import triton
import triton.language as tl


@triton.jit
def address_of(
    addresses: tl.tensor, pick: tl.tensor, group: tl.tensor, GROUPS: tl.constexpr
) -> tl.tensor:
    """A picked expert's address, or 0 if this group of its hidden columns is computed elsewhere.

    The upper 16 bits of a pick count the last groups, which the CPU takes. See `mailbox.post`.
    """
    return tl.load(addresses + (pick & 0xFFFF), (pick >= 0) & (group < GROUPS - (pick >> 16)), 0)


@triton.jit
def number_of(pick: tl.tensor, EXPERTS: tl.constexpr) -> tl.tensor:
    """A pick's expert, whichever half of the address table it is found in."""
    return (pick & 0xFFFF) % EXPERTS
