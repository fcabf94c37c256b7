#pragma once

// Choosing experts, sorting by them, and the loss that balances them. ExpertKernels documents each.

#include "kernels/attention.hpp"
#include "kernels/experts.hpp"
#include "kernels/math/numbers.hpp"
#include "kernels/math/team.hpp"
#include "kernels/objective.hpp"

namespace dpo::math {

DPO_HOST_DEVICE float value_or(const Tensor& floats, std::int64_t index, float otherwise) {
  return floats.data ? *floats.row<float>(index) : otherwise;
}

/// What the chosen scores of a token are divided by.
DPO_HOST_DEVICE float chosen_total(const Routing& routing, std::int64_t token) {
  if (!routing.spec.renormalizes) return 1;
  float total = 0;
  for (std::int64_t k = 0; k < routing.spec.top_k; ++k)
    total += routing.scores.row<float>(token)[routing.choices.row<std::int32_t>(token)[k]];
  return total + 1e-20F;
}

/// Called with a token. It uses the exact exponential, since a last bit can change a choice.
struct Route {
  static constexpr std::int32_t kLastExpert = 0x7FFFFFFF;

  Routing routing;

  template <typename Team>
  DPO_HOST_DEVICE void operator()(std::int64_t token, const Team& team) const {
    const RouterSpec& spec = routing.spec;
    float* scores = routing.scores.row<float>(token);
    auto* choices = routing.choices.row<std::int32_t>(token);
    score(scores, team);
    team.meet();
    const std::uint64_t groups = best_groups(scores);
    std::uint64_t last = ~std::uint64_t{0};
    for (std::int64_t k = 0; k < spec.top_k; ++k) {
      last = best_below(last, scores, groups, team);
      if (team.lane == 0) choices[k] = kLastExpert - static_cast<std::int32_t>(last & kLastExpert);
    }
    team.meet();
    const float scale = spec.weight_scale / chosen_total(routing, token);
    for (std::int64_t k = team.lane; k < spec.top_k; k += Team::kSize)
      routing.weights.row<float>(token)[k] =
          scores[choices[k]] * scale * value_or(routing.expert_scales, choices[k], 1);
  }

  template <typename Team>
  DPO_HOST_DEVICE void score(float* scores, const Team& team) const {
    const std::int64_t experts = routing.spec.experts;
    const std::int64_t in_softmax = routing.spec.is_sigmoid ? 0 : experts;
    float top = -INFINITY, total = 0;
    for (std::int64_t e = team.lane; e < experts; e += Team::kSize) {
      scores[e] = scores[e] * routing.spec.logit_scale + value_or(routing.logit_bias, e, 0);
      top = fmaxf(top, scores[e]);
    }
    top = team.largest(top);
    for (std::int64_t e = team.lane; e < in_softmax; e += Team::kSize) total += scores[e] = expf(scores[e] - top);
    total = team.sum(total);
    for (std::int64_t e = team.lane; e < routing.scores.columns; e += Team::kSize)
      scores[e] = e < in_softmax ? scores[e] / total : 1 / (1 + expf(-scores[e]));
  }

  [[nodiscard]] DPO_HOST_DEVICE float biased(const float* scores, std::int64_t expert) const {
    return scores[expert] + value_or(routing.choice_bias, expert, 0);
  }

  /// A bit for each group that may be chosen from.
  [[nodiscard]] DPO_HOST_DEVICE std::uint64_t best_groups(const float* scores) const {
    const RouterSpec& spec = routing.spec;
    if (spec.top_groups == spec.groups) return ~std::uint64_t{0};
    const std::int64_t size = spec.experts / spec.groups;
    std::uint64_t taken = 0;
    for (std::int64_t k = 0; k < spec.top_groups; ++k) {
      std::int64_t best = -1;
      float best_sum = 0;
      for (std::int64_t group = 0; group < spec.groups; ++group) {
        if ((taken >> group & 1U) != 0) continue;
        float first = -INFINITY, second = -INFINITY;
        for (std::int64_t e = group * size; e < (group + 1) * size; ++e) {
          second = fmaxf(second, fminf(first, biased(scores, e)));
          first = fmaxf(first, biased(scores, e));
        }
        if (best < 0 || first + second > best_sum) best = group, best_sum = first + second;
      }
      taken |= std::uint64_t{1} << (best < 0 ? 0 : best);
    }
    return taken;
  }

  /// An expert's standing is its score's bits, and then its number counted down. No two are equal, even among NaNs.
  template <typename Team>
  [[nodiscard]] DPO_HOST_DEVICE std::uint64_t best_below(std::uint64_t last, const float* scores, std::uint64_t groups,
                                                         const Team& team) const {
    const auto experts = static_cast<std::int32_t>(routing.spec.experts);
    std::uint64_t best = 0;
    for (std::int32_t e = team.lane; e < experts; e += Team::kSize) {
      if (~groups != 0 && (groups >> (e * static_cast<std::int32_t>(routing.spec.groups) / experts) & 1U) == 0)
        continue;
      const auto bits = same_bits<std::uint32_t>(biased(scores, e));
      const std::uint64_t standing = std::uint64_t{bits >> 31 != 0 ? ~bits : bits | 1U << 31} << 32 | (kLastExpert - e);
      if (standing < last && standing > best) best = standing;
    }
    return team.largest(best);
  }
};

/// Called with a token.
template <typename T>
struct RouteBackward {
  Routing routing;
  Tensor places;
  RoutingGradients gradients;

  static DPO_HOST_DEVICE float sum_of(const Tensor& parts, std::int64_t row) {
    float sum = 0;
    for (std::int64_t part = 0; part < kRowParts; ++part) sum += parts.row<float>(row)[part];
    return sum;
  }

  template <typename Team>
  DPO_HOST_DEVICE void operator()(std::int64_t token, const Team& team) const {
    const RouterSpec& spec = routing.spec;
    float* scores = routing.scores.row<float>(token);
    float* d_scores = gradients.d_scores.row<float>(token);
    float* weights = routing.weights.row<float>(token);
    const auto* choices = routing.choices.row<std::int32_t>(token);

    const float total = chosen_total(routing, token), scale = spec.weight_scale / total;
    float through_total = 0;
    for (std::int64_t k = team.lane; k < spec.top_k; k += Team::kSize) {
      const float d_weight = sum_of(gradients.d_weights, places.row<std::int32_t>(token)[k]);
      d_scores[choices[k]] += d_weight * scale * value_or(routing.expert_scales, choices[k], 1);
      through_total += d_weight * weights[k] / total;
      weights[k] = d_weight * scale * scores[choices[k]];  // now the gradient of its expert's scale
    }
    through_total = team.sum(through_total);
    for (std::int64_t k = team.lane; spec.renormalizes && k < spec.top_k; k += Team::kSize)
      d_scores[choices[k]] -= through_total;
    team.meet();

    float mean = 0;
    for (std::int64_t e = team.lane; e < spec.experts; e += Team::kSize) mean += scores[e] * d_scores[e];
    mean = team.sum(mean);
    T* d_logits = gradients.d_logits.row<T>(token);
    for (std::int64_t e = team.lane; e < spec.experts; e += Team::kSize) {
      const float slope = spec.is_sigmoid ? (1 - scores[e]) * d_scores[e] : d_scores[e] - mean;
      narrow(d_logits[e], spec.logit_scale * scores[e] * slope);
      if (routing.expert_scales.data) scores[e] = 0;
    }
    if (gradients.d_gate.data && team.lane == 0) {
      const float gate = scores[spec.experts];
      narrow(d_logits[spec.experts], gate * (1 - gate) * sum_of(gradients.d_gate, token));
    }
    team.meet();
    for (std::int64_t k = team.lane; routing.expert_scales.data && k < spec.top_k; k += Team::kSize)
      scores[choices[k]] = weights[k];
  }
};

// A counting sort in three steps. Each cell has one writer, so the order needs no atomics, and repeats.

/// How many of the choices [first, end), counted through all tokens, fell on `expert`.
DPO_HOST_DEVICE std::int32_t times_chosen(const Routing& routing, std::int64_t expert, std::int64_t first,
                                          std::int64_t end) {
  const std::int32_t* choices = routing.choices.row<std::int32_t>() + first;
  std::int32_t count = 0;
  for (int i = 0; i < static_cast<int>(end - first); ++i) count += choices[i] == static_cast<int>(expert) ? 1 : 0;
  return count;
}

/// Called with a run of tokens and an expert.
struct CountChoices {
  Routing routing;
  Tensor counts;

  DPO_HOST_DEVICE void operator()(std::int64_t run, std::int64_t expert) const {
    const std::int64_t size = ExpertRows::kRunTokens * routing.spec.top_k, all = routing.choices.elements();
    counts.row<std::int32_t>(run)[expert] =
        times_chosen(routing, expert, run * size, (run + 1) * size < all ? (run + 1) * size : all);
  }
};

/// Called with a column of `counts`. Each becomes the sum of those above it, and `totals` get the sums of all.
struct SumsAbove {
  Tensor counts, totals;

  template <typename Team>
  DPO_HOST_DEVICE void operator()(std::int64_t column, const Team& team) const {
    const std::int64_t share = ceil_div(counts.rows, Team::kSize), first = team.lane * share;
    const std::int64_t end = first + share < counts.rows ? first + share : counts.rows;
    std::int32_t own = 0;
    for (std::int64_t row = first; row < end; ++row) own += counts.row<std::int32_t>(row)[column];
    std::int32_t above = team.sum_before(own);
    for (std::int64_t row = first; row < end; ++row) {
      std::int32_t& count = counts.row<std::int32_t>(row)[column];
      above += count;
      count = above - count;
    }
    if (team.lane == Team::kSize - 1) *totals.row<std::int32_t>(column) = above;
  }
};

/// Called with a token and one of its choices.
struct PlaceChoice {
  Routing routing;
  ExpertRows rows;

  DPO_HOST_DEVICE void operator()(std::int64_t token, std::int64_t k) const {
    const std::int64_t run = token / ExpertRows::kRunTokens, top_k = routing.spec.top_k;
    const std::int32_t expert = routing.choices.row<std::int32_t>(token)[k];
    if (expert < 0) return void(rows.places.row<std::int32_t>(token)[k] = -1);
    const std::int32_t row = *rows.offsets.row<std::int32_t>(expert) + rows.counts.row<std::int32_t>(run)[expert] +
                             times_chosen(routing, expert, run * ExpertRows::kRunTokens * top_k, token * top_k);
    rows.places.row<std::int32_t>(token)[k] = row;
    *rows.experts.row<std::int32_t>(row) = expert;
    *rows.weights.row<float>(row) = routing.weights.row<float>(token)[k];
  }
};

struct CountLoad {
  std::int32_t* load;
  const std::int32_t* offsets;

  DPO_HOST_DEVICE void operator()(std::int64_t expert) const { load[expert] += offsets[expert + 1] - offsets[expert]; }
};

/// Called with each expert of each segment. An example's segments follow each other, and the first adds up all of them.
struct Tally {
  Tensor tallies;
  Routing routing;
  CountedTokens tokens;
  Tensor segments;

  [[nodiscard]] DPO_HOST_DEVICE std::int32_t owner_of(std::int64_t segment) const {
    return *tokens.owners.row<std::int32_t>(segments.row<Segment>()[segment].first_key);
  }

  template <typename Team>
  DPO_HOST_DEVICE void operator()(std::int64_t index, const Team& team) const {
    const std::int64_t expert = index % routing.spec.experts, top_k = routing.spec.top_k;
    std::int64_t segment = index / routing.spec.experts;
    const std::int32_t owner = owner_of(segment);
    if (segment > 0 && owner_of(segment - 1) == owner) return;
    std::int32_t chosen = 0;
    double scores = 0;
    for (; segment < segments.rows && owner_of(segment) == owner; ++segment) {
      const Segment& own = segments.row<Segment>()[segment];
      for (std::int64_t token = own.first_key + team.lane; token < own.first_key + own.keys; token += Team::kSize) {
        const std::int32_t repeats = *tokens.repeats.row<std::int32_t>(token);
        scores += static_cast<double>(repeats) * routing.scores.row<float>(token)[expert];
        chosen += repeats * times_chosen(routing, expert, token * top_k, (token + 1) * top_k);
      }
    }
    chosen = team.sum(chosen), scores = team.sum(scores);
    if (team.lane != 0) return;
    tallies.row<float>(owner)[expert] += static_cast<float>(chosen);
    tallies.row<float>(owner)[routing.spec.experts + expert] += static_cast<float>(scores);
  }
};

/// Called with an example. Only P has a gradient, as in Transformers.
struct BalancingLoss {
  ExampleState* examples;
  Tensor tallies, d_score_sums;
  std::int64_t top_k;
  double weight;

  DPO_HOST_DEVICE void operator()(std::int64_t index) const {
    ExampleState& example = examples[index];
    const auto of_group = [&](std::int64_t column) {
      double sum = 0;
      for (std::int64_t i = example.group_begin; i < example.group_end; ++i) sum += tallies.row<float>(i)[column];
      return sum;
    };
    const std::int64_t experts = d_score_sums.columns;
    double rows = 0;
    for (std::int64_t e = 0; e < experts; ++e) rows += of_group(e) / static_cast<double>(top_k);
    example.router_loss = 0;
    for (std::int64_t e = 0; e < experts; ++e) {
      const double slope = rows > 0 ? static_cast<double>(experts) * of_group(e) / (rows * rows) : 0;
      example.router_loss += slope * of_group(experts + e);
      d_score_sums.row<float>(index)[e] =
          static_cast<float>(weight * (example.group_end - example.group_begin) * slope);
    }
  }
};

struct SpreadGradient {
  Tensor d_scores, d_score_sums;
  CountedTokens tokens;

  DPO_HOST_DEVICE void operator()(std::int64_t token, std::int64_t expert) const {
    d_scores.row<float>(token)[expert] = static_cast<float>(*tokens.repeats.row<std::int32_t>(token)) *
                                         d_score_sums.row<float>(*tokens.owners.row<std::int32_t>(token))[expert];
  }
};

}  // namespace dpo::math
