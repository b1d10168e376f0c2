"""Divides a product's rows into tiles of nearly equal height, and those into chunks."""

from collections.abc import Iterator

from autosched.backends.cpu.emitter import Emitter, Expr, larger, smaller
from autosched.backends.cpu.templates.low_precision.panels import Panels
from autosched.workloads.ranges import largest, smallest
from autosched.workloads.sizes import ceil_div


class FixedRows:
    def __init__(self, code: Emitter, panels: Panels) -> None:
        self._code = code
        self._panels = panels
        self.rows = panels.rows
        self.tiles = panels.row_tiles
        self.chunks = panels.row_chunks

    def first_row(self, tile: Expr) -> Expr:
        panels = self._panels
        if panels.tall_tiles == panels.row_tiles:
            return self._code.let(tile * panels.tile_rows)
        return self._code.let(tile * (panels.tile_rows - 1) + smaller(tile, panels.tall_tiles))

    def heights(self, tile: Expr) -> Iterator[int]:
        """Emits the loop body for each height that the tile can have."""
        panels = self._panels
        for tall in self._code.cases(tile, panels.tall_tiles, panels.row_tiles):
            yield panels.tile_rows if tall else panels.tile_rows - 1


class RangedRows:
    """Does the same for rows that only a run can count."""

    def __init__(self, code: Emitter, panels: Panels) -> None:
        self._code = code
        self._panels = panels
        self.rows = code.let(code.ceil_div(code.size(panels.ranged_rows), panels.joined_rows))
        self.tiles = code.ceil_div(self.rows, panels.tile_rows)
        self._short_rows, self._tall_tiles = code.divmod(self.rows, larger(self.tiles, 1))
        sharing = ceil_div(panels.threads, panels.groups * panels.column_chunks)
        rounds = code.ceil_div(self.tiles, panels.chunk_tiles * sharing)
        self.chunks = code.let(smaller(self.tiles, rounds * sharing))

    def first_row(self, tile: Expr) -> Expr:
        return self._code.let(tile * self._short_rows + smaller(tile, self._tall_tiles))

    def heights(self, tile: Expr) -> Iterator[int]:
        most, rows = self._panels.tile_rows, self._panels.ranged_rows
        height = self._code.let(self.first_row(tile + 1) - self.first_row(tile))
        # From a full square of rows on, no new height turns up.
        low, high = (ceil_div(n, self._panels.joined_rows) for n in (smallest(rows), largest(rows)))
        counts = range(max(1, low), min(high, low + most * most) + 1)
        tilings = [(count, ceil_div(count, most)) for count in counts]
        possible = {h for count, n in tilings for h in (count // n, ceil_div(count, n))}
        for candidate in sorted(possible, reverse=True):
            with self._code.when(height == candidate):
                yield candidate
