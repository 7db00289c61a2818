"""int3 and int2, which are trellis-coded (Marcellin and Fischer, 1990). It needs no torch.

A weight has twice as many levels as its bits could name. Its level's number is
`4 * quarter + 2 * parity + path`. The quarter and the path bit are stored, and the parity is that
of its two neighbours' path bits. So the 32 weights of a *run* are rounded together, which leaves
about a quarter less error than rounding each alone.

A row has a word of path bits for each run, and after all those a word of quarters for each. int3
then has a second. Column `8 * k + m` of a run has bit `4 * m + k` of the path word, and bits beyond
the word count as 0. Its quarter is in nibble `m` too. For int2 that is bit `k ^ 2`. For int3 it is
the two bits from `k & 2 ^ 2` on, in word `k % 2`.

Four runs share 16 bits of scale. The high byte is that of an fp16, their *base*. The low byte has
two bits for each run, and a run's scale is `(LEAST_MULTIPLE + those) * base * UNIT`.
"""

RUN, GROUP = 32, 128
LEAST_MULTIPLE, UNIT = 4, 2**-8
# Lloyd's algorithm found them for a normal distribution. Small whole numbers suit the kernels.
LEVELS = {
    "int3": (-28, -21, -16, -12, -9, -6, -4, -1, 1, 4, 6, 9, 12, 16, 21, 28),
    "int2": (-7, -4, -2, -1, 1, 2, 4, 7),
}


def nibble_levels(element: str, k: int) -> list[int]:
    """The level for each value of the nibbles that kernels make for the columns from `8 * k` on.

    Half of such a nibble is the quarter, and half is the parity and the path bit. Each stays where
    it lies in its word, which saves shifts, so each `k` has its own order.
    """
    levels, table = LEVELS[element], []
    for nibble in range(16):
        quarter, pair = divmod(nibble, 4) if k < 2 else divmod(nibble, 4)[::-1]
        if k % 2:
            pair = pair >> 1 | (pair & 1) << 1
        table.append(levels[(4 * quarter + pair) % len(levels)])
    return table
