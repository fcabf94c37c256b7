#include "src/model/grouped_linear.hpp"

#include <algorithm>

#include "kernels/experts.hpp"

namespace dpo {
namespace {

constexpr std::int64_t kDequantizedBytes = std::int64_t{256} << 20;
constexpr std::int64_t kRowStep = 8;  // whole 16 bytes

Tensor shaped(const Tensor& room, std::int64_t rows, std::int64_t columns) {
  return Tensor::dense(room.data, room.type, rows, columns);
}

}  // namespace

GroupedBuffers::GroupedBuffers(Arena& arena, const DecoderShape& shape, std::int64_t rows, std::int64_t experts,
                               std::int64_t values, std::int64_t outputs) {
  const auto take = [&](DType type, std::int64_t count) {
    return arena.take(Part::scratch, Memory::device, type, count);
  };
  const std::int64_t few =
      std::clamp<std::int64_t>(kDequantizedBytes / (values * size_of(shape.type)), 1, ceil_div(experts, 4));
  dequantized = take(shape.type, shape.experts.are_quantized ? few * values : 0);
  t = take(shape.type, rows * round_up(shape.experts.rank, kRowStep));
  b = take(shape.type, experts * outputs * shape.experts.rank);
  d_b = take(DType::float32, shape.has_backward ? b.rows : 0);
}

void GroupedLinear::multiply(const GroupedMatmul& product) const {
  const std::int64_t held = held_offsets().rows - 1, inputs = weights_.weight.columns, outputs = product.out.columns;
  const std::int64_t few = weights_.quantized.records ? buffers_.dequantized.rows / (stack_.rows * inputs) : held;
  for (std::int64_t done = 0; done < held; done += few) {
    const std::int64_t first = weights_.first_expert + done, count = std::min(few, held - done);
    GroupedMatmul part = product;
    part.offsets = offsets_.row_range(first, count + 1);
    part.thin_right = product.thin_right.row_range(first * rank(), count * rank());
    part.biases = product.biases.row_range(first * outputs, count * outputs);
    if (weights_.quantized.records) {
      part.right.tensor = shaped(buffers_.dequantized, count * stack_.rows, inputs);
      backend_.dequantize_rows(part.right.tensor, weights_.quantized, done * stack_.rows);
    }
    backend_.grouped_matmul(part);
  }
}

Tensor GroupedLinear::project(const Tensor& x, const Tensor& factors) const {
  const Tensor t = shaped(buffers_.t, x.rows, round_up(rank(), kRowStep)).column_range(0, rank());
  backend_.grouped_matmul({t, plain(x), transposed(factors), offsets_, weights_.lora_scale});
  return t;
}

Tensor GroupedLinear::stack_b(std::int64_t outputs) const {
  const Tensor b = shaped(buffers_.b, weights_.lora_a.rows, outputs);
  backend_.experts().arrange_factors(b, shaped(weights_.lora_b, outputs, b.rows), stack_.experts, /*is_back=*/false);
  return b;
}

void GroupedLinear::forward(const Tensor& x, const Tensor& y, const Tensor& biases, const Tensor& weights) const {
  GroupedMatmul product{y, plain(x), {weights_.weight, !stack_.is_transposed}, offsets_};
  if (biases) product.biases = biases, product.bias_weights = weights;
  if (weights_.lora_a) product.thin_left = project(x, weights_.lora_a), product.thin_right = stack_b(y.columns);
  multiply(product);
}

void GroupedLinear::backward(const Tensor& x, const Tensor& dy, const Tensor& dx,
                             const ModuleTensors& gradients) const {
  const auto sum_groups = [&](const Tensor& out, const Tensor& left, const Tensor& right, bool adds) {
    backend_.grouped_matmul({out, transposed(left), plain(right), offsets_, 1, adds});
  };
  if (gradients.weight) {
    backend_.grouped_matmul({gradients.weight, transposed(stack_.is_transposed ? x : dy),
                             plain(stack_.is_transposed ? dy : x), held_offsets(), 1, /*adds=*/true});
  }
  GroupedMatmul product{dx, plain(dy), {weights_.weight, stack_.is_transposed}, offsets_};
  if (const Tensor& a = weights_.lora_a) {
    const Tensor d_b = shaped(buffers_.d_b, a.rows, dy.columns);
    sum_groups(d_b, project(x, a), dy, false);
    backend_.experts().arrange_factors(d_b, shaped(gradients.lora_b, dy.columns, a.rows), stack_.experts,
                                       /*is_back=*/true);
    product.thin_left = project(dy, stack_b(dy.columns)), product.thin_right = a;
    sum_groups(gradients.lora_a, product.thin_left, x, true);
  }
  multiply(product);
}

}  // namespace dpo
