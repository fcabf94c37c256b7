#pragma once

#include "kernels/math/exchange.hpp"
#include "kernels/math/experts.hpp"

namespace dpo {

/// The experts' kernels for both back ends. See Formulas for what a Launcher has.
template <typename Launcher>
class ExpertFormulas final : public ExpertKernels {
 public:
  explicit ExpertFormulas(const Launcher& launcher) : launcher_(launcher) {}

  void route(const Routing& routing) override {
    math::in_teams(launcher_, "route", routing.scores.rows, math::Route{routing});
  }
  void route_backward(const Routing& routing, const ExpertRows& rows, const RoutingGradients& gradients) override {
    math::with_compute_type(gradients.d_logits.type, [&]<typename T>(T) {
      math::in_teams(launcher_, "route_backward", routing.scores.rows,
                     math::RouteBackward<T>{routing, rows.places, gradients});
    });
  }
  void sort(const Routing& routing, const ExpertRows& rows) override {
    const std::int64_t experts = routing.spec.experts;
    launcher_.grid("sort_count", rows.counts.rows, experts, math::CountChoices{routing, rows.counts});
    math::in_teams(launcher_, "sort_runs", experts, math::SumsAbove{rows.counts, rows.offsets});
    math::in_teams(launcher_, "sort_experts", 1,
                   math::SumsAbove{rows.offsets.top(experts), rows.offsets.row_range(experts, 1)});
    launcher_.grid("sort_place", routing.choices.rows, routing.spec.top_k, math::PlaceChoice{routing, rows});
  }
  void dispatch(const Tensor& out, const Tensor& tokens, const ExpertRows& rows) override {
    over_runs<math::Dispatch>("dispatch", tokens.top(rows.places.rows), out, tokens, rows.places);
  }
  void combine(const Tensor& tokens, const Tensor& input, const ExpertRows& rows, const Tensor& addend) override {
    over_runs<math::Combine>("combine", tokens, tokens, input, rows.places, addend);
  }
  void keep_choices(const Routing& to, const Routing& from, std::int64_t first, std::int64_t end) override {
    launcher_.grid("keep_choices", to.choices.rows, to.choices.columns, math::KeepChoices{to, from, first, end});
  }
  void add_runs(const Tensor& out, const Tensor& input, std::int64_t run_rows, const Tensor& addend) override {
    over_runs<math::AddRuns>("add_runs", out, out, input, run_rows, addend);
  }

  void glu(const Tensor& out, const WeightedGlu& glu) override {
    math::with_factors(glu, [&]<typename Factors>(Factors) {
      this->template over_runs<math::Weighted<Factors>::template Forward>("weighted_glu", out, out, glu);
    });
  }
  void glu_backward(const WeightedGlu& glu, const Tensor& d_out, const Tensor& d_weights) override {
    math::with_factors(glu, [&]<typename Factors>(Factors) {
      this->template over<math::Weighted<Factors>::template Backward>("weighted_glu_backward", d_out.type, d_out.rows,
                                                                      kRowParts, glu, d_out, d_weights);
    });
  }
  void biases_backward(const Tensor& d_out, const Tensor& biases, const ExpertRows& rows,
                       const Tensor& d_weights) override {
    over<math::BiasesBackward>("biases_backward", d_out.type, d_out.rows, kRowParts, d_out, biases, rows.experts,
                               d_weights, rows.filled());
  }
  void add_group_sums(const Tensor& sums, const Tensor& input, const Tensor& offsets, const Tensor& weights) override {
    math::with_compute_type(input.type, [&]<typename T>(T) {
      launcher_.grid("add_group_sums", offsets ? offsets.rows - 1 : 1, input.columns,
                     math::AddGroupSums<T>{sums, input, offsets, weights});
    });
  }
  void arrange_factors(const Tensor& by_expert, const Tensor& by_output, std::int64_t experts, bool is_back) override {
    over<math::ArrangeFactors>("arrange_factors", by_expert.type, by_output.rows / Launcher::kWidth, by_output.columns,
                               by_expert, by_output, static_cast<int>(experts), is_back);
  }

  void count_load(const Tensor& load, const ExpertRows& rows) override {
    launcher_.each("count_load", rows.offsets.rows - 1,
                   math::CountLoad{load.row<std::int32_t>(), rows.offsets.row<std::int32_t>()});
  }
  void tally(const Tensor& tallies, const Routing& routing, const CountedTokens& tokens,
             const Tensor& segments) override {
    math::in_teams(launcher_, "tally", segments.rows * routing.spec.experts,
                   math::Tally{tallies, routing, tokens, segments});
  }
  void balancing_loss(const Tensor& examples, const Tensor& tallies, const Tensor& d_score_sums, std::int64_t top_k,
                      double weight) override {
    launcher_.each("balancing_loss", examples.rows,
                   math::BalancingLoss{examples.row<ExampleState>(), tallies, d_score_sums, top_k, weight});
  }
  void spread_gradient(const Tensor& d_scores, const Tensor& d_score_sums, const CountedTokens& tokens) override {
    launcher_.grid("spread_gradient", d_scores.rows, d_scores.columns,
                   math::SpreadGradient{d_scores, d_score_sums, tokens});
  }

 private:
  template <template <typename, int> typename Formula, typename... Members>
  void over(const char* label, DType type, std::int64_t rows, std::int64_t columns, const Members&... members) {
    math::with_compute_type(
        type, [&]<typename T>(T) { launcher_.grid(label, rows, columns, Formula<T, Launcher::kWidth>{members...}); });
  }
  template <template <typename, int> typename Formula, typename... Members>
  void over_runs(const char* label, const Tensor& shape, const Members&... members) {
    over<Formula>(label, shape.type, shape.rows, shape.columns / Launcher::kWidth, members...);
  }

  Launcher launcher_;
};

}  // namespace dpo
