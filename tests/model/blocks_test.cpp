// One harness for all blocks: every golden family's decoder, on random weights.

#include <gtest/gtest.h>

#include <cmath>
#include <numeric>

#include "kernels/math/hash.hpp"
#include "src/batch/waves.hpp"
#include "src/data/example_store.hpp"
#include "src/model/decoder.hpp"
#include "src/zero/unit_layout.hpp"
#include "tests/support/files.hpp"

namespace dpo::test {
namespace {

/// Units in plain memory, as weights or as gradients.
class Store final : public Weights, public Gradients {
 public:
  Store(const ParameterList& list, std::int64_t lora_columns) : layout(list, DType::float32, lora_columns) {
    for (const UnitLayout& unit : layout.units) values_.emplace_back(unit.bytes / sizeof(float));
  }

  void prefetch(int /*unit*/) override {}
  UnitTensors acquire(int unit) override {
    return layout.units[unit].tensors_in(reinterpret_cast<std::byte*>(values_[unit].data()));
  }
  void release(int /*unit*/) override {}
  UnitTensors open(int unit) override { return acquire(unit); }
  void close(int /*unit*/, bool /*is_complete*/) override {}

  /// Calls visit(value, index) for each value of a parameter.
  template <typename Visit>
  void each(int unit, const Parameter& parameter, const Visit& visit) {
    const Tensor tensor = acquire(unit)[parameter.module].*parameter.member;
    for (std::int64_t i = 0; i < tensor.elements(); ++i)
      visit(tensor.row<float>(i / tensor.columns)[i % tensor.columns], i);
  }

  void draw() {
    std::uint64_t seed = 0;
    for (int unit = 0; unit < std::ssize(layout.units); ++unit) {
      for (const StoredParameter& stored : layout.units[unit].parameters) {
        const Parameter& parameter = stored.parameter;
        const float center = parameter.start == Start::ones ? 1 : 0;
        const float spread = parameter.is_vector()
                                 ? 0.3F
                                 : 1.5F / std::sqrt(static_cast<float>(parameter.shape_of(parameter.pieces[0]).back()));
        ++seed;
        each(unit, parameter, [&](float& value, std::int64_t i) {
          value = center + spread * (2 * math::uniform(math::hash(seed, i)) - 1);
        });
      }
    }
  }

  ModelLayout layout;

 private:
  std::vector<std::vector<float>> values_;
};

CutCompletion completion(std::int32_t tokens, std::int32_t first_scored = 0) {
  CutCompletion made{TokenIds(tokens), {{first_scored, tokens}}};
  for (std::int32_t i = 0; i < tokens; ++i) made.tokens[i] = 3 + (7 * tokens + 31 * i) % 200;
  return made;
}

/// One, two and three completions; a prefix that is longer than the windows, and those with no shared row.
const std::vector<CutExample> kExamples = {{completion(26).tokens, {completion(5), completion(1), completion(9, 4)}},
                                           {completion(3).tokens, {completion(4), completion(6)}},
                                           {completion(1).tokens, {completion(2), completion(3)}},
                                           {{}, {completion(7, 1)}}};

enum class Saving : std::uint8_t { all, selective, attention, none };

class Harness {
 public:
  Harness(const Architecture& model, bool has_lora, Saving saving, const std::vector<CutExample>& examples = kExamples,
          std::optional<Cutting> cutting = {})
      : backend_(make_portable_backend(1)),
        drops_(has_lora && saving == Saving::selective),
        lora_(has_lora ? std::optional(all_linear(model)) : std::nullopt),
        trained_list_(lora_ ? list_parameters(model, *lora_) : list_parameters(model)),
        lora_columns_(lora_columns_for(trained_list_)),
        base_(list_parameters(model), lora_columns_),
        adapter_(lora_ ? trained_list_ : ParameterList{}, 0),
        gradients_(trained_list_, 0) {
    base_.draw();
    adapter_.draw();
    pack(examples, cutting);
    const DecoderShape shape{.lora_columns = lora_columns_,
                             .wave = wave_.size,
                             .chunk = wave_.size,
                             .whole = wave_.whole,
                             .longest = 64,
                             .head_rows = 16,
                             .experts = {lora_ ? lora_->experts_rank() : 0},
                             .has_backward = true,
                             .trains_head = !has_lora,
                             .has_dropout = has_lora,
                             .saving_layers = saving >= Saving::attention ? 0 : model.depth(),
                             .attention_layers = saving == Saving::attention ? model.depth() - 1 : 0,
                             .is_selective = saving == Saving::selective,
                             .saves_head = saving == Saving::all,
                             .offloads_inputs = saving == Saving::attention};
    const Layers layers(model);
    Arena counter;
    const DecoderBuffers counted(counter, model, layers, shape);
    arena_ = {*backend_, counter.footprint()};
    decoder_.emplace(*backend_, model, DecoderBuffers(arena_, model, layers, shape));
  }

  std::vector<float> logps() {
    const Tensor scores = decoder_->forward(wave_, weights(), dropout());
    std::vector<float> all;
    for (std::int64_t row = 0; row < scores.rows; ++row) all.push_back(*scores.row<float>(row));
    return all;
  }

  /// Each parameter's gradient must give the slope of the loss along itself, and along a random direction.
  void expect_gradients_of_the_loss() {
    loss();
    for (std::int64_t row = 0; row < wave_.size.scored; ++row)
      *decoder_->d_logp(wave_).row<float>(row) = weight_of(row);
    decoder_->backward(wave_, weights(), dropout(), gradients_);
    for (int unit = 0; unit < std::ssize(trained_list_); ++unit) {
      for (const Parameter& parameter : trained_list_[unit]) {
        if (parameter.role != Role::buffer) expect_slope(unit, parameter);
      }
    }
  }

 private:
  static Adapter all_linear(const Architecture& model) {
    std::vector<std::string> notes;
    Adapter adapter{.rank = 3, .alpha = 1};
    set_targets(adapter, model, {"all-linear"},
                router_of(model).experts > 0 ? std::vector<std::string>{"experts.gate_up_proj", "experts.down_proj"}
                                             : std::vector<std::string>{},
                notes);
    for (const std::string& module : adapter.targets) {
      if (module.ends_with("up_proj")) adapter.sizes[module] = {2, 1.5};
    }
    return adapter;
  }
  static float weight_of(std::int64_t row) { return row % 3 == 0 ? -1.0F : 0.5F; }

  /// In two chunks, with an empty one between them; or in pieces.
  void pack(const std::vector<CutExample>& cut, std::optional<Cutting> cutting) {
    ExampleStore store;
    for (const CutExample& example : cut) store.add(example);
    examples_ = std::move(store).finish();
    WavePlan plan{.cutting = cutting};
    plan.chunks.resize(3);
    Extent size;
    for (const Example& example : examples_) {
      plan.chunks[size.examples < 2 || cutting ? 0 : 2].push_back(
          {&example, size.examples, {}, std::vector<CompletionState>(example.completions.size())});
      size = size + extent_of(example);
    }
    tables_.resize(WaveTables::in(nullptr, cutting ? cutting->share_of(size) : size).bytes);
    wave_ = pack_wave(plan, tables_.data(), tables_.data());
  }

  ModelWeights weights() { return lora_ ? ModelWeights(base_, &adapter_, &*lora_) : ModelWeights(base_); }
  [[nodiscard]] Dropout dropout() const { return {{}, 5, drops_ ? 0.2F : 0}; }

  double loss() {
    const std::vector<float> all = logps();
    double sum = 0;
    for (std::int64_t row = 0; row < std::ssize(all); ++row) sum += double{weight_of(row)} * all[row];
    return sum;
  }

  void expect_slope(int unit, const Parameter& parameter) {
    Store& trained = lora_ ? adapter_ : base_;
    std::vector<double> gradient, start;
    gradients_.each(unit, parameter, [&](float value, std::int64_t) { gradient.push_back(value); });
    trained.each(unit, parameter, [&](float value, std::int64_t) { start.push_back(value); });
    const double norm = std::sqrt(std::inner_product(gradient.begin(), gradient.end(), gradient.begin(), 0.0));
    const std::string& name = parameter.pieces.front().name;
    ASSERT_GT(norm, 0) << name;

    // The random part sees what the gradient leaves out, and the other keeps the slope above the rounding.
    std::vector<double> direction(gradient.size());
    for (std::size_t i = 0; i < direction.size(); ++i)
      direction[i] = gradient[i] / norm + (2 * math::uniform(math::hash(99, i)) - 1) / std::sqrt(direction.size());
    const auto loss_at = [&](double step) {
      trained.each(unit, parameter,
                   [&](float& value, std::int64_t i) { value = static_cast<float>(start[i] + step * direction[i]); });
      return step == 0 ? 0 : loss();
    };
    const double step = std::min(0.05, 0.02 / norm);
    const auto slope_over = [&](double reach) { return (loss_at(reach) - loss_at(-reach)) / (2 * reach); };
    const double measured = (4 * slope_over(step / 2) - slope_over(step)) / 3;  // Richardson's: the curvature cancels
    loss_at(0);
    constexpr double kLossRounding = 3e-5;
    EXPECT_NEAR(measured, std::inner_product(gradient.begin(), gradient.end(), direction.begin(), 0.0),
                0.01 * norm + kLossRounding / step)
        << name;
  }

  std::unique_ptr<Backend> backend_;
  bool drops_;
  std::optional<Adapter> lora_;
  ParameterList trained_list_;
  std::int64_t lora_columns_;
  Store base_, adapter_, gradients_;
  Examples examples_;
  std::vector<std::byte> tables_;
  Wave wave_;
  Arena arena_;
  std::optional<Decoder> decoder_;
};

class Blocks : public testing::TestWithParam<std::string> {};

TEST_P(Blocks, BackwardHasTheSlopesOfForward) {
  Architecture model = read_architecture(golden_path("models", GetParam()));
  model.padding_id = -1;                   // that row has a slope and no gradient
  for (LayerSpec& layer : model.layers) {  // the loss jumps where a choice changes, so all experts are chosen
    if (auto* block = std::get_if<ExpertsSpec>(&layer.back().block)) {
      block->router.top_k = block->router.experts;
      block->router.top_groups = block->router.groups;
    }
  }
  Harness(model, false, Saving::all).expect_gradients_of_the_loss();
  Harness(model, true, Saving::selective, kExamples, Cutting{7}).expect_gradients_of_the_loss();
  for (LayerSpec& layer : model.layers) layer.back().owns_unit = true;
  Harness(model, true, Saving::attention).expect_gradients_of_the_loss();
}

TEST_P(Blocks, ASharedPrefixScoresAsRepeatedOnesAndPiecesDo) {
  const Architecture model = read_architecture(golden_path("models", GetParam()));
  std::vector<CutExample> apart;
  for (const CutExample& example : kExamples) {
    for (CutCompletion whole : example.completions) {
      const auto shift = static_cast<std::int32_t>(example.prefix.size());
      whole.tokens.insert(whole.tokens.begin(), example.prefix.begin(), example.prefix.end());
      whole.scored = {{whole.scored[0].begin + shift, whole.scored[0].end + shift}};
      apart.push_back({{}, {whole}});
    }
  }
  const std::vector<float> shared = Harness(model, false, Saving::none).logps();
  const std::vector<float> repeated = Harness(model, false, Saving::none, apart).logps();
  ASSERT_EQ(shared.size(), repeated.size());
  const std::vector<float> in_pieces = Harness(model, false, Saving::none, kExamples, Cutting{2}).logps();
  ASSERT_EQ(shared.size(), in_pieces.size());
  for (std::size_t i = 0; i < shared.size(); ++i) {
    EXPECT_NEAR(shared[i], repeated[i], 1e-4) << "scored token " << i;
    EXPECT_NEAR(shared[i], in_pieces[i], 1e-4) << "scored token " << i;
  }
}

INSTANTIATE_TEST_SUITE_P(Families, Blocks, testing::ValuesIn(golden_families()),
                         [](const auto& model) { return label_of(model.param); });

}  // namespace
}  // namespace dpo::test
