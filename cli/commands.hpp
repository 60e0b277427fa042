// What each subcommand is asked, and the function that does it. Each throws on failure.
#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <utility>
#include <vector>

#include "fusemm/tiling.hpp"

namespace fusemm::cli {

/// A program, with its arguments and options, as they were typed.
struct ProgramRequest {
  std::string program;
  std::vector<std::string> arguments;
  std::vector<std::pair<std::string, std::string>> options;
  std::string device;  ///< Empty: the best one.
};

struct RunRequest {
  ProgramRequest call;
  std::vector<std::string> outputs;
  bool force = false;
};

struct ExplainRequest {
  ProgramRequest call;
  bool shows_source = false;
  std::vector<std::string> differentiated;  ///< The arguments whose backward pass is shown.
  std::string svg;
  bool force = false;
};

struct BenchRequest {
  ProgramRequest call;
  std::string shapes;
  std::string dtype = "f16";
  std::string json;
  double seconds = 0.5;
  bool force = false;
};

struct QuantizeRequest {
  std::vector<std::string> inputs;
  std::string output;
  std::string type;
  std::string block;
  std::string scale_dtype = "f32";
  bool force = false;
};

struct ConfigsRequest {
  std::vector<std::string> dtypes = {"f16"};
  int level = 3;
  std::vector<int> swizzles = {1};
  std::string header;
  std::string space = "fusemm_configs";
  bool force = false;
};

struct TileRequest {
  std::array<std::int64_t, 3> sizes{};
  std::string platform = "ascend910b1";
  TilingOptions options;
  std::string dtype = "f16";
  std::string base;
  std::string json;
  bool force = false;
};

void run(const RunRequest& request);
void explain(const ExplainRequest& request);
void bench(const BenchRequest& request);
void quantize_files(const QuantizeRequest& request);
void list_configs(const ConfigsRequest& request);
void show_tiling(const TileRequest& request);
void list_cache();
void export_cache(const std::string& path, bool force);
void import_cache(const std::vector<std::string>& paths);
void clear_cache(bool binaries, bool records);
void show_info();

}  // namespace fusemm::cli
