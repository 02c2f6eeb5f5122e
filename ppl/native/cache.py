"""The disk cache of compiled functions: one file for each, named by a digest of all that went into it.

Numba's own cache watches only the file of the function that it stores, and so misses an edited helper.
"""

import contextlib
import hashlib
import os
import pickle
import sys
import uuid
import zlib
from pathlib import Path
from types import FunctionType
from typing import Any

import llvmlite
import numba
from llvmlite.binding import Linkage
from numba.core import caching, codegen, compiler, serialize

from ppl.native.digest import Digest


class Cache(caching.NullCache):  # type: ignore[misc]
    """A file that cannot be read or written only costs a compilation."""

    def __init__(self, function: FunctionType, digest: Digest, announce: bool) -> None:
        self._function, self._digest, self._announce = function, digest, announce

    def _path(self, signature: Any, generator: Any) -> Path:
        folder = numba.config.CACHE_DIR or caching.FunctionCache(self._function).cache_path
        tools = sys.version, numba.__version__, llvmlite.__version__, generator.magic_tuple()
        options = numba.config.BOUNDSCHECK, numba.config.OPT
        key = hashlib.sha256(repr((self._digest.text, str(signature), tools, options)).encode())
        return Path(folder, f"{self._function.__name__.strip('<>')}-{key.hexdigest()[:32]}.ppl")

    def load_overload(self, signature: Any, context: Any) -> Any:
        context.refresh()
        with contextlib.suppress(Exception):  # zlib's checksum turns any damage into an exception.
            parts = pickle.loads(zlib.decompress(self._path(signature, context.codegen()).read_bytes()))
            return compiler.CompileResult._rebuild(context, *parts)
        if self._announce:
            name = f"{self._function.__module__}.{self._function.__name__}"
            print(f"ppl: compiling {name}; later runs load it from a cache", file=sys.stderr)
        self._digest.refresh_helpers()
        return None

    def save_overload(self, signature: Any, result: Any) -> None:
        if result.lifted or result.library.has_dynamic_globals:  # It holds addresses of this process.
            return
        variables = result.library._final_module.global_variables
        if any(own.name.startswith(codegen.RuntimeLinker.PREFIX) for own in variables):
            return  # It calls a recursive helper by address, and a later process would have no such helper.
        with contextlib.suppress(Exception):
            path = self._path(signature, result.codegen)
            path.parent.mkdir(parents=True, exist_ok=True)
            unfinished = path.with_suffix(f".{uuid.uuid4().hex}")
            try:
                unfinished.write_bytes(zlib.compress(serialize.dumps(result._reduce()), 1))
                os.replace(unfinished, path)
            finally:
                unfinished.unlink(missing_ok=True)


class _PrivateHelpers(codegen.JITCodeLibrary):  # type: ignore[misc]
    def _optimize_final_module(self) -> None:
        for function in self._final_module.functions:
            if function.linkage == Linkage.linkonce_odr:
                function.linkage = Linkage.internal
        super()._optimize_final_module()


class SelfContained(compiler.Compiler):  # type: ignore[misc]
    """A compiler whose result calls its own copies of its helpers.

    Numba names a helper by its qualified name and a counter, and the linker merges equal names. Two
    functions that were cached by different processes could thus run each other's helpers.
    """

    def compile_extra(self, function: FunctionType) -> Any:
        self.state.library = _PrivateHelpers(self.state.targetctx.codegen(), function.__qualname__)
        self.state.library.enable_object_caching()
        return super().compile_extra(function)
