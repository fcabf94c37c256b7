#pragma once

#include <cstdint>
#include <span>

#include "kernels/attention.hpp"
#include "kernels/device.hpp"
#include "kernels/tensor.hpp"

namespace dpo {

struct DeltaNetSpec {
  static constexpr int kWidestConvolution = 4;

  std::int64_t key_heads = 0;    ///< of queries too
  std::int64_t value_heads = 0;  ///< a multiple of key_heads; neighbours share a key head
  std::int64_t key_size = 0;     ///< a multiple of 8, like the next
  std::int64_t value_size = 0;
  std::int64_t convolution_width = 0;

  [[nodiscard]] constexpr std::int64_t group() const { return value_heads / key_heads; }
  [[nodiscard]] constexpr std::int64_t channels() const { return 2 * key_heads * key_size + value_heads * value_size; }
  [[nodiscard]] constexpr std::int64_t last_inputs() const { return (kWidestConvolution - 1) * channels(); }
  [[nodiscard]] constexpr std::int64_t state_floats() const { return key_size * value_heads * value_size; }
  /// What a sequence needs to go on: the convolution's last inputs, and each head's state.
  [[nodiscard]] constexpr std::int64_t kept_floats() const { return last_inputs() + state_floats(); }
  /// See DeltaNet::summarize().
  [[nodiscard]] constexpr std::int64_t summary_floats() const {
    return (1 + ceil_div(key_size, value_size)) * state_floats();
  }
  bool operator==(const DeltaNetSpec&) const = default;
};

/// The largest call that a DeltaNet will be given.
struct DeltaNetShape {
  DeltaNetSpec spec;
  DType type = DType::float32;
  std::int64_t rows = 0;
  std::int64_t segments = 0;
  bool has_backward = false;
  bool is_gpu = false;
  int threads = 1;  ///< of the portable back end

  /// Whether the delta rule runs in chunks on tensor cores. Otherwise it goes token by token, which a GPU does slowly.
  [[nodiscard]] constexpr bool is_chunked() const {
    return is_gpu && type == DType::bfloat16 && (spec.key_size == 64 || spec.key_size == 128) &&
           spec.value_size % 64 == 0;
  }
};

/// Joins a call's one segment to the rows before and after it, which are other calls'. Each is optional, and they do
/// not overlap. A convolution's have last_inputs() floats, and a delta rule's the rest of kept_floats(), in its own
/// order.
struct Carry {
  const float* before = nullptr;
  float* after = nullptr;  ///< written going forward
  const float* d_after = nullptr;
  float* d_before = nullptr;  ///< written going back

  [[nodiscard]] DPO_HOST_DEVICE Carry from(std::int64_t first) const {
    return {before != nullptr ? before + first : nullptr, after != nullptr ? after + first : nullptr,
            d_after != nullptr ? d_after + first : nullptr, d_before != nullptr ? d_before + first : nullptr};
  }
};

/// A segment's rows are its keys. A completion continues its prefix, and sends its gradient back into it.
struct SegmentTable {
  std::span<const Segment> on_host;  ///< read before the call returns
  Tensor on_device;                  ///< the same, int32 [segments, 5], dense
  Carry carry;
};

/// Causal and depthwise, followed by SiLU.
struct Convolution {
  SegmentTable segments;
  Tensor input;   ///< [rows, channels]
  Tensor weight;  ///< float32 [channels, width], dense; the last column weighs the row itself
};

/// With q and k divided by their L2 norms, q also by sqrt(key_size), beta = sigmoid(b) and
/// g = -exp(a_log) softplus(a + dt_bias), each token does this to its head's float32 state S [key_size, value_size]:
///   S = exp(g) S;  S += beta k (v - S' k)';  out = S' q.
struct DeltaRuleInputs {
  SegmentTable segments;
  Tensor q, k;            ///< [rows, key_heads x key_size]
  Tensor v;               ///< [rows, value_heads x value_size]
  Tensor a, b;            ///< [rows, value_heads]
  Tensor a_log, dt_bias;  ///< float32 [value_heads]
};

/// These share no memory with the inputs, or with each other.
struct DeltaRuleGradients {
  Tensor d_out;
  Tensor d_q, d_k, d_v, d_a, d_b;  ///< overwritten
  Tensor d_a_log, d_dt_bias;       ///< float32, added to; optional
};

struct KeptStates {
  Tensor states;  ///< float32 [slots, kept_floats()]
  Tensor slots;   ///< int32 [segments, 2]: the one that a segment starts from (-1 is zeros), and the one that it leaves
};

/// The operations of Gated DeltaNet, on the compute stream. The same call always gives the same bits.
///
/// Rows outside the segments, and the gaps between rows, are neither read nor written. Strides are free, but on a GPU
/// each row starts at a multiple of 16 bytes, except those of a, b and their gradients. Nothing stays in the workspace
/// from one call to the next, so several may share one, and a backward needs no forward before it.
class DeltaNet {
 public:
  DeltaNet() = default;
  DeltaNet(const DeltaNet&) = delete;
  DeltaNet& operator=(const DeltaNet&) = delete;
  virtual ~DeltaNet() = default;

  /// Not in place, like the next. That adds to the float32 `d_weight`, if there is one. Without `out` or `d_input`,
  /// they write only the carry.
  virtual void convolve(const Convolution& convolution, const Tensor& out) = 0;
  virtual void convolve_backward(const Convolution& convolution, const Tensor& d_out, const Tensor& d_input,
                                 const Tensor& d_weight) = 0;

  /// `out` is [rows, value_heads x value_size].
  virtual void delta_rule(const DeltaRuleInputs& inputs, const Tensor& out) = 0;
  virtual void delta_rule_backward(const DeltaRuleInputs& inputs, const DeltaRuleGradients& gradients) = 0;

  /// What one segment does to any state, so that it need not wait for the segments before it. The `summary` is float32
  /// [summary_floats()]: the state that the segment makes of zeros, and then each head's transition.
  virtual void summarize(const DeltaRuleInputs& inputs, const Tensor& summary) = 0;
  /// Turns that summary, in place and so only once, into the one for the state's gradient. Of the gradients it reads
  /// d_out, and may leave anything in d_q, d_k, d_v and d_b.
  virtual void summarize_backward(const DeltaRuleInputs& inputs, const DeltaRuleGradients& gradients,
                                  const Tensor& summary) = 0;
  /// Makes the summary's state the one that follows from `start`, in place of zeros. This alone uses no workspace, and
  /// so may run on another stream.
  virtual void follow(const Tensor& summary, const Tensor& start, Stream stream) = 0;

  /// convolve() into `convolved`, which `inputs` read, and delta_rule(), going on from kept states. Here a segment's
  /// rows are its queries.
  virtual void advance(const Convolution& convolution, const Tensor& convolved, const DeltaRuleInputs& inputs,
                       const KeptStates& kept, const Tensor& out) = 0;
};

/// Of the workspace, which starts at a multiple of 256 bytes. Needs no GPU and no CUDA.
std::int64_t deltanet_bytes(const DeltaNetShape& shape);

}  // namespace dpo
