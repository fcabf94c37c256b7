#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <memory>
#include <optional>
#include <span>

#include "io/weights/safetensors.hpp"
#include "kernels/backend.hpp"
#include "src/load/float_tensors.hpp"
#include "src/model/parameters.hpp"

namespace dpo {

/// Where weights come from: a checkpoint, or a seed.
struct WeightSource {
  std::optional<TensorFiles> files;
  Format stored_format = Format::dense;  ///< of the pieces that the files hold quantized
  DType widest_type = DType::float32;    ///< among the floating-point matrices
  std::uint64_t seed = 0;
  float normal_spread = 0;
  std::vector<std::string> unused;          ///< tensors of `files` that the model never reads, such as a vision tower's
  std::optional<TensorFiles> merged_files;  ///< of an adapter that is added to the weights in `files`
  Adapter merged_settings;
  std::optional<FloatTensors> floats;  ///< in place of `files` and of the seed: those of a training checkpoint
  struct Original {
    std::shared_ptr<const WeightSource> source;
    std::string name;
  };
  std::map<std::string, Original> originals;  ///< by name, the dense tensors that are copies of another

  /// The format in which the files hold `piece`.
  [[nodiscard]] Format format_of(const Piece& piece) const {
    if (!files) return Format::dense;
    const TensorHeader* header = files->find(piece.name);  // MXFP4 has none under that name
    return header == nullptr || header->type == DType::uint8 ? stored_format : Format::dense;
  }
  [[nodiscard]] bool merges_into(const Piece& piece) const {
    return merged_files && is_adapted(merged_settings, piece);
  }
  [[nodiscard]] std::uint64_t seed_of(const Piece& piece) const;

  /// Regroups what the files hold of a quantized `piece` into records, from `first` on, until `out` is full. Without
  /// files, it draws records of FP8 or MXFP4.
  void read_records(Backend& host, const Parameter& parameter, const Piece& piece, std::int64_t first,
                    std::span<std::byte> out) const;
  /// Fills float32 `rows` [n, columns] of `piece`, from row `first` on, which starts a record.
  void read_rows(Backend& host, const Parameter& parameter, const Piece& piece, std::int64_t first,
                 const Tensor& rows) const;
};

// The tensors that lie beside a quantized weight.
std::string row_maxima_name(const Piece& piece);
std::string block_scales_name(const Piece& piece);
std::string mx_codes_name(const Piece& piece);
std::string mx_exponents_name(const Piece& piece);
std::string quantization_state_name(const Piece& piece, Format format);

/// At most so many bytes of a tensor.
std::string read_bytes(const TensorFiles& files, const std::string& name, std::int64_t most, std::int64_t first = 0);

/// Of a model's or an adapter's settings, and of a sample of each of its tensors.
std::uint64_t fingerprint_of(const std::filesystem::path& settings, const WeightSource& weights);

}  // namespace dpo
