"""The model compiler's vector mathematics, for kernels that Numba compiles."""

from typing import Any

from llvmlite import binding, ir
from numba.core import cgutils

from ppl.compiler import vector_math
from ppl.compiler.builder import Builder, Value
from ppl.native.jit import intrinsic


@intrinsic
def exp_in_range(_: Any, vector: Any) -> Any:
    """exp(x) in each lane of a SIMD vector of float64, for x from -706 to 706."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        text, name = Builder(), f"ppl_exp_in_range_{vector.count}"
        x = Value(text, "double", vector.count, "%x")
        result = vector_math.exp_in_range(x)
        text.finish(f"weak_odr {x.type} @{name}({x}) alwaysinline", f"ret {result}")
        context.active_code_library.add_llvm_module(binding.parse_assembly(text.text()))
        prototype = ir.FunctionType(args[0].type, [args[0].type])
        return builder.call(cgutils.get_or_insert_function(builder.module, prototype, name), args)

    return vector(vector), emit
