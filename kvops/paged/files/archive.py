"""The container of a file of prefixes: a tar archive, whose members' names end in their checksums.

The first member is `kvops-prefixes-FORMAT`, a JSON manifest. The others are `pages-N`, raw bytes.
"""

from __future__ import annotations

import contextlib
import json
import os
import re
import secrets
import shutil
import struct
import tarfile
import types
import zlib
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, BinaryIO

from kvops.interrupts import finishing

FORMAT = 1
BLOCK_BYTES, THREADS = 4 << 20, 4  # of a checksum, whose blocks are summed side by side


def checksum(data: memoryview, threads: ThreadPoolExecutor) -> str:
    """The CRC-32 of the little-endian CRC-32s of each BLOCK_BYTES of `data`."""
    sums = list(
        threads.map(zlib.crc32, (data[i : i + BLOCK_BYTES] for i in range(0, len(data), BLOCK_BYTES)))
    )
    return f"{zlib.crc32(struct.pack(f'<{len(sums)}I', *sums)):08x}"


def write(path: str | os.PathLike[str], manifest: Any, chunks: Iterable[memoryview]) -> None:
    """Write an archive under another name, and then rename it. So `path` is never a half-written file."""
    target = Path(os.path.realpath(path))
    if (replaces := target.exists()) and not target.is_file():
        raise ValueError(f"{path} is not a file")
    temporary = target.with_name(f"{target.name[:48]}.{secrets.token_hex(4)}.tmp")
    with finishing(lambda: temporary.unlink(missing_ok=True)), ThreadPoolExecutor(THREADS) as threads:
        with temporary.open("xb") as file:
            if replaces:
                shutil.copymode(target, temporary)
            with tarfile.TarFile(fileobj=file, mode="w", copybufsize=2**40) as archive:  # type: ignore[call-arg]
                _add(archive, f"kvops-prefixes-{FORMAT}", json.dumps(manifest).encode(), threads)
                for i, chunk in enumerate(chunks):
                    _add(archive, f"pages-{i}", chunk, threads)
            if replaces:  # or a power cut could lose both. A new file that is cut short is merely refused
                file.flush()
                os.fsync(file.fileno())
        temporary.replace(target)


def _add(archive: tarfile.TarFile, name: str, data: Any, threads: ThreadPoolExecutor) -> None:
    member = tarfile.TarInfo(f"{name}.{checksum(memoryview(data), threads)}")
    member.size = len(data)
    archive.addfile(member, types.SimpleNamespace(read=lambda size: data))  # in one piece, and with no copy


class Archive:
    """An open file of prefixes. Making one reads every byte, and raises a ValueError unless all are right."""

    def __init__(self, path: str | os.PathLike[str], file: BinaryIO) -> None:
        self.path, self._file, self._members = path, file, list[tarfile.TarInfo]()
        with contextlib.suppress(tarfile.TarError):  # what is cut short is found below
            self._members.extend(tarfile.TarFile(fileobj=file))
        named = re.fullmatch(r"kvops-prefixes-(\d+)\.\w+", self._members[0].name) if self._members else None
        if named is None:
            raise ValueError(f"{path} is not a file of prefixes that kvops saved, or its start is damaged")
        if int(named[1]) != FORMAT:
            raise ValueError(
                f"{path} has format {named[1]}, and this kvops reads format {FORMAT}: upgrade kvops"
            )
        self._check_layout()
        buffer = memoryview(bytearray(max(member.size for member in self._members)))
        with ThreadPoolExecutor(THREADS) as threads:
            for i, member in enumerate(self._members):
                name = f"pages-{i - 1}" if i else f"kvops-prefixes-{FORMAT}"
                if member.name != f"{name}.{checksum(self.read(i - 1, buffer), threads)}":
                    raise self.damaged(f"{name} does not match its checksum")
        self.sizes = [member.size for member in self._members[1:]]  # of the chunks of pages
        with self.parsing():
            self.manifest = json.loads(bytes(self.read(-1, buffer)))

    def read(self, chunk: int, buffer: memoryview) -> memoryview:
        """Read a chunk of pages, or for -1 the manifest, into the start of `buffer`. Returns that part."""
        member = self._members[chunk + 1]
        self._file.seek(member.offset_data)
        if self._file.readinto(buffer[: member.size]) != member.size:  # type: ignore[attr-defined]
            raise self.damaged("it is cut short")
        return buffer[: member.size]

    def damaged(self, cause: str) -> ValueError:
        return ValueError(f"{self.path} is damaged: {cause}")

    @contextlib.contextmanager
    def parsing(self) -> Iterator[None]:
        """A block that reads the manifest, in which an unexpected value means a damaged file."""
        try:
            yield
        except (ArithmeticError, AttributeError, LookupError, RecursionError, TypeError, ValueError) as error:
            raise self.damaged(f"its manifest cannot be read ({error!r})") from None

    def _check_layout(self) -> None:
        """Raise unless the file is its members, the zeros that tar puts after each, and nothing else."""
        size, last = self._file.seek(0, os.SEEK_END), self._members[-1]
        end = last.offset_data + last.size + -last.size % tarfile.BLOCKSIZE + 2 * tarfile.BLOCKSIZE
        if size != end + -end % tarfile.RECORDSIZE:
            raise self.damaged(f"it is cut short, or broken after {last.name.partition('.')[0]}")
        for member, stop in zip(self._members, [*(x.offset for x in self._members[1:]), size], strict=True):
            start = self._file.seek(member.offset_data + member.size)
            if any(self._file.read(stop - start)):
                raise self.damaged(f"it has stray bytes after {member.name.partition('.')[0]}")


@contextlib.contextmanager
def opened(path: str | os.PathLike[str]) -> Iterator[Archive]:
    with Path(path).open("rb") as file:
        yield Archive(path, file)
