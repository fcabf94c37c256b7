#include "kernels/portable/matmul.hpp"

#include <cblas.h>

#include <algorithm>

#include "kernels/portable/threads.hpp"

namespace dpo::portable {
namespace {

Operand rows_of(const Operand& factor, std::int64_t first, std::int64_t count) {
  const Tensor& tensor = factor.tensor;
  return {factor.is_transposed ? tensor.column_range(first, count) : tensor.row_range(first, count),
          factor.is_transposed};
}

Operand columns_of(const Operand& factor, std::int64_t first, std::int64_t count) {
  return {rows_of({factor.tensor, !factor.is_transposed}, first, count).tensor, factor.is_transposed};
}

/// A matrix product first packs its operands, which for so few rows takes longer than multiplying them one by one.
constexpr std::int64_t kFewRows = 6;

blasint size(std::int64_t count) { return static_cast<blasint>(count); }

/// Puts the addend and the bias in `out`. Returns the factor on what that then holds.
float start(const Matmul& product) {
  const Tensor& out = product.out;
  const bool starts_in_place = product.addend.data == out.data && !product.bias;
  const bool has_start = product.addend || product.bias;
  for (std::int64_t row = 0; has_start && !starts_in_place && row < out.rows; ++row) {
    for (std::int64_t column = 0; column < out.columns; ++column) {
      out.row<float>(row)[column] = (product.addend ? product.addend.row<float>(row)[column] : 0) +
                                    (product.bias ? product.bias.row<float>()[column] : 0);
    }
  }
  return has_start ? 1 : 0;
}

void multiply_serially(const Matmul& product) {
  const Tensor& out = product.out;
  const float kept = start(product);
  const auto order = [](const Operand& factor) { return factor.is_transposed ? CblasTrans : CblasNoTrans; };
  const Tensor& left = product.left.tensor;
  const Tensor& right = product.right.tensor;
  cblas_sgemm(CblasRowMajor, order(product.left), order(product.right), size(out.rows), size(out.columns),
              size(product.left.columns()), product.scale, left.row<float>(), size(left.stride), right.row<float>(),
              size(right.stride), kept, out.row<float>(), size(out.stride));
}

void multiply_by_rows(const Matmul& product) {
  const float kept = start(product);
  const Tensor& right = product.right.tensor;
  for (std::int64_t row = 0; row < product.out.rows; ++row) {
    float* out = product.out.row<float>(row);
    if (kept == 0) std::fill_n(out, product.out.columns, 0.0F);  // 0 x NaN would be NaN
    cblas_sgemv(CblasRowMajor, product.right.is_transposed ? CblasNoTrans : CblasTrans, size(right.rows),
                size(right.columns), product.scale, right.row<float>(), size(right.stride),
                product.left.tensor.row<float>(row), 1, 1, out, 1);
  }
}

Matmul columns_of(Matmul product, std::int64_t first, std::int64_t count) {
  product.out = product.out.column_range(first, count);
  product.addend = product.addend.column_range(first, count);
  product.bias = product.bias.row_range(first, count);
  product.right = columns_of(product.right, first, count);
  return product;
}

/// In strips of `right` that stay in the cache for all rows, and that are the same on any number of threads.
void multiply_few_rows(const Matmul& product, int threads) {
  constexpr std::int64_t kStrip = 128;
  const std::int64_t columns = product.out.columns;
  const auto run = [&](int, std::int64_t first, std::int64_t end) {
    for (std::int64_t at = first * kStrip; at < std::min(end * kStrip, columns); at += kStrip)
      multiply_by_rows(columns_of(product, at, std::min(kStrip, columns - at)));
  };
  threads == 1 ? run(0, 0, ceil_div(columns, kStrip)) : split(threads, ceil_div(columns, kStrip), run);
}

}  // namespace

void use_one_blas_thread() { openblas_set_num_threads(1); }

void matmul(const Matmul& product, int threads) {
  if (product.out.elements() == 0) return;
  if (product.out.rows <= kFewRows && !product.left.is_transposed)  // its time is that of reading `right`
    return multiply_few_rows(product, threads_for(product.right.tensor.elements() / 4, threads));
  threads = threads_for(product.out.elements() * product.left.columns() / 32, threads);
  if (threads == 1) return multiply_serially(product);
  // Each thread packs all of the factor that is not cut, so the longer side is cut.
  const bool cuts_rows = product.out.rows >= product.out.columns;
  split(threads, cuts_rows ? product.out.rows : product.out.columns, [&](int, std::int64_t first, std::int64_t end) {
    const std::int64_t count = end - first;
    Matmul part = product;
    if (cuts_rows) {
      part.out = product.out.row_range(first, count);
      part.addend = product.addend.row_range(first, count);
      part.left = rows_of(product.left, first, count);
    } else {
      part = columns_of(product, first, count);
    }
    multiply_serially(part);
  });
}

void grouped_matmul(const GroupedMatmul& product, int threads) {
  const std::int64_t groups = product.groups();
  const auto* offsets = product.offsets.row<std::int32_t>();
  const bool sums_rows = product.left.is_transposed;
  for (std::int64_t group = 0; group < groups; ++group) {
    const auto own_rows = [&](const Tensor& all) {
      return all.row_range(offsets[group], offsets[group + 1] - offsets[group]);
    };
    const auto own_part = [&](const Tensor& stack) {
      return stack.row_range(group * (stack.rows / groups), stack.rows / groups);
    };
    const Tensor out = sums_rows ? own_part(product.out) : own_rows(product.out);
    const Tensor biases = own_part(product.biases), weights = own_rows(product.bias_weights);
    for (std::int64_t row = 0; biases && row < out.rows; ++row) {
      const float weight = product.scale * (weights ? *weights.row<float>(row) : 1);
      std::transform(biases.row<float>(), biases.row<float>(biases.rows), out.row<float>(row),
                     [weight](float bias) { return weight * bias; });
    }
    const Tensor right = sums_rows ? own_rows(product.right.tensor) : own_part(product.right.tensor);
    matmul({out,
            {own_rows(product.left.tensor), sums_rows},
            {right, product.right.is_transposed},
            product.scale,
            product.adds || biases ? out : Tensor{}},
           threads);
    if (product.thin_left)
      matmul({out, plain(own_rows(product.thin_left)), plain(own_part(product.thin_right)), product.scale, out},
             threads);
  }
}

}  // namespace dpo::portable
