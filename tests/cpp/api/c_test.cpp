#include <gmock/gmock.h>

#include <array>
#include <memory>

#include "fusemm/fusemm.h"

namespace fusemm {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

class CApi : public testing::Test {
 protected:
  ~CApi() override { fusemm_free(function); }

  DLTensor matrix(float* data) { return {data, {kDLCPU, 0}, 2, {kDLFloat, 32, 1}, shape.data(), nullptr, 0}; }

  fusemm_function* function = nullptr;
  std::array<std::int64_t, 2> shape = {2, 2};
  std::array<float, 5> a = {9, 1, 2, 3, 4};
  std::array<float, 4> c = {};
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
  const auto refusal = [](fusemm_status status) {
    return std::to_string(status) + ": " + fusemm_last_error();
  };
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

}  // namespace
}  // namespace fusemm
