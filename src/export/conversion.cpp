#include "src/export/conversion.hpp"

#include <algorithm>
#include <map>
#include <memory>
#include <utility>

#include "src/load/loader.hpp"

namespace dpo {
namespace {

constexpr std::int64_t kBatchValues = std::int64_t{1} << 21;

Tensor vector_of(std::span<float> values) { return Tensor::dense(values.data(), DType::float32, std::ssize(values)); }

class Merger {
 public:
  Merger(const RankContext& context, const ModelSpec& model, WeightSource base, FloatTensors adapter,
         MergeRounding& rounding)
      : context_(context),
        settings_(model.adapter.value()),
        base_(std::move(base)),
        adapter_(std::move(adapter)),
        rounding_(rounding) {
    for (auto& unit : model.parameters()) {
      for (Parameter& parameter : unit) {
        for (const Piece& piece : std::exchange(parameter.pieces, {})) {
          headers.push_back({piece.name, DType::float32, parameter.shape_of(piece)});
          parameters_.emplace(piece.name, parameter).first->second.pieces = {piece};
        }
      }
    }
  }

  void read(const std::string& name, std::int64_t first, std::span<float> out) {
    if (adapter_.has(copy_name(name))) return adapter_.read(copy_name(name), first, out);
    if (name != held_name_) {
      load(parameters_.at(name));
      add_adapter(parameters_.at(name));
      held_name_ = name;
    }
    std::copy_n(held_.row<float>() + first, out.size(), out.data());
  }

  std::vector<TensorHeader> headers;

 private:
  /// Through the loader, so that a quantized base has the very values that were trained on.
  void load(const Parameter& parameter) {
    constexpr std::int64_t kStageBytes = 16 << 20;
    Backend& backend = context_.backend;
    const ModelLayout layout({{parameter}}, DType::float32);
    const UnitLayout& unit = layout.units.front();
    const StoredParameter& stored = unit.parameters.front();
    memory_.clear();
    const auto take = [&](std::int64_t bytes) {  // which is 0 for a piece that is read as it is stored
      return Tensor::dense(memory_.emplace_back(backend.allocate(Memory::device, bytes + 1)).get(), DType::uint8,
                           bytes);
    };
    const Tensor bytes = take(unit.shard_bytes(1));
    const Loader loader(context_, take(Loader::scratch_bytes(layout, {}, DType::float32)), take(kStageBytes));
    loader.load(unit, base_, Group::self, bytes);
    held_ = stored.matrix;
    held_.data = stored.is_quantized ? take(held_.bytes()).data : bytes.data;
    if (stored.is_quantized) backend.dequantize_rows(held_, {bytes, parameter.pieces.front().format, held_.rows}, 0);
  }

  void add_adapter(const Parameter& parameter) const {
    const Piece& piece = parameter.pieces.front();
    if (!is_adapted(settings_, piece)) return;
    const std::vector<float> before = sample();
    merge_lora(context_.host, held_, piece.first_row, target_of(parameter, piece), adapter_, settings_);
    const std::vector<float> after = sample(), stored_before = rounded(before), stored_after = rounded(after);
    for (std::size_t i = 0; i < after.size(); ++i) {
      if (after[i] == before[i]) continue;
      ++rounding_.changed;
      if (stored_after[i] == stored_before[i]) ++rounding_.undone;
    }
  }

  [[nodiscard]] std::vector<float> sample() const {
    constexpr std::int64_t kSampleValues = std::int64_t{1} << 16;
    return {held_.row<float>(), held_.row<float>() + std::min(kSampleValues, held_.elements())};
  }

  [[nodiscard]] std::vector<float> rounded(std::vector<float> values) const {
    std::vector<float> room(values.size());
    const Tensor stored = Tensor::dense(room.data(), rounding_.type, std::ssize(values));
    context_.host.convert(stored, vector_of(values));
    context_.host.convert(vector_of(values), stored);
    return values;
  }

  RankContext context_;
  Adapter settings_;
  WeightSource base_;
  FloatTensors adapter_;
  MergeRounding& rounding_;
  std::map<std::string, Parameter> parameters_;  ///< each with one piece
  std::vector<std::shared_ptr<std::byte>> memory_;
  std::string held_name_;
  Tensor held_;
};

}  // namespace

FloatTensors with_tied_head(FloatTensors adapter) {
  const std::string head = copy_name(kHeadWeight);
  const auto table = std::ranges::find_if(adapter.headers, [](const TensorHeader& header) {
    return header.shape.size() == 2 && header.name.find(".lora_") == std::string::npos;
  });
  if (adapter.has(head) || table == adapter.headers.end()) return adapter;
  adapter.read = [read = adapter.read, head, embedding = table->name](const std::string& name, std::int64_t first,
                                                                      std::span<float> out) {
    read(name == head ? embedding : name, first, out);
  };
  adapter.headers.push_back({head, table->type, table->shape});
  return adapter;
}

FloatTensors weights_of(const Checkpoint& checkpoint) {
  FloatTensors tensors;
  for (const auto& [name, tensor] : checkpoint.tensors) tensors.headers.push_back({name, DType::float32, tensor.shape});
  tensors.read = [reader = CheckpointReader(checkpoint)](const std::string& name, std::int64_t first,
                                                         std::span<float> out) mutable {
    reader.read(Quantity::weights, name, first, out);
  };
  return tensors;
}

FloatTensors merged(const RankContext& context, const ModelSpec& model, const WeightSource& base,
                    const FloatTensors& adapter, MergeRounding& rounding) {
  const auto merger = std::make_shared<Merger>(context, model, base, adapter, rounding);
  return {merger->headers, std::bind_front(&Merger::read, merger)};
}

void write_weights(const FloatTensors& tensors, Backend& host, const std::filesystem::path& folder,
                   const Storage& storage) {
  WeightsWriter writer(host, folder, tensors.headers, storage);
  std::vector<float> exact(kBatchValues);
  for (const TensorHeader& header : tensors.headers) {
    for (std::int64_t first = 0; first < header.elements(); first += kBatchValues) {
      const std::span values = std::span(exact).first(std::min(kBatchValues, header.elements() - first));
      tensors.read(header.name, first, values);
      writer.append(values);
    }
  }
  writer.finish();
}

}  // namespace dpo
