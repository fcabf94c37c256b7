#pragma once

#include <algorithm>
#include <memory>
#include <stdexcept>
#include <utility>

#include "kernels/math/deltanet_advance.hpp"
#include "kernels/math/deltanet_summary.hpp"

namespace dpo {

/// DeltaNet for both back ends, around their own delta rule. See Formulas for what a Launcher has.
template <typename Launcher>
class DeltaNetFormulas final : public DeltaNet {
 public:
  DeltaNetFormulas(const Launcher& launcher, const DeltaNetShape& shape, const Tensor& workspace,
                   std::unique_ptr<deltanet::DeltaRule> rule)
      : launcher_(launcher), shape_(shape), arena_(workspace), workspace_(arena_, shape), rule_(std::move(rule)) {
    const DeltaNetSpec& spec = shape.spec;
    if (spec.convolution_width > DeltaNetSpec::kWidestConvolution || spec.key_size % 8 != 0 ||
        spec.value_size % 8 != 0 || spec.value_heads % spec.key_heads != 0) {
      throw std::logic_error("DeltaNet was given sizes that it has no kernel for");
    }
  }

  void convolve(const Convolution& convolution, const Tensor& out) override {
    const std::int64_t chunks = list_chunks(convolution.segments, false);
    math::with_compute_type(shape_.type, [&]<typename T>(T) {
      const std::int64_t runs = convolution.input.columns / math::ConvolutionWalk<T>::kWidth;
      if (out) launcher_.grid("convolve", chunks, runs, math::Convolve<T>{walk<T>(convolution), out});
      if (convolution.segments.carry.after == nullptr) return;
      launcher_.each("carry_inputs", runs, math::CarryInputs<T>{walk<T>(convolution)});
    });
  }

  void convolve_backward(const Convolution& convolution, const Tensor& d_out, const Tensor& d_input,
                         const Tensor& d_weight) override {
    const std::int64_t chunks = list_chunks(convolution.segments, true);
    const Tensor sums = d_weight ? chunk_sums(chunks, convolution.weight.elements()) : Tensor{};
    math::with_compute_type(shape_.type, [&]<typename T>(T) {
      const std::int64_t runs = d_out.columns / math::ConvolutionWalk<T>::kWidth;
      if (d_input) {
        launcher_.grid("convolve_backward", chunks, runs,
                       math::ConvolveBackward<T>{walk<T>(convolution), d_out, d_input, sums});
      }
      if (convolution.segments.carry.d_before == nullptr) return;
      launcher_.each("carry_inputs_back", runs, math::CarryInputsBack<T>{walk<T>(convolution), d_out});
    });
    add_up(d_weight, sums);
  }

  void delta_rule(const DeltaRuleInputs& inputs, const Tensor& out) override {
    const std::int64_t chunks = list_chunks(inputs.segments, false);
    if (chunks > 0) rule_->forward({inputs, chunks, out, {}}, workspace_);
  }

  void delta_rule_backward(const DeltaRuleInputs& inputs, const DeltaRuleGradients& gradients) override {
    const std::int64_t chunks = list_chunks(inputs.segments, true);
    if (chunks == 0) return;
    rule_->backward({inputs, chunks, {}, gradients}, workspace_);
    const std::int64_t heads = shape_.spec.value_heads;
    const Tensor sums = chunk_sums(chunks, 2 * heads);
    math::with_compute_type(shape_.type, [&]<typename T>(T) {
      launcher_.grid("decay_backward", chunks, heads,
                     math::DecayBackward<T>{workspace_.chunk_list(), inputs.a, workspace_.d_g, gradients.d_a,
                                            inputs.a_log.row<float>(), inputs.dt_bias.row<float>(), sums});
    });
    add_up(gradients.d_a_log, sums.column_range(0, heads));
    add_up(gradients.d_dt_bias, sums.column_range(heads, heads));
  }

  void summarize(const DeltaRuleInputs& inputs, const Tensor& summary) override {
    const math::StateOrder order(shape_);
    const auto repeated = [&](int row) {
      return Tensor{workspace_.spare_values.row_range(row, 1).data, shape_.type, inputs.v.rows, inputs.v.columns,
                    /*stride=*/0};
    };
    const Tensor zeros = repeated(0), out = repeated(1);
    math::with_compute_type(shape_.type, [&]<typename T>(T) {
      launcher_.each("zero_values", zeros.columns, math::ZeroValues<T>{zeros.row<T>()});
    });
    DeltaRuleInputs probe = inputs, own = inputs;
    probe.v = zeros;
    auto* state = summary.row<float>();
    for (int column = 0; column < order.rows; column += order.columns) {
      launcher_.each("probe_transition", order.floats, math::ProbeTransition{order, state, column});
      probe.segments.carry = {state, transitions_in(summary) + order.place_in_transitions({0, 0, column})};
      delta_rule(probe, out);
    }
    own.segments.carry = {.after = state};
    delta_rule(own, out);
  }

  void summarize_backward(const DeltaRuleInputs& inputs, const DeltaRuleGradients& gradients,
                          const Tensor& summary) override {
    const math::StateOrder order(shape_);
    DeltaRuleInputs own = inputs;
    own.segments.carry = {.d_before = summary.row<float>()};  // which does not depend on the state
    rule_->backward({own, list_chunks(own.segments, true), {}, gradients, /*wants_carry_only=*/true}, workspace_);
    launcher_.each("transpose_transitions", shape_.spec.summary_floats() - order.floats,
                   math::TransposeTransitions{order, transitions_in(summary)});
  }

  void follow(const Tensor& summary, const Tensor& start, Stream stream) override {
    const math::StateOrder order(shape_);
    launcher_.each("apply_transitions", order.floats,
                   math::ApplyTransitions{order, summary.row<float>(), transitions_in(summary), start.row<float>()},
                   stream);
  }

  void advance(const Convolution& convolution, const Tensor& convolved, const DeltaRuleInputs& inputs,
               const KeptStates& kept, const Tensor& out) override {
    const DeltaNetSpec& spec = shape_.spec;
    const std::int64_t segments = std::ssize(inputs.segments.on_host);
    for (const bool of_completions : {false, true}) {
      const math::AdvanceTurn turn{inputs.segments.on_device.row<Segment>(), kept, of_completions};
      if (std::ranges::none_of(inputs.segments.on_host, [&](const Segment& one) { return turn.takes(one); })) continue;
      math::with_compute_type(shape_.type, [&]<typename T>(T) {
        launcher_.grid("advance_convolution", segments, convolved.columns / math::ConvolutionWalk<T>::kWidth,
                       math::AdvanceConvolution<T>{turn, walk<T>(convolution), convolved});
        // A GPU thread has room for one column of a state, and a CPU core wants a vector.
        constexpr int kWidth = Launcher::kWidth > 1 ? 1 : 8, kReleasedKeySize = 128;
        const auto run = [&](const auto& rule) {
          launcher_.grid("advance_rule", segments, out.columns / kWidth, rule);
        };
        spec.key_size == kReleasedKeySize ? run(math::AdvanceRule<T, kWidth, kReleasedKeySize>{turn, inputs, out, spec})
                                          : run(math::AdvanceRule<T, kWidth, 0>{turn, inputs, out, spec});
      });
    }
  }

 private:
  /// Returns how many there are.
  std::int64_t list_chunks(const SegmentTable& segments, bool is_backward) {
    bool fits = std::ssize(segments.on_host) <= shape_.segments && (shape_.has_backward || !is_backward);
    std::int64_t chunks = 0;
    for (const Segment& segment : segments.on_host) {
      chunks += ceil_div(segment.keys, deltanet::kChunk);
      fits = fits && segment.first_key + segment.keys <= shape_.rows;
    }
    if (!fits) throw std::logic_error("DeltaNet was given more than it was planned for");
    launcher_.each("list_chunks", std::ssize(segments.on_host),
                   math::ListChunks{segments.on_device.row<Segment>(), workspace_.chunk_list(),
                                    workspace_.first_chunks.row<std::int32_t>()});
    return chunks;
  }

  [[nodiscard]] float* transitions_in(const Tensor& summary) const {
    return summary.row<float>() + shape_.spec.state_floats();
  }

  [[nodiscard]] Tensor chunk_sums(std::int64_t chunks, std::int64_t columns) const {
    return Tensor::dense(workspace_.chunk_sums.data, DType::float32, chunks, columns);
  }

  template <typename T>
  [[nodiscard]] math::ConvolutionWalk<T> walk(const Convolution& convolution) const {
    return {convolution.segments.on_device.row<Segment>(),
            std::ssize(convolution.segments.on_host),
            workspace_.chunk_list(),
            convolution.input,
            convolution.weight,
            convolution.segments.carry};
  }

  void add_up(const Tensor& total, const Tensor& sums) {
    if (total) launcher_.each("add_chunk_sums", sums.columns, math::AddChunkSums{total.row<float>(), sums});
  }

  Launcher launcher_;
  DeltaNetShape shape_;
  Arena arena_;
  deltanet::Workspace workspace_;
  std::unique_ptr<deltanet::DeltaRule> rule_;
};

}  // namespace dpo
