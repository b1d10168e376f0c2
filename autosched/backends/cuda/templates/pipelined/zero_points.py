"""Takes the zero points out of sums of bytes, which the tensor cores multiply as they are.

With the data's zero point z and a filter's zero point y, the sum of (x - z)(w - y) is that of xw,
less z times that of w, less y times that of (x - z). Padding holds z and 0, so it adds nothing.
"""

from autosched.backends.cuda.templates.pipelined.blocking import PAIR, Blocking
from autosched.backends.cuda.templates.pipelined.results import filter_index, lane_column
from autosched.backends.cuda.text import Text
from autosched.workloads.quantized import Quantized

_ONES = "0x01010101"
_EVERY_LANE = "0xffffffffu"


class ZeroPoints:
    """Adds up each column of right, and for asymmetric weights each row of left."""

    def __init__(self, text: Text, blocking: Blocking) -> None:
        workload = blocking.gemm.workload
        assert isinstance(workload, Quantized)
        self._text = text
        self._blocking = blocking
        self._columns = blocking.knobs["n_tiles"]
        self._rows = 2 * blocking.knobs["m_tiles"] if workload.asymmetric else 0
        text.add(f"int column_totals[{self._columns}] = {{}};")
        if self._rows:
            text.add(f"unsigned row_totals[{self._rows}] = {{}};")

    def count(self, left: str, right: str) -> None:
        """Adds the bytes that this lane holds of one slice."""
        text = self._text
        with text.loops({"across": self._columns, "word": 2}):
            word = f"(int){right}[across / 2][across % 2 * 2 + word]"
            text.add(f"column_totals[across] = __dp4a({word}, {_ONES}, column_totals[across]);")
        if self._rows:
            with text.loops({"row": self._rows, "word": 2}):
                word = f"{left}[row / 2][row % 2 + word * 2]"
                text.add(f"row_totals[row] = __dp4a({word}, {_ONES}u, row_totals[row]);")

    def subtract(self, weight_zeros: str | None) -> None:
        text, blocking = self._text, self._blocking
        self._share("column_totals", self._columns)
        if self._rows:
            self._share("row_totals", self._rows)
        text.add("const int zero = data_zero;")
        with text.loops({"across": self._columns, "own": PAIR}):
            holder = "lane % 4 * 8 + own * 4"
            text.add(f"const int w = __shfl_sync({_EVERY_LANE}, column_totals[across], {holder});")
            offset = "zero * w"
            if weight_zeros:
                column = (
                    f"min({lane_column(blocking, 'across')} + own, {blocking.gemm.columns - 1}u)"
                )
                text.add(f"const int y = {weight_zeros}[{filter_index(blocking.gemm, column)}];")
                offset += (
                    f" + y * ((int)row_totals[row] - zero * {blocking.steps * blocking.depth})"
                )
            with text.loop("row", 2 * blocking.knobs["m_tiles"], unrolled=True):
                text.add(f"sums[row / 2][across][row % 2 * 2 + own] -= {offset};")

    def _share(self, totals: str, count: int) -> None:
        """Adds up over the four lanes that hold parts of the same row or column."""
        with self._text.loops({"at": count, "bit": 2}):
            others = f"__shfl_xor_sync({_EVERY_LANE}, {totals}[at], 1 << bit)"
            self._text.add(f"{totals}[at] += {others};")
