// woqtool._sycl: devices, and weights on them.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "sycl/bindings.h"
#include "sycl/linear.h"

namespace woq::bindings {
namespace {

using device::Device;
using device::kLanes;
using device::Linear;

// The version of this module's API. woqtool/runtime/sycl.py refuses a module with any other.
constexpr int kInterface = 2;

nb::list describe_devices() {
  namespace info = sycl::info::device;
  nb::list found;
  for (const sycl::device& each : device::all_devices()) {
    nb::dict facts;
    facts["name"] = each.get_info<info::name>();
    facts["kind"] = each.is_gpu() ? "gpu" : (each.is_cpu() ? "cpu" : "accelerator");
    facts["platform"] = each.get_platform().get_info<sycl::info::platform::name>();
    facts["driver"] = each.get_info<info::driver_version>();
    facts["memory"] = each.get_info<info::global_mem_size>();
    facts["largest_allocation"] = each.get_info<info::max_mem_alloc_size>();
    facts["sub_groups"] = device::usable_sub_groups(each);
    found.append(facts);
  }
  return found;
}

// The arrays are in the layout that linear.h describes. A weight of floats has no scales.
Linear::Part upload_part(Device& device, const Array<const uint32_t, 3>& words,
                         const std::optional<Array<const uint8_t, 3>>& scales,
                         const std::optional<Array<const uint8_t, 3>>& zeros,
                         const std::optional<Array<const float, 1>>& bias, int n, int k, int bits, int group_size,
                         std::string_view dtype) {
  const FloatType type = float_type(dtype);
  require_scheme(n, k, scales ? bits : 8, group_size);
  require(scales || (bits == 8 * size_of(type) && !zeros), "floats are as wide as their type, and have no zeros");
  const Index panels = ceil_div(n, kLanes);
  const Index groups = ceil_div(k, group_size);
  require_shape(words, {panels, ceil_div(k, 32) * bits, kLanes}, "words");
  if (scales) require_shape(*scales, {panels, groups, kLanes * size_of(type)}, "scales");
  if (zeros) require_shape(*zeros, {panels, groups, kLanes}, "zeros");
  if (bias) require_shape(*bias, {n}, "bias");
  Linear::Part part;
  const auto upload = [&](const auto& array) {
    const auto memory = on(device, [&] { return device.upload(std::span(array.data(), array.size())); });
    part.memory.push_back(memory);
    return memory.get();
  };
  part.matrix = {.words = upload(words),
                 .scales = scales ? reinterpret_cast<const std::byte*>(upload(*scales)) : nullptr,
                 .zeros = zeros ? upload(*zeros) : nullptr,
                 .bias = bias ? upload(*bias) : nullptr,
                 .n = n,
                 .k = k,
                 .bits = bits,
                 .group_steps = static_cast<int>(ceil_div(group_size, 32)),
                 .groups = static_cast<int>(groups),
                 .type = type};
  return part;
}

// Device memory for products whose inputs and outputs are on the host. It grows, and never shrinks.
class Scratch {
 public:
  explicit Scratch(Device& device) : device_(device.shared_from_this()) {}

  void multiply(const Linear& linear, const Array<const float, 2>& x, const Array<float, 2>& out) {
    const Index rows = extent(x, 0);
    require_shape(x, {rows, linear.inputs()}, "x");
    require_shape(out, {rows, linear.outputs()}, "out");
    const Index row_floats = linear.inputs() + linear.outputs() + device::scratch_floats(1, linear.inputs());
    in_runs(linear, rows, row_floats, [&](Index first, Index count, float* inputs) {
      float* outputs = inputs + count * linear.inputs();
      device_->copy(inputs, x.data() + first * linear.inputs(), count * linear.inputs());
      linear.apply(inputs, count, outputs, false, outputs + count * linear.outputs());
      device_->copy(out.data() + first * linear.outputs(), outputs, count * linear.outputs());
    });
  }

  void read_rows(const Linear& linear, const Array<const int32_t, 1>& rows, const Array<float, 2>& out) {
    require_shape(out, {extent(rows, 0), linear.inputs()}, "out");
    for (Index i = 0; i < extent(rows, 0); ++i) require(rows(i) >= 0 && rows(i) < linear.outputs(), "no such row");
    in_runs(linear, extent(rows, 0), 1 + linear.inputs(), [&](Index first, Index count, float* room) {
      auto* indices = reinterpret_cast<int32_t*>(room);
      device_->copy(indices, rows.data() + first, count);
      linear.look_up(indices, count, 0, room + count);
      device_->copy(out.data() + first * linear.inputs(), room + count, count * linear.inputs());
    });
  }

 private:
  static constexpr Index kMostFloats = Index{1} << 24;

  template <class Run>
  void in_runs(const Linear& linear, Index rows, Index floats_per_row, const Run& run) {
    require(&linear.device() == device_.get(), "that weight is on another device");
    const Index step = std::max(Index{1}, std::min(rows, kMostFloats / floats_per_row));
    on(*device_, [&] {
      if (step * floats_per_row > size_) {
        size_ = 0;
        memory_.reset();
        memory_ = device_->allocate<float>(step * floats_per_row);
        size_ = step * floats_per_row;
      }
      for (Index first = 0; first < rows; first += step) run(first, std::min(step, rows - first), memory_.get());
      device_->wait();
    });
  }

  std::shared_ptr<Device> device_;
  device::Memory<float> memory_;
  Index size_ = 0;
};

void translate(const std::exception_ptr& error, void* /*payload*/) {
  const auto raise = [](const std::exception& cause) {
    const nb::object type = nb::module_::import_("woqtool.base.errors").attr("MachineError");
    PyErr_Format(type.ptr(), "The SYCL device failed: %.300s. Check it with `woq doctor`.", cause.what());
  };
  try {
    std::rethrow_exception(error);
  } catch (const sycl::exception& cause) {
    raise(cause);
  } catch (const device::DeviceError& cause) {
    raise(cause);
  }
}

void bind_device(nb::module_& module) {
  using namespace nb::literals;
  module.attr("INTERFACE") = kInterface;
  module.def("devices", describe_devices);
  nb::class_<device::Counts>(module, "Counts")
      .def_ro("allocations", &device::Counts::allocations)
      .def_ro("allocated_bytes", &device::Counts::allocated_bytes)
      .def_ro("copied_bytes", &device::Counts::copied_bytes)
      .def_ro("waits", &device::Counts::waits);
  nb::class_<Device>(module, "Device")
      .def_prop_ro("sub_group", &Device::sub_group)
      .def("counts", [](Device& self) { return on(self, [&] { return self.counts(); }); })
      .def("queue_failure",  // for tests: an error that only a later wait can report
           [](Device& self) {
             self.queue().submit([](sycl::handler& handler) {
               handler.host_task([] { throw std::runtime_error("an asynchronous error, on purpose"); });
             });
           });
  module.def(
      "open",
      [](size_t index, int sub_group) { return std::make_shared<Device>(device::all_devices().at(index), sub_group); },
      "index"_a, "sub_group"_a);

  nb::class_<Linear::Part>(module, "Part");  // NOLINT(bugprone-unused-raii)
  module.def("upload", upload_part, "device"_a, "words"_a.noconvert(), "scales"_a.noconvert().none(),
             "zeros"_a.noconvert().none(), "bias"_a.noconvert().none(), "n"_a, "k"_a, "bits"_a, "group_size"_a,
             "dtype"_a);
  nb::class_<Linear>(module, "Linear")
      .def(
          "__init__",
          [](Linear* self, Device& device, std::vector<Linear::Part> parts, std::string_view compute) {
            new (self) Linear(device.shared_from_this(), std::move(parts), compute_type(compute));
          },
          "device"_a, "parts"_a, "compute"_a)
      .def_prop_ro("inputs", &Linear::inputs)
      .def_prop_ro("outputs", &Linear::outputs);
  nb::class_<Scratch>(module, "Scratch")
      .def(nb::init<Device&>(), "device"_a)
      .def("multiply", &Scratch::multiply, "linear"_a, "x"_a.noconvert(), "out"_a.noconvert())
      .def("read_rows", &Scratch::read_rows, "linear"_a, "rows"_a.noconvert(), "out"_a.noconvert());
}

}  // namespace
}  // namespace woq::bindings

NB_MODULE(_sycl, module) {  // NOLINT
  nanobind::set_leak_warnings(false);
  nanobind::register_exception_translator(woq::bindings::translate);
  woq::bindings::bind_device(module);
  woq::bindings::bind_device_decoder(module);
}
