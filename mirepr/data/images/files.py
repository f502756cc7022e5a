"""Image files, loose or in zip archives."""

import os
import zipfile
import zlib
from pathlib import Path
from typing import NamedTuple

LARGEST_FILE = 2**30
_READABLE_METHODS = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA)


class Archive:
    """A zip file, which stays open."""

    def __init__(self, path: Path) -> None:
        self.path = path.absolute()
        try:
            self._zip = zipfile.ZipFile(path)
        except zipfile.BadZipFile as error:
            raise ValueError(f"cannot read {path}: {error}") from error
        self.members = {each.filename.replace("\\", "/"): each for each in self._zip.infolist() if not each.is_dir()}

    def __reduce__(self) -> tuple[type, tuple[Path]]:
        return Archive, (self.path,)

    def __str__(self) -> str:
        return str(self.path)

    def check(self, name: str) -> None:
        member = self.members[name]
        if member.compress_type not in _READABLE_METHODS or member.flag_bits & 1:
            method = zipfile.compressor_names.get(member.compress_type, "an unknown method")  # type: ignore[attr-defined]
            reason = "it has a password" if member.flag_bits & 1 else f"Python cannot unpack {method}"
            raise ValueError(f"cannot read {self}: {reason}. Unzip it, and give the folder")
        if member.file_size > LARGEST_FILE:
            raise ValueError(f"cannot read {self}: {name} unpacks to over 1 GB, the limit for one image")

    def read(self, name: str) -> bytes:
        return self._zip.read(self.members[name])


class ImageFile(NamedTuple):
    name: str  # with forward slashes, from the root of its folder or archive
    container: str | Archive

    def __str__(self) -> str:
        return os.path.join(str(self.container), self.name)  # noqa: PTH118 (a Path takes ten times as long)

    def content(self) -> bytes:
        try:
            if isinstance(self.container, Archive):
                return self.container.read(self.name)
            with open(str(self), "rb") as file:  # noqa: PTH123
                if os.fstat(file.fileno()).st_size > LARGEST_FILE:
                    raise ValueError("it is over 1 GB, the limit for one image")
                return file.read()
        except (OSError, EOFError, zipfile.BadZipFile, zlib.error) as error:
            raise ValueError(getattr(error, "strerror", None) or str(error)) from error
