"""A proxy for a program's registers and code: clang compiles it for an AMD GPU of 32 lanes.

That is neither Apple's compiler nor its instruction set, so compare one program with another.
"""

import functools
import re
import tempfile
from pathlib import Path
from typing import NamedTuple

from .steel import INCLUDES
from .toolchain import RUNTIME, EmulatorError, _run, clang
from .translate import _INSTANTIATION, _PARAMETER, _THREADGROUP_ARRAY

_THREAD = "__builtin_amdgcn_workitem_id_x()"
_X, _Y, _Z = (f"__builtin_amdgcn_workgroup_id_{axis}()" for axis in "xyz")
_ATTRIBUTES = {
    "thread_position_in_grid": f"uint3{{{_THREAD} % 32, 4 * {_Y} + {_THREAD} / 32, {_Z}}}",
    "threadgroup_position_in_grid": f"uint3{{{_X}, {_Y}, {_Z}}}",
    "thread_index_in_threadgroup": _THREAD,
    "thread_index_in_simdgroup": f"{_THREAD} % 32",
    "simdgroup_index_in_threadgroup": f"{_THREAD} / 32",
}
# The functions that call the scheduler become instructions. An 8 x 8 product is a single one.
_INSTRUCTIONS = {
    "void threadgroup_barrier": """
        __builtin_amdgcn_fence(__ATOMIC_RELEASE, "workgroup");
        __builtin_amdgcn_s_barrier();
        __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "workgroup");""",
    "T simd_shuffle": """
        return as_type<T>(__builtin_amdgcn_ds_bpermute(4 * lane, as_type<int>(value)));""",
    "T simd_shuffle_xor": f"return simd_shuffle(value, ushort({_THREAD} % 32 ^ mask));",
    "float simd_sum": 'asm volatile("v_mov_b32 %0, %0" : "+v"(value)); return value;',
    "uint simd_or": "return __builtin_amdgcn_readfirstlane(value);",
    "float2 emu_multiplied": """
        asm("v_fma_f64 %0, %1, %2, %0" : "+v"(sum) : "v"(a), "v"(b));
        return sum;""",
}
_TARGET = ["--target=amdgcn-amd-amdhsa", "-mcpu=gfx1100", "-nogpulib", "-O3", "-w", "-S", "-o", "-"]
_LANGUAGE = "-x c++ -std=c++17 -nostdinc -fno-exceptions -fno-math-errno -fno-strict-aliasing"
_UNOPTIMIZED = "-emit-llvm -Xclang -cl-single-precision-constant -Xclang -disable-llvm-passes"
_FRONT_END = f"{_LANGUAGE} {_UNOPTIMIZED}".split()


class Footprint(NamedTuple):
    registers: int
    spilled_bytes: int
    code_bytes: int


def _library():
    text = re.sub(r"(#define UNCHECKED).*", r"\1", (RUNTIME / "metal_stdlib").read_text())
    for head, body in _INSTRUCTIONS.items():
        function = re.search(rf"({head}\([^)]*\)) \{{([^\n]*\}}|.*?\n\}})\n", text, re.DOTALL)
        text = text.replace(function[0], f"{function[1]} {{ {body} }}\n")
    return text


def _with_entry(source):
    kernel = _INSTANTIATION.search(source)[1]
    source = re.sub(r"//.*", "", _INSTANTIATION.sub("", source))
    shared = "static __attribute__((address_space(3), loader_uninitialized, aligned(16)))"
    source = _THREADGROUP_ARRAY.sub(rf"{shared} \1 \2_[1]\3; \1* \2 = (\1*)\2_[0];", source)
    buffers, arguments = [], []
    for declared, name, attribute in _PARAMETER.findall(source):
        if attribute == "buffer":
            buffers.append(f"__attribute__((address_space(1))) char* __restrict {name}")
        arguments.append(_ATTRIBUTES.get(attribute, f"({declared}){name}"))
    return f"""#include <metal_stdlib>
        {source.replace("[[kernel]]", "__attribute__((always_inline))")}
        extern "C" __attribute__((amdgpu_kernel)) void entry({", ".join(buffers)}) {{
          {kernel}({", ".join(arguments)});
        }}"""


@functools.cache
def footprint(source):
    """Of the text that MLX generates. The registers are the 32-bit ones of each lane."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "metal_stdlib").write_text(_library())
        includes = f"-I{folder}", f"-I{RUNTIME}", *INCLUDES
        code = _run(clang(), *_TARGET, *_FRONT_END, *includes, "-", text=_with_entry(source)).stdout
    # Otherwise the compiler plans for 1,024 threads, and stops at 192 registers.
    threads = '"amdgpu-flat-work-group-size"="128,128"'
    code = re.sub(r"define .* @entry\(.*\) [^#]*#\d+", rf"\g<0> {threads}", code)
    assembly = _run(clang(), *_TARGET, "-x", "ir", "-", text=code).stdout
    if "max_flat_workgroup_size: 128" not in assembly or "s_swappc" in assembly:
        raise EmulatorError("the program did not become one function for 128 threads")
    labels = "NumVgprs:", "ScratchSize:", "codeLenInByte ="
    return Footprint(*(int(re.findall(rf"; {label} (\d+)", assembly)[-1]) for label in labels))
