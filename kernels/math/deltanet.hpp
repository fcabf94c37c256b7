#pragma once

// What Gated DeltaNet does around its delta rule.

#include "kernels/deltanet_workspace.hpp"
#include "kernels/math/activations.hpp"

namespace dpo::math {

using deltanet::Chunk;
using deltanet::kChunk;

constexpr float kL2NormEpsilon = 1e-6F;

DPO_HOST_DEVICE float silu(float x) { return x * sigmoid(x); }
DPO_HOST_DEVICE float silu_slope(float x) {
  const float open = sigmoid(x);
  return open * (1 + x * (1 - open));
}

/// g, the logarithm of what a token leaves of the state.
DPO_HOST_DEVICE float log_decay(float a, float a_log, float dt_bias) {
  const float x = a + dt_bias;
  return -expf(a_log) * (x > 20 ? x : log1pf(expf(x)));
}

struct ListChunks {
  const Segment* segments;
  Chunk* chunks;
  std::int32_t* first_chunks;

  DPO_HOST_DEVICE void operator()(std::int64_t index) const {
    std::int32_t next = 0;
    for (std::int64_t before = 0; before < index; ++before) next += (segments[before].keys + kChunk - 1) / kChunk;
    first_chunks[index] = next;
    const Segment segment = segments[index];
    for (std::int32_t position = 0; position < segment.keys; position += kChunk) {
      const std::int32_t left = segment.keys - position;
      chunks[next++] = {static_cast<std::int32_t>(index), position, segment.first_key + position,
                        left < kChunk ? left : kChunk};
    }
  }
};

/// sums[column] += that column of `chunk_sums`, from the top down.
struct AddChunkSums {
  float* sums;
  Tensor chunk_sums;

  DPO_HOST_DEVICE void operator()(std::int64_t column) const {
    float sum = 0;
    for (std::int64_t chunk = 0; chunk < chunk_sums.rows; ++chunk) sum += chunk_sums.row<float>(chunk)[column];
    sums[column] += sum;
  }
};

/// A call takes a chunk and a run of channels down the rows, so that it loads each value once.
template <typename T>
struct ConvolutionWalk {
  static constexpr int kTaps = DeltaNetSpec::kWidestConvolution;
  static constexpr int kWidth = 4;  // with 8, the backward's four windows would fill a GPU thread's registers
  using Values = Floats<kWidth>;

  /// A value for each tap, the oldest row first.
  struct Window {
    Values at[kTaps];

    DPO_HOST_DEVICE void push(const Values& newest) {
      for (int tap = 0; tap + 1 < kTaps; ++tap) at[tap] = at[tap + 1];
      at[kTaps - 1] = newest;
    }
    [[nodiscard]] DPO_HOST_DEVICE float dot(const Window& other, int i) const {
      float sum = 0;
      for (int tap = 0; tap < kTaps; ++tap) sum += at[tap].at[i] * other.at[tap].at[i];
      return sum;
    }
  };

  const Segment* segments;
  std::int64_t segment_count;
  const Chunk* chunks;
  Tensor input, weight;
  Carry carry;  ///< [kTaps - 1, channels]

  /// Rounded to the input's type, as autocast does. A narrower convolution has zeros for its oldest taps.
  [[nodiscard]] DPO_HOST_DEVICE Window weights(std::int64_t run) const {
    Window taps{};
    for (int tap = 0; tap < kTaps; ++tap) {
      const std::int64_t column = tap - (kTaps - weight.columns);
      for (int i = 0; i < kWidth; ++i) {
        T rounded;
        narrow(rounded, column < 0 ? 0 : weight.row<float>(run * kWidth + i)[column]);
        taps.at[tap].at[i] = widen(rounded);
      }
    }
    return taps;
  }

  /// Zeros outside the segment. It loads even then, since a GPU overlaps only loads with no branch between them.
  static DPO_HOST_DEVICE Values read(const Tensor& tensor, const Segment& segment, int position, std::int64_t run) {
    const bool is_inside = position >= 0 && position < segment.keys;
    Values values = load<kWidth>(tensor.row<T>(segment.first_key + (is_inside ? position : 0)) + run * kWidth);
    for (float& value : values.at) value = is_inside ? value : 0;
    return values;
  }

  /// One of the carry's, as a window's newest rows.
  [[nodiscard]] DPO_HOST_DEVICE Window carried(const float* rows, std::int64_t run) const {
    Window window{};
    if (rows == nullptr) return window;
    for (int tap = 1; tap < kTaps; ++tap)
      window.at[tap] = load<kWidth>(rows + (tap - 1) * input.columns + run * kWidth);
    return window;
  }

  /// The inputs that come before a chunk. Those before a completion are its prefix's last.
  [[nodiscard]] DPO_HOST_DEVICE Window inputs_before(const Segment& segment, int position, std::int64_t run) const {
    if (position == 0 && carry.before != nullptr) return carried(carry.before, run);
    const bool is_continued = position == 0 && segment.prefix >= 0;
    const Segment source = is_continued ? segments[segment.prefix] : segment;
    const int end = is_continued ? source.keys : position;
    Window window{};
    for (int tap = 1; tap < kTaps; ++tap) window.at[tap] = read(input, source, end - kTaps + tap, run);
    return window;
  }
};

template <typename T>
struct Convolve {
  using Walk = ConvolutionWalk<T>;
  static constexpr int kAhead = 4;  // rows that are loaded together, since a GPU waits as long for one

  Walk walk;
  Tensor out;

  DPO_HOST_DEVICE void operator()(std::int64_t index, std::int64_t run) const {
    const Chunk chunk = walk.chunks[index];
    const Segment segment = walk.segments[chunk.segment];
    const auto weights = walk.weights(run);
    auto window = walk.inputs_before(segment, chunk.position, run);
    for (int first = 0; first < chunk.rows; first += kAhead) {
      typename Walk::Values inputs[kAhead], result;
      for (int row = 0; row < kAhead; ++row)
        inputs[row] = Walk::read(walk.input, segment, chunk.position + first + row, run);
      for (int row = 0; row < kAhead; ++row) {
        window.push(inputs[row]);
        for (int i = 0; i < Walk::kWidth; ++i) result.at[i] = silu(window.dot(weights, i));
        if (first + row < chunk.rows) store(out.row<T>(chunk.first_row + first + row) + run * Walk::kWidth, result);
      }
    }
  }
};

/// Called with a run of channels, like CarryInputsBack.
template <typename T>
struct CarryInputs {
  using Walk = ConvolutionWalk<T>;

  Walk walk;

  DPO_HOST_DEVICE void operator()(std::int64_t run) const {
    const Segment segment = walk.segments[0];
    auto window = walk.inputs_before(segment, 0, run);
    for (int row = segment.keys < Walk::kTaps ? 0 : segment.keys - Walk::kTaps; row < segment.keys; ++row)
      window.push(Walk::read(walk.input, segment, row, run));
    for (int tap = 1; tap < Walk::kTaps; ++tap)
      store(walk.carry.after + (tap - 1) * walk.input.columns + run * Walk::kWidth, window.at[tap]);
  }
};

template <typename T>
struct ConvolveBackward {
  using Walk = ConvolutionWalk<T>;
  using Values = typename Walk::Values;
  using Window = typename Walk::Window;
  static constexpr int kTaps = Walk::kTaps, kWidth = Walk::kWidth;
  static constexpr int kAhead = Convolve<T>::kAhead;

  Walk walk;
  Tensor d_out, d_input;
  Tensor chunk_sums;  ///< [chunks, channels x width]; optional

  DPO_HOST_DEVICE void operator()(std::int64_t index, std::int64_t run) const {
    const Chunk chunk = walk.chunks[index];
    const Segment segment = walk.segments[chunk.segment];
    const Window weights = walk.weights(run);
    Window window = walk.inputs_before(segment, chunk.position, run), d_window{}, d_weights{};
    const Window d_last_rows = from_completions(chunk, weights, run);
    // A row's gradient is whole when the row leaves the window, so the walk goes on past the chunk.
    for (int first = 0; first < chunk.rows + kTaps - 1; first += kAhead) {
      Values inputs[kAhead], d_outs[kAhead];
      for (int row = 0; row < kAhead; ++row) {
        inputs[row] = Walk::read(walk.input, segment, chunk.position + first + row, run);
        d_outs[row] = Walk::read(d_out, segment, chunk.position + first + row, run);
      }
      for (int row = 0; row < kAhead; ++row) {
        const Values d_sum = advance(window, d_window, inputs[row], d_outs[row], weights);
        if (first + row < chunk.rows) add_products(d_weights, window, d_sum);
        if (chunk.position + first + row == segment.keys - 1) add(d_window, d_last_rows);
        const int oldest = first + row - (kTaps - 1);
        if (oldest >= 0 && oldest < chunk.rows) {
          store(d_input.row<T>(chunk.first_row + oldest) + run * kWidth, d_window.at[0]);
        }
      }
    }
    if (chunk_sums.data != nullptr) store_weights(chunk_sums.row<float>(index), d_weights, run);
  }

  /// Moves both windows on by a row, and adds that row's part to the gradients. Returns the gradient before SiLU.
  static DPO_HOST_DEVICE Values advance(Window& window, Window& d_window, const Values& input, Values d_row,
                                        const Window& weights) {
    window.push(input);
    d_window.push({});
    for (int i = 0; i < kWidth; ++i) d_row.at[i] *= silu_slope(window.dot(weights, i));
    add_products(d_window, weights, d_row);
    return d_row;
  }

  /// What follows the chunk's segment sends this to its last rows, if the chunk has any of those.
  [[nodiscard]] DPO_HOST_DEVICE Window from_completions(const Chunk& chunk, const Window& weights,
                                                        std::int64_t run) const {
    Window sums{};
    if (chunk.position + chunk.rows + kTaps - 1 <= walk.segments[chunk.segment].keys) return sums;
    sums = walk.carried(walk.carry.d_after, run);
    for (int next = chunk.segment + 1; next < walk.segment_count && walk.segments[next].prefix == chunk.segment;
         ++next) {
      const Segment completion = walk.segments[next];
      Window window = walk.inputs_before(completion, 0, run), d_window{};
      for (int row = 0; row + 1 < kTaps; ++row) {
        advance(window, d_window, Walk::read(walk.input, completion, row, run), Walk::read(d_out, completion, row, run),
                weights);
        for (int i = 0; i < kWidth; ++i) sums.at[row + 1].at[i] += d_window.at[0].at[i];
      }
    }
    return sums;
  }

  static DPO_HOST_DEVICE void add_products(Window& sums, const Window& left, const Values& right) {
    for (int tap = 0; tap < kTaps; ++tap) {
      for (int i = 0; i < kWidth; ++i) sums.at[tap].at[i] += left.at[tap].at[i] * right.at[i];
    }
  }
  static DPO_HOST_DEVICE void add(Window& sums, const Window& more) {
    for (int tap = 0; tap < kTaps; ++tap) {
      for (int i = 0; i < kWidth; ++i) sums.at[tap].at[i] += more.at[tap].at[i];
    }
  }
  DPO_HOST_DEVICE void store_weights(float* to, const Window& taps, std::int64_t run) const {
    const std::int64_t width = walk.weight.columns;
    for (int tap = 0; tap < kTaps; ++tap) {
      if (tap < kTaps - width) continue;
      for (int i = 0; i < kWidth; ++i) to[(run * kWidth + i) * width + tap - (kTaps - width)] = taps.at[tap].at[i];
    }
  }
};

template <typename T>
struct CarryInputsBack {
  using Walk = ConvolutionWalk<T>;
  using Backward = ConvolveBackward<T>;

  Walk walk;
  Tensor d_out;

  DPO_HOST_DEVICE void operator()(std::int64_t run) const {
    const Segment segment = walk.segments[0];
    const auto weights = walk.weights(run);
    typename Walk::Window window = walk.inputs_before(segment, 0, run), d_window{};
    for (int row = 0; row + 1 < Walk::kTaps; ++row) {
      Backward::advance(window, d_window, Walk::read(walk.input, segment, row, run),
                        Walk::read(d_out, segment, row, run), weights);
      if (row == segment.keys - 1) Backward::add(d_window, walk.carried(walk.carry.d_after, run));
      store(walk.carry.d_before + row * walk.input.columns + run * Walk::kWidth, d_window.at[0]);
    }
  }
};

/// From g's gradient to a's, and to a chunk's share of a_log's and dt_bias's.
template <typename T>
struct DecayBackward {
  const Chunk* chunks;
  Tensor a, d_g, d_a;
  const float *a_log, *dt_bias;
  Tensor chunk_sums;  ///< [chunks, 2 x value_heads]

  DPO_HOST_DEVICE void operator()(std::int64_t index, std::int64_t head) const {
    const Chunk chunk = chunks[index];
    const float log_rate = a_log[head], bias = dt_bias[head];
    float d_log_rate = 0, d_bias = 0;
    for (int row = chunk.first_row; row < chunk.first_row + chunk.rows; ++row) {
      const float x = widen(a.row<T>(row)[head]), gradient = d_g.row<float>(row)[head];
      const float d_x = -expf(log_rate) * sigmoid(x + bias) * gradient;
      narrow(d_a.row<T>(row)[head], d_x);
      d_bias += d_x;
      d_log_rate += log_decay(x, log_rate, bias) * gradient;
    }
    chunk_sums.row<float>(index)[head] = d_log_rate;
    chunk_sums.row<float>(index)[a.columns + head] = d_bias;
  }
};

}  // namespace dpo::math
