// Checks on what Python passes in. Arrays are declared noconvert, so a wrong dtype or stride is a TypeError
// and never a silent copy.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include <initializer_list>
#include <stdexcept>
#include <string>
#include <string_view>

#include "cpu/kernel.h"
#include "pack/panel_store.h"

namespace woq::bindings {

namespace nb = nanobind;

template <class T, size_t Dimensions>
using Array = nb::ndarray<T, nb::ndim<Dimensions>, nb::c_contig, nb::device::cpu>;

// Floats of any of the three types, viewed as bytes: NumPy has no bfloat16 of its own.
using FloatBytes = Array<const uint8_t, 2>;

inline void require(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(message);
}

template <class A>
Index extent(const A& array, size_t axis) {
  return static_cast<Index>(array.shape(axis));
}

template <class A>
void require_shape(const A& array, std::initializer_list<Index> shape, const char* name) {
  size_t axis = 0;
  for (const Index expected : shape) {
    if (extent(array, axis) != expected) {
      throw std::invalid_argument(std::string(name) + " has " + std::to_string(extent(array, axis)) + " along axis " +
                                  std::to_string(axis) + ", not " + std::to_string(expected));
    }
    ++axis;
  }
}

// Returns the enumerator with this name. `names` is in the enum's order.
template <class Enum>
Enum choose(std::string_view name, std::initializer_list<std::string_view> names) {
  int value = 0;
  for (const std::string_view candidate : names) {
    if (candidate == name) return static_cast<Enum>(value);
    ++value;
  }
  throw std::invalid_argument("unknown name: " + std::string(name));
}

inline FloatType float_type(std::string_view name) { return choose<FloatType>(name, {"fp32", "bf16", "fp16"}); }
inline bool has_two_terms(std::string_view compute) { return compute == "int8x2"; }
inline Compute compute_type(std::string_view name) {
  return has_two_terms(name) ? Compute::kInt8 : choose<Compute>(name, {"fp32", "int8", "bf16"});
}

inline void require_scheme(Index n, Index k, int bits, Index group_size) {
  require(n > 0 && k > 0 && n <= kLongestSide && k <= kLongestSide, "a weight's sides must be from 1 to 2^28");
  require(bits == 2 || bits == 3 || bits == 4 || bits == 8, "bits must be 2, 3, 4 or 8");
  require(group_size > 0 && group_size <= 4 * kLongestSide && (group_size % kStep == 0 || group_size >= k),
          "group_size must be a multiple of 32, or span the row");
}

void bind_machine(nb::module_& module);
void bind_gemm(nb::module_& module);
void bind_decoder(nb::module_& module);
void bind_solve(nb::module_& module);

}  // namespace woq::bindings
