#include <gtest/gtest.h>

#include <array>
#include <cstdint>
#include <filesystem>
#include <fstream>
#include <vector>

#include "fusemm/fusemm.hpp"
#include "io/safetensors.hpp"

namespace fusemm {
namespace {

/// One row in MXFP4 that starts with 1 and -6, and a bias.
class CheckpointFolder : public testing::Test {
 protected:
  void SetUp() override {
    ASSERT_NE(mkdtemp(folder.data()), nullptr);
    std::ofstream(folder + "/config.json") << R"({"quantization_config": {"quant_method": "mxfp4"}})";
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
}

}  // namespace
}  // namespace fusemm
