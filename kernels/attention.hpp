#pragma once

#include <cstdint>
#include <optional>
#include <span>

#include "kernels/tensor.hpp"

namespace dpo {

/// What a layer's attention computes: softmax(cap(scale * q k')) v, where cap(s) = softcap * tanh(s / softcap).
struct AttentionSpec {
  std::int64_t heads = 0;
  std::int64_t kv_heads = 0;
  std::int64_t key_size = 0;    ///< of a head of queries or keys
  std::int64_t value_size = 0;  ///< of a head of values or of the output
  std::int64_t window = 0;      ///< keys a query sees, itself included; 0 is all
  float scale = 1;              ///< positive
  float softcap = 0;            ///< 0 is none
  bool has_sinks = false;       ///< a logit for each head, which joins the softmax's denominator and has no value

  bool operator==(const AttentionSpec&) const = default;
};

enum class AttentionKernel : std::uint8_t { portable, builtin, cudnn };

/// The largest call that an Attention will be given.
struct AttentionShape {
  AttentionSpec spec;
  DType type = DType::float32;
  std::int64_t rows = 0;
  std::int64_t segments = 0;
  std::int64_t longest = 0;  ///< keys of a prefix and one of its completions
  bool has_backward = false;
  AttentionKernel kernel = AttentionKernel::portable;
  int capability = 0;    ///< of the GPU: 90 for compute capability 9.0
  int threads = 1;       ///< of the portable back end
  bool decodes = false;  ///< most segments have one query, as in sampling; then there is no backward
};

/// A prefix or a completion. Its positions are its prefix's keys and then its own. Its queries are the last of those
/// positions, and each sees the keys up to itself. 0 <= queries <= keys, and keys > 0.
///
/// In a table, a prefix is followed directly by its completions, whose queries lie end to end in that order.
/// A prefix has no prefix.
struct Segment {
  std::int32_t first_query = 0;
  std::int32_t queries = 0;
  std::int32_t first_key = 0;
  std::int32_t keys = 0;
  std::int32_t prefix = -1;  ///< index of the segment whose keys come before its own, or -1
};
constexpr std::int64_t kSegmentColumns = sizeof(Segment) / sizeof(std::int32_t);

/// Rows outside the segments, and the gaps between rows, are neither read nor written. In bf16, each row of q, k, v,
/// out and their gradients starts at a multiple of 16 bytes, and for full speed of 128. cuDNN takes seconds to prepare
/// for each new set of strides.
struct AttentionCall {
  std::span<const Segment> segments;  ///< on the host; read before the call returns
  Tensor device_segments;             ///< the same, int32 [segments, 5], dense
  Tensor q;                           ///< [rows, heads x key_size]
  Tensor k;                           ///< [rows, kv_heads x key_size]
  Tensor v;                           ///< [rows, kv_heads x value_size]
  Tensor out;                         ///< [rows, heads x value_size]
  Tensor lse;    ///< dense float32 [rows, heads]: the log of the softmax's denominator. Optional if no backward follows
  Tensor sinks;  ///< float32 [heads], if the spec has them
};

/// Each has the stride of the tensor that it is the gradient of, and shares no memory with the call's tensors.
struct AttentionGradients {
  Tensor d_out;
  Tensor d_q, d_k, d_v;  ///< overwritten; a prefix's keys get the sum over itself and its completions
  Tensor d_sinks;        ///< float32 [heads], added to; optional
};

/// Keeps nothing in its workspace from one call to the next, so several may share one.
class Attention {
 public:
  Attention() = default;
  Attention(const Attention&) = delete;
  Attention& operator=(const Attention&) = delete;
  virtual ~Attention() = default;

  virtual void forward(const AttentionCall& call) = 0;
  /// `call` is as forward() left it.
  virtual void backward(const AttentionCall& call, const AttentionGradients& gradients) = 0;
};

// These need no GPU and no CUDA, so that a plan can be made for a card that is not present. They are in dpo_cuda.

/// Of the workspace, which starts at a multiple of 256 bytes.
std::int64_t attention_bytes(const AttentionShape& shape);
/// Whether the same call always gives the same bits.
bool is_reproducible(const AttentionShape& shape);
/// The kernel for a GPU; shape.kernel is not read. With nothing `asked`, the faster one for a prefix and completion of
/// `typical_length` tokens. Throws an InputError if the one asked for, or every one, cannot do the work.
AttentionKernel choose_attention(const AttentionShape& shape, std::optional<AttentionKernel> asked,
                                 std::int64_t typical_length);

}  // namespace dpo
