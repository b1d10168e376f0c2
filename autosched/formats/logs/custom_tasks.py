"""Reads tasks of their authors' own naming, which `--task NAME=OPERATOR(ARGUMENTS)` explains."""

import math
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from typing import Any

from autosched.errors import InputError
from autosched.formats.logs import shapes
from autosched.formats.logs.record import LONGEST_NAME, SkippedError, Task, flattened, is_typed
from autosched.workloads.epilogue import Epilogue
from autosched.workloads.post_ops import RELU

EXAMPLE = "--task 'my_conv=conv2d(N,C,H,W,F,KH,KW,stride=2,padding=1)+bias+relu'"

_FORM = re.compile(r"([^=]+)=(\w+)\(([^()]*)\)(\+bias)?(\+add)?(\+relu)?")
_CONSTANT = re.compile(r"[0-9]{1,9}|SAME|VALID")
_IGNORED = "_"
_WINDOW = {"stride", "padding", "dilation"}
# What each operator needs. Of two names, either will do.
_NEEDS = {
    "conv2d": ["N", "C", "H|OH", "W|OW", "F", "KH", "KW"],
    "depthwise": ["N", "C", "H|OH", "W|OW", "KH", "KW"],
    "dense": ["M", "K", "N"],
    "matmul": ["B", "M", "K", "N"],
}

Values = Mapping[str, Sequence[Any]]


@dataclass(frozen=True)
class CustomTask:
    pattern: str
    operator: str
    parameters: tuple[str, ...]  # What each of the logged values means.
    constants: tuple[tuple[str, int | str], ...]
    epilogue: Epilogue

    def task(self, name: str, arguments: Sequence[Any]) -> Task:
        typed = is_typed(arguments)
        logged = [v for v in flattened(arguments) if type(v) is int or v in ("SAME", "VALID")]
        if len(logged) != len(self.parameters):
            shown = name[:LONGEST_NAME]
            raise SkippedError(
                f"--task names {len(self.parameters)} values, and {shown!r} has {len(logged)}"
            )
        values = defaultdict(list)
        for key, value in (*zip(self.parameters, logged, strict=True), *self.constants):
            values[key].append(value)
        try:
            task = self._base_task(values)
            workload = replace(task.workload, epilogue=self.epilogue)
        except (ValueError, TypeError, ArithmeticError) as error:
            shown = name[:LONGEST_NAME]
            raise SkippedError(f"--task gives no kernel for {shown!r}: {error}") from error
        return task._replace(workload=workload, typed=typed)

    def _base_task(self, values: Values) -> Task:
        if self.operator in ("conv2d", "depthwise"):
            return _convolution(values, depthwise=self.operator == "depthwise")
        batch = math.prod(values["B"]) if self.operator == "matmul" else None
        return Task(shapes.product(batch, *(_size(values, name) for name in "MKN")))


CustomTasks = tuple[CustomTask, ...]


def parse_custom_task(text: str) -> CustomTask:
    def refuse(problem: str) -> InputError:
        return InputError(f"cannot read --task {text!r}: {problem}, as in {EXAMPLE}")

    if not (match := _FORM.fullmatch("".join(text.split()))):
        raise refuse("write NAME=OPERATOR(ARGUMENTS), and then any of +bias, +add and +relu")
    pattern, operator, listed, bias, residual, relu = match.groups()
    if operator not in _NEEDS:
        raise refuse(f"the operator must be one of {', '.join(_NEEDS)}")
    needs = [need.split("|") for need in _NEEDS[operator]]
    known = {_IGNORED}.union(*needs)
    if "KH" in known:
        known |= _WINDOW
    parameters = []
    constants = []
    given = set()
    for argument in listed.split(","):
        name, is_constant, value = argument.partition("=")
        if name not in known:
            raise refuse(f"{operator} takes {', '.join(sorted(known))}, and not {name!r}")
        given.add(name)
        if not is_constant:
            parameters.append(name)
        elif _CONSTANT.fullmatch(value):
            constants.append((name, int(value) if value.isdigit() else value))
        else:
            raise refuse(f"{name} must be a whole number")
    if missing := [" or ".join(need) for need in needs if given.isdisjoint(need)]:
        raise refuse(f"{operator} also needs {', '.join(missing)}")
    epilogue = Epilogue.of(
        bias=bool(bias), residual=bool(residual), activation=RELU if relu else None
    )
    return CustomTask(pattern, operator, tuple(parameters), tuple(constants), epilogue)


def own_name(name: str, arguments: Sequence[Any]) -> str:
    """Returns a task's name. One function may serve many tasks, and take that name first."""
    return arguments[0] if arguments and isinstance(arguments[0], str) else name


def explained_task(name: str, arguments: Sequence[Any], custom: CustomTasks) -> Task | None:
    """Returns the task by the first explanation whose pattern matches its name."""
    inner = own_name(name, arguments)
    for explanation in custom:
        if any(fnmatchcase(each, explanation.pattern) for each in (name, inner)):
            return explanation.task(inner, arguments)
    return None


def _size(values: Values, name: str) -> int:
    if len(set(values[name])) > 1:
        raise ValueError(f"{name} has the values {values[name]}")
    return values[name][0]


def _convolution(values: Values, *, depthwise: bool) -> Task:
    channels = _size(values, "C")
    kernel = _size(values, "KH"), _size(values, "KW")
    weights = (channels, 1, *kernel) if depthwise else (_size(values, "F"), channels, *kernel)
    stride = shapes.pair(values.get("stride", 1))
    dilation = shapes.pair(values.get("dilation", 1))
    spans = shapes.spans(kernel, dilation)
    logged = values.get("padding", [0])
    padding = shapes.four_sides(logged[0] if len(logged) == 1 else logged, spans)
    image = []
    lossy = ""
    for axis, name in enumerate("HW"):
        if name in values:
            image.append(_size(values, name))
            continue
        # With a stride, several sizes give one output. The usual one is a multiple of the stride.
        step = stride[axis]
        border = padding[axis] + padding[axis + 2]
        least = (_size(values, f"O{name}") - 1) * step + spans[axis] - border
        image.append(least + -least % step)
        if step > 1:
            lossy = "its input size is inferred from its output"
    data = _size(values, "N"), channels, *image
    conv = shapes.convolution(data, weights, stride, padding, dilation, depthwise=depthwise)
    return Task(conv, lossy)
