"""Holds what the user may choose about an export."""

from dataclasses import dataclass
from pathlib import Path

from autosched.errors import InputError
from autosched.formats.exports.nnfusion_ops import MAIN, OSDI20
from autosched.formats.exports.selection import Selected, Standing

CUDA_FILES, KERNEL_JSON = "cuda", "nnfusion-json"
FORMATS = ("nnfusion", "nnfusion-osdi20", KERNEL_JSON, CUDA_FILES)
METASCHEDULE, OPTUNA = "metaschedule", "optuna"  # These serve any device, and take no settings.
ADD_FORMS = ("bias", "tensor")


@dataclass(frozen=True)
class ExportSettings:
    format: str
    output: Path
    include_unverified: bool = False
    add_form: str = "bias"
    assume_untransposed: bool = False

    def __post_init__(self) -> None:
        if self.format not in FORMATS:
            formats = ", ".join([*FORMATS, METASCHEDULE, OPTUNA])
            raise InputError(f"unknown format {self.format!r}; choose {formats}")
        if self.add_form not in ADD_FORMS:
            raise InputError(
                f"unknown --add-form {self.add_form!r}; choose {' or '.join(ADD_FORMS)}"
            )

    @property
    def branch(self) -> str:
        """Returns the branch of NNFusion that reads this format."""
        return MAIN if self.format == "nnfusion" else OSDI20

    @property
    def adds_bias(self) -> bool:
        return self.add_form == "bias"

    def admits(self, selected: Selected) -> bool:
        unverified = self.include_unverified and selected.standing is Standing.UNVERIFIED
        # Predicted ones are selected only for a user who asks for them.
        return selected.standing in (Standing.WINNER, Standing.PREDICTED) or unverified
