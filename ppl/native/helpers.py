"""Helpers of compiled functions, which get no machine code of their own.

Numba would give each helper machine code and a wrapper for Python, though its callers only ever link its LLVM IR
into their own. That was a quarter of a sampler's first compile.
"""

import functools
import weakref
from types import FunctionType
from typing import Any

import numba
from llvmlite import binding
from numba.core import codegen, compiler, registry


class Helper(registry.CPUDispatcher):  # type: ignore[misc]
    """A function for compiled code to call. If Python calls it, Numba compiles it again, in the usual way."""

    def __init__(self, py_func: Any, locals: dict[str, Any], targetoptions: dict[str, Any]) -> None:
        options = dict(nopython=True, error_model="numpy", no_cfunc_wrapper=True, no_cpython_wrapper=True)
        super().__init__(py_func, locals, targetoptions | options, _ForLinking)

    @functools.cached_property
    def _for_python(self) -> Any:
        return numba.jit(self.py_func, **self.targetoptions | {"no_cpython_wrapper": False})

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._for_python(*args, **kwargs)


class _ForLinking(compiler.Compiler):  # type: ignore[misc]
    def compile_extra(self, function: FunctionType) -> Any:
        self.state.library = library = _Library(self.state.targetctx.codegen(), function.__qualname__)
        library.state = weakref.proxy(self.state)
        return super().compile_extra(function)


class _Library(codegen.JITCodeLibrary):  # type: ignore[misc]
    state: Any
    _final_module: Any

    def _finalize_final_module(self) -> None:
        """Set the IR aside for callers. The engine gets only the variable in which Numba keeps the environment."""
        variables = list(self._final_module.global_variables)
        # A recursive call may go by the address of machine code: from this helper, or from one that it calls.
        recursive = any(isinstance(kind, numba.types.RecursiveCall) for kind in self.state.typemap.values())
        if not (recursive or any(own.name.startswith(codegen.RuntimeLinker.PREFIX) for own in variables)):
            self._finalized = True
            self._get_module_for_linking()
            header = str(self._codegen._create_empty_module(self.name))
            environments = (str(own) for own in variables if own.name.startswith("_ZN08NumbaEnv"))
            self._final_module = binding.parse_assembly("\n".join([header, *environments]))
        super()._finalize_final_module()
