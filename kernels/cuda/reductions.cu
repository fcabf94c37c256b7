#include <algorithm>

#include "kernels/cuda/check.hpp"
#include "kernels/cuda/reductions.hpp"
#include "kernels/cuda/warps.cuh"
#include "kernels/math/softmax.hpp"

namespace dpo::cuda {
namespace {

using math::Floats;
using math::load;
using math::store;

constexpr int kWidth = 8;
constexpr int kThreads = 256;

/// The run of a Norm that this thread's team works on.
template <int Team>
struct Run {
  std::int64_t row, index, first;
  int lane, width;

  __device__ explicit Run(const Norm& norm) : lane(threadIdx.x % Team), width(norm.weight.rows) {
    const unsigned runs = static_cast<unsigned>(norm.input.columns) / width;
    const unsigned team = blockIdx.x * (kThreads / Team) + threadIdx.x / Team;
    row = team / runs;
    index = team % runs;
    first = index * width;
  }
};

// Both norm kernels read their row twice; the second time it comes from L1.
template <typename T, int Team>
__global__ void __launch_bounds__(kThreads) normalize_kernel(Norm norm, Tensor out) {
  const Run<Team> run(norm);
  if (run.row >= out.rows) return;
  const T* input = norm.input.row<T>(run.row) + run.first;
  float squares = 0;
#pragma unroll 2
  for (int at = run.lane * kWidth; at < run.width; at += Team * kWidth) {
    for (const float value : load<kWidth>(input + at).at) squares += value * value;
  }
  const float inverse = 1 / sqrtf(across<Team>(squares) / run.width + norm.epsilon);
  if (run.lane == 0) norm.inverse_rms.row<float>(run.row)[run.index] = inverse;
  for (int at = run.lane * kWidth; at < run.width; at += Team * kWidth) {
    auto values = load<kWidth>(input + at);
    const auto weight = load<kWidth>(norm.weight.row<float>() + at);
    for (int i = 0; i < kWidth; ++i) values.at[i] *= inverse * (weight.at[i] + norm.weight_offset);
    store(out.row<T>(run.row) + run.first + at, values);
  }
}

template <typename T, int Team>
__global__ void __launch_bounds__(kThreads)
    normalize_backward_kernel(Norm norm, Tensor d_out, Tensor addend, Tensor d_input) {
  const Run<Team> run(norm);
  if (run.row >= d_out.rows) return;
  const T* input = norm.input.row<T>(run.row) + run.first;
  const T* slopes = d_out.row<T>(run.row) + run.first;
  float along = 0;
#pragma unroll 2
  for (int at = run.lane * kWidth; at < run.width; at += Team * kWidth) {
    const auto values = load<kWidth>(input + at);
    const auto slope = load<kWidth>(slopes + at);
    const auto weight = load<kWidth>(norm.weight.row<float>() + at);
    for (int i = 0; i < kWidth; ++i) along += slope.at[i] * (weight.at[i] + norm.weight_offset) * values.at[i];
  }
  const float inverse = norm.inverse_rms.row<float>(run.row)[run.index];
  along = across<Team>(along) * inverse * inverse / run.width;
  for (int at = run.lane * kWidth; at < run.width; at += Team * kWidth) {
    auto sum = addend.data ? load<kWidth>(addend.row<T>(run.row) + run.first + at) : Floats<kWidth>{};
    const auto values = load<kWidth>(input + at);
    const auto slope = load<kWidth>(slopes + at);
    const auto weight = load<kWidth>(norm.weight.row<float>() + at);
    for (int i = 0; i < kWidth; ++i)
      sum.at[i] += inverse * (slope.at[i] * (weight.at[i] + norm.weight_offset) - along * values.at[i]);
    store(d_input.row<T>(run.row) + run.first + at, sum);
  }
}

/// Calls launch(element type, team size, blocks): a warp for each short run, a block for each long one.
template <typename Launch>
void over_runs(const Norm& norm, const char* label, const Launch& launch) {
  const std::int64_t runs = norm.input.rows * (norm.input.columns / norm.weight.rows);
  if (runs == 0) return;
  math::with_compute_type(norm.input.type, [&](auto element) {
    if (norm.weight.rows <= 1024) {
      launch(element, std::integral_constant<int, kWarp>{}, ceil_div(runs, kThreads / kWarp));
    } else {
      launch(element, std::integral_constant<int, kThreads>{}, runs);
    }
  });
  check(cudaGetLastError(), label);
}

/// partials [gridDim.y, columns]: each adds up every gridDim.y-th row.
template <typename T>
__global__ void partial_column_sums_kernel(float* partials, Tensor input, Norm norm) {
  const int column = (blockIdx.x * blockDim.x + threadIdx.x) * kWidth;
  if (column >= input.columns) return;
  const int run = norm.input.data ? column / static_cast<int>(norm.weight.rows) : 0;
  Floats<kWidth> sum{};
#pragma unroll 4
  for (std::int64_t row = blockIdx.y; row < input.rows; row += gridDim.y) {
    const auto values = load<kWidth>(input.row<T>(row) + column);
    if (norm.input.data) {
      const auto factors = load<kWidth>(norm.input.row<T>(row) + column);
      const float inverse = norm.inverse_rms.row<float>(row)[run];
      for (int i = 0; i < kWidth; ++i) sum.at[i] += values.at[i] * factors.at[i] * inverse;
    } else {
      for (int i = 0; i < kWidth; ++i) sum.at[i] += values.at[i];
    }
  }
  store(partials + blockIdx.y * input.columns + column, sum);
}

/// A block of kWarp x kWarp threads finishes kWarp columns of partials [rows, width].
__global__ void finish_column_sums_kernel(float* sums, const float* partials, int rows, int width) {
  __shared__ float tile[kWarp][kWarp + 1];
  const int column = blockIdx.x * kWarp + threadIdx.x;
  float sum = 0;
  for (int row = threadIdx.y; column < width && row < rows; row += kWarp) sum += partials[row * width + column];
  tile[threadIdx.y][threadIdx.x] = sum;
  __syncthreads();
  sum = across<kWarp>(tile[threadIdx.x][threadIdx.y]);
  const int finished = blockIdx.x * kWarp + threadIdx.y;
  if (threadIdx.x == 0 && finished < width) sums[finished] += sum;
}

constexpr int kSquareBlocks = 1024;

__global__ void __launch_bounds__(kThreads) partial_squares_kernel(double* partials, Tensor values) {
  double sum = 0;
#pragma unroll 8
  for (std::int64_t i = blockIdx.x * kThreads + threadIdx.x; i < values.rows; i += kSquareBlocks * kThreads) {
    const float value = values.row<float>()[i];
    sum += value * value;
  }
  sum = across<kThreads>(sum);
  if (threadIdx.x == 0) partials[blockIdx.x] = sum;
}

__global__ void __launch_bounds__(kSquareBlocks) finish_squares_kernel(double* total, const double* partials) {
  const double sum = across<kSquareBlocks>(partials[threadIdx.x]);
  if (threadIdx.x == 0) *total = sum;
}

constexpr int kSoftmaxThreads = 1024;

/// A block for each row, which it reads once for the scores and once more for the gradient. Rows are padded to kWidth.
template <typename T>
__global__ void __launch_bounds__(kSoftmaxThreads)
    score_tokens_kernel(Tensor scores, Tensor logits, float softcap, Tensor targets, Tensor d_logits,
                        LogitSlice slice) {
  const float* row = logits.row<float>(blockIdx.x);
  const int count = static_cast<int>(logits.columns);
  const auto capped = [&](int at) {
    auto values = load<kWidth>(row + at);
    if (softcap == 0) return values;
    for (float& value : values.at) value = math::soft_cap(value, softcap);
    return values;
  };
  math::SoftmaxSums sums;
#pragma unroll 2
  for (int at = threadIdx.x * kWidth; at < count; at += kSoftmaxThreads * kWidth) {
    auto values = capped(at);
    float highest = sums.top;
    for (int i = 0; i < kWidth; ++i) {
      sums.total += at + i < count ? values.at[i] : 0;
      values.at[i] = at + i < count ? values.at[i] : math::SoftmaxSums::kLowest;
      highest = fmaxf(highest, values.at[i]);
    }
    sums.raise_top(highest);
    for (const float value : values.at) {
      const float weight = __expf(value - sums.top);
      sums.sum += weight;
      sums.squares += weight * weight;
      sums.weighted += weight * (value - sums.top);
    }
  }
  sums.raise_top(across<kSoftmaxThreads>(sums.top, Larger{}));
  sums.sum = across<kSoftmaxThreads>(sums.sum);
  sums.squares = across<kSoftmaxThreads>(sums.squares);
  sums.weighted = across<kSoftmaxThreads>(sums.weighted);
  sums.total = across<kSoftmaxThreads>(sums.total);

  const int target = *targets.row<std::int32_t>(blockIdx.x) - static_cast<int>(slice.first_id);
  if (threadIdx.x == 0) {
    sums.count = count;
    if (target >= 0 && target < count) sums.target = softcap > 0 ? math::soft_cap(row[target], softcap) : row[target];
    if (slice.sums.data) sums.join(slice, blockIdx.x);
    *reinterpret_cast<TokenScore*>(scores.row<float>(blockIdx.x)) = sums.score();
  }
  if (!d_logits.data) return;
  const float inverse = 1 / sums.sum;
  // From the end, where the first pass left the row in L2.
  const int last = (count - 1) / kWidth * kWidth;
#pragma unroll 2
  for (int at = last - threadIdx.x * kWidth; at >= 0; at -= kSoftmaxThreads * kWidth) {
    auto values = capped(at);
    for (int i = 0; i < kWidth; ++i) {
      const float through_cap = softcap > 0 ? math::soft_cap_slope(values.at[i], softcap) : 1;
      values.at[i] =
          at + i < count ? ((at + i == target ? 1 : 0) - __expf(values.at[i] - sums.top) * inverse) * through_cap : 0;
    }
    store(d_logits.row<T>(blockIdx.x) + at, values);
  }
}

}  // namespace

void Reductions::normalize(const Norm& norm, const Tensor& out) const {
  over_runs(norm, "normalize", [&](auto element, auto team, std::int64_t blocks) {
    normalize_kernel<decltype(element), decltype(team)::value><<<blocks, kThreads, 0, stream>>>(norm, out);
  });
}

void Reductions::normalize_backward(const Norm& norm, const Tensor& d_out, const Tensor& addend,
                                    const Tensor& d_input) const {
  over_runs(norm, "normalize_backward", [&](auto element, auto team, std::int64_t blocks) {
    normalize_backward_kernel<decltype(element), decltype(team)::value>
        <<<blocks, kThreads, 0, stream>>>(norm, d_out, addend, d_input);
  });
}

void Reductions::add_column_sums(const Tensor& sums, const Tensor& input, const Norm& norm) const {
  if (input.rows == 0) return;
  constexpr int kStrip = 128;
  const std::int64_t room = partials.bytes() / size_of(DType::float32) / input.columns;
  const std::int64_t slices = std::min({std::int64_t{256}, input.rows, room});
  const dim3 blocks(ceil_div(input.columns, kStrip * kWidth), slices);
  math::with_compute_type(input.type, [&](auto element) {
    partial_column_sums_kernel<decltype(element)><<<blocks, kStrip, 0, stream>>>(partials.row<float>(), input, norm);
  });
  finish_column_sums_kernel<<<ceil_div(sums.rows, kWarp), dim3(kWarp, kWarp), 0, stream>>>(
      sums.row<float>(), partials.row<float>(), slices * (input.columns / sums.rows), sums.rows);
  check(cudaGetLastError(), "add_column_sums");
}

void Reductions::sum_squares(double* total, const Tensor& values) const {
  partial_squares_kernel<<<kSquareBlocks, kThreads, 0, stream>>>(partials.row<double>(), values);
  finish_squares_kernel<<<1, kSquareBlocks, 0, stream>>>(total, partials.row<double>());
  check(cudaGetLastError(), "sum_squares");
}

void Reductions::score_tokens(const Tensor& scores, const Tensor& logits, float softcap, const Tensor& targets,
                              const Tensor& d_logits, const LogitSlice& slice) const {
  if (logits.rows == 0) return;
  math::with_compute_type(d_logits.type, [&](auto element) {
    score_tokens_kernel<decltype(element)>
        <<<logits.rows, kSoftmaxThreads, 0, stream>>>(scores, logits, softcap, targets, d_logits, slice);
  });
  check(cudaGetLastError(), "score_tokens");
}

}  // namespace dpo::cuda
