#include <gmock/gmock.h>

#include <array>
#include <cstdlib>
#include <filesystem>
#include <memory>
#include <utility>

#include "fusemm/fusemm.h"

namespace fusemm {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

class CApi : public testing::Test {
 protected:
  ~CApi() override {
    fusemm_launch_free(launch);
    fusemm_free(function);
    for (DLManagedTensor* weight : weights) {
      if (weight != nullptr) weight->deleter(weight);
    }
  }

  static std::string refusal(fusemm_status status) {
    return std::to_string(status) + ": " + fusemm_last_error();
  }

  std::array<float, 4> values_of(const DLManagedTensor* quantized) {
    fusemm_function* decode = nullptr;
    std::array<float, 4> values{};
    const DLTensor result = matrix(values.data());
    const fusemm_argument argument = {&quantized->dl_tensor};
    EXPECT_EQ(fusemm_parse("dequantize(W)", nullptr, &decode), FUSEMM_OK);
    EXPECT_EQ(fusemm_run(decode, &argument, 1, &result, 1, nullptr), FUSEMM_OK) << fusemm_last_error();
    fusemm_free(decode);
    return values;
  }

  DLTensor matrix(float* data) { return {data, {kDLCPU, 0}, 2, {kDLFloat, 32, 1}, shape.data(), nullptr, 0}; }

  fusemm_function* function = nullptr;
  std::array<std::int64_t, 2> shape = {2, 2};
  fusemm_launch* launch = nullptr;
  std::array<DLManagedTensor*, 4> weights{};
  alignas(16) std::array<float, 5> a = {9, 1, 2, 3, 4};
  alignas(16) std::array<float, 4> c = {};
  /// int4 holds these exactly, with a scale for each row.
  std::array<float, 4> w = {7, 1, -2, 14};
  std::array<float, 4> other_w = {0, 7, 7, 0};
};

TEST_F(CApi, RunsWithStridesOffsetsScalarsAndAWorkspace) {
  const char* options[] = {"strategy", "auto", "config", "split_k=2", "level", "2", nullptr};
  ASSERT_EQ(fusemm_parse("s * (A @ A)", options, &function), FUSEMM_OK) << fusemm_last_error();
  ASSERT_EQ(fusemm_argument_count(function), 2);
  EXPECT_STREQ(fusemm_argument_name(function, 1), "A");
  EXPECT_EQ(fusemm_argument_name(function, 2), nullptr);

  std::array<std::int64_t, 2> strides = {1, 2};
  DLTensor transposed = matrix(a.data());
  transposed.strides = strides.data();
  transposed.byte_offset = sizeof(float);
  const fusemm_argument arguments[] = {{nullptr, 2}, {&transposed}};
  const DLTensor result = matrix(c.data());

  fusemm_result_type type{};
  std::size_t count = 0;
  ASSERT_EQ(fusemm_result_types(function, arguments, 2, nullptr, 0, &count), FUSEMM_OK);
  ASSERT_EQ(fusemm_result_types(function, arguments, 2, &type, count, &count), FUSEMM_OK);
  EXPECT_THAT((std::array<std::int64_t, 5>{type.dtype.code, type.dtype.bits, type.ndim, type.shape[0],
                                           type.shape[1]}),
              ElementsAre(kDLFloat, 32, 2, 2, 2));

  alignas(256) static std::array<char, 1 << 16> workspace;
  fusemm_call call = {nullptr, workspace.data(), 0};
  EXPECT_EQ(fusemm_run(function, arguments, 2, &result, 1, &call), FUSEMM_INVALID_ARGUMENT);
  ASSERT_EQ(fusemm_workspace_bytes(function, arguments, 2, &result, 1, &call.workspace_bytes), FUSEMM_OK);
  ASSERT_LE(call.workspace_bytes, workspace.size());
  ASSERT_EQ(fusemm_run(function, arguments, 2, &result, 1, &call), FUSEMM_OK) << fusemm_last_error();
  EXPECT_THAT(c, ElementsAre(14, 30, 20, 44));
}

TEST_F(CApi, AnInterruptStopsATuningWithNothingWritten) {
  const char* options[] = {"strategy", "autotune", nullptr};
  ASSERT_EQ(fusemm_parse("A @ A + 1", options, &function), FUSEMM_OK);
  const DLTensor input = matrix(a.data());
  const DLTensor result = matrix(c.data());
  const fusemm_argument argument = {&input};
  fusemm_set_interrupt_check([] { return 1; });
  EXPECT_EQ(fusemm_run(function, &argument, 1, &result, 1, nullptr), FUSEMM_INTERRUPTED);
  fusemm_set_interrupt_check(nullptr);
  EXPECT_THAT(c, ElementsAre(0, 0, 0, 0));
  ASSERT_EQ(fusemm_run(function, &argument, 1, &result, 1, nullptr), FUSEMM_OK) << fusemm_last_error();
  EXPECT_THAT(c, ElementsAre(84, 13, 25, 12));
}

TEST_F(CApi, RefusalsNameTheirCause) {
  const char* unknown[] = {"speed", "11", nullptr};
  const char* odd[] = {"level", nullptr};
  EXPECT_THAT(refusal(fusemm_parse("A", unknown, &function)), HasSubstr("1: unknown option 'speed'"));
  EXPECT_THAT(refusal(fusemm_parse("A", odd, &function)), HasSubstr("option 'level' is NULL"));
  EXPECT_EQ(refusal(fusemm_parse(nullptr, nullptr, &function)), "1: program is NULL");
  EXPECT_EQ(fusemm_parse("fft(A)", nullptr, &function), FUSEMM_UNSUPPORTED);
  EXPECT_EQ(refusal(fusemm_run(function, nullptr, 0, nullptr, 0, nullptr)), "1: function is NULL");

  ASSERT_EQ(fusemm_parse("A @ A", nullptr, &function), FUSEMM_OK);
  DLTensor input = matrix(a.data());
  DLTensor result = matrix(c.data());
  const fusemm_argument argument = {&input};
  EXPECT_EQ(refusal(fusemm_run(function, nullptr, 1, &result, 1, nullptr)), "1: arguments is NULL");
  result.dtype.lanes = 4;
  EXPECT_THAT(refusal(fusemm_run(function, &argument, 1, &result, 1, nullptr)),
              HasSubstr("2: output 0 has float32x4"));
  input.ndim = -1;
  EXPECT_THAT(refusal(fusemm_run(function, &argument, 1, &input, 1, nullptr)), HasSubstr("has rank -1"));
  EXPECT_THAT(c, ElementsAre(0, 0, 0, 0));
}

TEST_F(CApi, ALaunchIsReboundToOtherWeightsAndKeepsOnlyThoseAlive) {
  int blocks = 0;
  const fusemm_memory counted = {nullptr,
                                 [](void* count, std::size_t bytes, DLDevice) {
                                   ++*static_cast<int*>(count);
                                   return std::malloc(bytes);
                                 },
                                 [](void* count, void* address, DLDevice) {
                                   --*static_cast<int*>(count);
                                   std::free(address);
                                 },
                                 &blocks};
  const DLTensor x = matrix(a.data());
  const DLTensor result = matrix(c.data());
  const auto bind = [&](std::array<float, 4>& values, const char* type) {
    const DLTensor plain = matrix(values.data());
    DLManagedTensor* quantized = nullptr;
    EXPECT_EQ(fusemm_quantize(&plain, type, "row", "f16", &counted, &quantized), FUSEMM_OK);
    const DLTensor copy = quantized->dl_tensor;
    const fusemm_argument arguments[] = {{&x}, {&copy}};
    const fusemm_status status = launch == nullptr
                                     ? fusemm_prepare(function, arguments, 2, &result, 1, nullptr, &launch)
                                     : fusemm_launch_rebind(launch, arguments, 2, &result, 1, nullptr, 0);
    quantized->deleter(quantized);
    return status;
  };
  ASSERT_EQ(fusemm_parse("X @ W.mT", nullptr, &function), FUSEMM_OK);
  ASSERT_EQ(bind(w, "int4"), FUSEMM_OK) << fusemm_last_error();
  EXPECT_THAT(refusal(bind(other_w, "int8")), HasSubstr("1: argument 'W' is f32 [2, 2] (int8 codes"));
  ASSERT_EQ(fusemm_launch_run(launch, nullptr), FUSEMM_OK);
  EXPECT_THAT(c, ElementsAre(64, -4, 17, 38));
  ASSERT_EQ(bind(other_w, "int4"), FUSEMM_OK) << fusemm_last_error();
  ASSERT_EQ(fusemm_launch_run(launch, nullptr), FUSEMM_OK);
  EXPECT_THAT(c, ElementsAre(7, 63, 21, 14));
  EXPECT_EQ(blocks, 1);
  fusemm_launch_free(std::exchange(launch, nullptr));
  EXPECT_EQ(blocks, 0);
}

TEST_F(CApi, ExistingCodesAreWrappedSavedAndLoaded) {
  std::array<std::uint8_t, 2> codes = {0x17, 0x8f};
  std::array<float, 2> factors = {1, 0.5};
  std::array<std::int64_t, 2> column = {2, 1};
  const DLTensor data{codes.data(), {kDLCPU, 0}, 2, {kDLUInt, 8, 1}, column.data()};
  const DLTensor scales{factors.data(), {kDLCPU, 0}, 2, {kDLFloat, 32, 1}, column.data()};
  const fusemm_quantized_parts parts{&data, &scales, "int4", "row", {scales.dtype, 2, {2, 2}}, &scales};
  const DLTensor plain = matrix(w.data());
  ASSERT_EQ(fusemm_quantized_from_parts(&parts, nullptr, &weights[0]), FUSEMM_OK) << fusemm_last_error();
  ASSERT_EQ(fusemm_quantize(&plain, "int4", "row", "f32", nullptr, &weights[1]), FUSEMM_OK);

  std::string folder = testing::TempDir() + "weightsXXXXXX";
  ASSERT_NE(mkdtemp(folder.data()), nullptr);
  const std::string path = folder + "/weights.safetensors";
  const char* names[] = {"wrapped", "made", "wrapped", "missing"};
  const auto save = [&](std::size_t count, int force) {
    return fusemm_save_quantized(path.c_str(), names, weights.data(), count, nullptr, force);
  };
  const auto load = [&](const char* const* two) {
    return fusemm_load_quantized(path.c_str(), two, 2, plain.device, nullptr, &weights[2]);
  };
  ASSERT_EQ(save(2, 0), FUSEMM_OK) << fusemm_last_error();
  EXPECT_THAT(refusal(save(3, 0)), HasSubstr("'wrapped' is given twice"));
  EXPECT_THAT(refusal(save(1, 0)), HasSubstr("would lose"));
  EXPECT_THAT(refusal(load(names + 2)), HasSubstr("cannot load 'missing'"));
  EXPECT_EQ(weights[2], nullptr);
  ASSERT_EQ(load(names + 1), FUSEMM_OK) << fusemm_last_error();
  EXPECT_EQ(values_of(weights[2]), w);
  EXPECT_THAT(values_of(weights[3]), ElementsAre(6, 0, -0.75, -4.25));
  EXPECT_EQ(save(1, 1), FUSEMM_OK);
  std::filesystem::remove_all(folder);
}

TEST_F(CApi, RefusalsOfWeightsNameTheirCause) {
  DLTensor plain = matrix(w.data());
  const auto quantizing = [&](const DLTensor* tensor, const char* type, const fusemm_memory& memory) {
    return refusal(fusemm_quantize(tensor, type, "row", "f32", &memory, &weights[1]));
  };
  ASSERT_EQ(fusemm_quantize(&plain, "int4", "row", "f32", nullptr, &weights[0]), FUSEMM_OK);
  const auto no_memory = [](void*, std::size_t, DLDevice) -> void* { return nullptr; };
  EXPECT_EQ(quantizing(nullptr, "int4", {}), "1: tensor is NULL");
  EXPECT_THAT(quantizing(&plain, "int3", {}), HasSubstr("unknown quantized type 'int3'"));
  EXPECT_THAT(quantizing(&weights[0]->dl_tensor, "int4", {}), HasSubstr("1: tensor is quantized"));
  EXPECT_THAT(quantizing(&plain, "int4", {nullptr, no_memory}), HasSubstr("give both"));
  EXPECT_THAT(quantizing(&plain, "int4", {nullptr, no_memory, [](void*, void*, DLDevice) {}}),
              HasSubstr("3: allocate gave NULL"));
  const fusemm_quantized_parts parts{&plain, &plain, "int4", "row", {plain.dtype, 9}};
  EXPECT_THAT(refusal(fusemm_quantized_from_parts(&parts, nullptr, &weights[1])),
              HasSubstr("acts_as has rank 9"));
  EXPECT_EQ(refusal(fusemm_launch_run(nullptr, nullptr)), "1: launch is NULL");

  ASSERT_EQ(fusemm_parse("A @ A", nullptr, &function), FUSEMM_OK);
  const auto running = [&](const DLTensor& input, const DLTensor& result) {
    const fusemm_argument argument = {&input};
    return refusal(fusemm_run(function, &argument, 1, &result, 1, nullptr));
  };
  DLTensor changed = weights[0]->dl_tensor;
  EXPECT_THAT(running(plain, changed), HasSubstr("output 0 is quantized"));
  changed.byte_offset = 16;
  EXPECT_THAT(running(changed, matrix(c.data())), HasSubstr("argument 0 is an opaque handle"));
  plain.dtype = changed.dtype;
  EXPECT_THAT(running(plain, matrix(c.data())), HasSubstr("argument 0 is an opaque handle"));
}

}  // namespace
}  // namespace fusemm
