"""The machine's C compiler, and the libraries that it has built, which are kept on disk."""

import contextlib
import ctypes
import hashlib
import os
import shlex
import subprocess
import tempfile
from functools import cache
from pathlib import Path

from lhopt_env.files import cache_folder, write_atomically

_PRELUDE = Path(__file__).with_name("prelude.h").read_text()
# The code comes vectorised and unrolled, so more optimisation only takes longer. Only -O2 would fuse multiply and add.
_FLAGS = ("-O1", "-fexpensive-optimizations", "-ffp-contract=fast", "-fno-math-errno", "-march=native", "-w")


class Unsupported(Exception):
    """A function cannot be compiled, and has to run in torch. The message says why."""


def kernel_folder() -> Path:
    return cache_folder() / "kernels"


class Toolchain:
    def __init__(self, command: str) -> None:
        self._command = [*shlex.split(command), *_FLAGS]
        # They name the compiler's version and the processor's instructions, so machines can share the folder.
        self._macros = "".join(sorted(self._run("-dM", "-E", source="").splitlines(keepends=True)))
        self.lanes = 16 if "__AVX512F__" in self._macros else 8 if "__AVX2__" in self._macros else 4
        self.registers = 32 if self.lanes == 16 or "__aarch64__" in self._macros else 16
        zipped = [index // 2 + self.lanes * (index % 2) for index in range(2 * self.lanes)]
        lists = {"LANES": [self.lanes], "REGISTERS": [self.registers], "NUMBERS": list(range(self.lanes))}
        lists |= {"ZIP_LOW": zipped[: self.lanes], "ZIP_HIGH": zipped[self.lanes :]}
        defined = "".join(f"#define {name} {', '.join(map(str, numbers))}\n" for name, numbers in lists.items())
        self._prelude = defined + _PRELUDE

    def _run(self, *arguments: str, source: str) -> str:
        try:
            command = [*self._command, "-x", "c", "-", *arguments]
            return subprocess.run(command, input=source, capture_output=True, text=True, check=True).stdout
        except OSError as error:
            raise Unsupported(f"{self._command[0]} cannot be run ({error.strerror})") from None
        except subprocess.CalledProcessError as error:
            raise Unsupported(f"{self._command[0]} failed ({error.stderr.strip()[:300]})") from None

    def build(self, source: str) -> ctypes.CDLL:
        source = self._prelude + source
        name = hashlib.sha256(repr((self._command, self._macros, source)).encode()).hexdigest()[:32] + ".so"
        with contextlib.suppress(OSError, RuntimeError):
            return ctypes.CDLL(str(kernel_folder() / name))
        with tempfile.TemporaryDirectory() as folder:
            built = Path(folder) / name
            self._run("-shared", "-fPIC", "-o", str(built), "-lm", source=source)
            # Without a folder to keep it in, each process builds its own.
            with contextlib.suppress(OSError, RuntimeError):
                write_atomically(kernel_folder() / name, built.read_bytes())
                return ctypes.CDLL(str(kernel_folder() / name))
            try:
                return ctypes.CDLL(str(built))
            except OSError as error:
                raise Unsupported(f"what {self._command[0]} built cannot be loaded ({error})") from None


@cache
def toolchain() -> Toolchain:
    """Raises `Unsupported` on a machine without one."""
    return Toolchain(os.environ.get("CC") or "cc")
