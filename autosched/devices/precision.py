"""Says how much rounding the user allows, and how far a result may then be from its reference.

Each tolerance is a share of the size of the right values.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from enum import StrEnum
from typing import Self

from autosched.errors import InputError

FP32 = "FP32"
TF32 = "TF32"

# Summing float32 in another order stays a hundred times below this.
_FLOAT32_TOLERANCE = 1e-4
_WINOGRAD_TOLERANCES = {2: 1e-5, 4: 3e-5, 6: 1e-4}  # The key is a tile's side, in results.
# In float32, cuDNN may choose Winograd's algorithm or an FFT.
_FLOAT32_LIBRARY_TOLERANCE = 1e-3
# TF32 keeps 10 bits of each factor, and sums in float32.
_TF32_KERNEL_TOLERANCE = 2e-3
_TF32_LIBRARY_TOLERANCE = 1e-2
_TF32_MODEL_TOLERANCE = 1e-2  # A model's layers add up their errors.
_DRIFT_A_TERM = 2.0**-27  # One last bit of float32 is lost for about 16 terms.
_HALF_LIBRARY_TOLERANCE = 3e-2  # It may round each step of an epilogue, and partial sums.
_WORSE_FACTOR = 1.5
_CHANCE_FACTOR = 4.0
_LEAST_MODEL_ERROR = 1e-3  # A few values that round the other way cause about this much.


class Algorithm(StrEnum):
    """Names a way to multiply that rounds more than a plain sum, and so can be forbidden."""

    WINOGRAD = "winograd"
    TF32 = "tf32"


class Products(StrEnum):
    """Names the number format that `--precision` asks a float32 model's products to have."""

    FLOAT32 = "float32"
    BF16 = "bf16"
    FP16 = "fp16"

    @classmethod
    def named(cls, name: str) -> "Products":
        try:
            return cls(str(name).strip().lower())
        except ValueError:
            hint = " A quantized ONNX model runs in INT8 by itself: see `autosched quantize`."
            raise InputError(
                f"unknown precision {name!r}; choose {', '.join(cls)}."
                f"{hint if '8' in str(name) else ''}"
            ) from None


@dataclass(frozen=True, kw_only=True)
class Precision:
    winograd: bool = True
    tf32: bool = False
    products: Products = Products.FLOAT32
    int8: bool = True  # Without it, a quantized model computes in float32.
    repacking: bool = True  # Without it, a GPU's kernels take their weights as they are.

    @classmethod
    def needed_by(cls, algorithms: Iterable[Algorithm | None]) -> Self:
        """Returns the strictest precision that allows them. None stands for a plain sum."""
        used = set(algorithms)
        return cls(winograd=Algorithm.WINOGRAD in used, tf32=Algorithm.TF32 in used)

    @property
    def algorithms(self) -> list[Algorithm]:
        allowed = {Algorithm.WINOGRAD: self.winograd, Algorithm.TF32: self.tf32}
        return [algorithm for algorithm in Algorithm if allowed[algorithm]]

    def allows(self, algorithm: Algorithm | None) -> bool:
        return algorithm is None or algorithm in self.algorithms

    @property
    def label(self) -> str:
        """Returns the number format of its products, as the vendor libraries name it."""
        if self.products is not Products.FLOAT32:
            return self.products.upper()
        return TF32 if self.tf32 else FP32

    @property
    def flags(self) -> list[str]:
        """Returns the command-line flags that ask for it."""
        given = {"--no-winograd": not self.winograd, "--tf32": self.tf32}
        flags = [flag for flag, is_given in given.items() if is_given]
        return (
            flags if self.products is Products.FLOAT32 else [*flags, "--precision", self.products]
        )

    def kernel_tolerance(self, winograd_tile: int | None = None) -> float:
        """Returns the error on random inputs past which a trial is recorded as wrong."""
        if self.tf32:
            return _TF32_KERNEL_TOLERANCE
        return _WINOGRAD_TOLERANCES[winograd_tile] if winograd_tile else _FLOAT32_TOLERANCE

    @property
    def library_tolerance(self) -> float:
        """Returns the error allowed to a vendor library that chooses its own algorithm."""
        if self.products is not Products.FLOAT32:
            return _HALF_LIBRARY_TOLERANCE
        return _TF32_LIBRARY_TOLERANCE if self.tf32 else _FLOAT32_LIBRARY_TOLERANCE

    @property
    def model_tolerance(self) -> float:
        return _TF32_MODEL_TOLERANCE if self.tf32 else _FLOAT32_TOLERANCE


def tensor_core_drift(terms: int) -> float:
    """Returns the error that a long sum gains on tensor cores, which round toward zero."""
    return terms * _DRIFT_A_TERM


def allowed_model_error(faithful_error: float, values: int) -> float:
    """Returns the error past which an INT8 or BF16 model is clearly worse than a faithful run.

    The errors of two right runs differ by chance, and by more where there are few values.
    """
    factor = _WORSE_FACTOR + _CHANCE_FACTOR / math.sqrt(max(1, values))
    return factor * faithful_error + _LEAST_MODEL_ERROR


STRICTEST = Precision.needed_by([])
LOOSEST = Precision.needed_by(Algorithm)
