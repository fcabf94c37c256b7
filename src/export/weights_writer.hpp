#pragma once

#include <filesystem>
#include <span>
#include <string_view>
#include <vector>

#include "io/weights/safetensors.hpp"
#include "src/load/weight_source.hpp"
#include "src/optim/optimizer_state.hpp"

namespace dpo {

/// `export_dtype`, if that is set.
DType export_type(std::string_view export_dtype, DType otherwise);

/// How weights are to be stored.
struct Storage {
  bool is_adapter = false;
  DType type = DType::float32;
  /// The checkpoint that a whole model takes after: in its names, in the vectors that it keeps in float32 beside
  /// narrower matrices, and in its unused tensors, which are copied byte for byte.
  WeightSource origin;
  std::vector<Parameter> expanded;  ///< unused tensors that `origin` holds quantized, which a whole model cannot

  /// Sets both. Throws InputError for a quantized tensor that cannot be read.
  void take_after(WeightSource weights);
};

/// Writes float32 values as safetensors, under the file names that Transformers or PEFT looks for.
class WeightsWriter {
 public:
  WeightsWriter(Backend& host, const std::filesystem::path& folder, std::vector<TensorHeader> headers, Storage storage);

  /// The next values, in the order of the headers. Throws, naming the tensor, for one that has blown up or overflows.
  void append(std::span<float> values);
  void finish();

 private:
  Backend& host_;
  Storage storage_;
  std::vector<TensorHeader> headers_;
  TensorWriter writer_;
  std::vector<float> rounded_;
  std::size_t tensor_ = 0;
  std::int64_t written_ = 0;  ///< values of that tensor
};

/// Writes the float32 masters of all ranks through rank 0, a few MiB at a time. Collective, and so are its failures.
/// Throws Stopped for a stop signal.
void export_masters(const RankContext& context, const OptimizerState& state, const std::filesystem::path& folder,
                    const Storage& storage);

}  // namespace dpo
