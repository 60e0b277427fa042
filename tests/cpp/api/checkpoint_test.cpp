#include <gtest/gtest.h>

#include <array>
#include <cstdint>
#include <filesystem>
#include <fstream>
#include <vector>

#include "fusemm/fusemm.h"
#include "fusemm/fusemm.hpp"
#include "io/safetensors.hpp"

namespace fusemm {
namespace {

/// One row in MXFP4 that starts with 1 and -6, and a bias.
class CheckpointFolder : public testing::Test {
 protected:
  void SetUp() override {
    ASSERT_NE(mkdtemp(folder.data()), nullptr);
    std::ofstream(folder + "/config.json")
        << R"({"quantization_config": {"quant_method": "mxfp4"}, "heads": 4, "rope": null, "ids": [1, 2]})";
    std::array<std::uint8_t, 16> blocks{0xf2};
    std::uint8_t exponent = 127;
    float bias = 0.25;
    io::write_safetensors(folder + "/model.safetensors",
                          {{"w_blocks", {blocks.data(), DType::u8, {1, 1, 16}}},
                           {"w_scales", {&exponent, DType::u8, {1, 1}}},
                           {"bias", {&bias, DType::f32, {1}}}});
  }
  void TearDown() override { std::filesystem::remove_all(folder); }

  std::string folder = testing::TempDir() + "checkpointXXXXXX";
};

TEST_F(CheckpointFolder, GivesTensorsThatOutliveIt) {
  const auto tensors = load_checkpoint(folder);
  ASSERT_EQ(tensors.size(), 2U);
  EXPECT_EQ(*static_cast<const float*>(std::get<OwnedTensor>(tensors.at("bias")).view.data), 0.25);
  std::array<float, 32> values{};
  dequantize(std::get<Quantized>(tensors.at("w")), {values.data(), DType::f32, {1, 32}});
  EXPECT_EQ(values, (std::array<float, 32>{1, -6}));
}

TEST_F(CheckpointFolder, DescribesItsTensorsBeforeTheyAreRead) {
  const Checkpoint checkpoint(folder);
  EXPECT_EQ(checkpoint.names(), (std::vector<std::string>{"bias", "w"}));
  EXPECT_EQ(checkpoint.shape("w"), (Dims{1, 32}));
  EXPECT_EQ(checkpoint.dtype("w"), DType::bf16);
  EXPECT_THROW((void)checkpoint.read("w_blocks"), InvalidArgument);
  EXPECT_EQ(checkpoint.settings(),
            (std::map<std::string, std::string>{
                {"heads", "4"}, {"ids", "[1,2]"}, {"quantization_config.quant_method", "mxfp4"}}));
}

TEST_F(CheckpointFolder, IsReadFromC) {
  fusemm_checkpoint* checkpoint = nullptr;
  EXPECT_EQ(fusemm_checkpoint_open((folder + "/missing").c_str(), &checkpoint), FUSEMM_INVALID_ARGUMENT);
  ASSERT_EQ(fusemm_checkpoint_open(folder.c_str(), &checkpoint), FUSEMM_OK) << fusemm_last_error();
  EXPECT_STREQ(fusemm_checkpoint_name(checkpoint, 1), "w");
  EXPECT_EQ(fusemm_checkpoint_name(checkpoint, 2), nullptr);
  EXPECT_STREQ(fusemm_checkpoint_setting(checkpoint, "heads"), "4");
  EXPECT_EQ(fusemm_checkpoint_setting(checkpoint, "rope"), nullptr);

  fusemm_result_type type{};
  int is_quantized = 0;
  ASSERT_EQ(fusemm_checkpoint_describe(checkpoint, "w", &type, &is_quantized), FUSEMM_OK);
  EXPECT_EQ((std::array<std::int64_t, 4>{is_quantized, type.dtype.code, type.ndim, type.shape[1]}),
            (std::array<std::int64_t, 4>{1, kDLBfloat, 2, 32}));

  const DLDevice cpu{kDLCPU, 0};
  DLManagedTensor* w = nullptr;
  DLManagedTensor* bias = nullptr;
  EXPECT_EQ(fusemm_checkpoint_read(checkpoint, "w_blocks", cpu, nullptr, &w), FUSEMM_INVALID_ARGUMENT);
  EXPECT_EQ(fusemm_checkpoint_read(checkpoint, "w", {kDLVulkan, 0}, nullptr, &w), FUSEMM_UNSUPPORTED);
  ASSERT_EQ(fusemm_checkpoint_read(checkpoint, "w", cpu, nullptr, &w), FUSEMM_OK);
  ASSERT_EQ(fusemm_checkpoint_read(checkpoint, "bias", cpu, nullptr, &bias), FUSEMM_OK);
  fusemm_checkpoint_free(checkpoint);

  fusemm_function* function = nullptr;
  ASSERT_EQ(fusemm_parse("sum(dequantize(W), axis=1) + B", nullptr, &function), FUSEMM_OK);
  float total = 0;
  DLTensor result = bias->dl_tensor;
  result.data = &total;
  const fusemm_argument arguments[] = {{&w->dl_tensor}, {&bias->dl_tensor}};
  EXPECT_EQ(fusemm_run(function, arguments, 2, &result, 1, nullptr), FUSEMM_OK) << fusemm_last_error();
  EXPECT_EQ(total, -4.75);
  fusemm_free(function);
  w->deleter(w);
  bias->deleter(bias);
}

}  // namespace
}  // namespace fusemm
