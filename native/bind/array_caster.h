// Lets mx.array cross into C++ and back.
//
// MLX's module is built for one Python version and this one for the stable ABI, so nanobind keeps
// their type registries apart. An instance is laid out alike in both, which is all that this needs.
#pragma once

#include <nanobind/nanobind.h>

#include <optional>

#include "mlx/array.h"

namespace lattice {

// An mx.array and its __copy__ method, by which MLX makes each instance that this module returns.
inline nanobind::handle sample_array, copy_array;

// False if MLX's nanobind lays an instance out otherwise than ours does.
inline bool find_array_type() {
  namespace nb = nanobind;
  sample_array = nb::module_::import_("mlx.core").attr("array")(0).release();
  copy_array = nb::getattr(sample_array, "__copy__").release();
  const auto offset =
      nb::inst_ptr<char>(sample_array) - reinterpret_cast<char*>(sample_array.ptr());
  const auto size = nb::cast<ptrdiff_t>(sample_array.type().attr("__basicsize__"));
  return nb::inst_ready(sample_array) && offset > 0 && offset < size;
}

}  // namespace lattice

template <>
struct nanobind::detail::type_caster<mlx::core::array> {
  using Value = mlx::core::array;
  static constexpr auto Name = const_name("mlx.core.array");
  template <class T>
  using Cast = precise_cast_t<T>;
  template <class T>
  static constexpr bool can_cast() {
    return true;
  }

  bool from_python(handle source, uint32_t, cleanup_list*) noexcept {
    if (!PyObject_TypeCheck(source.ptr(), Py_TYPE(lattice::sample_array.ptr()))) return false;
    if (!inst_ready(source)) return false;
    value_ = *inst_ptr<Value>(source);
    return true;
  }

  static handle from_cpp(const Value& value, rv_policy, cleanup_list*) noexcept {
    const handle made = PyObject_CallNoArgs(lattice::copy_array.ptr());
    if (made) *inst_ptr<Value>(made) = value;
    return made;
  }

  explicit operator Value*() { return &*value_; }
  explicit operator Value&() { return *value_; }
  explicit operator Value&&() { return std::move(*value_); }

 private:
  std::optional<Value> value_;
};
