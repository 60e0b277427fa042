#include "tune/key.hpp"

#include <bit>
#include <numeric>
#include <set>

#include "core/dtype.hpp"
#include "core/integers.hpp"
#include "core/text.hpp"

namespace fusemm::tune {
namespace {

using WordList = std::multiset<std::string>;

/// As in "bf16/k/16": the type, the axis along which elements are adjacent, and the alignment in bytes.
/// `axes` names the access's rows and columns.
std::string describe_access(const lower::Access& access, std::string_view axes,
                            const lower::Problem& problem) {
  lower::Layout layout;
  if (access.buffer.kind == lower::Buffer::Kind::argument) layout = problem.arguments[access.buffer.index];
  if (access.buffer.kind == lower::Buffer::Kind::result) layout = problem.results[access.buffer.index];
  if (const auto& form = layout.quantized) {
    return text("{}/{}{}{}", to_string(form->type), to_string(form->block),
                form->has_zero_points ? "/zeros" : "", form->transposed ? "/transposed" : "");
  }
  const std::int64_t size = bytes_of(access.dtype);
  std::int64_t alignment = std::gcd(layout.alignment, access.map.offset * size);
  const lower::Digits places = access.lookup ? access.lookup->digits : lower::Digits{};
  for (const lower::Digits* digits : {&access.map.batch, &access.map.row, &access.map.column, &places}) {
    for (const lower::Digit digit : *digits) {
      if (digit.stride != 1) alignment = std::gcd(alignment, digit.stride * size);
    }
  }
  const auto is_adjacent = [](const lower::Digits& digits) {
    return !digits.empty() && digits.back().stride == 1;
  };
  const char adjacent = is_adjacent(access.map.column) ? axes[1]
                        : is_adjacent(access.map.row)  ? axes[0]
                                                       : '-';
  const bool is_vector = lower::is_broadcast(access.map.row) || lower::is_broadcast(access.map.column);
  return text("{}/{}/{}{}", to_string(access.dtype), adjacent, alignment,
              access.lookup ? "/indexed"
              : is_vector   ? "/vector"
                            : "");
}

/// As in ", does add mul*2".
std::string describe_words(std::string_view label, const WordList& words) {
  std::string described = words.empty() ? "" : text(", {}", label);
  for (auto word = words.begin(); word != words.end(); word = words.upper_bound(*word)) {
    const std::size_t count = words.count(*word);
    described += count == 1 ? text(" {}", *word) : text(" {}*{}", *word, count);
  }
  return described;
}

/// These words are in the keys of stored records, so an operation keeps its words while its cost stays about
/// the same: log10 is written as log and mul.
void add_operations(const lower::Instruction& instruction, WordList& operations) {
  const ir::OpInfo& op = ir::info(instruction.op);
  if (instruction.op == ir::Op::log10) {
    operations.insert({"log", "mul"});
  } else if (op.kind == ir::OpKind::reduction ||
             (op.kind == ir::OpKind::pointwise && !instruction.is_as_stored)) {
    operations.emplace(op.name);
  }
}

/// Finds the instructions and loads that widen narrow scales or apply a tensor's scale. Keys leave them out,
/// so that stored records still match.
class ScaleWork {
 public:
  ScaleWork(const lower::Problem& problem, const lower::Step& step) : problem_(problem) {
    std::vector<Provenance> provenances;
    for (const lower::Instruction& instruction : step.program) {
      Provenance provenance = instruction.op == ir::Op::input ? provenance_of(step.loads[instruction.slot])
                              : instruction.op == ir::Op::constant || lower::operand_count(instruction) > 0
                                  ? Provenance::constant
                                  : Provenance::other;
      bool reads_tensor_scale = false;
      for (const int operand : operands_of(instruction)) {
        provenance = std::max(provenance, provenances[operand]);
        reads_tensor_scale |= provenances[operand] == Provenance::tensor_scale;
      }
      provenances.push_back(provenance);
      includes_.push_back(reads_tensor_scale || provenance == Provenance::narrow_scales);
    }
  }

  [[nodiscard]] bool includes(std::size_t instruction) const { return includes_[instruction]; }
  [[nodiscard]] bool includes(const lower::Access& load) const {
    return provenance_of(load) == Provenance::tensor_scale;
  }

 private:
  enum class Provenance : std::uint8_t { constant, tensor_scale, narrow_scales, other };

  [[nodiscard]] Provenance provenance_of(const lower::Access& load) const {
    if (load.buffer.kind != lower::Buffer::Kind::argument || load.is_decoded) return Provenance::other;
    const auto& form = problem_.arguments[load.buffer.index].quantized;
    const std::int64_t byte = load.map.offset * bytes_of(load.dtype);
    if (!form || byte < form->scales_at()) return Provenance::other;
    return byte == form->tensor_scale_at() ? Provenance::tensor_scale
           : bytes_of(load.dtype) < 4      ? Provenance::narrow_scales
                                           : Provenance::other;
  }

  const lower::Problem& problem_;
  std::vector<bool> includes_;
};

std::string describe_step(const lower::Problem& problem, const lower::Step& step, Sizes sizes) {
  const auto size = [&](std::int64_t exact) { return sizes == Sizes::exact ? exact : bucket_of(exact); };
  std::string described = step.batches > 1 ? text("{} of ", size(step.batches)) : "";
  described += text("{}x{}", size(step.rows), size(step.columns));
  if (step.product) {
    described += join(step.product->segments, " + ", [&](const lower::Segment& segment) {
      const auto right = [&](const lower::Access& panel) { return describe_access(panel, "nk", problem); };
      return text("x{} {} @ {}", size(segment.k), describe_access(segment.left.panels.front(), "mk", problem),
                  join(segment.right.panels, " @ ", right));
    });
  }
  if (const lower::Groups* groups = groups_of(step))
    described +=
        text(" in {} groups of {}", size(groups->count), groups->axis == lower::Groups::Axis::k ? 'k' : 'm');
  if (step.inversion) described += " inverted";
  WordList loads;
  WordList operations;
  WordList stores;
  const ScaleWork scale_work(problem, step);
  for (const lower::Access& load : step.loads) {
    if (!scale_work.includes(load)) loads.insert(describe_access(load, "mn", problem));
  }
  for (std::size_t at = 0; at < step.program.size(); ++at) {
    if (!scale_work.includes(at)) add_operations(step.program[at], operations);
  }
  for (const lower::Store& store : step.stores) stores.insert(describe_access(store.target, "mn", problem));
  for (const lower::Reduction& reduction : step.reductions) {
    if (reduction.top) stores.insert(text("top{}", reduction.top->count));
    stores.insert(text("{}({}{})", ir::info(reduction.op).name, reduction.over_rows ? "m" : "",
                       reduction.over_columns ? "n" : ""));
  }
  return described + describe_words("loads", loads) + describe_words("does", operations) +
         describe_words("stores", stores);
}

}  // namespace

// Powers of two up to 128, then four buckets for each doubling, as the last wave of tiles starts to count.
std::int64_t bucket_of(std::int64_t size) {
  const auto ceiling = static_cast<std::int64_t>(std::bit_ceil(static_cast<std::uint64_t>(size)));
  return ceiling <= 128 ? ceiling : round_up(size, ceiling / 8);
}

std::string describe_problem(const lower::Problem& problem, const lower::Pipeline& pipeline, Sizes sizes) {
  std::vector<std::string> described;
  for (const lower::Step& step : pipeline.steps) {
    if (!step.original) described.push_back(describe_step(problem, step, sizes));
  }
  const std::string steps = join(described, "; ");
  return sizes == Sizes::exact ? "exactly " + steps : steps;
}

std::string describe_options(const Options& options) {
  std::string described = text("precision={}", to_string(options.precision));
  if (options.max_sms > 0) described += text(" max_sms={}", options.max_sms);
  if (options.chunk_rows > 0) described += text(" chunk_rows={}", options.chunk_rows);
  if (options.batch_invariant) described += " batch_invariant=yes";
  if (options.rounds_intermediates) described += " rounds_intermediates=yes";
  if (options.config != Config{}) described += text(" {}", to_string(options.config));
  return described;
}

}  // namespace fusemm::tune
