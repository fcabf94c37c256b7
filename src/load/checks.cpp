#include "src/load/checks.hpp"

#include <fmt/core.h>
#include <fmt/ranges.h>

#include <nlohmann/json.hpp>
#include <set>

#include "kernels/errors.hpp"

namespace dpo {
namespace {

class Checker {
 public:
  Checker(const TensorFiles& files, std::filesystem::path folder) : files_(files), folder_(std::move(folder)) {
    for (std::string& name : files.names()) unseen_.insert(std::move(name));
  }

  DType dense(const Parameter& parameter, const Piece& piece) {
    const TensorHeader& header = take(piece.name);
    if (header.type == DType::int32 || header.type == DType::uint8) {
      refuse(piece.name, "holds integers, but config.json has no quantization_config for it");
    }
    if (header.shape != parameter.shape_of(piece)) {
      refuse(piece.name,
             fmt::format("has shape {}, but the configuration gives {}", header.shape, parameter.shape_of(piece)));
    }
    return header.type;
  }

  void quantized(const Parameter& parameter, const Piece& piece) {
    const Format format = piece.format;
    const std::int64_t values = piece.rows * parameter.columns;
    if (format == Format::mxfp4) {
      sized(mx_codes_name(piece), values / 2);
      return sized(mx_exponents_name(piece), values / kMxRows);
    }
    if (format == Format::fp8) {
      sized(piece.name, values);
      const TensorHeader& scales = take(block_scales_name(piece));
      std::vector blocks{ceil_div(piece.rows, kFp8BlockValues), ceil_div(parameter.columns, kFp8BlockValues)};
      if (piece.shape.size() == 3)  // a stack, whose blocks must not straddle two experts
        blocks = {piece.shape[0], piece.shape[1] / kFp8BlockValues, blocks.back()};
      if (scales.type == DType::uint8 || scales.type == DType::int32 ||
          (scales.elements() != 1 && scales.shape != blocks)) {
        refuse(scales.name, "is neither one floating-point scale nor one for each block of 128 x 128");
      }
      // Quantization is of weights alone here.
      for (const char* of_inputs : {".activation_scale", ".input_scale"})
        unseen_.erase(module_name(piece.name) + of_inputs);
      return;
    }
    if (format == Format::int8) {
      sized(piece.name, values);
      sized(row_maxima_name(piece), piece.rows * size_of(DType::float32));
      unseen_.erase(piece.name + "_format");
      return;
    }
    sized(piece.name, ceil_div(values, 2));
    take(quantization_state_name(piece, format));
    const auto state =
        nlohmann::json::parse(read_bytes(files_, quantization_state_name(piece, format), 4096), nullptr, false);
    if (!state.is_object() || state.value("blocksize", nlohmann::json()) != kBlockValues ||
        state.value("nested_offset", nlohmann::json()).is_number() != is_nested(format)) {
      refuse(quantization_state_name(piece, format),
             "does not describe blocks of 64 in the format that config.json names");
    }
    sized(piece.name + ".absmax", ceil_div(values, kBlockValues) * (is_nested(format) ? 1 : size_of(DType::float32)));
    if (is_nested(format))
      sized(piece.name + ".nested_absmax", ceil_div(values, kRecordValues) * size_of(DType::float32));
    unseen_.erase(piece.name + ".quant_map");
    unseen_.erase(piece.name + ".nested_quant_map");
  }

  /// A quantized matrix, or a stack of them, whose shape only the files know.
  Parameter undescribed(const std::string& name, Format format) {
    Piece piece{.name = name, .shape = take(name).shape, .format = format};
    if (format != Format::fp8 && format != Format::int8) {  // 4 bits are stored flat
      const std::string& state_name = take(quantization_state_name(piece, format)).name;
      const auto state = nlohmann::json::parse(read_bytes(files_, state_name, 4096), nullptr, false);
      piece.shape.clear();
      for (const auto& size : state.is_object() ? state.value("shape", nlohmann::json()) : nlohmann::json())
        piece.shape.push_back(size.is_number_integer() ? size.get<std::int32_t>() : 0);
    }
    const std::size_t most = format == Format::fp8 ? 3 : 2;
    if (piece.shape.size() < 2 || piece.shape.size() > most || std::ranges::min(piece.shape) < 1)
      refuse(name, "is quantized, and is not a matrix");
    piece.rows = piece.shape[0] * (piece.shape.size() == 3 ? piece.shape[1] : 1);
    Parameter parameter{.pieces = {piece}, .columns = piece.shape.back()};
    quantized(parameter, piece);
    return parameter;
  }

  [[nodiscard]] bool has_seen(const std::string& name) const { return !unseen_.contains(name); }

  void repeated(const Parameter& table) {
    if (files_.find(table.second_name) == nullptr) return;
    take(table.second_name);
    if (agree(table.second_name, table.pieces.front().name)) return;
    throw InputError(
        fmt::format("{}: its head differs from its embedding, but adapter_config.json ties them. Set "
                    "\"ensure_weight_tying\" to false there, and name both in \"modules_to_save\".",
                    files_.file_of(table.second_name).string()));
  }

  /// The tensors that are left. Each must be one that the model never reads.
  [[nodiscard]] std::vector<std::string> unused(const Architecture& model) const {
    const std::string embedding = model.names.embedding + ".weight", in_adapter = copy_name("");
    std::vector<std::string> names;
    for (const std::string& name : unseen_) {
      if (is_unused(model, name.starts_with(in_adapter) ? name.substr(in_adapter.size()) : name)) {
        names.push_back(name);
        continue;
      }
      if (name.ends_with("rotary_emb.inv_freq")) continue;  // follows from config.json
      if (name == kHeadWeight && files_.find(embedding) != nullptr) {
        if (agree(name, embedding)) continue;
        throw InputError(
            fmt::format("{}: lm_head.weight differs from the embedding, but config.json ties them. Set "
                        "\"tie_word_embeddings\" to false there.",
                        files_.file_of(name).string()));
      }
      refuse(name, "is no part of the model that the configuration describes, and ignoring it could change the result");
    }
    return names;
  }

 private:
  [[nodiscard]] bool agree(const std::string& name, const std::string& other) const {
    constexpr std::int64_t kBatchBytes = 4 << 20;
    const TensorHeader& header = *files_.find(name);
    if (header.shape != files_.find(other)->shape || header.type != files_.find(other)->type) return false;
    for (std::int64_t first = 0; first < header.bytes(); first += kBatchBytes) {
      if (read_bytes(files_, name, kBatchBytes, first) != read_bytes(files_, other, kBatchBytes, first)) return false;
    }
    return true;
  }

  const TensorHeader& take(const std::string& name) {
    const TensorHeader* header = files_.find(name);
    if (header == nullptr) {
      throw InputError(
          fmt::format("{}: the weights have no tensor '{}'. Check that they and the configuration come "
                      "from one checkpoint, and that it was saved whole.",
                      folder_.string(), name));
    }
    unseen_.erase(name);
    return *header;
  }

  void sized(const std::string& name, std::int64_t bytes) {
    const std::int64_t found = take(name).bytes();
    if (found == bytes) return;
    refuse(name, fmt::format("has {} bytes where its quantized form has {}", found, bytes));
  }

  [[noreturn]] void refuse(const std::string& name, const std::string& cause) const {
    const bool is_beside_adapter = name.starts_with("base_model.model.") && name.find(".lora_") == std::string::npos;
    const char* remedy = is_beside_adapter ? "If the adapter added tokens or saved its embeddings, merge it into its "
                                             "base with PEFT's merge_and_unload, and train the result"
                                           : "Use weights and a configuration that belong together";
    throw InputError(fmt::format("{}: tensor '{}' {}. {}.", files_.file_of(name).string(), name, cause, remedy));
  }

  const TensorFiles& files_;
  std::filesystem::path folder_;
  std::set<std::string> unseen_;
};

/// Transformers takes a decoder that was saved alone into its multimodal class, and the other way round.
TensorFiles under_names_of(const Architecture& model, const TensorFiles& files, const std::string& prefix) {
  const std::string alone = prefix + "model.", wrapped = alone + "language_model.";
  const bool is_wrapped =
      std::ranges::any_of(files.names(), [&](const auto& name) { return name.starts_with(wrapped); });
  if (is_wrapped == model.is_wrapped) return files;
  if (is_wrapped) return files.renamed(wrapped, alone);
  return files.renamed(alone, wrapped);
}

/// Experts may be stored as Transformers 5 has them in memory, or under their old names.
void take_names_of_experts(Architecture& model, const TensorFiles& files) {
  const std::vector<std::string> names = files.names();
  for (std::int64_t layer = 0; layer < model.depth(); ++layer) {
    for (SublayerSpec& sublayer : model.layers[layer]) {
      auto* experts = std::get_if<ExpertsSpec>(&sublayer.block);
      if (experts == nullptr || experts->is_transposed) continue;
      const std::string stack = fmt::format("{}{}{}", layer_prefix(model, layer), experts->names.experts, kGateUpStack);
      experts->has_old_names = !std::ranges::binary_search(names, stack);
    }
  }
}

WeightSource checked(TensorFiles files, const Architecture& model, const ParameterList& list,
                     const std::filesystem::path& folder) {
  Checker check(files, folder);
  WeightSource source;
  std::optional<DType> widest;
  for (const auto& unit : list) {
    for (const Parameter& parameter : unit) {
      for (const Piece& piece : parameter.pieces) {
        if (piece.format != Format::dense) {
          check.quantized(parameter, piece);
          continue;
        }
        const DType type = check.dense(parameter, piece);
        if (!parameter.is_vector() && (!widest || size_of(type) > size_of(*widest))) widest = type;
      }
      if (!parameter.second_name.empty()) check.repeated(parameter);
    }
  }
  source.unused = check.unused(model);
  source.widest_type = widest.value_or(DType::float32);
  source.files = std::move(files);
  return source;
}

}  // namespace

WeightSource open_model(const std::filesystem::path& folder, Architecture& model, bool is_tied) {
  TensorFiles files = under_names_of(model, TensorFiles::open_model(folder), "");
  take_names_of_experts(model, files);
  if (model.stored_format != Format::dense) {
    model.unquantized_names.clear();
    for (const std::string& name : files.names()) {
      if (files.as_stored(name).type == DType::uint8) continue;
      if (name.ends_with(".weight")) model.unquantized_names.push_back(module_name(name));
      if (name.ends_with(kGateUpStack) || name.ends_with(kDownStack)) model.unquantized_names.push_back(name);
    }
  }
  Architecture stored = model;
  stored.tied_head |= is_tied;
  WeightSource source = checked(std::move(files), stored, list_parameters(stored, stored.stored_format), folder);
  source.stored_format = stored.stored_format;
  return source;
}

WeightSource open_adapter(const std::filesystem::path& folder, const Architecture& model, const Adapter& adapter) {
  return checked(under_names_of(model, TensorFiles::open_adapter(folder), copy_name("")), model,
                 list_parameters(model, adapter), folder);
}

std::vector<Parameter> take_quantized(WeightSource& source) {
  if (!source.files || source.unused.empty() || source.stored_format == Format::dense) return {};
  Checker check(*source.files, source.files->file_of(source.unused.front()).parent_path());
  std::vector<Parameter> matrices;
  for (const std::string& name : source.unused) {
    const TensorHeader header = source.files->as_stored(name);
    if (header.type == DType::uint8 && (name.ends_with(".weight") || header.copied_type == "F8_E4M3"))
      matrices.push_back(check.undescribed(name, source.stored_format));
  }
  std::erase_if(source.unused, [&](const std::string& name) { return check.has_seen(name); });
  return matrices;
}

}  // namespace dpo
