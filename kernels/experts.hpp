#pragma once

// What a mixture of experts does around its products, which are Backend::grouped_matmul. Nothing here is read by the
// host, and every sum has a fixed order.

#include <cstdint>

#include "kernels/gate.hpp"
#include "kernels/tensor.hpp"

namespace dpo {

/// How a router turns a token's logits into its experts and their weights.
struct RouterSpec {
  static constexpr std::int64_t kMostGroups = 64;

  std::int64_t experts = 0;
  std::int64_t top_k = 0;
  bool is_sigmoid = false;   ///< each score on its own, rather than a softmax
  bool renormalizes = true;  ///< the chosen scores, to a sum of 1
  float logit_scale = 1;
  float weight_scale = 1;
  std::int64_t groups = 1;  ///< of consecutive experts, which rank by the sum of their best two
  std::int64_t top_groups = 1;

  bool operator==(const RouterSpec&) const = default;
};

/// A router's work on some tokens.
struct Routing {
  RouterSpec spec;
  /// Float32 [tokens, experts]: logits, which route() turns into scores. One more column is a shared expert's gate.
  Tensor scores;
  Tensor choices;  ///< int32 [tokens, top_k], with no gaps. For sort(), -1 is none
  Tensor weights;  ///< float32 [tokens, top_k]
  // Optional, float32 [experts]:
  Tensor logit_bias;
  Tensor choice_bias;  ///< added to the scores for choosing alone
  Tensor expert_scales;
};

/// A row for each choice of each token, in the order of their experts, and for one expert in that of the tokens.
/// Where some choices are none, their places are -1, and the rows from filled() on are neither read nor written.
struct ExpertRows {
  static constexpr std::int64_t kRunTokens = 32;

  Tensor places;   ///< int32 [tokens, top_k]: each choice's row
  Tensor experts;  ///< int32 [rows]
  Tensor weights;  ///< float32 [rows]
  Tensor offsets;  ///< int32 [experts + 1]: where each one's rows start
  Tensor counts;   ///< int32 [runs of kRunTokens, experts], to work in

  /// int32 [1]
  [[nodiscard]] Tensor filled() const { return offsets.row_range(offsets.rows - 1, 1); }
};

/// A sum along a row is left in this many parts, so that neighbouring threads read neighbouring values.
constexpr std::int64_t kRowParts = 32;

/// weight * activation(gate) * up. The weight comes before the last product, whose result then need not be saved.
struct WeightedGlu {
  Gate activation = Gate::silu;
  /// gpt-oss's: gates and ups alternate, both are clamped, and it is weight * gate * sigmoid(1.702 gate) * (up + 1).
  bool is_clamped = false;
  Tensor projected;  ///< [rows, 2 x size]: the gates, then the ups
  Tensor weights;    ///< float32 [rows]; optional
  Tensor filled;     ///< see ExpertRows; optional
};

struct RoutingGradients {
  Tensor d_weights;  ///< float32 [rows, kRowParts], by ExpertRows
  Tensor d_gate;     ///< float32 [tokens, kRowParts], if there is a shared expert's gate
  Tensor d_scores;   ///< float32 [tokens, experts]: from the balancing loss, or zeros. It is overwritten
  Tensor d_logits;   ///< the result, with the columns of the scores
};

/// The tokens of a chunk, as the balancing loss counts them.
struct CountedTokens {
  Tensor owners;   ///< int32 [tokens]: its example in the wave
  Tensor repeats;  ///< int32 [tokens]: the sequences that it is in
};

/// They run on the compute stream. Tensors of no stated type have the model's.
class ExpertKernels {
 public:
  virtual ~ExpertKernels() = default;

  /// Among equal scores it takes the first. Whatever the logits, a token gets top_k different experts.
  virtual void route(const Routing& routing) = 0;
  /// It uses up `routing`: with expert_scales, the scores become each token's share in their gradient.
  virtual void route_backward(const Routing& routing, const ExpertRows& rows, const RoutingGradients& gradients) = 0;
  virtual void sort(const Routing& routing, const ExpertRows& rows) = 0;
  /// Copies each of `tokens` to its rows of `out`.
  virtual void dispatch(const Tensor& out, const Tensor& tokens, const ExpertRows& rows) = 0;
  /// tokens = the sum of each one's rows of `input` + addend (optional; may be `tokens`).
  virtual void combine(const Tensor& tokens, const Tensor& input, const ExpertRows& rows, const Tensor& addend) = 0;
  /// Copies the choices and weights. Choices outside [first, end), and those of tokens that `from` lacks, become none.
  virtual void keep_choices(const Routing& to, const Routing& from, std::int64_t first, std::int64_t end) = 0;
  /// out = the sum of the runs of `run_rows` that `input` consists of + addend (optional; may be `out`). `out` may have
  /// fewer rows than a run. All may be float32.
  virtual void add_runs(const Tensor& out, const Tensor& input, std::int64_t run_rows, const Tensor& addend) = 0;

  virtual void glu(const Tensor& out, const WeightedGlu& glu) = 0;
  /// Replaces the projections by their gradients. Adds to `d_weights`, float32 [rows, kRowParts], if there are any.
  virtual void glu_backward(const WeightedGlu& glu, const Tensor& d_out, const Tensor& d_weights) = 0;
  /// Adds to `d_weights` what they get through `biases` (float32 [experts x columns]) that they multiplied.
  virtual void biases_backward(const Tensor& d_out, const Tensor& biases, const ExpertRows& rows,
                               const Tensor& d_weights) = 0;
  /// Adds to float32 `sums` [groups x columns] the rows of each group, times their `weights` (optional). Without
  /// `offsets`, all rows are one group. `input` may be float32.
  virtual void add_group_sums(const Tensor& sums, const Tensor& input, const Tensor& offsets,
                              const Tensor& weights) = 0;
  /// Fills `by_expert` [experts x rank, outputs] with LoRA's B, which PEFT has `by_output` [outputs, rank x experts].
  /// Going back, it adds the first to the second. Both may be float32.
  virtual void arrange_factors(const Tensor& by_expert, const Tensor& by_output, std::int64_t experts,
                               bool is_back) = 0;

  /// Adds each expert's rows to `load`, int32 [experts].
  virtual void count_load(const Tensor& load, const ExpertRows& rows) = 0;
  /// Adds to each example's row of `tallies`, float32 [examples, 2 x experts], how often its tokens chose each expert,
  /// and then the sums of their scores. `segments` are the chunk's.
  virtual void tally(const Tensor& tallies, const Routing& routing, const CountedTokens& tokens,
                     const Tensor& segments) = 0;
  /// From the `tallies` of all layers, sets the router_loss of the `examples` (bytes of ExampleState) to their group's
  /// experts * sum(f * P). `d_score_sums`, float32 [examples, experts], get `weight` times its derivative by a
  /// score.
  virtual void balancing_loss(const Tensor& examples, const Tensor& tallies, const Tensor& d_score_sums,
                              std::int64_t top_k, double weight) = 0;
  /// d_scores = the `d_score_sums` of each token's example, times its repeats.
  virtual void spread_gradient(const Tensor& d_scores, const Tensor& d_score_sums, const CountedTokens& tokens) = 0;
};

}  // namespace dpo
