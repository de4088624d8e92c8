// Takes the place of steel's header, which tells pointers apart by their address space.
#pragma once

template <class Pointer>
using pointer_element_t = __remove_cv(__remove_pointer(Pointer));
