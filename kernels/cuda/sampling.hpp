#pragma once

#include <cuda_runtime_api.h>

#include "kernels/sampling.hpp"

namespace dpo::cuda {

void choose_tokens(const TokenChoice& choice, cudaStream_t stream);

}  // namespace dpo::cuda
