#include "src/model/blocks/per_layer_inputs.hpp"

#include <cmath>
#include <numbers>

#include "src/model/blocks/block.hpp"

namespace dpo {
namespace {

constexpr float kMix = std::numbers::sqrt2_v<float> / 2;

class PerLayerInputs final : public Block {
 public:
  PerLayerInputs(const PerLayerInputsSpec& spec, std::int64_t hidden_size, const NormStyle& norm)
      : spec_(spec), hidden_size_(hidden_size), columns_(spec.layers * spec.size), norm_(norm) {}

  enum Modules : std::uint8_t { kProjection, kNorm };
  [[nodiscard]] std::vector<Module> modules() const override {
    std::vector<Module> list = {
        linear_module({{spec_.decoder + ".per_layer_model_projection", columns_}}, hidden_size_, false),
        norm_module(spec_.decoder + ".per_layer_projection_norm", spec_.size, norm_)};
    for (Module& module : list) module.has_full_name = true;
    return list;
  }

  enum Activations : std::uint8_t { kProjected, kScales, kRows };
  [[nodiscard]] std::vector<Activation> activations() const override {
    return {{Lifetime::saved, columns_},
            {Lifetime::saved, spec_.layers, Cells::floats},
            {Lifetime::scratch, columns_, Cells::with_lora_columns}};  // the norm's output, or a gradient
  }

  [[nodiscard]] BlockCost cost() const override { return {.values_moved = static_cast<double>(9 * columns_)}; }
  [[nodiscard]] BlockMemory memory(const DecoderShape& /*shape*/) const override {
    return {.shared_name = kPerLayerInputs, .shared_columns = columns_};
  }

  void forward(const BlockCall& call, const Tensor& x, const Tensor& out, const Tensor& addend) const override {
    Backend& backend = call.backend;
    const Tensor inputs = call.shared(kPerLayerInputs).value;
    call.linear(kProjection, x, call[kProjected]);
    backend.normalize(norm(call), call[kRows]);
    if (!call.is_repeated) {  // else the forward pass has already put u in the rows' place
      backend.scale_add(inputs, embedding_scale(), inputs, call[kRows]);
      backend.scale_add(inputs, kMix, inputs, {});
    }
    if (out) backend.scale_add(out, 1, addend, {});
  }

  void recompute(const BlockCall& call, const Tensor& x) const override { call.linear(kProjection, x, {}); }

  void backward(const BlockCall& call, const Tensor& x, const Tensor& /*d_out*/, const Tensor& dx) const override {
    Backend& backend = call.backend;
    const Tensor d_inputs = call.shared(kPerLayerInputs).gradient;
    backend.scale_add(d_inputs, kMix, d_inputs, {});
    backend.normalize_backward(norm(call), d_inputs, {}, call[kRows], call.d_weight(kNorm));
    backend.scale_add(d_inputs, embedding_scale(), d_inputs, {});
    call.linear_backward(kProjection, x, call[kRows], dx);
  }

 private:
  [[nodiscard]] float embedding_scale() const { return std::sqrt(static_cast<float>(spec_.size)); }
  /// Dividing its input by sqrt(hidden_size) is the same as multiplying its epsilon by hidden_size.
  [[nodiscard]] Norm norm(const BlockCall& call) const {
    return {call[kProjected], call.weight(kNorm), call[kScales], norm_.epsilon * static_cast<float>(hidden_size_),
            norm_.offset};
  }

  PerLayerInputsSpec spec_;
  std::int64_t hidden_size_, columns_;
  NormStyle norm_;
};

class PerLayerGate final : public Block {
 public:
  PerLayerGate(std::int64_t size, std::int64_t hidden_size) : size_(size), hidden_size_(hidden_size) {}

  enum Modules : std::uint8_t { kGate, kProjection };
  [[nodiscard]] std::vector<Module> modules() const override {
    return {linear_module({{"per_layer_input_gate", size_}}, hidden_size_, false),
            linear_module({{"per_layer_projection", hidden_size_}}, size_, false)};
  }

  enum Activations : std::uint8_t { kGates, kGated, kDGated };
  [[nodiscard]] std::vector<Activation> activations() const override {
    return {{Lifetime::saved, size_, Cells::with_lora_columns},
            {Lifetime::saved, size_, Cells::with_lora_columns},
            {Lifetime::gradient, size_}};
  }

  [[nodiscard]] BlockCost cost() const override { return {.values_moved = static_cast<double>(3 * size_)}; }

  void forward(const BlockCall& call, const Tensor& x, const Tensor& out, const Tensor& addend) const override {
    call.linear(kGate, x, call[kGates]);
    call.backend.glu(call[kGated], {Gate::gelu, call[kGates], slice(call, call.shared(kPerLayerInputs).value)});
    call.linear(kProjection, call[kGated], out, addend);
  }

  void recompute(const BlockCall& call, const Tensor& x) const override { call.linear(kGate, x, {}); }

  void backward(const BlockCall& call, const Tensor& x, const Tensor& d_out, const Tensor& dx) const override {
    const SharedActivation inputs = call.shared(kPerLayerInputs);
    call.linear_backward(kProjection, call[kGated], d_out, call[kDGated]);
    call.backend.glu_backward({Gate::gelu, call[kGates], slice(call, inputs.value)}, call[kDGated], call[kGates],
                              slice(call, inputs.gradient));
    call.linear_backward(kGate, x, call[kGates], dx);
  }

 private:
  [[nodiscard]] Tensor slice(const BlockCall& call, const Tensor& all) const {
    return all.column_range(call.layer * size_, size_);
  }

  std::int64_t size_, hidden_size_;
};

}  // namespace

std::unique_ptr<Block> make_block(const PerLayerInputsSpec& spec, std::int64_t hidden_size, const NormStyle& norm) {
  return std::make_unique<PerLayerInputs>(spec, hidden_size, norm);
}

std::unique_ptr<Block> make_block(const PerLayerGateSpec& spec, std::int64_t hidden_size, const NormStyle& /*norm*/) {
  return std::make_unique<PerLayerGate>(spec.size, hidden_size);
}

}  // namespace dpo
