"""Writes the CUDA text of `left` [rows, depth] times `right` [depth, columns] on tensor cores.

For a convolution, left is the weights, and right is gathered from the image as it is fetched.
A warp multiplies 16x8 by 8x8 at a time. Lane 4g + t holds left[g + 8i][t + 4j], right[t + 4j][g],
and sums[g + 8i][2t + j], for i and j in 0 and 1.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

from autosched.backends.cuda.formulas import finished
from autosched.backends.cuda.source import CudaKernel
from autosched.backends.cuda.templates.pipelined.instructions import (
    LANE_SUMS,
    MMA_COLUMNS,
    MMA_ROWS,
    WARP,
)
from autosched.backends.cuda.templates.tiled.tiling import WIDEST_FETCH, Number
from autosched.backends.cuda.text import Text, digits, flat_index, guarded, total, vector_type
from autosched.workloads.conv2d import Conv2d
from autosched.workloads.epilogue import Epilogue
from autosched.workloads.matmul import Matmul
from autosched.workloads.sizes import ceil_div

_MMA = (
    "mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 "
    "{%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
)
MMA_DEPTH = 8

_BOOKKEEPING_REGISTERS = 32


@dataclass(frozen=True)
class GemmShape:
    batch: int
    rows: int
    depth: int
    columns: int
    widths: tuple[int, int]  # Each side can be fetched in vectors of so many elements.

    @classmethod
    def of(cls, workload: Conv2d | Matmul) -> Self:
        if isinstance(workload, Matmul):
            widths = (
                math.gcd(workload.depth, WIDEST_FETCH),
                math.gcd(workload.columns, WIDEST_FETCH),
            )
            return cls(workload.batch, workload.rows, workload.depth, workload.columns, widths)
        pixels = math.prod(workload.out_image)
        depth = workload.channels * math.prod(workload.kernel)
        in_order = workload.kernel == workload.stride == (1, 1) and not any(workload.padding)
        left_width = math.gcd(depth, WIDEST_FETCH)
        right_width = math.gcd(pixels, WIDEST_FETCH) if in_order else 1
        return cls(
            batch=1,
            rows=workload.filters,
            depth=depth,
            columns=workload.batch * pixels,
            widths=(left_width, right_width),
        )


class Blocks:
    """Works out what the knobs imply, for many points at once or for one."""

    def __init__(self, product: GemmShape, knobs: Mapping[str, Number]) -> None:
        self.product = product
        self.knobs = knobs
        depth = knobs["depth"]
        self.rows = MMA_ROWS * knobs["m_warps"] * knobs["m_tiles"]
        self.columns = MMA_COLUMNS * knobs["n_warps"] * knobs["n_tiles"]
        self.threads = WARP * knobs["m_warps"] * knobs["n_warps"]
        self.sums = LANE_SUMS * knobs["m_tiles"] * knobs["n_tiles"]
        self.steps = ceil_div(ceil_div(product.depth, depth), knobs["split"])
        self.tiles = ceil_div(product.rows, self.rows), ceil_div(product.columns, self.columns)
        self.grid = math.prod(self.tiles), knobs["split"], product.batch
        self.boxes = {"left": (self.rows, depth), "right": (depth, self.columns)}
        # With rows this far apart, the lanes of a warp read from different banks.
        self.pitch = {"left": depth + 4, "right": self.columns | 8}
        self.widths = dict(zip(self.boxes, product.widths, strict=True))
        self.shared = {name: box[0] * self.pitch[name] for name, box in self.boxes.items()}
        self.rounds = {
            name: ceil_div(math.prod(box), self.widths[name] * self.threads)
            for name, box in self.boxes.items()
        }
        ahead = sum(self.rounds[name] * (width + 2) for name, width in self.widths.items())
        # A lane holds so many elements of left and right, for all its tiles.
        self.held = 4 * knobs["m_tiles"] + 2 * knobs["n_tiles"]
        self.registers = _BOOKKEEPING_REGISTERS + self.sums + self.held + ahead


def tensor_core_kernel(workload: Conv2d | Matmul, blocks: Blocks, epilogue: Epilogue) -> CudaKernel:
    """Returns a kernel that takes data, weights, then any bias and residual.

    If the reduction is split, it writes each part's sums apart.
    """
    names = ["data", "weights", *epilogue.operands]
    input_sizes = [workload.operands[name].size for name in names]
    return CudaKernel(
        sizes=(*input_sizes, workload.output.size * blocks.knobs["split"]),
        shared=tuple(blocks.shared.items()),
        statements=_Writer(workload, blocks, epilogue).write(),
        grid=blocks.grid,
        block=(blocks.threads, 1, 1),
        dtype=workload.dtype,
        barriers=2 * blocks.steps,
        portable=False,
    )


class _Writer:
    def __init__(self, workload: Conv2d | Matmul, blocks: Blocks, epilogue: Epilogue) -> None:
        self.workload = workload
        self.blocks = blocks
        self.epilogue = epilogue
        self.text = Text()
        self.product = blocks.product
        self.knobs = blocks.knobs

    def write(self) -> str:
        text, blocks = self.text, self.blocks
        text.add(f"/* autosched: {self.workload.line} */")
        self._locate_thread()
        text.add(f"float sums[{blocks.sums}] = {{}};")
        for name in blocks.boxes:
            text.add(f"{self._vector(name)} {name}_next[{blocks.rounds[name]}];")
            self._fetch(name, "first_step")
        with text.loop("step", blocks.steps, unrolled=False) as step:
            text.add("__syncthreads();")
            for name in blocks.boxes:
                self._stage(name)
            text.add("__syncthreads();")
            if blocks.steps > 1:
                following = f"{step} < {blocks.steps - 1} ? {step} + 1 : {step}"
                text.add(f"const unsigned next = first_step + ({following});")
                for name in blocks.boxes:
                    self._fetch(name, "next")
            self._multiply()
        self._store()
        return str(text)

    def _locate_thread(self) -> None:
        """Names where this thread's block, warp and lane lie in the product."""
        blocks, knobs = self.blocks, self.knobs
        row, column = digits("blockIdx.x", blocks.tiles)
        down, across, group, member = digits(
            "threadIdx.x", [knobs["m_warps"], knobs["n_warps"], 8, 4]
        )
        places = {
            "top": (row, blocks.rows),
            "start": (column, blocks.columns),
            "warp_row": (down, MMA_ROWS * knobs["m_tiles"]),
            "warp_column": (across, MMA_COLUMNS * knobs["n_tiles"]),
            "g": (group, 1),
            "t": (member, 1),
            "first_step": ("blockIdx.y", blocks.steps),
        }
        for name, term in places.items():
            self.text.add(f"const unsigned {name} = {total([term])};")

    def _vector(self, name: str) -> str:
        return vector_type(self.workload.dtype, self.blocks.widths[name])

    def _locate(self, name: str, turn: str) -> list[str]:
        """Names `i` and `j`, this thread's place in the box, and gives any condition on them."""
        rows, columns = self.blocks.boxes[name]
        width = self.blocks.widths[name]
        element = total([("threadIdx.x", width), (turn, width * self.blocks.threads)])
        self.text.add(f"const unsigned element = {element};")
        self.text.add(f"const unsigned i = element / {columns}, j = element % {columns};")
        return [f"i < {rows}"] if rows * columns % (width * self.blocks.threads) else []

    def _fetch(self, name: str, step: str) -> None:
        text, product = self.text, self.product
        width = self.blocks.widths[name]
        with text.loop("turn", self.blocks.rounds[name], unrolled=True, scoped=True) as turn:
            conditions = self._locate(name, turn)
            term = f"{step} * {self.knobs['depth']}"
            if name == "left":
                text.add(f"const unsigned m = top + i, k = {term} + j;")
                conditions += [f"m < {product.rows}", f"k < {product.depth}"]
                place = flat_index(
                    ["blockIdx.z", "m", "k"], [product.batch, product.rows, product.depth]
                )
                parameter = "input1" if isinstance(self.workload, Conv2d) else "input0"
                value = f"{parameter}[{place}]"
            else:
                text.add(f"const unsigned k = {term} + i, n = start + j;")
                conditions += [f"k < {product.depth}", f"n < {product.columns}"]
                value = self._right_element(conditions)
            zero = "0.0f"
            if width > 1:
                value = f"*(const {self._vector(name)}*)&{value}"
                zero = f"make_{self._vector(name)}({', '.join([zero] * width)})"
            text.add(f"{name}_next[{turn}] = {' && '.join(conditions)} ? {value} : {zero};")

    def _right_element(self, conditions: list[str]) -> str:
        """Returns the element of `right` at `k` and `n`, and adds to the conditions on it."""
        conv, product = self.workload, self.product
        if isinstance(conv, Matmul):
            extents = [product.batch, product.depth, product.columns]
            return f"input1[{flat_index(['blockIdx.z', 'k', 'n'], extents)}]"
        image, *pixel = digits("n", [conv.batch, *conv.out_image])
        channel, *tap = digits("k", [conv.channels, *conv.kernel])
        for axis, name in enumerate("yx"):
            terms = [(pixel[axis], conv.stride[axis]), (tap[axis], conv.dilation[axis])]
            self.text.add(f"const unsigned {name} = {total(terms, -conv.padding[axis])};")
            if any(conv.padding[axis::2]):
                conditions.append(f"{name} < {conv.image[axis]}")
        return f"input0[{flat_index([image, channel, 'y', 'x'], conv.data.shape)}]"

    def _stage(self, name: str) -> None:
        """Rounds what was fetched to TF32, and stores it in shared memory."""
        text = self.text
        width = self.blocks.widths[name]
        with text.loop("turn", self.blocks.rounds[name], unrolled=True, scoped=True) as turn:
            conditions = self._locate(name, turn)
            text.add("unsigned bits;")
            for lane in range(width):
                value = f"{name}_next[{turn}]"
                if width > 1:
                    value += f".{'xyzw'[lane]}"
                text.add(f'asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"({value}));')
                place = f"i * {self.blocks.pitch[name]} + j + {lane}"
                text.add(guarded(conditions, f"{name}[{place}] = __uint_as_float(bits);"))

    def _multiply(self) -> None:
        text, knobs = self.text, self.knobs
        pitch = self.blocks.pitch
        counts = {
            "eighth": knobs["depth"] // MMA_DEPTH,
            "down": knobs["m_tiles"],
            "across": knobs["n_tiles"],
        }
        with text.loops(counts) as at:
            row = f"warp_row + {at['down']} * {MMA_ROWS} + g"
            term = f"{at['eighth']} * {MMA_DEPTH} + t"
            column = f"warp_column + {at['across']} * {MMA_COLUMNS} + g"
            factors = [
                f"left[({row} + {i}) * {pitch['left']} + {term} + {j}]"
                for j in (0, 4)
                for i in (0, 8)
            ]
            factors += [f"right[({term} + {j}) * {pitch['right']} + {column}]" for j in (0, 4)]
            sums = ", ".join(f'"+f"({self._sum(at, str(number))})' for number in range(LANE_SUMS))
            operands = ", ".join(f'"r"(__float_as_uint({factor}))' for factor in factors)
            text.add(f'asm("{_MMA}" : {sums} : {operands});')

    def _sum(self, at: Mapping[str, str], number: str) -> str:
        extents = [self.knobs["m_tiles"], self.knobs["n_tiles"], LANE_SUMS]
        return f"sums[{flat_index([at['down'], at['across'], number], extents)}]"

    def _store(self) -> None:
        text, product, workload = self.text, self.product, self.workload
        counts = {"down": self.knobs["m_tiles"], "across": self.knobs["n_tiles"], "own": LANE_SUMS}
        with text.loops(counts) as at:
            row = f"top + warp_row + {at['down']} * {MMA_ROWS} + g + own / 2 * 8"
            column = f"start + warp_column + {at['across']} * {MMA_COLUMNS} + t * 2 + own % 2"
            text.add(f"const unsigned m = {row};")
            text.add(f"const unsigned n = {column};")
            if isinstance(workload, Conv2d):
                extents = [workload.batch, workload.filters, math.prod(workload.out_image)]
                image, pixel = digits("n", extents[::2])
                indices = [image, "m", pixel]
                channel = "m"
            else:
                extents = [product.batch, product.rows, product.columns]
                indices = ["blockIdx.z", "m", "n"]
                channel = "n"
            place = flat_index(["blockIdx.y", *indices], [self.knobs["split"], *extents])
            value = finished(
                self._sum(at, "own"), self.epilogue, first_input=2, channel=channel, place=place
            )
            inside = [f"m < {product.rows}", f"n < {product.columns}"]
            text.add(guarded(inside, f"output0[{place}] = {value};"))
