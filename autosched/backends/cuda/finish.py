"""Writes what turns a product's sum into the element that is stored, in any precision."""

from collections.abc import Callable, Mapping

from autosched.backends.cuda.elements import narrowed, widened
from autosched.backends.cuda.formulas import expression
from autosched.backends.cuda.text import Text
from autosched.workloads.base import Workload
from autosched.workloads.conv2d import Conv2d
from autosched.workloads.elements import MOST_BYTE
from autosched.workloads.epilogue import SUM
from autosched.workloads.low_precision import operation_of
from autosched.workloads.matmul import Matmul
from autosched.workloads.quantized import quantization_of

_QUANTIZED = ("data", "sum", "residual", "output")


def product_of(workload: Workload) -> Conv2d | Matmul:
    operation = operation_of(workload)
    assert isinstance(operation, Conv2d | Matmul)
    return operation


class Finish:
    """Takes the kernel's parameter for each operand of the workload, by the operand's name."""

    def __init__(self, text: Text, workload: Workload, parameters: Mapping[str, str]) -> None:
        """Loads the scales and the zero points, as `data_scale`, `data_zero` and so on."""
        self._text = text
        self._workload = workload
        self._epilogue = product_of(workload).epilogue
        self._quantized = [name for name in _QUANTIZED if quantization_of(name) in parameters]
        for name in self._quantized:
            pair = parameters[quantization_of(name)]
            text.add(f"const float {name}_scale = {pair}[0], {name}_zero = {pair}[1];")
            if name in ("sum", "output"):
                text.add(f"const float {name}_steps = 1.0f / {name}_scale;")

    @property
    def operands(self) -> list[str]:
        """Returns the tensors that it reads. All but the residual have a value for each filter."""
        scales = ["weight_scales"] if self._quantized else []
        return [*scales, *self._epilogue.operands]

    def stored(self, total: str, element_of: Callable[[str], str]) -> str:
        """Returns the expression to store. It adds statements, so each call needs its own scope."""
        text = self._text
        types = {name: self._workload.operands[name].dtype for name in self.operands}
        values = {name: widened(text, element_of(name), dtype) for name, dtype in types.items()}
        if self._quantized:
            total = f"{total} * (data_scale * {values['weight_scales']})"
        if "residual" in self._quantized:
            values["residual"] = _dequantized(values["residual"], "residual")
        biased = expression(self._epilogue.only_bias.formula, values | {SUM: total})
        if "sum" in self._quantized:
            biased = _dequantized(_quantized(biased, "sum"), "sum")
        values[SUM] = text.let("biased", biased, "float")
        result = expression(self._epilogue.after_bias.formula, values)
        if "output" in self._quantized:
            return _quantized(result, "output")
        return narrowed(text, result, self._workload.output.dtype)


def _quantized(value: str, tensor: str) -> str:
    # The zero point comes after the rounding, or an odd one would turn ties the other way.
    code = f"rintf(({value}) * {tensor}_steps) + {tensor}_zero"
    return f"fminf(fmaxf({code}, 0.0f), {MOST_BYTE}.0f)"


def _dequantized(code: str, tensor: str) -> str:
    return f"({code} - {tensor}_zero) * {tensor}_scale"
