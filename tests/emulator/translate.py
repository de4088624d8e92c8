"""From the Metal text that MLX generates to C++ with an ``emu_entry`` function."""

import functools
import itertools
import re

_POSITION = "uint3{{self->{0}[0], self->{0}[1], self->{0}[2]}}"
_ATTRIBUTES = {
    "thread_position_in_grid": _POSITION.format("in_grid"),
    "threadgroup_position_in_grid": _POSITION.format("group"),
    "thread_index_in_threadgroup": "self->index",
    "thread_index_in_simdgroup": "self->index % 32",
    "simdgroup_index_in_threadgroup": "self->index / 32",
}
_INSTANTIATION = re.compile(r"template \[\[host_name.*decltype\((.*)\) \w+<.*;")
_PARAMETER = re.compile(r"^ +(.+) (\w+) \[\[(\w+)", re.MULTILINE)
_THREADGROUP_ARRAY = re.compile(r"\bthreadgroup (\w+) (\w+)(\[[^;=]*\]);")

MARKER = "kernel_text_starts_here"


def translate(name, source, buffer_names):
    return _translate(name, source, tuple(buffer_names))


@functools.cache
def _translate(name, source, buffer_names):
    source.encode("ascii")  # MLX decodes it as such
    instantiation = _INSTANTIATION.search(source)
    source = re.sub(r"//.*", "", _INSTANTIATION.sub("", source))

    arguments = []
    for declared, variable, attribute in _PARAMETER.findall(source):
        if attribute == "buffer":
            arguments.append(f"({declared})buffers[{buffer_names.index(variable)}]")
        else:
            arguments.append(_ATTRIBUTES[attribute])

    # A threadgroup array becomes a reference to storage that the whole group shares.
    numbers = itertools.count()

    def share(match):
        element, variable, extent = match.groups()
        storage = f"emu_threadgroup_memory({next(numbers)}, sizeof({element}{extent}))"
        return (
            f"threadgroup {element} (&{variable}){extent} = "
            f"*(threadgroup {element} (*){extent}){storage};"
        )

    return (
        f'#include <metal_stdlib>\nstruct {MARKER};\n#line 1 "kernel.metal"\n'
        f"{_THREADGROUP_ARRAY.sub(share, source)}\n"
        'extern "C" void emu_entry(const unsigned long* buffers, const EmuThread* self) {\n'
        f"  {instantiation[1] if instantiation else name}({', '.join(arguments)});\n}}\n"
    )
