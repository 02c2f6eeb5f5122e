"""From LLVM IR to machine code for this processor, behind a bounded cache."""

import ctypes
import functools

import llvmlite.binding as llvm
import numba

llvm.initialize_native_target()
llvm.initialize_native_asmprinter()

# Numba's settings limit our code as they do its own: NUMBA_CPU_NAME=haswell NUMBA_CPU_FEATURES=+avx2,+fma.
CPU: str = numba.config.CPU_NAME or llvm.get_host_cpu_name()
FEATURES: str = numba.config.CPU_FEATURES
if FEATURES is None:
    FEATURES = llvm.get_host_cpu_features().flatten()
WIDTH = 8 if "+avx512f" in FEATURES else 4 if "+avx" in FEATURES else 2
"""How many float64 a vector register holds."""
ARM = llvm.get_default_triple().startswith(("aarch64", "arm64"))

SIGNATURE = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_uint64, *[ctypes.c_void_p] * 4)


class MachineCode:
    """The function `entry` of a module. Its address is valid for as long as this object lives."""

    def __init__(self, ir: str) -> None:
        # An engine owns its module and its target machine, so none of these can be shared.
        self._context = llvm.create_context()
        module = llvm.parse_assembly(ir, self._context)
        module.verify()
        # No optimisation pass runs: the IR is already fused, hoisted, vectorised and free of repeats.
        machine = llvm.Target.from_default_triple().create_target_machine(CPU, FEATURES, opt=2, jit=True)
        self._engine = llvm.create_mcjit_compiler(module, machine)
        for function in module.functions:
            external = function.is_declaration and not function.name.startswith("llvm.")
            if external and not llvm.address_of_symbol(function.name):  # LLVM would abort the process.
                raise RuntimeError(f"The C library has no function {function.name}.")
        self._engine.finalize_object()
        self.address: int = self._engine.get_function_address("entry")
        self.call = SIGNATURE(self.address)

    def __del__(self) -> None:
        if engine := vars(self).get("_engine"):
            engine.close()  # Before the context that its module lives in.


@functools.lru_cache(maxsize=256)
def machine_code(ir: str) -> MachineCode:
    """The IR holds no data, length or name, so new data for the same model find their code here."""
    return MachineCode(ir)
