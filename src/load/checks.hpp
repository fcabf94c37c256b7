#pragma once

// Opening reads headers alone. It throws InputError unless the files hold the model's tensors, and nothing else that
// matters.

#include <filesystem>

#include "src/load/weight_source.hpp"

namespace dpo {

/// The files have the last word on which of `model`'s modules are quantized, and on the names of its experts. With
/// `is_tied`, they have no lm_head whatever `model` says.
WeightSource open_model(const std::filesystem::path& folder, Architecture& model, bool is_tied);

WeightSource open_adapter(const std::filesystem::path& folder, const Architecture& model, const Adapter& adapter);

/// Takes the quantized matrices out of `source.unused`, and their scales with them. Each is a parameter of one piece.
std::vector<Parameter> take_quantized(WeightSource& source);

}  // namespace dpo
