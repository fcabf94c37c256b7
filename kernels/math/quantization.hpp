#pragma once

// bitsandbytes' formats, bit for bit. The order of the operations is theirs, and must not be simplified.

#include "kernels/format.hpp"
#include "kernels/math/fp8.hpp"

namespace dpo::math {

struct NestedTable {
  float values[256];
};

/// For each power of ten from 1e-6 to 1, the middles of 1, 2, 4, ... 64 equal parts of [0.1, 1], with both signs.
constexpr NestedTable make_nested_table() {
  NestedTable table{};
  constexpr double kPowers[] = {1e-6, 1e-5, 1e-4, 1e-3, 1e-2, 1e-1, 1};
  int next = 1;
  for (int level = 0; level < 7; ++level) {
    const int parts = 1 << level;
    const double step = (1.0F - 0.1F) / static_cast<float>(parts);
    // torch.linspace counts from the nearer end, with a fused multiply-add.
    const auto edge = [&](int i) {
      return static_cast<float>(i < (parts + 1) / 2 ? double{0.1F} + step * i : 1.0 - step * (parts - i));
    };
    for (int i = 0; i < parts; ++i, ++next) {
      table.values[127 + next] = static_cast<float>(kPowers[level]) * ((edge(i) + edge(i + 1)) / 2);
      table.values[127 - next] = -table.values[127 + next];
    }
  }
  table.values[255] = 1;
  return table;
}

DPO_HOST_DEVICE const float* nested_values() {
  static constexpr NestedTable kTable = make_nested_table();
  return kTable.values;
}

/// The 16 values, by code.
DPO_HOST_DEVICE const float* four_bit_values(Format format) {
  static constexpr float kNf4[16] = {-1.0F,          -0.6961928010F, -0.5250730515F, -0.3949174881F,
                                     -0.2844413817F, -0.1847734302F, -0.0910500363F, 0.0F,
                                     0.0795802996F,  0.1609302014F,  0.2461123019F,  0.3379152417F,
                                     0.4407098293F,  0.5626170039F,  0.7229568362F,  1.0F};
  static constexpr float kFp4[16] = {0.0F, 0.0625F / 12,  8.0F / 12,  1.0F,  4.0F / 12,  0.5F,  2.0F / 12,  0.25F,
                                     0.0F, -0.0625F / 12, -8.0F / 12, -1.0F, -4.0F / 12, -0.5F, -2.0F / 12, -0.25F};
  return is_fp4(format) ? kFp4 : kNf4;
}

/// The place, among `count` (a power of two) ascending values, of the one nearest to `value`; a tie goes down.
template <typename ValueAt>
DPO_HOST_DEVICE int nearest(float value, int count, const ValueAt& value_at) {
  int place = 0;
  for (int step = count / 2; step > 0; step /= 2) {
    if (value > (value_at(place + step - 1) + value_at(place + step)) / 2) place += step;
  }
  return place;
}

DPO_HOST_DEVICE int four_bit_code(float scaled, Format format) {
  // The codes in ascending order of value, a hexadecimal digit each, lowest first.
  const std::uint64_t ascending = is_fp4(format) ? 0x325476180'9EFCDABU : 0xFEDCBA98'76543210U;
  const auto code_at = [ascending](int place) { return static_cast<int>((ascending >> (4 * place)) & 15U); };
  const float* values = four_bit_values(format);
  return code_at(nearest(scaled, 16, [&](int place) { return values[code_at(place)]; }));
}

DPO_HOST_DEVICE float inverse_of(float maximum) { return 1.0F / fmaxf(maximum, 1e-38F); }

template <typename T>
struct BlockMaxima {
  float* maxima;
  Tensor values;
  std::int64_t block_values;

  DPO_HOST_DEVICE void operator()(std::int64_t block) const {
    float maximum = 0;
    for (std::int64_t i = block * block_values; i < (block + 1) * block_values && i < values.rows; ++i) {
      const float size = fabsf(widen(values.row<T>()[i]));
      maximum = fmaxf(maximum, size == size ? size : INFINITY);  // NOLINT(misc-redundant-expression): fmaxf drops a NaN
    }
    maxima[block] = maximum;
  }
};

/// Called with a record and one of its code bytes.
template <typename T>
struct QuantizeCodes {
  std::byte* records;
  Format format;
  RecordShape shape;
  Tensor values;
  const float* maxima;

  DPO_HOST_DEVICE void operator()(std::int64_t record, std::int64_t byte) const {
    auto* codes = reinterpret_cast<std::uint8_t*>(records + record * shape.bytes);
    if (format == Format::int8) {
      const float scale = maxima[record] == 0 ? 0 : (1.0F / maxima[record]) * 127;
      codes[byte] = static_cast<int>(rintf(widen(values.row<T>()[record * shape.values + byte]) * scale));
      return;
    }
    int both = 0;
    for (std::int64_t i = record * kRecordValues + 2 * byte, end = i + 2; i < end; ++i) {
      const float scaled = i < values.rows ? widen(values.row<T>()[i]) * inverse_of(maxima[i / kBlockValues]) : 0;
      both = both << 4 | four_bit_code(scaled, format);
    }
    codes[byte] = both;
  }
};

struct QuantizeScales {
  std::byte* records;
  Format format;
  RecordShape shape;
  Tensor maxima;
  float offset;

  DPO_HOST_DEVICE void operator()(std::int64_t record) const {
    std::byte* scales = records + record * shape.bytes + shape.scales_at;
    const std::int64_t per_record = shape.values / shape.block_values;
    const float* mine = maxima.row<float>(record * per_record);
    const std::int64_t left = maxima.rows - record * per_record;
    const std::int64_t count = left < per_record ? left : per_record;
    if (!is_nested(format)) {
      for (std::int64_t i = 0; i < count; ++i) reinterpret_cast<float*>(scales)[i] = mine[i];
      return;
    }
    auto& nested = *reinterpret_cast<NestedScales*>(scales);
    float maximum = 0;
    for (std::int64_t i = 0; i < count; ++i) maximum = fmaxf(maximum, fabsf(mine[i] - offset));
    const float* table = nested_values();
    for (std::int64_t i = 0; i < count; ++i) {
      nested.codes[i] = nearest((mine[i] - offset) * inverse_of(maximum), 256, [table](int at) { return table[at]; });
    }
    nested.maximum = maximum;
    nested.offset = offset;
  }
};

/// `Width` neighbours as they are stored. `Kind` is a format, and NF4 stands for FP4 too.
template <int Width, Format Kind>
struct CodedRun {
  static constexpr bool kIsFourBit = Kind == Format::nf4 || Kind == Format::nf4_nested;

  std::conditional_t<Width == 1, Stored<std::uint8_t, 1>, Stored<std::uint32_t, Width / (kIsFourBit ? 8 : 4)>> codes;
  float scale;

  static DPO_HOST_DEVICE CodedRun at(const std::byte* records, const RecordShape& shape, std::uint32_t row,
                                     std::uint32_t columns, std::uint32_t column) {
    const std::uint64_t first = std::uint64_t{row} * columns + column;
    const auto index = static_cast<std::uint32_t>(kIsFourBit ? first / kRecordValues : row);
    const auto within = static_cast<std::uint32_t>(kIsFourBit ? first % kRecordValues : column);
    const std::byte* record = records + std::uint64_t{index} * static_cast<std::uint32_t>(shape.bytes);
    const std::byte* scales = record + (kIsFourBit ? kRecordCodeBytes : shape.scales_at);
    const std::uint32_t block = Kind == Format::int8 ? 0 : within / (kIsFourBit ? kBlockValues : kFp8BlockValues);
    const auto* nested = reinterpret_cast<const NestedScales*>(scales);
    CodedRun run{*reinterpret_cast<const decltype(codes)*>(record + (kIsFourBit ? within / 2 : within)),
                 is_nested(Kind)
                     ? rounded_product(nested_values()[nested->codes[block]], nested->maximum) + nested->offset
                     : reinterpret_cast<const float*>(scales)[block]};
    if (kIsFourBit && Width == 1 && within % 2 == 1) run.codes.at[0] <<= 4;  // a byte's first value is its high half
    return run;
  }

  [[nodiscard]] DPO_HOST_DEVICE Floats<Width> values(const float* four_bit_table) const {
    Floats<Width> values;
    for (int i = 0; i < Width; ++i) {
      if constexpr (kIsFourBit) {
        values.at[i] = four_bit_table[codes.at[i / 8] >> 4 * (i % 8 ^ 1) & 15] * scale;
      } else {
        const auto code = static_cast<std::uint8_t>(codes.at[i / 4] >> 8 * (i % 4));
        values.at[i] = Kind == Format::fp8
                           ? fp8_value(code) * scale
                           : (static_cast<float>(static_cast<std::int8_t>(code)) * scale) * (1.0F / 127);
      }
    }
    return values;
  }
};

/// Called with a band of rows and a run. It reads all of the band, with no branch between, before it writes. So the
/// loads overlap: one of 4 bytes a thread would leave the memory idle.
template <typename T, int Width, Format Kind>
struct DequantizeRows {
  static constexpr int kBand = Width == 1 ? 1 : 4;

  Tensor out;
  QuantizedMatrix matrix;
  RecordShape shape;
  std::int64_t first_row;

  DPO_HOST_DEVICE void operator()(std::int64_t band, std::int64_t run) const {
    const auto top = static_cast<std::uint32_t>(band * kBand), last = static_cast<std::uint32_t>(out.rows - 1 - top);
    const auto first = static_cast<std::uint32_t>(first_row + top), column = static_cast<std::uint32_t>(run * Width);
    const auto height = static_cast<std::uint32_t>(matrix.piece_rows);
    const std::byte* piece = matrix.records.data + first / height * matrix.piece_bytes;
    std::uint32_t row = first % height;
    CodedRun<Width, Kind> runs[kBand];
    for (std::uint32_t i = 0; i < kBand; ++i) {
      runs[i] = CodedRun<Width, Kind>::at(piece, shape, row, static_cast<std::uint32_t>(out.columns), column);
      if (i < last && ++row == height) row = 0, piece += matrix.piece_bytes;
    }
    const float* table = four_bit_values(matrix.format);
    for (std::uint32_t i = 0; i < kBand; ++i) {
      if (i <= last) store(out.row<T>(top + i) + column, runs[i].values(table));
    }
  }
};

/// Called with a record and a run, since a column's codes for the record's rows lie together.
template <typename T, int Width>
struct DequantizeMx {
  Tensor out;
  const std::byte* records;
  RecordShape shape;

  /// 0, 0.5, 1, 1.5, 2, 3, 4 and 6, after a sign.
  static DPO_HOST_DEVICE float value_of(std::uint32_t code) {
    const std::uint32_t size = code & 7U;
    return same_bits<float>((code & 8U) << 28 | (size < 2 ? size * 252 : size + 252) << 22);
  }

  DPO_HOST_DEVICE void operator()(std::int64_t record, std::int64_t run) const {
    using Codes = Stored<std::uint32_t, kMxRows / 8>;
    const std::byte* own = records + record * shape.bytes;
    Codes codes[Width];
    float scales[Width];
    for (int i = 0; i < Width; ++i) {
      codes[i] = reinterpret_cast<const Codes*>(own)[run * Width + i];
      const auto exponent = static_cast<std::uint32_t>(own[shape.scales_at + run * Width + i]);
      scales[i] = same_bits<float>(exponent > 0 ? exponent << 23 : 1U << 22);  // 2^(exponent - 127)
    }
    const auto write_rows = [&](int word) {
      for (int row = 0; row < 8; ++row) {
        Floats<Width> values;
        for (int i = 0; i < Width; ++i) values.at[i] = value_of(codes[i].at[word] >> 4 * row) * scales[i];
        store(out.row<T>(record * kMxRows + 8 * word + row) + run * Width, values);
      }
    };
    write_rows(0), write_rows(1), write_rows(2), write_rows(3);  // constants keep the codes in registers
  }
};

template <typename T, typename Launcher>
void dequantize_rows(const Launcher& launcher, const Tensor& out, const QuantizedMatrix& matrix,
                     std::int64_t first_row) {
  constexpr int kWidth = Launcher::kWidth;
  const RecordShape shape = record_shape(matrix.format, out.columns);
  const auto run = [&]<Format Kind>() {
    using Formula = DequantizeRows<T, kWidth, Kind>;
    launcher.grid("dequantize_rows", ceil_div(out.rows, Formula::kBand), out.columns / kWidth,
                  Formula{out, matrix, shape, first_row});
  };
  if (matrix.format == Format::int8) return run.template operator()<Format::int8>();
  if (matrix.format == Format::fp8) return run.template operator()<Format::fp8>();
  if (is_nested(matrix.format)) return run.template operator()<Format::nf4_nested>();
  if (matrix.format != Format::mxfp4) return run.template operator()<Format::nf4>();
  // Its pieces are whole records, so they follow each other as records do.
  launcher.grid("dequantize_mx", out.rows / kMxRows, out.columns / kWidth,
                DequantizeMx<T, kWidth>{out, matrix.records.data + first_row / kMxRows * shape.bytes, shape});
}

}  // namespace dpo::math
