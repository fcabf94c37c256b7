#pragma once

#include <utility>

#include "kernels/arena.hpp"
#include "kernels/backend.hpp"

namespace dpo {

/// Device memory for an FP8 operand of at most so many rows and columns, or none.
class Fp8Buffer {
 public:
  Fp8Buffer() = default;
  Fp8Buffer(Arena& arena, std::int64_t rows, std::int64_t columns)
      : codes_(arena.take(Part::scratch, Memory::device, DType::uint8, rows, stride_for(columns))),
        scales_(arena.take(Part::scratch, Memory::device, DType::float32, rows)) {}

  explicit operator bool() const { return static_cast<bool>(codes_); }

  Operand left(Backend& backend, const Operand& values, const Fp8Tail& tail = {}) const {
    const Operand rounded = held(values.rows(), values.columns(), false);
    if (!tail.is_rest_rounded || tail.columns > 0) backend.to_fp8(rounded, values, tail);
    return rounded;
  }
  /// Tensor cores sum FP8 along rows only, so a right operand is held transposed.
  Operand right(Backend& backend, const Operand& values, const Fp8Tail& tail = {}) const {
    left(backend, {values.tensor, !values.is_transposed}, tail);
    return held_right(values);
  }
  /// Where left() puts them.
  [[nodiscard]] Operand held_left(const Tensor& values) const { return held(values.rows, values.columns, false); }
  /// What right() gave.
  [[nodiscard]] Operand held_right(const Operand& values) const { return held(values.columns(), values.rows(), true); }

 private:
  [[nodiscard]] Operand held(std::int64_t rows, std::int64_t terms, bool is_transposed) const {
    return {{codes_.data, DType::uint8, rows, round_up(terms, kFp8Terms), stride_for(terms)},
            is_transposed,
            scales_.top(rows)};
  }
  static std::int64_t stride_for(std::int64_t columns) { return round_up(columns, 128); }  // whole cache lines

  Tensor codes_, scales_;
};

/// Where a linear module rounds its operands. A product whose buffers are lacking is not FP8.
struct Fp8Buffers {
  Fp8Buffer tokens;             ///< x or dy
  Fp8Buffer weight;             ///< [outputs, inputs + LoRA columns], for y
  Fp8Buffer transposed_weight;  ///< [inputs, outputs + LoRA columns], for dx
  Fp8Buffer transposed_dy;      ///< [outputs, tokens], for the weight's gradient
  Fp8Buffer transposed_x;       ///< [inputs, tokens], likewise
};

/// Rounds the operands of matmuls with one weight, if that has a buffer. It is rounded for the first, and serves the
/// others.
class WeightOperands {
 public:
  WeightOperands(const Fp8Buffer& tokens, const Fp8Buffer& weight, bool is_rounded)
      : tokens_buffer_(tokens), weight_buffer_(weight), is_rounded_(is_rounded) {}

  /// Where the kernel that produces the next matmul's `tokens` is to round them too; nowhere if that is not FP8.
  Operand room_for(const Tensor& tokens, std::int64_t adapter_columns) {
    has_tokens_ = static_cast<bool>(weight_buffer_);
    if (!has_tokens_) return {};
    Operand room = tokens_buffer_.held_left(tokens.column_range(0, tokens.columns + adapter_columns));
    room.tensor.columns = tokens.columns;
    return room;
  }

  /// The last `adapter_columns` that it sums over are an adapter's. A young B is far smaller than W, and would
  /// underflow beside it, so it takes a factor from its partner.
  Matmul rounded(Backend& backend, Matmul operands, std::int64_t adapter_columns) {
    constexpr float kGain = 16;
    if (weight_buffer_) {
      if (!std::exchange(is_rounded_, true)) weight_buffer_.right(backend, operands.right, {adapter_columns, kGain});
      operands.left =
          tokens_buffer_.left(backend, operands.left, {adapter_columns, 1 / kGain, std::exchange(has_tokens_, false)});
      operands.right = weight_buffer_.held_right(operands.right);
    }
    return operands;
  }

 private:
  Fp8Buffer tokens_buffer_, weight_buffer_;
  bool is_rounded_, has_tokens_ = false;
};

}  // namespace dpo
