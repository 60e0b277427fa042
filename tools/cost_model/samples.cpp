#include "samples.hpp"

#include <istream>

#include "core/config_fields.hpp"
#include "core/config_text.hpp"
#include "core/text.hpp"
#include "core/words.hpp"
#include "fusemm/error.hpp"
#include "ir/builder.hpp"
#include "ir/parse.hpp"

namespace fusemm::cost_model {
namespace {

const Config kPlainest = parse_config(
    "cluster=1x1 split_k=1 stream_k=no pingpong=no swap_operands=no pack_a=no pack_b=no skew=1 "
    "split_in_cluster=no");

template <class T>
T number_in(std::string_view word) {
  const std::optional<T> number = to_number<T>(word);
  if (!number) throw InvalidArgument(text("'{}' is not a number", word));
  return *number;
}

}  // namespace

lower::Problem Workload::problem() const {
  const ir::ParsedProgram parsed(program);
  lower::Problem made;
  ir::Builder builder;
  std::vector<Dims> all_shapes;
  std::vector<ir::Term> arguments;
  for (const std::string_view sizes : split(shapes, " ")) {
    Dims& shape = all_shapes.emplace_back();
    const std::vector<std::string_view> parts = split(sizes, ":");
    for (const std::string_view size : split(parts[0], "x")) shape.push_back(number_in<std::int64_t>(size));
    arguments.emplace_back(builder.tensor(parsed.argument_names().at(arguments.size()),
                                          parts.size() > 1 ? DType::i32 : parse_dtype(dtype), shape));
    made.arguments.push_back({contiguous_strides(shape)});
  }
  made.graph = builder.finish(parsed.evaluate(arguments));
  for (const ir::NodeId id : made.graph.results)
    made.results.push_back({contiguous_strides(made.graph.nodes[id].shape)});
  for (const std::string_view argument : split(quantized, " ")) {
    if (argument == "-") continue;
    const std::vector<std::string_view> parts = split(argument, ":");
    const auto position = number_in<std::size_t>(parts.at(0));
    made.arguments.at(position).quantized = {parse_code_type(parts.at(1)), all_shapes[position],
                                             parse_block_shape(parts.at(2))};
  }
  return made;
}

std::vector<IndexArgument> Workload::indices() const {
  std::vector<IndexArgument> found;
  const std::vector<std::string_view> words = split(shapes, " ");
  for (std::size_t position = 0; position < words.size(); ++position) {
    const std::vector<std::string_view> parts = split(words[position], ":");
    if (parts.size() == 1) continue;
    found.push_back({position, number_in<std::int64_t>(parts[0]), parts[1] == "ends",
                     number_in<std::int64_t>(parts.at(2))});
  }
  return found;
}

Options Workload::options(const Config& config) const {
  return {.precision = parse_precision(precision),
          .config = config.mainloop ? overridden(kPlainest, config) : config};
}

std::vector<Sample> read_samples(std::istream& lines) {
  std::vector<Sample> samples;
  gpu::Gpu gpu;
  for (std::string line; std::getline(lines, line);) {
    const std::vector<std::string_view> words = split(line, "\t");
    const std::vector<std::string> fields(words.begin(), words.end());
    if (fields[0] == "gpu" && fields.size() == 6) {
      gpu = gpu::typical_gpu(number_in<int>(fields[2]));
      gpu.name = fields[1];
      gpu.sms = number_in<int>(fields[3]);
      gpu.l2_bytes = number_in<std::int64_t>(fields[4]);
      gpu.memory_bytes_per_ns = number_in<double>(fields[5]);
    } else if (fields[0] == "problem" && fields.size() == 6) {
      samples.push_back({gpu, {fields[1], fields[2], fields[3], fields[4], fields[5]}});
    } else if (fields[0] == "timing" && fields.size() == 3 && !samples.empty() && gpu.sms > 0) {
      samples.back().timings.push_back({number_in<double>(fields[1]), parse_config(fields[2])});
    } else {
      throw InvalidArgument(text("this line is no gpu, problem, or timing after both: {}", printable(line)));
    }
  }
  return samples;
}

std::string line_of(const gpu::Gpu& gpu) {
  return text("gpu\t{}\t{}\t{}\t{}\t{:.0f}\n", gpu.name, gpu.capability, gpu.sms, gpu.l2_bytes,
              gpu.memory_bytes_per_ns);
}

std::string line_of(const Workload& workload) {
  return text("problem\t{}\t{}\t{}\t{}\t{}\n", workload.dtype, workload.precision, workload.quantized,
              workload.shapes, workload.program);
}

std::string line_of(const Timing& timing) {
  Config brief = timing.config;
  for_each_config_field([&](std::string_view, auto member) {
    if (brief.*member == kPlainest.*member) (brief.*member).reset();
  });
  return text("timing\t{:.2f}\t{}\n", timing.microseconds, to_string(brief));
}

}  // namespace fusemm::cost_model
