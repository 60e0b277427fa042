#include <cmath>
#include <cstdint>

#include "api/bound_call.hpp"
#include "call.hpp"
#include "core/dtype.hpp"
#include "core/naming.hpp"
#include "core/words.hpp"
#include "io/array.hpp"
#include "io/json.hpp"
#include "output.hpp"
#include "overwriting.hpp"
#include "quantization/quantized.hpp"
#include "random_inputs.hpp"
#include "roofline.hpp"
#include "table.hpp"
#include "tune/race.hpp"
#include "tune/records.hpp"

namespace fusemm::cli {
namespace {

using nlohmann::ordered_json;

constexpr const char* kResultsFormat = "fusemm bench";

struct BenchCase {
  std::vector<std::string> arguments;
  ProgramCall call;
};

BenchCase make_case(const ProgramRequest& request, const std::string& dtype) {
  const auto read = [&](const std::string& /*name*/, std::string_view value) {
    return describe_tensor(value, dtype);
  };
  BenchCase made{request.arguments, ProgramCall(request, read)};
  static_cast<void>(made.call.traced().variant(made.call.operands()));
  return made;
}

/// NAME=VALUE, with the row's cells in place of the column names in VALUE.
std::string filled_in(std::string_view argument, const CsvTable& table, const CsvTable::Row& row,
                      const std::string& dtype) {
  const auto cell = [&](std::string_view word) {
    const std::optional<std::size_t> column = table.find_column(word);
    if (!column) return std::string(word);
    std::string value = table.value(row, *column);
    if (value.empty()) throw InvalidArgument(text("column '{}' is empty", word));
    return printable(value);
  };
  const std::size_t start = argument.find('=') + 1;
  const std::vector<std::string_view> parts = split(argument.substr(start), ":");
  std::string value = table.find_column(parts[0]) ? cell(parts[0]) : join(split(parts[0], "x"), "x", cell);
  const bool is_number =
      parts.size() == 1 && (to_number<double>(value) || value == "true" || value == "false");
  if (!is_number && (parts.size() == 1 || parts[1] == "t")) value += ":" + dtype;
  for (const std::string_view part : std::span(parts).subspan(1))
    value += ":" + (part == "t" ? "t" : cell(part));
  return std::string(argument.substr(0, start)) + value;
}

/// All are checked before any runs.
std::vector<BenchCase> list_cases(const BenchRequest& request) {
  std::vector<BenchCase> cases;
  ProgramRequest pattern = request.call;
  if (request.shapes.empty()) {
    if (pattern.program.empty()) throw InvalidArgument("give a program and its arguments, or --shapes");
    cases.push_back(make_case(pattern, request.dtype));
    return cases;
  }
  if (pattern.program.empty()) pattern = {"A @ B", {"A=MxK", "B=KxN"}, pattern.options, pattern.device};
  const std::string bytes = read_file(request.shapes);
  const CsvTable table =
      naming([&] { return text("'{}': ", request.shapes); }, [&] { return parse_table(bytes); });
  for (const CsvTable::Row& row : table.rows) {
    naming([&] { return text("'{}', line {}: ", request.shapes, row.line); },
           [&] {
             const std::optional<std::size_t> typed = table.find_column("dtype");
             const std::string dtype =
                 typed && !row.cells[*typed].empty() ? printable(row.cells[*typed]) : request.dtype;
             ProgramRequest filled = pattern;
             for (std::string& argument : filled.arguments) argument = filled_in(argument, table, row, dtype);
             cases.push_back(make_case(filled, dtype));
           });
  }
  return cases;
}

double rounded(double value) { return std::round(value * 1000) / 1000; }

ordered_json measure(BenchCase& problem, double seconds) {
  ProgramCall& call = problem.call;
  const std::unique_ptr<tune::Rig> rig = tune::rig_for(call.device(), nullptr);
  std::vector<std::shared_ptr<void>> memory;
  RandomInputs inputs(call.traced().graph(), *rig);
  const auto place = [&](TensorView tensor, std::optional<std::size_t> position) {
    tensor.data =
        memory.emplace_back(rig->allocate(io::dense_bytes(tensor.shape, bytes_of(tensor.dtype)))).get();
    if (position) inputs.fill(*position, tensor);
    return tensor.data;
  };
  call.place(place);
  call.place_quantized([&](const Quantized& described, std::size_t position) {
    const QuantizedForm& form = described.state()->form;
    TensorView weights(nullptr, described.dtype(), form.shape, call.device());
    weights.data = place(weights, position);
    const Quantized quantized = quantize(weights, form.type, form.block);
    return form.transposed ? quantized.transposed() : quantized;
  });
  const auto variant = call.traced().variant_to_run(call.operands(), nullptr);
  const std::function<void()> launch = Launch(api::BoundCall(variant, call.operands(), {}));
  launch();
  const double microseconds = tune::race(*rig, {&launch, 1}, seconds)[0] * 1e6;

  const Plan plan = variant->describe();
  const Roofline roofline = roofline_of(call);
  const double least = std::max(roofline.compute_microseconds, roofline.memory_microseconds);
  const auto rate = [&](double amount) { return microseconds > 0 ? rounded(amount / microseconds) : 0; };
  return {{"arguments", problem.arguments},
          {"microseconds", rounded(microseconds)},
          {"tflops", rate(roofline.operations / 1e6)},
          {"gigabytes_per_second", rate(roofline.bytes / 1e3)},
          {"roofline_microseconds", least > 0 ? ordered_json(rounded(least)) : ordered_json()},
          {"launches", plan.launches},
          {"config", to_string(plan.config)},
          {"tuning", variant->record() != nullptr ? tune::to_json(*variant->record()) : ordered_json()}};
}

std::string summarize(const ordered_json& result) {
  std::string lines = text("{}: {:.1f} us, {:.4g} TFLOP/s, {:.4g} GB/s\n",
                           join(result["arguments"].get<std::vector<std::string>>(), " "),
                           result["microseconds"].get<double>(), result["tflops"].get<double>(),
                           result["gigabytes_per_second"].get<double>());
  if (const std::string config = result["config"]; !config.empty()) lines += text("  {}\n", config);
  if (const ordered_json& tuning = result["tuning"]; !tuning.is_null()) {
    lines += text("  tuned at level {}: {:.2f} times as fast as the cost model's choice\n",
                  tuning["level"].get<int>(),
                  tuning["untuned_microseconds"].get<double>() / tuning["microseconds"].get<double>());
    for (const ordered_json& reason : tuning["skipped"])
      lines += text("  skipped {}\n", reason.get<std::string>());
  }
  return lines;
}

}  // namespace

void bench(const BenchRequest& request) {
  if (!(request.seconds >= 0))
    throw InvalidArgument(text("--seconds is {}: it must be at least 0", request.seconds));
  std::vector<std::string> inputs = files_read_by(request.call);
  inputs.push_back(request.shapes);
  const TextOutput output(
      request.json, request.force, inputs, "results of bench or tune", [](std::string_view old) {
        return io::with_json_errors([&] { return io::parse_json(old).at("format") == kResultsFormat; });
      });
  std::vector<BenchCase> cases = list_cases(request);
  // Nobody should wait for results that cannot be kept.
  if (cases[0].call.options().strategy == Strategy::autotune) tune::record_store().check_writable();
  const bool prints = request.json != "-";

  const std::string machine = tune::planner_for(cases[0].call.device())->machine();
  if (prints) print(machine + "\n");
  ordered_json::array_t results;
  for (BenchCase& problem : cases) {
    results.push_back(measure(problem, request.seconds));
    if (prints) print(summarize(results.back()));
  }
  if (request.json.empty()) return;
  const ordered_json document = {
      {"format", kResultsFormat}, {"version", 1}, {"machine", machine}, {"results", results}};
  output.write(io::with_json_errors([&] { return document.dump(2) + "\n"; }));
}

}  // namespace fusemm::cli
