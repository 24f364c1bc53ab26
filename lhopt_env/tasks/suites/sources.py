"""Where the suites' data files are found: a folder that the user names, Debian's own place, or a download."""

import gzip
import hashlib
import http.client
import os
import urllib.request
import zlib
from dataclasses import dataclass
from pathlib import Path

from lhopt_env.files import cache_folder, write_atomically


@dataclass(frozen=True)
class Source:
    """One data file.

    Attributes:
        installed: Where the Debian package puts it.
        package: That package.
        url: Its publisher's copy, if there is one with the same content.
        sha256: Of the content after decompression, since Debian compresses it anew.
    """

    installed: str
    package: str
    url: str | None = None
    sha256: str | None = None

    @property
    def name(self) -> str:
        return Path(self.installed).name

    def read(self) -> bytes:
        """The decompressed content."""
        download, faults = cache_folder() / "data" / self.name, []
        for path in filter(Path.is_file, (*self._in_named_folder(), Path(self.installed), download)):
            try:
                return self._unpack(path.read_bytes(), str(path))
            except ValueError as fault:
                # Another data set may have a file of this name, as MNIST has.
                faults.append(fault)
        try:
            return self._fetch(download)
        except (OSError, ValueError) as fault:
            raise faults[0] if faults else fault from None

    def _fetch(self, download: Path) -> bytes:
        if self.url is None:
            raise FileNotFoundError(f"The data file {self.name} is missing. {self._advice}")
        try:
            with urllib.request.urlopen(self.url, timeout=60) as response:
                packed = response.read()
        except (OSError, http.client.HTTPException) as error:
            raise OSError(f"Could not download {self.url}: {error}. {self._advice}") from error
        content = self._unpack(packed, self.url)
        write_atomically(download, packed)
        return content

    @property
    def _advice(self) -> str:
        return (
            f"Run `apt install {self.package}`, or set LHOPT_DATA to a folder that holds {self.name} at any depth "
            "(an unpacked copy of that Debian package will do)."
        )

    def _in_named_folder(self) -> list[Path]:
        named = os.environ.get("LHOPT_DATA")
        if not named:
            return []
        folder = Path(named).expanduser()
        if not folder.is_dir():
            raise NotADirectoryError(f"LHOPT_DATA is {named!r}, which is not a folder.")
        return sorted(folder.rglob(self.name))

    def _unpack(self, packed: bytes, origin: str) -> bytes:
        try:
            content = gzip.decompress(packed) if self.name.endswith((".gz", ".dz")) else packed
        except (OSError, EOFError, zlib.error) as error:
            raise ValueError(f"{origin} is damaged: {error}. {self._advice}") from error
        if self.sha256 is not None and hashlib.sha256(content).hexdigest() != self.sha256:
            raise ValueError(f"{origin} does not have the expected checksum. {self._advice}")
        return content
