"""Compiles an entry and all that it calls into one object file that stands alone."""

from functools import cache
from typing import Any

import llvmlite.binding as llvm
import numba
from numba.extending import typeof_impl

from posetok.codec.search.jit import SYMBOL, Kernel, Signature
from posetok.codec.search.jit_cache import target_machine

_numba: Any = numba  # its stubs lack the options used here
_OPTIONS = {"error_model": "numpy"}


@typeof_impl.register(Kernel)
def _type_of_kernel(kernel: Kernel, context: Any) -> Any:
    return typeof_impl(_dispatcher(kernel), context)


@cache
def _dispatcher(kernel: Kernel) -> Any:
    return _numba.njit(
        kernel.function,
        forceinline=kernel.always_inline,
        no_cpython_wrapper=True,
        no_cfunc_wrapper=True,
        **_OPTIONS,
    )


def machine_code(entry: Kernel, signature: Signature) -> bytes:
    """Its one symbol takes each argument's address, followed by its shape."""
    wrapper = _c_wrapper(entry, signature)
    module = llvm.parse_assembly(wrapper.inspect_llvm())
    # Once nothing else can call them, functions are inlined and rid of their error checks and
    # reference counts.
    for symbol in (*module.functions, *module.global_variables):
        if symbol.name == wrapper.native_name:
            symbol.name = SYMBOL
        elif not (symbol.is_declaration or symbol.name.startswith("llvm.")):
            symbol.linkage = "internal"
    machine = target_machine()
    passes = llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(speed_level=3))
    passes.getModulePassManager().run(module, passes)
    module.link_in(_stand_ins(entry, module))
    return machine.emit_object(module)


def _stand_ins(entry: Kernel, module: Any) -> Any:
    """Definitions that abort, for all that the code would ask of numba or Python.

    Some versions of LLVM keep the code that reports an exception even where none can arise.
    """
    lines = ["declare void @abort()"]
    for symbol in (*module.functions, *module.global_variables):
        name = symbol.name
        if not (symbol.is_declaration and name.startswith(("Py", "_Py", "numba", "NRT"))):
            continue
        if "alloc" in name:
            raise TypeError(f"{entry.function.__name__} needs {name}; a kernel must not allocate")
        if symbol.is_function:
            lines.append(f"define void @{name}() {{ call void @abort() unreachable }}")
        else:
            lines.append(f"@{name} = global i64 0")
    stand_ins = llvm.parse_assembly("\n".join(lines))
    stand_ins.triple, stand_ins.data_layout = module.triple, module.data_layout
    return stand_ins


def _c_wrapper(entry: Kernel, signature: Signature) -> Any:
    """numba compiles only functions with a fixed list of parameters, so this one is written out."""
    names: dict[str, Any] = {"entry": entry, "carray": numba.carray}
    parameters, arguments = {}, []
    for index, (dtype, dimensions) in enumerate(signature):
        address, shape = f"address{index}", [f"size{index}_{axis}" for axis in range(dimensions)]
        parameters[address] = _numba.types.CPointer(numba.from_dtype(dtype))
        parameters |= dict.fromkeys(shape, numba.intp)
        arguments.append(f"carray({address}, ({', '.join(shape)},))" if shape else f"{address}[0]")
    exec(f"def wrapper({', '.join(parameters)}): entry({', '.join(arguments)})", names)
    return _numba.cfunc(numba.void(*parameters.values()), **_OPTIONS)(names["wrapper"])
