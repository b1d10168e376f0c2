"""Writes the kernel's main loop.

Shared memory is a ring of slots, each with one step's factors. While a step is multiplied, the
copies of the next ones are in flight. A step has slices of one instruction's depth, and each
slice is loaded into registers while the one before is multiplied. That goes on across the step's
one barrier, which therefore stands before its last slice.
"""

from collections.abc import Mapping

from autosched.backends.cuda.finish import Finish
from autosched.backends.cuda.source import DYNAMIC_SHARED, CudaKernel
from autosched.backends.cuda.templates.pipelined import instructions
from autosched.backends.cuda.templates.pipelined.blocking import Blocking
from autosched.backends.cuda.templates.pipelined.fetches import (
    PackedColumns,
    RowMajorColumns,
    Windows,
)
from autosched.backends.cuda.templates.pipelined.instructions import (
    LANE_SUMS,
    MMA_COLUMNS,
    MMA_ROWS,
    WARP,
)
from autosched.backends.cuda.templates.pipelined.results import (
    JOINING_BARRIERS,
    Results,
    join_parts,
)
from autosched.backends.cuda.templates.pipelined.tiles import Tile
from autosched.backends.cuda.templates.pipelined.zero_points import ZeroPoints
from autosched.backends.cuda.text import Text, digits, total
from autosched.devices.gpu import Gpu
from autosched.workloads.tensor import UINT8, Tensor


def pipelined_kernel(
    blocking: Blocking, reads: Mapping[str, Tensor], writes: Mapping[str, Tensor], gpu: Gpu
) -> CudaKernel:
    """Returns a kernel that reads left, right and the other buffers, in that order."""
    parameters = {name: f"input{number}" for number, name in enumerate(reads)}
    tensors = [*reads.values(), *writes.values()]
    size = int(blocking.shared_bytes)
    is_static = size <= gpu.shared_bytes_per_block
    joining = JOINING_BARRIERS if blocking.knobs["split"] > 1 else 0
    return CudaKernel(
        sizes=tuple(tensor.size for tensor in tensors),
        mixed=tuple(tensor.dtype for tensor in tensors),
        outputs=len(writes),
        shared=((DYNAMIC_SHARED, size),) if is_static else (),
        dynamic_shared_bytes=0 if is_static else size,
        dtype=UINT8,
        statements=_Writer(blocking, parameters).write(),
        grid=blocking.grid,
        block=(blocking.threads, 1, 1),
        barriers=1 + blocking.steps + joining,
        portable=False,
        keeps_registers=True,
    )


class _Writer:
    def __init__(self, blocking: Blocking, parameters: Mapping[str, str]) -> None:
        self._blocking = blocking
        self._parameters = parameters
        self._gemm = blocking.gemm
        self._knobs = blocking.knobs
        self._text = Text()
        self._ahead = self._knobs["stages"] - 1  # So many steps are copied ahead.
        swizzled = bool(self._knobs["swizzle"])
        self._left = Tile(*blocking.left_box, swizzled)
        self._right = Tile(*blocking.right_box, swizzled)

    def write(self) -> str:
        text, blocking, gemm = self._text, self._blocking, self._gemm
        text.add(f"/* autosched: {gemm.workload.line} */")
        self._locate_block()
        self._locate_lane()
        finish = Finish(text, gemm.workload, self._parameters)
        columns = RowMajorColumns if gemm.transposes_right else PackedColumns
        self._fetches = (
            Windows(text, blocking, self._left, start=0),
            columns(text, blocking, self._right, start=self._left.nbytes),
        )
        self._zero_points = ZeroPoints(text, blocking) if gemm.mma.is_integer else None
        results = Results(text, blocking, finish, self._parameters)
        self._fill_pipeline()
        results.prepare()
        self._load_first_slice()
        with text.loop("step", blocking.steps, unrolled=False, scoped=True) as step:
            self._step(step)
        if self._zero_points:
            self._zero_points.subtract(self._parameters.get("weight_zeros"))
        if self._knobs["split"] > 1:
            join_parts(text, blocking, self._parameters["arrivals"])
        results.store()
        return str(text)

    def _locate_block(self) -> None:
        """Names the block's first row, column and step.

        Blocks go down a band of rows before they move right, so those that run together share
        their factors in L2.
        """
        text, blocking = self._text, self._blocking
        down, across = blocking.tiles
        band = min(self._knobs["band"], down)
        text.add(f"const unsigned band = blockIdx.x / {band * across};")
        text.add(f"const unsigned within = blockIdx.x % {band * across};")
        row, column = f"within % {band}", f"within / {band}"
        if rest := down % band:
            is_whole = f"band < {down // band}"
            row = f"({is_whole} ? {row} : within % {rest})"
            column = f"({is_whole} ? {column} : within / {rest})"
        text.add(f"const unsigned top = (band * {band} + {row}) * {blocking.rows};")
        text.add(f"const unsigned start = {column} * {blocking.columns};")
        part = "blockIdx.y" if self._knobs["split"] > 1 else "0"
        text.add(f"const unsigned first_step = {total([(part, blocking.steps)])};")

    def _locate_lane(self) -> None:
        """Names the warp's place in the block, and the chunks that the lane gives `ldmatrix`."""
        text, blocking, knobs = self._text, self._blocking, self._knobs
        down, across, lane = digits("threadIdx.x", [knobs["m_warps"], knobs["n_warps"], WARP])
        text.add(f"const unsigned lane = {lane};")
        text.add(f"const unsigned warp_row = {total([(down, blocking.warp_rows)])};")
        text.add(f"const unsigned warp_column = {total([(across, blocking.warp_columns)])};")
        left = self._left.offset("warp_row + lane % 16", "lane / 16")
        if self._gemm.transposes_right:
            right = self._right.offset("lane % 16", f"warp_column / {MMA_COLUMNS} + lane / 16")
        else:
            right = self._right.offset("warp_column + lane / 16 * 8 + lane % 8", "lane / 8 % 2")
        text.add(f"const unsigned left_lane = {left};")
        text.add(f"const unsigned right_lane = {right};")
        text.add(f"const unsigned ring = __cvta_generic_to_shared({DYNAMIC_SHARED});")

    def _fill_pipeline(self) -> None:
        text, blocking, ahead = self._text, self._blocking, self._ahead
        with text.loop("stage", ahead, unrolled=True, scoped=True) as stage:
            with text.branch([f"{stage} < {blocking.steps}"] if ahead > blocking.steps else []):
                slot = total([("ring", 1), (stage, blocking.stage_bytes)])
                for fetch in self._fetches:
                    fetch.start(f"first_step + {stage}", slot)
            instructions.commit_copies(text)

    def _load_first_slice(self) -> None:
        text, blocking, ahead = self._text, self._blocking, self._ahead
        rows, columns = self._knobs["m_tiles"], self._knobs["n_tiles"]
        text.add(f"{self._gemm.mma.sums.c_name} sums[{rows}][{columns}][{LANE_SUMS}] = {{}};")
        text.add(f"unsigned left[2][{rows}][4], right[2][{columns // 2}][4];")
        text.add(f"unsigned reading = ring, writing = ring + {ahead * blocking.stage_bytes};")
        instructions.wait_for_copies(text, pending=ahead - 1)
        self._load(0)

    def _step(self, step: str) -> None:
        text, blocking = self._text, self._blocking
        slices, ahead = self._knobs["slices"], self._ahead
        barrier_slice = slices - 2
        for number in range(slices):
            self._load((number + 1) % slices)
            for place, fetch in enumerate(self._fetches):
                if number == min(place, barrier_slice) and ahead < blocking.steps:
                    with text.branch([f"{step} < {blocking.steps - ahead}"]):
                        fetch.start(f"first_step + {step} + {ahead}", "writing")
            self._multiply(number)
            if number == barrier_slice:
                instructions.commit_copies(text)
                instructions.wait_for_copies(text, pending=ahead - 1)
                last = f"ring + {blocking.shared_bytes - blocking.stage_bytes}"
                text.add("writing = reading;")
                text.add(f"reading = reading == {last} ? ring : reading + {blocking.stage_bytes};")

    def _load(self, number: int) -> None:
        """Loads a slice from the slot that is being read."""
        text, left, right = self._text, self._left, self._right
        held, chunks = number % 2, str(2 * number)
        with text.loop("down", self._knobs["m_tiles"], unrolled=True) as down:
            terms = [(left.along("left_lane", chunks), 1), (down, MMA_ROWS * left.pitch)]
            address = f"reading + {total(terms)}"
            instructions.load_matrices(text, f"left[{held}][{down}]", address, transposed=False)
        transposed = self._gemm.transposes_right
        with text.loop("pair", self._knobs["n_tiles"] // 2, unrolled=True) as pair:
            sixteens = pair
            if transposed:
                sixteens, chunks = str(number), total([(pair, 2)])
            terms = [(right.along("right_lane", chunks), 1), (sixteens, 16 * right.pitch)]
            address = f"reading + {total(terms, left.nbytes)}"
            words = f"right[{held}][{pair}]"
            instructions.load_matrices(text, words, address, transposed=transposed)

    def _multiply(self, number: int) -> None:
        text, mma = self._text, self._gemm.mma
        rows, columns = self._knobs["m_tiles"], self._knobs["n_tiles"]
        left, right = f"left[{number % 2}]", f"right[{number % 2}]"
        if mma.rounds_factors:
            for factor, count in ((left, rows), (right, columns // 2)):
                with text.loops({"tile": count, "word": 4}) as at:
                    instructions.round_to_tf32(text, f"{factor}[{at['tile']}][word]")
        if self._zero_points:
            self._zero_points.count(left, right)
        with text.loops({"across": columns, "down": rows}) as at:
            words = f"&{right}[across / 2][across % 2 * 2]"
            mma.multiply(text, f"sums[{at['down']}][across]", f"{left}[{at['down']}]", words)
