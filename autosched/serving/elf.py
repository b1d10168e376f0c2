"""Reads and adds sections of a 64-bit ELF library. None of its code runs."""

import os
import struct
import zlib
from typing import BinaryIO, NamedTuple

MAGIC = b"\x7fELF\x02\x01"  # It goes on to say that numbers have 64 bits, and are little-endian.

_HEADER = struct.Struct("<32sQQ8sHHHH")
_SEGMENT = struct.Struct("<I4xQ16xQ16x")  # Its type, offset and size.
_SECTION = struct.Struct("<II16sQQ24s")
_LOADED = 1  # The type of a segment that the loader maps.
_PLAIN_DATA = 1  # The type of a section that only its owner understands.
_CHUNK_BYTES = 2**20


class _Header(NamedTuple):
    start: bytes
    segments_at: int
    sections_at: int
    middle: bytes
    segment_count: int
    section_bytes: int
    section_count: int
    names_section: int


class _Section(NamedTuple):
    name_at: int
    kind: int
    placement: bytes
    offset: int
    size: int
    links: bytes


class Elf:
    """Wraps an open file. Reading raises `ValueError` where it is cut short or inconsistent."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._size = os.fstat(file.fileno()).st_size
        self._header = header = _Header(*_HEADER.unpack(self._read(0, _HEADER.size)))
        table = self._read(header.sections_at, header.section_count * _SECTION.size)
        self._sections = [_Section(*fields) for fields in _SECTION.iter_unpack(table)]
        if header.names_section >= len(self._sections):
            raise ValueError("it has no table of sections")
        self._names = self._contents(self._sections[header.names_section])

    def section(self, name: str) -> bytes | None:
        wanted = f"{name}\0".encode()
        found = (s for s in self._sections if self._names.startswith(wanted, s.name_at))
        return next(map(self._contents, found), None)

    def exports(self, symbol: str) -> bool:
        return f"{symbol}\0".encode() in (self.section(".dynstr") or b"")

    @property
    def loaded(self) -> range:
        """Returns the offsets that the loader maps, without the header, which `strip` changes."""
        table = self._read(self._header.segments_at, self._header.segment_count * _SEGMENT.size)
        ends = (at + size for kind, at, size in _SEGMENT.iter_unpack(table) if kind == _LOADED)
        return range(_HEADER.size, max(ends, default=0))

    def checksum(self) -> int:
        """Returns the Adler-32 of the loaded bytes."""
        loaded, total = self.loaded, zlib.adler32(b"")
        for offset in loaded[::_CHUNK_BYTES]:
            total = zlib.adler32(self._read(offset, min(_CHUNK_BYTES, loaded.stop - offset)), total)
        return total

    def add_section(self, name: str, contents: bytes) -> None:
        """Appends a section that is not loaded, and then new tables that list it."""
        sections, names_number = list(self._sections), self._header.names_section
        names = self._names + f"{name}\0".encode()
        names_at = self._size + len(contents)
        sections[names_number] = sections[names_number]._replace(offset=names_at, size=len(names))
        sections.append(
            _Section(len(self._names), _PLAIN_DATA, b"", self._size, len(contents), links=b"")
        )
        self._file.seek(self._size)
        self._file.write(contents + names)
        self._file.write(bytes(-self._file.tell() % 8))
        header = self._header._replace(sections_at=self._file.tell(), section_count=len(sections))
        self._file.write(b"".join(_SECTION.pack(*section) for section in sections))
        self._file.seek(0)
        self._file.write(_HEADER.pack(*header))

    def _contents(self, section: _Section) -> bytes:
        return self._read(section.offset, section.size)

    def _read(self, offset: int, size: int) -> bytes:
        if offset + size > self._size:
            raise ValueError("it is cut short")
        self._file.seek(offset)
        return self._file.read(size)
