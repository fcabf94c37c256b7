// Which kernel runs, and in how much memory. This file is in builds without CUDA too.

#include <string>

#include "kernels/attention.hpp"
#include "kernels/cuda/attention/cudnn.hpp"
#include "kernels/errors.hpp"
#include "kernels/portable/attention.hpp"

namespace dpo {
namespace {

/// cuDNN gains by instructions that only Hopper and the large Blackwells have, unless the builtin kernels use them too.
/// It loses on short segments, and on those that fill little of a slot.
bool is_cudnn_faster(const AttentionShape& shape, std::int64_t typical_length) {
  const int generation = shape.capability / 10;
  const bool has_twins = generation == 9 && std::max(shape.spec.key_size, shape.spec.value_size) <= 128;
  return (generation == 9 || generation == 10) && typical_length >= (has_twins ? 6144 : 2048) &&
         4 * typical_length >= std::min(shape.longest, cuda::CudnnSizes::kMostKeys);
}

}  // namespace

std::int64_t attention_bytes(const AttentionShape& shape) {
  switch (shape.kernel) {
    case AttentionKernel::builtin: return cuda::builtin_bytes(shape);
    case AttentionKernel::cudnn: return cuda::CudnnSizes(shape).bytes();
    case AttentionKernel::portable: break;
  }
  return portable::attention_floats_per_thread(shape) * shape.threads * size_of(DType::float32);
}

bool is_reproducible(const AttentionShape& shape) {
  return shape.kernel != AttentionKernel::cudnn || !shape.has_backward || cuda::CudnnSizes(shape).is_reproducible;
}

AttentionKernel choose_attention(const AttentionShape& shape, std::optional<AttentionKernel> asked,
                                 std::int64_t typical_length) {
  const AttentionSpec& spec = shape.spec;
  for (const std::int64_t size : {spec.key_size, spec.value_size}) {
    if (size % 8 != 0 || size > 512) {
      throw InputError("the model's attention heads have " + std::to_string(size) +
                       " values, and a GPU takes multiples of 8 up to 512. Set device: cpu");
    }
  }
  // Whatever is asked: a model's other layers may still suit cuDNN.
  const bool has_window = spec.window > 0 && spec.window < shape.longest;
  if (shape.type == DType::float32 || has_window || spec.softcap > 0 || spec.has_sinks ||
      std::max(spec.key_size, spec.value_size) > 256) {
    return AttentionKernel::builtin;
  }
  if (asked ? asked != AttentionKernel::cudnn : !is_cudnn_faster(shape, typical_length))
    return AttentionKernel::builtin;
  const std::string refusal = cuda::cudnn_refusal(shape);
  if (refusal.empty()) return AttentionKernel::cudnn;
  if (!asked) return AttentionKernel::builtin;
  throw InputError("attention: cuDNN cannot run this model's heads on a card of compute capability " +
                   std::to_string(shape.capability / 10) + "." + std::to_string(shape.capability % 10) + " (" +
                   refusal + "). Set attention: builtin or auto");
}

}  // namespace dpo
