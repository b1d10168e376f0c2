"""Gives Winograd's F(m, 3) in whole numbers, so that a convolution of bytes comes out exact.

The filter's transform is scaled until it has no fractions, which multiplies each result by
`scale` squared. Sums may wrap around in 32 bits, and only the result has to fit.
"""

from dataclasses import dataclass

import numpy as np

from autosched.spaces.winograd import Sum, Transform
from autosched.workloads.elements import SIGNED_SHIFT

_MODULUS = 2**32


@dataclass(frozen=True)
class WholeWinograd:
    input: Transform
    filter: tuple[tuple[int, int, int], ...]
    output: Transform
    scale: int

    @property
    def size(self) -> int:
        """Returns the results along a tile's side."""
        return len(self.output.results)

    @property
    def side(self) -> int:
        """Returns the inputs along a tile's side, which are as many as the points."""
        return len(self.filter)

    @property
    def shift(self) -> int:
        """Returns the count of factors of two in each result, which a shift takes out."""
        return (self.scale**2 & -(self.scale**2)).bit_length() - 1

    @property
    def inverse(self) -> int:
        """Returns the 32-bit integer that, by multiplying, divides out the results' odd factor."""
        return pow(self.scale**2 >> self.shift, -1, _MODULUS)

    @property
    def most_terms(self) -> int:
        """Returns how many products of signed bytes a result can sum and still be exact."""
        return (_MODULUS // 2 >> self.shift) // SIGNED_SHIFT**2 - 1

    @property
    def both_axes(self) -> np.ndarray:
        """Returns the matrix that takes a filter's nine taps to its points."""
        return np.kron(self.filter, self.filter)


def _transform(inputs: str, results: str, **steps: dict[str, int]) -> Transform:
    """Returns the program whose named steps are each a sum of inputs and earlier steps."""
    numbers = {name: number for number, name in enumerate([*inputs.split(), *steps])}
    sums: list[Sum] = [
        tuple((factor, numbers[name]) for name, factor in terms.items()) for terms in steps.values()
    ]
    return Transform(tuple(sums), tuple(numbers[name] for name in results.split()))


# These have a stride of one. Their points are the first of 0, 1, -1, 2 and -2, and infinity.
_UNIT_STRIDE = {
    2: WholeWinograd(
        input=_transform(
            "a b c d",
            "p q r s",
            p={"a": 1, "c": -1},
            q={"b": 1, "c": 1},
            r={"c": 1, "b": -1},
            s={"b": 1, "d": -1},
        ),
        filter=((2, 0, 0), (1, 1, 1), (1, -1, 1), (0, 0, 2)),
        output=_transform(
            "a b c d", "p q", p={"a": 1, "b": 1, "c": 1}, q={"b": 1, "c": -1, "d": -1}
        ),
        scale=2,
    ),
    3: WholeWinograd(
        input=_transform(
            "a b c d e",
            "p q r s t",
            s={"d": 1, "b": -1},
            ac={"a": 1, "c": -1},
            p={"s": 1, "ac": 2},
            q={"s": 1, "b": -1, "c": -1},
            bc={"b": 1, "c": -1},
            r={"s": 1, "bc": 3},
            t={"e": 1, "c": -1, "s": -2},
        ),
        filter=((3, 0, 0), (-3, -3, -3), (-1, 1, -1), (1, 2, 4), (0, 0, 6)),
        output=_transform(
            "a b c d e",
            "p q r",
            even={"b": 1, "c": 1},
            p={"a": 1, "even": 1, "d": 1},
            q={"b": 1, "c": -1, "d": 2},
            r={"e": 1, "even": 1, "d": 4},
        ),
        scale=6,
    ),
    4: WholeWinograd(
        input=_transform(
            "a b c d e f",
            "p q r s t u",
            even1={"e": 1, "c": -4},
            odd1={"d": 1, "b": -4},
            even2={"e": 1, "c": -1},
            odd2={"d": 1, "b": -1},
            ac={"a": 1, "c": -1},
            p={"even2": 1, "ac": 4},
            q={"even1": 1, "odd1": 1},
            r={"even1": 1, "odd1": -1},
            s={"even2": 1, "odd2": 2},
            t={"even2": 1, "odd2": -2},
            u={"f": 1, "d": -1, "odd2": -4},
        ),
        # The last row has a quarter of its scale, so that 16 bits hold it. The output makes it up.
        filter=((6, 0, 0), (-4, -4, -4), (-4, 4, -4), (1, 2, 4), (1, -2, 4), (0, 0, 6)),
        output=_transform(
            "a b c d e f",
            "p q r s",
            even1={"b": 1, "c": 1},
            odd1={"b": 1, "c": -1},
            even2={"d": 1, "e": 1},
            odd2={"d": 1, "e": -1},
            p={"a": 1, "even1": 1, "even2": 1},
            q={"odd1": 1, "odd2": 2},
            r={"even1": 1, "even2": 4},
            s={"odd1": 1, "odd2": 8, "f": 4},
        ),
        scale=24,
    ),
}
# With a stride of two, the outer taps are a filter of two on the even inputs. It saves one product.
_DOUBLE_STRIDE = {
    2: WholeWinograd(
        input=_transform("a b c d e", "p b c d q", p={"a": 1, "c": -1}, q={"e": 1, "c": -1}),
        filter=((1, 0, 0), (0, 1, 0), (1, 0, 1), (0, 1, 0), (0, 0, 1)),
        output=_transform(
            "a b c d e", "p q", p={"a": 1, "b": 1, "c": 1}, q={"c": 1, "d": 1, "e": 1}
        ),
        scale=1,
    )
}
# The first key is the stride, and the second is a tile's side, in results.
WHOLE_WINOGRAD = {(1, 1): _UNIT_STRIDE, (2, 2): _DOUBLE_STRIDE}
