"""The CUDA text of a product on tensor cores: `left` [rows, depth] times `right` [depth, columns].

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


@dataclass(frozen=True)
class GemmShape:
    batch: int
    rows: int
    depth: int
    columns: int
    widths: tuple[int, int]  # Of the vectors that each side can be fetched in.

    @classmethod
    def of(cls, workload: Conv2d | Matmul) -> Self:
        if isinstance(workload, Matmul):
            widths = (
                math.gcd(workload.depth, WIDEST_FETCH),
                math.gcd(workload.columns, WIDEST_FETCH),
            )
            return cls(workload.batch, workload.rows, workload.depth, workload.columns, widths)
        pixels, depth = (
            math.prod(workload.out_image),
            workload.channels * math.prod(workload.kernel),
        )
        in_order = workload.kernel == workload.stride == (1, 1) and not any(workload.padding)
        widths = math.gcd(depth, WIDEST_FETCH), math.gcd(pixels, WIDEST_FETCH) if in_order else 1
        return cls(1, workload.filters, depth, workload.batch * pixels, widths)


class Blocks:
    """What the knobs imply, for many points at once or for one."""

    def __init__(self, product: GemmShape, knobs: Mapping[str, Number]) -> None:
        self.product, self.knobs, depth = product, knobs, knobs["depth"]
        self.rows = 16 * knobs["m_warps"] * knobs["m_tiles"]
        self.columns = 8 * knobs["n_warps"] * knobs["n_tiles"]
        self.threads = 32 * knobs["m_warps"] * knobs["n_warps"]
        self.sums = 4 * knobs["m_tiles"] * knobs["n_tiles"]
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
        self.registers = 32 + self.sums + 4 * knobs["m_tiles"] + 2 * knobs["n_tiles"] + ahead


def tensor_core_kernel(workload: Conv2d | Matmul, blocks: Blocks, epilogue: Epilogue) -> CudaKernel:
    """Takes data, weights, then any bias and residual. Split, it writes each part's sums apart."""
    names = ["data", "weights", *epilogue.operands]
    return CudaKernel(
        (
            *(workload.operands[name].size for name in names),
            workload.output.size * blocks.knobs["split"],
        ),
        tuple(blocks.shared.items()),
        _Writer(workload, blocks, epilogue).write(),
        blocks.grid,
        (blocks.threads, 1, 1),
        dtype=workload.dtype,
        barriers=2 * blocks.steps,
        portable=False,
    )


class _Writer:
    def __init__(self, workload: Conv2d | Matmul, blocks: Blocks, epilogue: Epilogue) -> None:
        self.workload, self.blocks, self.epilogue, self.text = workload, blocks, epilogue, Text()
        self.product, self.knobs = blocks.product, blocks.knobs

    def write(self) -> str:
        text, blocks, knobs = self.text, self.blocks, self.knobs
        text.add(f"/* autosched: {self.workload.line} */")
        row, column = digits("blockIdx.x", blocks.tiles)
        down, across, group, member = digits(
            "threadIdx.x", [knobs["m_warps"], knobs["n_warps"], 8, 4]
        )
        for name, terms in {
            "top": [(row, blocks.rows)],
            "start": [(column, blocks.columns)],
            "warp_row": [(down, 16 * knobs["m_tiles"])],
            "warp_column": [(across, 8 * knobs["n_tiles"])],
            "g": [(group, 1)],
            "t": [(member, 1)],
            "first_step": [("blockIdx.y", blocks.steps)],
        }.items():
            text.add(f"const unsigned {name} = {total(terms)};")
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
                text.add(
                    f"const unsigned next = first_step + ({step} < {blocks.steps - 1} ? {step} + 1 "
                    f": {step});"
                )
                for name in blocks.boxes:
                    self._fetch(name, "next")
            self._multiply()
        self._store()
        return str(text)

    def _vector(self, name: str) -> str:
        return vector_type(self.workload.dtype, self.blocks.widths[name])

    def _locate(self, name: str, turn: str) -> list[str]:
        """Names `i` and `j`, this thread's place in the box, and gives any condition on them."""
        (rows, columns), width = self.blocks.boxes[name], self.blocks.widths[name]
        self.text.add(
            "const unsigned element = "
            f"{total([('threadIdx.x', width), (turn, width * self.blocks.threads)])};"
        )
        self.text.add(f"const unsigned i = element / {columns}, j = element % {columns};")
        return [f"i < {rows}"] if rows * columns % (width * self.blocks.threads) else []

    def _fetch(self, name: str, step: str) -> None:
        text, product, width = self.text, self.product, self.blocks.widths[name]
        with text.loop("turn", self.blocks.rounds[name], unrolled=True, scoped=True) as turn:
            conditions, term = self._locate(name, turn), f"{step} * {self.knobs['depth']}"
            if name == "left":
                text.add(f"const unsigned m = top + i, k = {term} + j;")
                conditions += [f"m < {product.rows}", f"k < {product.depth}"]
                place = flat_index(
                    ["blockIdx.z", "m", "k"], [product.batch, product.rows, product.depth]
                )
                value = f"input{int(isinstance(self.workload, Conv2d))}[{place}]"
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
        conv, product = self.workload, self.product
        if isinstance(conv, Matmul):
            extents = [product.batch, product.depth, product.columns]
            return f"input1[{flat_index(['blockIdx.z', 'k', 'n'], extents)}]"
        (image, *pixel), (channel, *tap) = (
            digits("n", [conv.batch, *conv.out_image]),
            digits("k", [conv.channels, *conv.kernel]),
        )
        for axis, name in enumerate("yx"):
            terms = [(pixel[axis], conv.stride[axis]), (tap[axis], conv.dilation[axis])]
            self.text.add(f"const unsigned {name} = {total(terms, -conv.padding[axis])};")
            conditions += [f"{name} < {conv.image[axis]}"] * any(conv.padding[axis::2])
        return f"input0[{flat_index([image, channel, 'y', 'x'], conv.data.shape)}]"

    def _stage(self, name: str) -> None:
        text, width = self.text, self.blocks.widths[name]
        with text.loop("turn", self.blocks.rounds[name], unrolled=True, scoped=True) as turn:
            conditions = self._locate(name, turn)
            text.add("unsigned bits;")
            for lane in range(width):
                value = f"{name}_next[{turn}]" + f".{'xyzw'[lane]}" * (width > 1)
                text.add(f'asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"({value}));')
                text.add(
                    guarded(
                        conditions,
                        f"{name}[i * {self.blocks.pitch[name]} + j + {lane}] = "
                        "__uint_as_float(bits);",
                    )
                )

    def _multiply(self) -> None:
        text, knobs, pitch = self.text, self.knobs, self.blocks.pitch
        with text.loops(
            {"eighth": knobs["depth"] // 8, "down": knobs["m_tiles"], "across": knobs["n_tiles"]}
        ) as at:
            row, term = f"warp_row + {at['down']} * 16 + g", f"{at['eighth']} * 8 + t"
            column = f"warp_column + {at['across']} * 8 + g"
            factors = [
                f"left[({row} + {i}) * {pitch['left']} + {term} + {j}]"
                for j in (0, 4)
                for i in (0, 8)
            ]
            factors += [f"right[({term} + {j}) * {pitch['right']} + {column}]" for j in (0, 4)]
            sums = ", ".join(f'"+f"({self._sum(at, str(number))})' for number in range(4))
            operands = ", ".join(f'"r"(__float_as_uint({factor}))' for factor in factors)
            text.add(f'asm("{_MMA}" : {sums} : {operands});')

    def _sum(self, at: Mapping[str, str], number: str) -> str:
        extents = [self.knobs["m_tiles"], self.knobs["n_tiles"], 4]
        return f"sums[{flat_index([at['down'], at['across'], number], extents)}]"

    def _store(self) -> None:
        text, product, workload = self.text, self.product, self.workload
        with text.loops(
            {"down": self.knobs["m_tiles"], "across": self.knobs["n_tiles"], "own": 4}
        ) as at:
            text.add(f"const unsigned m = top + warp_row + {at['down']} * 16 + g + own / 2 * 8;")
            text.add(
                f"const unsigned n = start + warp_column + {at['across']} * 8 + t * 2 + own % 2;"
            )
            indices, extents, channel = (
                ["blockIdx.z", "m", "n"],
                [product.batch, product.rows, product.columns],
                "n",
            )
            if isinstance(workload, Conv2d):
                extents = [workload.batch, workload.filters, math.prod(workload.out_image)]
                image, pixel = digits("n", extents[::2])
                indices, channel = [image, "m", pixel], "m"
            place = flat_index(["blockIdx.y", *indices], [self.knobs["split"], *extents])
            value = finished(
                self._sum(at, "own"), self.epilogue, first_input=2, channel=channel, place=place
            )
            text.add(
                guarded(
                    [f"m < {product.rows}", f"n < {product.columns}"],
                    f"output0[{place}] = {value};",
                )
            )
