"""ggml's tensor types, by the numbers that a GGUF file gives them."""

from localmla.formats.blocks import BLOCKS

# The types that localmla runs, each under the name of its element.
ELEMENTS_BY_NUMBER = {
    0: "float32",
    1: "float16",
    2: "q4_0",
    3: "q4_1",
    6: "q5_0",
    7: "q5_1",
    8: "q8_0",
    10: "q2_k",
    11: "q3_k",
    12: "q4_k",
    13: "q5_k",
    14: "q6_k",
    16: "iq2_xxs",
    17: "iq2_xs",
    18: "iq3_xxs",
    19: "iq1_s",
    20: "iq4_nl",
    21: "iq3_s",
    22: "iq2_s",
    23: "iq4_xs",
    26: "int32",  # only for a table of each token's experts
    29: "iq1_m",
    30: "bfloat16",
    34: "tq1_0",
    35: "tq2_0",
    39: "mxfp4",
    40: "nvfp4",
    41: "q1_0",
    42: "q2_0",
    43: "fp8",
}
NUMBERS = {element: number for number, element in ELEMENTS_BY_NUMBER.items()}
# The weights and the bytes of a block.
BLOCK_SIZES = {
    "float32": (1, 4),
    "int32": (1, 4),
    "float16": (1, 2),
    "bfloat16": (1, 2),
    "fp8": (1, 1),
    **{element: (block.weights, block.nbytes) for element, block in BLOCKS.items()},
}

_SPELLINGS = {"float32": "F32", "float16": "F16", "bfloat16": "BF16", "fp8": "F8_E4M3"}
_SPELLINGS["int32"] = "I32"
# Types that hold no weights, or that llama.cpp itself has given up.
_OTHERS = {
    4: "Q4_2",
    5: "Q4_3",
    9: "Q8_1",
    15: "Q8_K",
    24: "I8",
    25: "I16",
    27: "I64",
    28: "F64",
    31: "Q4_0_4_4",
    32: "Q4_0_4_8",
    33: "Q4_0_8_8",
    36: "IQ4_NL_4_4",
    37: "IQ4_NL_4_8",
    38: "IQ4_NL_8_8",
}


def type_name(number: int) -> str:
    """As llama.cpp spells it, such as Q4_K."""
    if element := ELEMENTS_BY_NUMBER.get(number):
        return _SPELLINGS.get(element, element.upper())
    return _OTHERS.get(number, f"number {number}")
