#include <gtest/gtest.h>

#include <cmath>
#include <cstring>
#include <numeric>

#include "io/weights/safetensors.hpp"
#include "kernels/math/exponential.hpp"
#include "kernels/math/quantization.hpp"
#include "tests/kernels/workbench.hpp"
#include "tests/support/files.hpp"

namespace dpo::test {
namespace {

template <typename T>
std::vector<T> fixture(const std::string& name) {
  const auto files = TensorFiles::open_file(golden_dir() / "quant" / "quant.safetensors");
  std::vector<T> values(files.find(name)->bytes() / sizeof(T));
  files.read(name, 0, std::as_writable_bytes(std::span(values)));
  return values;
}

void expect_bitsandbytes(Backend& backend, Format format, const std::string& name) {
  constexpr std::int64_t kRows = 88, kColumns = 192;
  Workbench bench(backend, DType::float32);
  const RecordShape shape = record_shape(format, kColumns);
  const Tensor values = bench.upload(DType::float32, fixture<float>("input"));
  const Tensor maxima = bench.zeros(DType::float32, values.rows / shape.block_values);
  const Tensor records = bench.zeros(DType::uint8, ceil_div(values.rows, shape.values) * shape.bytes);
  const Tensor matrix = bench.zeros(DType::float32, kRows, kColumns);
  backend.block_maxima(maxima, values, shape.block_values);
  const std::vector<float> all = bench.download<float>(maxima);
  const auto mean = static_cast<float>(std::accumulate(all.begin(), all.end(), 0.0) / static_cast<double>(all.size()));
  backend.quantize(records, format, kColumns, values, maxima, mean);
  backend.dequantize_rows(matrix, {records, format, kRows}, 0);
  EXPECT_TRUE(bench.download<float>(matrix) == fixture<float>(name + ".dequantized")) << name;

  const auto ours = bench.download<std::uint8_t>(records);
  const auto theirs = fixture<std::uint8_t>(name + (format == Format::int8 ? ".codes" : ".packed"));
  const std::size_t run = format == Format::int8 ? kColumns : kRecordCodeBytes;
  for (std::size_t i = 0; i < theirs.size(); ++i)
    ASSERT_EQ(ours[i / run * shape.bytes + i % run], theirs[i]) << name << " " << i;
}

void expect_all_formats(Backend& backend) {
  expect_bitsandbytes(backend, Format::int8, "int8");
  expect_bitsandbytes(backend, Format::nf4, "nf4");
  expect_bitsandbytes(backend, Format::fp4, "fp4");
  expect_bitsandbytes(backend, Format::nf4_nested, "nf4_nested");
}

TEST(Quantization, EqualsBitsandbytesBitForBit) { expect_all_formats(*make_portable_backend(2)); }

TEST(GpuQuantization, EqualsBitsandbytesBitForBit) {
  if (std::string why_none; visible_gpus(why_none).empty()) GTEST_SKIP() << "needs a GPU: " << why_none;
  expect_all_formats(*make_cuda_backend(0));
}

TEST(Quantization, TablesEqualBitsandbytes) {
  const auto table = [](const float* values, int count) { return std::vector(values, values + count); };
  EXPECT_EQ(table(math::four_bit_values(Format::nf4), 16), fixture<float>("nf4.quant_map"));
  EXPECT_EQ(table(math::four_bit_values(Format::fp4), 16), fixture<float>("fp4.quant_map"));
  const auto theirs = fixture<float>("nf4_nested.nested_quant_map");
  for (int i = 0; i < 256; ++i) EXPECT_EQ(math::nested_values()[i], theirs[i]) << i;
}

template <typename Narrow>
void expect_nearest_even(std::uint16_t infinity) {
  for (std::uint16_t bits = 0; bits + 1 < infinity; ++bits) {
    const float value = math::widen(Narrow{bits});
    const float middle = value + (math::widen(Narrow{static_cast<std::uint16_t>(bits + 1)}) - value) / 2;
    const auto narrowed = [](float wide) {
      Narrow result{};
      math::narrow(result, wide);
      return int{result.bits};
    };
    ASSERT_EQ(narrowed(-value), bits | 0x8000);
    ASSERT_EQ(narrowed(middle), bits + bits % 2);
    ASSERT_EQ(narrowed(std::nextafter(middle, INFINITY)), bits + 1);
  }
  Narrow special{};
  math::narrow(special, NAN);
  EXPECT_TRUE(std::isnan(math::widen(special)));
  EXPECT_EQ(math::widen(Narrow{infinity}), INFINITY);
}

TEST(Numbers, SixteenBitTypesRoundToNearestEven) {
  EXPECT_EQ(math::widen(math::Float16{0x3C00}), 1.0F);
  EXPECT_EQ(math::widen(math::Float16{1}), 0x1p-24F);
  expect_nearest_even<math::Float16>(0x7C00);
  expect_nearest_even<math::BFloat16>(0x7F80);
}

TEST(Exponential, FollowsTheCLibrary) {
  for (int step = -87'000; step <= 88'000; ++step) {
    const float x = static_cast<float>(step) / 1000;
    ASSERT_NEAR(math::exponential(x) / std::exp(double{x}), 1, 0x1p-23) << x;
  }
  EXPECT_EQ(math::exponential(0), 1);
  EXPECT_EQ(math::exponential(-INFINITY), 0);
  EXPECT_TRUE(std::isnan(math::exponential(NAN)));
}

TEST(Adam, SmallStepsMoveAWeightThatBf16CouldNotHold) {
  const auto backend = make_portable_backend(1);
  Workbench bench(*backend, DType::bfloat16);
  const auto single = [&](float value) { return bench.upload(DType::float32, std::vector{value}); };
  const AdamState state{single(0.02F), single(0), single(0), single(0.3F), bench.values(1)};
  for (int step = 1; step <= 1000; ++step) {
    backend->adam(state,
                  {1, 0.9F, 0.999F, 0.1F, 0.001F, 1e-8F, static_cast<float>(5e-7 / (1 - std::pow(0.9, step))),
                   static_cast<float>(1 / std::sqrt(1 - std::pow(0.999, step)))},
                  Stream::compute);
  }
  EXPECT_NEAR(bench.floats(state.masters)[0], 0.0195, 1e-6);
  EXPECT_NEAR(bench.floats(state.working)[0], 0.0195, 0.0195 / 256);
}

}  // namespace
}  // namespace dpo::test
