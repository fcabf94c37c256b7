#pragma once

#include <memory>

#include "kernels/attention.hpp"

namespace dpo::portable {

std::unique_ptr<Attention> make_attention(const AttentionShape& shape, const Tensor& workspace, int threads);

}  // namespace dpo::portable
