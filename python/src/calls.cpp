// From Python's arguments to a running kernel. The GIL is released around everything that may be slow.
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <vector>

#include "api/bound_call.hpp"
#include "api/specialization.hpp"
#include "bindings.hpp"
#include "core/dtype.hpp"
#include "cpu/memory.hpp"
#include "dlpack.hpp"
#include "fusemm/error.hpp"
#include "fusemm/packed.hpp"
#include "fusemm/quantized.hpp"
#include "guards.hpp"
#include "ir/graph.hpp"
#include "native_work.hpp"
#include "plain_tensors.hpp"

namespace fusemm::python {
namespace {

nb::bytes to_bytes(const api::Key& key) { return nb::bytes(key.bytes().data(), key.bytes().size()); }

std::int64_t address_of(nb::handle object) { return reinterpret_cast<std::intptr_t>(object.ptr()); }

std::int64_t hint_of(nb::handle value) {
  int overflow = 0;
  if (PyLong_CheckExact(value.ptr())) return PyLong_AsLongLongAndOverflow(value.ptr(), &overflow);
  return PyUnicode_CheckExact(value.ptr()) ? nb::hash(value) : address_of(value);
}

/// The arguments of one call, read once. It keeps their memory alive, and lasts no longer than the call.
class CallArguments {
 public:
  /// `kinds` gives, for a type, its library, `float` if it is a scalar's, this module's QuantizedData or
  /// PackedData if it is the package's, or None if it is no operand's.
  CallArguments(nb::object kinds, bool runs) : kinds_(std::move(kinds)), runs_(runs) {}

  CallArguments(nb::object kinds, const nb::tuple& labels, const nb::tuple& values, bool runs)
      : CallArguments(std::move(kinds), runs) {
    reserve(values.size());
    for (std::size_t position = 0; position < values.size(); ++position)
      read_argument(values[position], labels[position]);
    if (!library_.is_valid()) throw InvalidArgument("no argument is a tensor: a call needs at least one");
  }

  /// Adds arguments. False if one is wrong or PyTorch needs to see it, and then this object must be dropped.
  bool read_plainly(const nb::tuple& values) {
    static const nb::handle label = interned("an argument");
    reserve(values.size());
    only_plain_ = true;
    try {
      for (const nb::handle value : values) read_argument(value, label);
    } catch (const Error&) {
      return false;
    } catch (const nb::python_error& error) {
      if (!error.matches(PyExc_Exception)) throw;
      return false;
    }
    only_plain_ = false;
    return is_plain_ && library_.is_valid();
  }

  [[nodiscard]] nb::object library() const { return library_; }
  [[nodiscard]] nb::object gpu() const { return is_on_gpu() ? nb::cast(device_.index) : nb::none(); }

  /// The library, the device, and the operands' types and shapes.
  [[nodiscard]] nb::bytes key() const { return to_bytes(operand_key()); }

  /// key(), with the arguments' Python types and the library's settings. It tells integers apart by value,
  /// and other objects only by address, so the guards must check those.
  [[nodiscard]] nb::object shortcut_key(nb::handle form) const {
    static const nb::handle settings = interned("settings");
    api::Key key = operand_key();
    for (const std::int64_t hint : hints_.span()) key.add(hint);
    const bool has_no_form = PyTuple_CheckExact(form.ptr()) && nb::borrow<nb::tuple>(form).empty();
    if (has_no_form && plain_ != nullptr && plain_->add_settings(key)) return to_bytes(key);
    return nb::make_tuple(to_bytes(key), form, library_.attr(settings)(gpu()));
  }

  /// Where every tensor is, and how it lies.
  [[nodiscard]] nb::bytes placement() const {
    api::Key key = api::Specialization::key_of(arguments_);
    for (const Argument& argument : arguments_) {
      key.add(reinterpret_cast<std::intptr_t>(argument.tensor().data));
      key.add(argument.tensor().strides);
    }
    return to_bytes(key);
  }

  /// A value for each operand.
  [[nodiscard]] nb::list declare(ir::Builder& builder, const nb::tuple& names) const {
    nb::list values;
    for (const Argument& argument : arguments_)
      values.append(api::declare(builder, nb::cast<std::string>(names[values.size()]), argument));
    return values;
  }

  Plan plan(const api::Specialization& traced, const nb::tuple& labels, const nb::tuple& outputs) {
    const api::Operands operands = with_outputs(traced, labels, outputs);
    if (!is_on_gpu()) return on_host_threads([&] { return traced.plan(operands); });
    void* const stream = current_stream();
    return without_gil([&] { return traced.plan(operands, cuda::partition_of(device_.index, stream)); });
  }

  /// From now on the argument is a row-major tensor that is yet to be allocated. It can only be planned for.
  void assume_new(std::size_t position) {
    const TensorView& tensor = arguments_.at(position).tensor();
    arguments_[position] = TensorView(nullptr, tensor.dtype, tensor.shape, tensor.device);
  }

  /// The outputs, and after them the arguments that the remaining results update.
  [[nodiscard]] nb::tuple with_updated(const api::Specialization& traced, const nb::tuple& outputs) const {
    if (outputs.size() == traced.result_types().size()) return outputs;
    nb::list all(outputs);
    for (std::size_t result = outputs.size(); result < traced.result_types().size(); ++result) {
      if (const std::optional<int> position = updated_argument(traced.graph(), result))
        all.append(nb::handle(objects_.span()[*position]));
    }
    return nb::tuple(all);
  }

  void run(const api::Specialization& traced, const nb::tuple& labels, const nb::tuple& outputs) {
    launch(traced, with_outputs(traced, labels, outputs));
  }

  /// Into contiguous tensors that were allocated for it. False, with nothing run, if they are not plain.
  bool run_into_new(const api::Specialization& traced, const nb::tuple& outputs) {
    if (plain_ == nullptr) return false;
    api::SmallVector<TensorView, 4> views;
    for (const nb::handle output : outputs) {
      const std::optional<TensorView> view = plain_->read_new(output);
      if (!view) return false;
      if (!is_on_gpu())
        cpu::prefer_huge_pages(view->data, element_count(view->shape) * bytes_of(view->dtype));
      views.push_back(*view);
    }
    launch(traced, traced.operands(arguments_, views.span()));
    return true;
  }

  /// The launch keeps the workspace and every tensor alive, for as long as a stream or a graph needs them.
  api::BoundCall prepare(const api::Specialization& traced, const nb::tuple& labels,
                         const nb::tuple& outputs) {
    const api::Operands operands = with_outputs(traced, labels, outputs);
    if (!is_on_gpu())
      return on_host_threads(
          [&] { return api::BoundCall(traced.variant_to_run(operands, nullptr), operands, {}); });

    void* const stream = current_stream();
    const auto variant = without_gil([&] { return traced.variant_to_run(operands, stream); });
    const std::shared_ptr<void> tensors = take_exported();
    const CallOptions call = with_workspace(*variant, stream);
    const std::shared_ptr<void> workspace = call.workspace != nullptr ? take_exported() : nullptr;
    api::BoundCall bound = without_gil([&] { return api::BoundCall(variant, operands, call, workspace); });
    without_gil([&] { bound.hold(tensors, stream); });
    return bound;
  }

  /// A copy of the launch, with these operands. Another thread may be running the launch itself.
  api::BoundCall rebind(api::BoundCall launch, const api::Specialization& traced, const nb::tuple& labels,
                        const nb::tuple& outputs) {
    const api::Operands operands = with_outputs(traced, labels, outputs);
    launch.rebind(operands.arguments, operands.results);
    if (!is_on_gpu()) return launch;
    void* const stream = current_stream();
    const std::shared_ptr<void> tensors = take_exported();
    without_gil([&] { launch.hold(tensors, stream); });
    return launch;
  }

 private:
  /// Owns the tensors that have been read since the last time.
  std::shared_ptr<void> take_exported() {
    const nb::tuple tensors = to_tuple(std::exchange(exported_, {}));
    return owned_by(tensors, tensors.ptr());
  }

  [[nodiscard]] bool is_on_gpu() const { return device_.kind == Device::Kind::cuda; }

  [[nodiscard]] api::Key operand_key() const {
    api::Key key = api::Specialization::key_of(arguments_);
    key.add(device_);
    key.add(address_of(library_));
    return key;
  }

  /// `kinds` is a subclass of dict, whose subscript is slow, so that is used only for a new type.
  [[nodiscard]] nb::object kind_of(nb::handle value) const {
    PyObject* const known = PyDict_GetItemWithError(kinds_.ptr(), value.type().ptr());
    return known != nullptr ? nb::borrow(known) : nb::object(kinds_[value.type()]);
  }

  void reserve(std::size_t more) {
    arguments_.reserve(arguments_.size() + more);
    exported_.reserve(exported_.size() + more + 2);
  }

  void launch(const api::Specialization& traced, const api::Operands& operands) {
    if (!is_on_gpu())
      return on_host_threads([&] { traced.variant_to_run(operands, nullptr)->run(operands, {}); });

    void* const stream = current_stream();
    const auto variant = without_gil([&] { return traced.variant_to_run(operands, stream); });
    // The library's allocator orders any reuse of the workspace after the work on its stream.
    const CallOptions call = with_workspace(*variant, stream);
    without_gil([&] { variant->run(operands, call); });
  }

  [[nodiscard]] void* current_stream() const {
    static const nb::handle stream = interned("stream");
    return to_stream(library_.attr(stream)(device_.index));
  }

  void set_library(const nb::object& library) {
    static const nb::handle plain = interned("plain");
    library_ = library;
    plain_ = nb::cast<const PlainTensors*>(library.attr(plain));
    has_tangents_ = plain_ != nullptr && plain_->has_tangents();
  }

  void read_argument(nb::handle value, nb::handle label) {
    hints_.push_back(address_of(value.type()));
    if (PyFloat_CheckExact(value.ptr())) {
      objects_.push_back(nullptr);
      arguments_.emplace_back(PyFloat_AsDouble(value.ptr()));
      return;
    }
    const nb::object kind = kind_of(value);
    if (kind.is_none()) return hints_.push_back(hint_of(value));
    objects_.push_back(value.ptr());
    if (kind.ptr() == reinterpret_cast<PyObject*>(&PyFloat_Type)) {
      arguments_.emplace_back(nb::cast<double>(nb::float_(value)));
      return;
    }
    const bool is_first = !library_.is_valid();
    if (PyType_Check(kind.ptr())) {
      arguments_.emplace_back(read_held(value, label));
    } else {
      if (is_first) set_library(kind);
      arguments_.emplace_back(read_tensor(kind, value, label).view);
    }
    if (is_first) device_ = arguments_.back().tensor().device;
  }

  Argument read_held(nb::handle value, nb::handle label) {
    static const nb::handle held = interned("_held");
    static const nb::handle library_name = interned("_library");
    const nb::object library = value.attr(library_name);
    if (!library_.is_valid()) set_library(library);
    if (!library.is(library_)) {
      throw InvalidArgument(
          text("{} was made for {}, but the call's first tensor is from {}: all must be of one library",
               nb::str(label).c_str(), nb::str(library.attr("name")).c_str(),
               nb::str(library_.attr("name")).c_str()));
    }
    const nb::object native = value.attr(held);
    if (nb::isinstance<Packed>(native)) return nb::cast<const Packed&>(native);
    return nb::cast<const Quantized&>(native);
  }

  Imported read_tensor(nb::handle kind, nb::handle tensor, nb::handle label) {
    static const nb::handle export_tensor = interned("export");
    if (!kind.is(library_)) {
      throw InvalidArgument(text(
          "{} is of type {}, but the call's first tensor is from {}: all must be tensors of "
          "one library",
          nb::str(label).c_str(), nb::inst_name(tensor).c_str(), nb::str(library_.attr("name")).c_str()));
    }
    if (const auto plain = plain_ != nullptr && !has_tangents_ ? plain_->read(tensor) : std::nullopt) {
      exported_.push_back(nb::borrow(tensor));
      hints_.push_back(plain->requires_grad ? 1 : 0);
      return {plain->view};
    }
    if (only_plain_ && plain_ != nullptr) {
      is_plain_ = false;
      return {};
    }
    exported_.push_back(library_.attr(export_tensor)(tensor, label, runs_));
    return import_tensor(exported_.back(), label);
  }

  api::Operands with_outputs(const api::Specialization& traced, const nb::tuple& labels,
                             const nb::tuple& outputs) {
    outputs_.reserve(outputs.size());
    for (std::size_t index = 0; index < outputs.size(); ++index) {
      const nb::object output = outputs[index];
      const nb::object kind = kind_of(output);
      if (PyType_Check(kind.ptr()))
        throw InvalidArgument(text("{} is of type {}, which is immutable", nb::str(labels[index]).c_str(),
                                   nb::type_name(output.type()).c_str()));
      const Imported imported = read_tensor(kind, output, labels[index]);
      // JAX calls every array read-only. It takes no `out`, so its outputs are new ones that only we hold.
      if (imported.is_copy || (imported.is_read_only && nb::cast<bool>(library_.attr("is_mutable")))) {
        throw InvalidArgument(text("{} is read-only", nb::str(labels[index]).c_str()));
      }
      outputs_.push_back(imported.view);
    }
    return traced.operands(arguments_, outputs_);
  }

  /// From the library's allocator, on a GPU.
  CallOptions with_workspace(const api::Variant& variant, void* stream) {
    static const nb::handle allocate = interned("workspace");
    const std::size_t bytes = variant.kernel().workspace_bytes();
    if (bytes == 0) return {stream};

    std::size_t room = bytes + kWorkspaceAlignment;
    const nb::object tensor = library_.attr(allocate)(room, device_.index);
    void* start = read_tensor(library_, tensor, nb::str("the workspace")).view.data;
    return {stream, std::align(kWorkspaceAlignment, bytes, start, room), bytes};
  }

  nb::object kinds_;
  bool runs_;
  bool only_plain_ = false;
  bool is_plain_ = true;
  bool has_tangents_ = false;
  nb::object library_;
  const PlainTensors* plain_ = nullptr;
  Device device_;
  std::vector<Argument> arguments_;
  api::SmallVector<PyObject*, 16> objects_;  ///< By argument. The caller keeps them alive.
  std::vector<TensorView> outputs_;
  std::vector<nb::object> exported_;
  api::SmallVector<std::int64_t, 32> hints_;
};

/// The fields of the Shortcut in fusemm/_program.py, in their order.
struct Shortcut {
  explicit Shortcut(nb::handle tuple) : fields(nb::borrow(tuple)) {}

  [[nodiscard]] nb::handle field(int index) const { return PyTuple_GetItem(fields.ptr(), index); }

  [[nodiscard]] nb::tuple allocate() const {
    nb::tuple_builder made(allocators.size());
    for (const nb::handle allocator : allocators) made.put(call(allocator));
    return made.commit();
  }

  nb::object fields;
  nb::handle steps = field(0);
  nb::tuple captured = nb::borrow<nb::tuple>(field(1));
  nb::handle key = field(2);
  nb::handle specialization = field(3);
  nb::tuple allocators = nb::borrow<nb::tuple>(field(4));
  nb::tuple labels = nb::borrow<nb::tuple>(field(5));
  nb::handle unpack = field(6);
  nb::handle pack = field(7);
};

nb::object shortcut_key(const nb::object& kinds, nb::handle form, const nb::tuple& values) {
  CallArguments call(kinds, true);
  return call.read_plainly(values) ? nb::object(call.shortcut_key(form)) : nb::none();
}

/// Repeats a call that has a shortcut, if nothing that it reads has changed. Else it gives NotImplemented,
/// since None may be the result of a function that updates an argument.
nb::object run_if_warm(const nb::object& kinds, const nb::dict& shortcuts, nb::handle form,
                       nb::handle function, const nb::tuple& values, nb::handle out) {
  static const nb::handle finish = interned("finish");
  CallArguments call(kinds, true);
  if (!call.read_plainly(values)) return nb::not_implemented();
  const nb::object found = shortcuts.get(call.shortcut_key(form), nb::none());
  if (found.is_none()) return nb::not_implemented();
  const Shortcut shortcut(found);
  const nb::object captured = run_guards(shortcut.steps, shortcut.captured, function, values);
  if (captured.is_none()) return nb::not_implemented();
  if (shortcut.captured.size() > 0 &&
      !(call.read_plainly(nb::borrow<nb::tuple>(captured)) && call.key().equal(shortcut.key))) {
    return nb::not_implemented();
  }

  const auto& traced = nb::cast<const api::Specialization&>(shortcut.specialization);
  const nb::tuple fresh = out.is_none() ? shortcut.allocate() : nb::tuple(shortcut.unpack(out));
  const nb::tuple outputs = call.with_updated(traced, fresh);
  const bool overwrites = !out.is_none() || !outputs.is(fresh);
  if (overwrites || !call.run_into_new(traced, outputs)) {
    call.run(traced, shortcut.labels, outputs);
    call.library().attr(finish)(call.gpu(), overwrites ? outputs : nb::tuple());
  }
  return python::call(shortcut.pack, outputs);
}

/// The same for a program, which always has results, so None says that nothing ran. It hides InvalidArgument,
/// since the caller's slower way may copy the operand that is refused here.
nb::object run_bound(const nb::object& kinds, const nb::dict& shortcuts, const nb::tuple& values,
                     nb::handle out) try {
  const nb::object results = run_if_warm(kinds, shortcuts, nb::tuple(), nb::none(), values, out);
  return results.is(nb::not_implemented()) ? nb::none() : results;
} catch (const InvalidArgument&) {
  return nb::none();
}

void finish_trace(api::Specialization* self, ir::Builder& builder, const nb::list& results,
                  const Options& options, bool has_new_results, std::vector<int> spent_arguments) {
  std::vector<Value> values;
  for (const nb::handle result : results) values.push_back(nb::cast<const Value&>(result));
  new (self)
      api::Specialization(builder.finish(values), options, {has_new_results, std::move(spent_arguments)});
}

nb::list result_types(const api::Specialization& traced) {
  nb::list types;
  for (const TensorType& type : traced.result_types()) {
    types.append(nb::make_tuple(to_string(type.dtype), to_tuple(type.shape)));
  }
  return types;
}

}  // namespace

void bind_calls(nb::module_& module) {
  nb::class_<api::Specialization>(module, "Specialization")
      .def("__init__", &finish_trace)
      .def_prop_ro("result_types", &result_types)
      .def_prop_ro("text", [](const api::Specialization& self) { return ir::to_text(self.graph()); });
  nb::class_<api::BoundCall>(module, "Launch")
      .def("run_on_host", [](const api::BoundCall& self) { on_host_threads([&] { self.run(nullptr); }); })
      .def("run_on_stream", [](const api::BoundCall& self, nb::handle stream) {
        void* const address = to_stream(stream);
        without_gil([&] { self.run(address); });
      });
  nb::class_<CallArguments>(module, "Call")
      .def(nb::init<nb::object, const nb::tuple&, const nb::tuple&, bool>())
      .def_prop_ro("library", &CallArguments::library)
      .def_prop_ro("gpu", &CallArguments::gpu)
      .def_prop_ro("key", &CallArguments::key)
      .def_prop_ro("placement", &CallArguments::placement)
      .def("declare", &CallArguments::declare)
      .def("with_updated", &CallArguments::with_updated)
      .def("plan", &CallArguments::plan)
      .def("assume_new", &CallArguments::assume_new)
      .def("run", &CallArguments::run)
      .def("prepare", &CallArguments::prepare)
      .def("rebind", &CallArguments::rebind);
  module.def("shortcut_key", &shortcut_key);
  module.def("run_if_warm", &run_if_warm, nb::arg(), nb::arg(), nb::arg(), nb::arg().none(), nb::arg(),
             nb::arg().none());
  module.def("run_bound", &run_bound, nb::arg(), nb::arg(), nb::arg(), nb::arg().none());
  module.def("can_exchange", &can_exchange);
  module.attr("MAX_SPECIALIZATIONS") = api::kMaxSpecializations;
}

}  // namespace fusemm::python
