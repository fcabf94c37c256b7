// How Hopper's copy engine is told of a tensor.
#pragma once

#include <cudaTypedefs.h>

#include <stdexcept>

#include "kernels/cuda/check.hpp"
#include "kernels/tensor.hpp"

namespace dpo::cuda::hopper {

constexpr int kLineBytes = 128;
constexpr int kBox = 64, kBoxBytes = kBox * kLineBytes;  // bf16 operands come in squares

/// It is the driver's, which is not linked, so that the program starts without one.
inline PFN_cuTensorMapEncodeTiled_v12000 find_encoder() {
  void* function = nullptr;
#if CUDART_VERSION >= 13000
  check(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000, cudaEnableDefault), "the driver");
#else
  check(cudaGetDriverEntryPoint("cuTensorMapEncodeTiled", &function, cudaEnableDefault), "the driver");
#endif
  return reinterpret_cast<PFN_cuTensorMapEncodeTiled_v12000>(function);
}

/// `tensor` as a stack of so many `matrices`, to be moved in boxes of so many `lines`.
inline CUtensorMap map_of(const Tensor& tensor, std::int64_t matrices, cuuint32_t lines = kBox) {
  static const auto encode = find_encoder();
  CUtensorMap map{};
  if (!tensor) return map;
  const cuuint64_t value_bytes = size_of(tensor.type), rows = tensor.rows / matrices;
  const cuuint64_t sizes[] = {static_cast<cuuint64_t>(tensor.columns), rows, static_cast<cuuint64_t>(matrices)};
  const cuuint64_t strides[] = {tensor.stride * value_bytes, rows * tensor.stride * value_bytes};
  const cuuint32_t box[] = {static_cast<cuuint32_t>(kLineBytes / value_bytes), lines, 1}, steps[] = {1, 1, 1};
  const auto type = tensor.type == DType::float32 ? CU_TENSOR_MAP_DATA_TYPE_FLOAT32
                    : tensor.type == DType::uint8 ? CU_TENSOR_MAP_DATA_TYPE_UINT8
                                                  : CU_TENSOR_MAP_DATA_TYPE_BFLOAT16;
  if (encode(&map, type, 3, tensor.data, sizes, strides, box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE,
             CU_TENSOR_MAP_SWIZZLE_128B, CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
             CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE) != CUDA_SUCCESS)
    throw std::logic_error("the copy engine cannot take an operand");
  return map;
}

}  // namespace dpo::cuda::hopper
