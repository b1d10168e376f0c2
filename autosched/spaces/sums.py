"""Says how every device adds up a long sum.

A float32 total that has grown rounds each new term coarsely, and on even data always the same
way. So a long sum is cut into short partial sums, which are added in float64.
"""

PARTIAL_SUM_TERMS = 32


def is_long(terms: int) -> bool:
    return terms > 2 * PARTIAL_SUM_TERMS
