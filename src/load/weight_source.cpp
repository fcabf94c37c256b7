#include "src/load/weight_source.hpp"

#include <fmt/core.h>
#include <xxhash.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <nlohmann/json.hpp>
#include <numeric>

#include "io/json.hpp"
#include "kernels/math/hash.hpp"
#include "src/load/float_tensors.hpp"

namespace dpo {
namespace {

/// Random codes, under the one scale that gives them about that spread.
void draw_records(Format format, const RecordShape& shape, std::uint64_t seed, float spread, std::int64_t first,
                  std::span<std::byte> out) {
  constexpr std::uint64_t kBelowTwo = 0xBFBFBFBF'BFBFBFBFU;  // of FP8 codes
  constexpr float kFp8Spread = 0.58F, kMxSpread = 2.93F;     // of the codes' values
  const float scale = spread / kFp8Spread;
  const auto exponent = static_cast<int>(std::clamp(127 + std::round(std::log2(spread / kMxSpread)), 0.0F, 254.0F));
  for (std::byte* record = out.data(); record < out.data() + out.size(); record += shape.bytes, ++first) {
    for (std::int64_t at = 0; at < shape.scales_at; at += sizeof(std::uint64_t)) {
      const std::uint64_t bits =
          math::hash(seed, first * shape.bytes + at) & (format == Format::fp8 ? kBelowTwo : ~0ULL);
      std::memcpy(record + at, &bits, sizeof bits);
    }
    std::memset(record + shape.scales_at, exponent, shape.bytes - shape.scales_at);
    for (std::int64_t at = shape.scales_at; format == Format::fp8 && at < shape.bytes; at += sizeof scale)
      std::memcpy(record + at, &scale, sizeof scale);
  }
}

/// The files have [experts, outputs, inputs / 32] blocks, so a record takes one from each output of its expert.
void read_mx_records(const TensorFiles& files, const Parameter& parameter, const Piece& piece, std::int64_t first,
                     std::span<std::byte> out) {
  const RecordShape shape = record_shape(Format::mxfp4, parameter.columns);
  const std::int64_t outputs = parameter.columns, per_expert = parameter.stack.rows / kMxRows,
                     blocks = outputs * per_expert;
  constexpr std::int64_t kCodeBytes = kMxRows / 2;
  std::string codes, exponents;
  for (std::byte* record = out.data(); record < out.data() + out.size(); record += shape.bytes, ++first) {
    if (codes.empty() || first % per_expert == 0) {
      codes = read_bytes(files, mx_codes_name(piece), blocks * kCodeBytes, first / per_expert * blocks * kCodeBytes);
      exponents = read_bytes(files, mx_exponents_name(piece), blocks, first / per_expert * blocks);
    }
    for (std::int64_t output = 0; output < outputs; ++output) {
      const std::int64_t block = output * per_expert + first % per_expert;
      std::memcpy(record + output * kCodeBytes, &codes[block * kCodeBytes], kCodeBytes);
      record[shape.scales_at + output] = static_cast<std::byte>(exponents[block]);
    }
  }
}

}  // namespace

std::string row_maxima_name(const Piece& piece) { return module_name(piece.name) + ".SCB"; }
std::string block_scales_name(const Piece& piece) { return piece.name + "_scale_inv"; }
std::string mx_codes_name(const Piece& piece) { return piece.name + "_blocks"; }
std::string mx_exponents_name(const Piece& piece) { return piece.name + "_scales"; }
std::string quantization_state_name(const Piece& piece, Format format) {
  return piece.name + ".quant_state.bitsandbytes__" + (is_fp4(format) ? "fp4" : "nf4");
}

std::string read_bytes(const TensorFiles& files, const std::string& name, std::int64_t most, std::int64_t first) {
  std::string bytes(std::min(most, files.as_stored(name).bytes() - first), '\0');
  files.read(name, first, std::as_writable_bytes(std::span(bytes)));
  return bytes;
}

std::uint64_t WeightSource::seed_of(const Piece& piece) const {
  return std::accumulate(piece.name.begin(), piece.name.end(), seed, math::hash);
}

void WeightSource::read_rows(Backend& host, const Parameter& parameter, const Piece& piece, std::int64_t first,
                             const Tensor& rows) const {
  if (format_of(piece) == Format::dense)
    return read_floats(host, *files, piece.name, first * rows.columns,
                       {rows.row<float>(), static_cast<std::size_t>(rows.elements())});
  const RecordShape shape = record_shape(stored_format, rows.columns);
  std::vector<std::byte> records(ceil_div(rows.elements(), shape.values) * shape.bytes);
  read_records(host, parameter, piece, first * rows.columns / shape.values, records);
  host.dequantize_rows(rows,
                       {Tensor::dense(records.data(), DType::uint8, std::ssize(records)), stored_format, rows.rows}, 0);
}

void WeightSource::read_records(Backend& host, const Parameter& parameter, const Piece& piece, std::int64_t first,
                                std::span<std::byte> out) const {
  if (!files) {
    return draw_records(piece.format, record_shape(piece.format, parameter.columns), seed_of(piece), normal_spread,
                        first, out);
  }
  if (stored_format == Format::mxfp4) return read_mx_records(*files, parameter, piece, first, out);
  const RecordShape shape = record_shape(stored_format, parameter.columns);
  const std::int64_t count = std::ssize(out) / shape.bytes;
  // Each record takes `size` bytes of the tensor; the last may get fewer.
  const auto read_field = [&](const std::string& name, std::int64_t size, std::int64_t at) {
    std::vector<std::byte> bytes(count * size);
    files->read(name, first * size,
                std::span(bytes).first(std::min(count * size, files->find(name)->bytes() - first * size)));
    for (std::int64_t record = 0; record < count; ++record) {
      std::memcpy(&out[record * shape.bytes + at], &bytes[record * size], size);
    }
  };
  if (stored_format == Format::fp8) {
    read_field(piece.name, parameter.columns, 0);
    std::vector<float> scales(files->find(block_scales_name(piece))->elements());
    read_floats(host, *files, block_scales_name(piece), 0, scales);
    const std::int64_t blocks = ceil_div(parameter.columns, kFp8BlockValues);
    for (std::int64_t record = 0; record < count; ++record) {
      for (std::int64_t block = 0; block < blocks; ++block) {
        const float scale = scales[scales.size() == 1 ? 0 : (first + record) / kFp8BlockValues * blocks + block];
        std::memcpy(&out[record * shape.bytes + shape.scales_at + block * sizeof scale], &scale, sizeof scale);
      }
    }
    return;
  }
  if (stored_format == Format::int8) {
    read_field(piece.name, parameter.columns, 0);
    return read_field(row_maxima_name(piece), sizeof(float), shape.scales_at);
  }
  read_field(piece.name, kRecordCodeBytes, 0);
  if (!is_nested(stored_format))
    return read_field(piece.name + ".absmax", kRecordBlocks * sizeof(float), shape.scales_at);
  read_field(piece.name + ".absmax", kRecordBlocks, shape.scales_at);
  read_field(piece.name + ".nested_absmax", sizeof(float), shape.scales_at + offsetof(NestedScales, maximum));
  const float offset = nlohmann::json::parse(read_bytes(*files, quantization_state_name(piece, stored_format), 4096))
                           .at("nested_offset");
  for (std::int64_t record = 0; record < count; ++record) {
    std::memcpy(&out[record * shape.bytes + shape.scales_at + offsetof(NestedScales, offset)], &offset, sizeof offset);
  }
}

std::uint64_t fingerprint_of(const std::filesystem::path& settings, const WeightSource& weights) {
  // Reading all of a large model once more would take minutes, and other training changes nearly every value.
  constexpr std::int64_t kSamples = 8;
  constexpr std::int64_t kSampleBytes = 32 << 10;
  std::uint64_t hash = 0;
  const auto add = [&](std::string_view bytes) { hash = XXH3_64bits_withSeed(bytes.data(), bytes.size(), hash); };
  add(nlohmann::json(read_json_object(settings)).dump());  // with sorted keys and no spacing
  if (!weights.files) return hash;
  if (weights.merged_files) {
    add(fmt::format("{} {}", weights.merged_settings.scale_of(""),
                    fingerprint_of(settings, {.files = weights.merged_files})));
    for (const auto& [module, size] : weights.merged_settings.sizes) add(fmt::format("{} {}", module, size.alpha));
  }
  for (const std::string& name : weights.files->names()) {
    if (name.ends_with("inv_freq")) continue;  // never read
    const std::int64_t bytes = weights.files->as_stored(name).bytes();
    std::string sample(std::min(bytes, kSampleBytes), '\0');
    const std::int64_t samples = std::min(kSamples, ceil_div(bytes, kSampleBytes));
    for (std::int64_t index = 0; index < samples; ++index) {
      const std::int64_t offset = (bytes - std::ssize(sample)) * index / std::max<std::int64_t>(1, samples - 1);
      weights.files->read(name, offset, std::as_writable_bytes(std::span(sample)));
      add(sample);
    }
  }
  return hash;
}

}  // namespace dpo
