// The command line's grammar. No other file includes CLI11.
#include <CLI/App.hpp>
#include <CLI/Config.hpp>
#include <CLI/Formatter.hpp>
#include <cstdio>
#include <exception>
#include <new>

#include "commands.hpp"
#include "core/new_file.hpp"
#include "core/words.hpp"

namespace fusemm::cli {
namespace {

constexpr int kFailed = 1;
constexpr int kMisused = 2;
constexpr const char* kProgramHelp = "The program in the text form, or @FILE";
constexpr const char* kShapesHelp =
    "NAME=SIZES:TYPE as in A=4096x1024:bf16, then :CODES:BLOCK as in :int4:128 if it is quantized, then :t "
    "if it is stored transposed; or NAME=NUMBER";

void add_option(CLI::App& command, ProgramRequest& request, const std::string& flag, const std::string& name,
                const std::string& help) {
  command.add_option_function<std::string>(
      flag, [&request, name](const std::string& value) { request.options.emplace_back(name, value); }, help);
}

void add_options(CLI::App& command, ProgramRequest& request) {
  command.add_option("--device", request.device, "cpu, cuda or cuda:N. The default is a GPU if there is one");
  add_option(command, request, "--precision", "precision", "strict, tf32, split or fp8");
  add_option(command, request, "--level", "level", "How wide autotuning searches: 1, 2 or 3");
  add_option(command, request, "--config", "config",
             "Pinned choices, as in tile=128x256x64,split_k=2, or @FILE for an NPU tiling");
  add_option(command, request, "--max-sms", "max_sms", "The most SMs that a kernel may occupy");
  add_option(command, request, "--chunk-rows", "chunk_rows",
             "The rows of a wide product to work on at a time");
  command.add_flag_callback(
      "--batch-invariant", [&request] { request.options.emplace_back("batch_invariant", "yes"); },
      "Give a row's results the same bits in any batch");
  command.add_flag_callback(
      "--rounds-intermediates", [&request] { request.options.emplace_back("rounds_intermediates", "yes"); },
      "Let 16-bit values be rounded between steps, as in eager code");
}

void add_strategy(CLI::App& command, ProgramRequest& request) {
  add_option(command, request, "--strategy", "strategy", "auto, autotune, naive or residue_first");
}

void add_platform(CLI::App& command, ProgramRequest& request) {
  add_option(command, request, "--platform", "platform",
             "The chip to plan for, such as h100, a100 or ascend910b1");
}

void add_force(CLI::App& command, bool& force) {
  command.add_flag("--force", force,
                   "Replace an output file even if it is an input, or holds something else");
}

void add_run(CLI::App& app) {
  static RunRequest request;
  CLI::App& command = *app.add_subcommand("run", "Run a program on .npy and safetensors files");
  command.add_option("program", request.call.program, kProgramHelp)->required();
  command.add_option("arguments", request.call.arguments,
                     "NAME=FILE.npy, NAME=FILE.safetensors[:TENSOR] or NAME=NUMBER");
  command
      .add_option("-o,--output", request.outputs,
                  "FILE.npy or FILE.safetensors:TENSOR for each result, or one FILE.safetensors for all")
      ->allow_extra_args(false);
  add_option(command, request.call, "--backend", "backend",
             "auto, or model to replay the platform's plan on the CPU");
  add_platform(command, request.call);
  add_strategy(command, request.call);
  add_options(command, request.call);
  add_force(command, request.force);
  command.callback([] { run(request); });
}

void add_explain(CLI::App& app) {
  static ExplainRequest request;
  CLI::App& command = *app.add_subcommand("explain", "Show a program's plan and roofline, and run nothing");
  command.add_option("program", request.call.program, kProgramHelp)->required();
  command.add_option("arguments", request.call.arguments, kShapesHelp);
  command.add_flag("--source", request.shows_source, "Also print the generated CUDA");
  command
      .add_option("--backward", request.differentiated,
                  "Also show the two passes that give the gradients of these arguments, as in X,W")
      ->delimiter(',')
      ->allow_extra_args(false);
  command.add_option("--svg", request.svg, "Draw the graph, and which core takes which tile, in this file");
  add_platform(command, request.call);
  add_strategy(command, request.call);
  add_options(command, request.call);
  add_force(command, request.force);
  command.callback([] { explain(request); });
}

CLI::App& add_timing(CLI::App& app, const char* name, const char* help, BenchRequest& request) {
  CLI::App& command = *app.add_subcommand(name, help);
  command.add_option("program", request.call.program,
                     "As for run. With --shapes, the default is A @ B with A=MxK and B=KxN");
  command.add_option("arguments", request.call.arguments, kShapesHelp);
  command.add_option("--shapes", request.shapes,
                     "A CSV file of problems. Its column names may stand for sizes, types and numbers");
  command.add_option("--dtype", request.dtype, "The type of arguments that name none")->capture_default_str();
  command.add_option("--seconds", request.seconds, "How long to time each problem, at most")
      ->capture_default_str();
  command.add_option("--json", request.json, "Write the results to this file, or with - to standard output");
  add_options(command, request.call);
  add_force(command, request.force);
  command.callback([&request] { bench(request); });
  return command;
}

void add_bench_and_tune(CLI::App& app) {
  static BenchRequest bench_request;
  static BenchRequest tune_request{.call = {.options = {{"strategy", "autotune"}}}};
  add_strategy(add_timing(app, "bench", "Time a program", bench_request), bench_request.call);
  add_timing(app, "tune", "Autotune a program, store the results, and time it", tune_request);
}

void add_quantize(CLI::App& app) {
  static QuantizeRequest request;
  CLI::App& command =
      *app.add_subcommand("quantize", "Quantize weights into a safetensors file that run reads");
  command
      .add_option("inputs", request.inputs,
                  "FILE.npy, FILE.safetensors:TENSOR, or FILE.safetensors for all its matrices")
      ->required();
  command.add_option("-o,--output", request.output, "FILE.safetensors")->required();
  command.add_option("--type", request.type, "int8, int4, int2, e4m3, e5m2 or e2m1")->required();
  command.add_option("--block", request.block, "tensor, row, a group length, or sizes as in 128x128")
      ->required();
  command.add_option("--scale-dtype", request.scale_dtype, "f32, f16, bf16, ue8m0 or ue4m3")
      ->capture_default_str();
  add_force(command, request.force);
  command.callback([] { quantize_files(request); });
}

void add_configs(CLI::App& app) {
  static ConfigsRequest request;
  CLI::App& command = *app.add_subcommand("configs", "List the mma loop's tile catalogue");
  command.add_option("--dtype", request.dtypes, "One or more of f16, bf16 and f32")
      ->delimiter(',')
      ->capture_default_str();
  command.add_option("--level", request.level, "1, 2 or 3")->capture_default_str();
  command.add_option("--swizzle", request.swizzles, "List each tile with each of these swizzles")
      ->delimiter(',')
      ->capture_default_str();
  command.add_option("--header", request.header,
                     "Write a C++ header of the configs, with a tuner for your own kernel");
  command.add_option("--namespace", request.space, "The header's namespace")->capture_default_str();
  add_force(command, request.force);
  command.callback([] { list_configs(request); });
}

void add_tile(CLI::App& app) {
  static TileRequest request;
  CLI::App& command = *app.add_subcommand("tile", "Share out a product among an NPU's cores");
  // CLI11 would read 010 as octal, and clamp a number that is too large.
  const auto add_count = [&](const std::string& name, auto& count, const std::string& help) {
    const auto read = [name, &count](const std::string& word) {
      const std::optional<std::int64_t> number = to_number<std::int64_t>(word);
      if (!number) throw CLI::ConversionError(word, name);
      count = *number;
    };
    return command.add_option_function<std::string>(name, read, help)->type_name("INT");
  };
  add_count("m", request.sizes[0], "Rows of A")->required();
  add_count("n", request.sizes[1], "Columns of B")->required();
  add_count("k", request.sizes[2], "Columns of A")->required();
  command.add_option("--platform", request.platform, "ascend910b1 to ascend910b4")->capture_default_str();
  command.add_option("--dtype", request.dtype, "f16, bf16, f32 or int8")->capture_default_str();
  add_count("--cores", request.options.cores, "The most cores to use");
  command.add_flag("--trans-a", request.options.trans_a, "A is stored as [k, m]");
  command.add_flag("--trans-b", request.options.trans_b, "B is stored as [n, k]");
  command.add_flag("--bias", request.options.bias, "A bias is added");
  command.add_option("--base", request.base, "A fixed base block, as in 128x256x64");
  add_count("--l1-bytes", request.options.l1_bytes, "The most to use of L1");
  add_count("--l0a-bytes", request.options.l0a_bytes, "The same for L0A");
  add_count("--l0b-bytes", request.options.l0b_bytes, "The same for L0B");
  add_count("--l0c-bytes", request.options.l0c_bytes, "The same for L0C");
  command.add_option("--json", request.json, "Write the record to this file, or with - to standard output");
  add_force(command, request.force);
  command.callback([] { show_tiling(request); });
}

void add_cache(CLI::App& app) {
  static std::string target = "-";
  static std::vector<std::string> sources;
  static bool force = false;
  static bool binaries = false;
  static bool records = false;
  CLI::App& command =
      *app.add_subcommand("cache", "Manage the tuning records and compiled kernels")->require_subcommand(1);
  command.add_subcommand("list", "Show what the cache holds")->callback(list_cache);
  CLI::App& exporter = *command.add_subcommand("export", "Write the tuning records as JSON");
  exporter.add_option("file", target, "The default is standard output");
  add_force(exporter, force);
  exporter.callback([] { export_cache(target, force); });
  command.add_subcommand("import", "Merge exported tuning records into the cache")
      ->callback([] { import_cache(sources); })
      ->add_option("files", sources, "If one is bad, none is imported")
      ->required();
  CLI::App& clear = *command.add_subcommand("clear", "Empty the cache");
  clear.add_flag("--binaries", binaries, "Only the compiled kernels");
  clear.add_flag("--tuning", records, "Only the tuning records");
  clear.callback([] { clear_cache(binaries || !records, records || !binaries); });
}

int dispatch(int count, char** words) {
  CLI::App app("A matrix product and its whole epilogue as one kernel.", "fusemm");
  app.set_version_flag("--version", FUSEMM_VERSION);
  app.require_subcommand(0, 1);
  add_run(app);
  add_explain(app);
  add_bench_and_tune(app);
  add_quantize(app);
  add_configs(app);
  add_tile(app);
  add_cache(app);
  app.add_subcommand("info", "Show the devices and libraries found, and what to fix")->callback(show_info);
  try {
    app.parse(count, words);
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? 0 : kMisused;
  }
  if (!app.get_subcommands().empty()) return 0;
  std::fputs(app.help().c_str(), stderr);
  return kMisused;
}

}  // namespace
}  // namespace fusemm::cli

int main(int count, char** words) {
  fusemm::remove_drafts_on_signals();
  try {
    return fusemm::cli::dispatch(count, words);
  } catch (const std::bad_alloc&) {
    std::fputs("fusemm: out of memory\n", stderr);
  } catch (const std::exception& error) {
    std::fprintf(stderr, "fusemm: %s\n", error.what());
  }
  return fusemm::cli::kFailed;
}
