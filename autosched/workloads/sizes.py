"""Does whole-number arithmetic on sizes, for single numbers and for arrays alike."""

from typing import Any


def ceil_div(dividend: Any, divisor: Any) -> Any:
    return -(-dividend // divisor)


def round_up(size: Any, multiple: Any) -> Any:
    return ceil_div(size, multiple) * multiple


def largest_divisor(size: int, most: int) -> int:
    return max(divisor for divisor in range(1, most + 1) if size % divisor == 0)
