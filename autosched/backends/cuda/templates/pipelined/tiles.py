"""Lays a step's factors out in shared memory, so that no access has a bank conflict.

The banks span 8 chunks, and `ldmatrix` reads the same chunk of 8 rows. So each row is either
padded by a chunk, or swizzled: its chunks are reordered by an exclusive or with its number.
"""

from dataclasses import dataclass

from autosched.backends.cuda.templates.pipelined.instructions import CHUNK_BYTES
from autosched.backends.cuda.text import total

_BANK_CHUNKS = 8


@dataclass(frozen=True)
class Tile:
    rows: int
    chunks: int  # It is a power of two.
    swizzled: bool

    @property
    def pitch(self) -> int:
        return CHUNK_BYTES * (self.chunks if self.swizzled else self.chunks + 1)

    @property
    def nbytes(self) -> int:
        return self.rows * self.pitch

    def offset(self, row: str, chunk: str) -> str:
        """Returns the expression for the bytes before a chunk."""
        if self.swizzled:
            sharing = max(1, _BANK_CHUNKS // self.chunks)  # So many rows span the banks once.
            chunk = f"(({chunk}) ^ ({row}) % {_BANK_CHUNKS} / {sharing})"
        return total([(row, self.pitch), (chunk, CHUNK_BYTES)])

    def repeats_after(self, rows: int) -> bool:
        return not self.swizzled or rows % _BANK_CHUNKS == 0

    def along(self, offset: str, chunks: str) -> str:
        """Returns an offset moved along its row. The two chunk numbers must share no bit."""
        if chunks == "0":
            return offset
        return f"({offset} {'^' if self.swizzled else '+'} {total([(chunks, CHUNK_BYTES)])})"
