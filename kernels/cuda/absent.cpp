// All of this folder, in a build without nvcc.

#include <stdexcept>

#include "kernels/backend.hpp"
#include "kernels/cuda/attention/cudnn.hpp"

namespace dpo {

std::vector<Gpu> visible_gpus(std::string& why_none) {
  why_none = "this build has no CUDA; put nvcc on PATH and build again";
  return {};
}

CudaVersions cuda_versions() { return {}; }

std::unique_ptr<Backend> make_cuda_backend(int /*gpu_index*/, Twin /*twin*/) {
  throw std::logic_error("this build has no CUDA");
}

std::string cuda::cudnn_refusal(const AttentionShape& shape, const std::string& /*card*/) {
  return expected_cudnn_refusal(shape);
}

}  // namespace dpo
