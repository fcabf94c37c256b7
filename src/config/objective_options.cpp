#include "src/config/objective_options.hpp"

namespace dpo {
namespace {

bool has_sigmoid(const Options& o) { return has_loss(o, {"sigmoid", "sigmoid_norm"}); }

bool smooths_labels(const Options& o) {
  return has_loss(o, {"robust", "exo_pair", "aot", "aot_unpaired", "simpo"}) || (o.smooth_sigmoid && has_sigmoid(o));
}

bool reads_divergence(const Options& o) {
  return has_loss(o, {"sigmoid", "hinge", "ipo", "exo_pair", "nca_pair", "robust", "bco_pair", "sppo_hard", "apo_down",
                      "discopop", "sigmoid_norm"});
}

}  // namespace

std::vector<OptionSpec> objective_options() {
  return {
      {.name = "beta",
       .member = &Options::beta,
       .help = "The higher, the closer the policy stays to the reference.",
       .range = kPositive},
      {.name = "loss_type",
       .member = &Options::loss_type,
       .help = "The loss, or several to add up. sigmoid is DPO's own; simpo and orpo load no reference.",
       .choices = {"sigmoid", "hinge", "ipo", "exo_pair", "nca_pair", "robust", "bco_pair", "sppo_hard", "aot",
                   "aot_unpaired", "apo_zero", "apo_down", "discopop", "sft", "sigmoid_norm", "simpo", "orpo"}},
      {.name = "loss_weights",
       .member = &Options::loss_weights,
       .help = "A weight for each loss. Unset, 1 each.",
       .range = kNotNegative},
      {.name = "label_smoothing",
       .member = &Options::label_smoothing,
       .help = "The share of preferences taken to be flipped.",
       .range = kBelowOne,
       .needs = {"loss_type robust, exo_pair, aot, aot_unpaired or simpo, or smooth_sigmoid: true", smooths_labels}},
      {.name = "smooth_sigmoid",
       .member = &Options::smooth_sigmoid,
       .help = "Apply label_smoothing to the sigmoid losses too, as TRL 0.24, LLaMA-Factory and open-instruct do.",
       .needs = {"label_smoothing, and loss_type sigmoid or sigmoid_norm",
                 [](const Options& o) { return o.label_smoothing > 0 && has_sigmoid(o); }}},
      {.name = "pref_ftx",
       .member = &Options::pref_ftx,
       .help = "Add this much of the chosen answer's mean negative log-probability to each pair's loss.",
       .range = kNotNegative,
       .alias = "dpo_ftx"},
      {.name = "simpo_gamma",
       .member = &Options::simpo_gamma,
       .help = "The margin by which SimPO wants the chosen answer's reward to lead.",
       .needs = {"loss_type: simpo", [](const Options& o) { return has_loss(o, {"simpo"}); }}},
      {.name = "f_divergence_type",
       .member = &Options::f_divergence_type,
       .help = "The divergence that holds the policy to the reference (f-DPO).",
       .choices = {"reverse_kl", "forward_kl", "js_divergence", "alpha_divergence"},
       .needs = {"a loss_type other than aot, aot_unpaired, apo_zero, sft, simpo and orpo", reads_divergence}},
      {.name = "f_alpha_divergence_coef",
       .member = &Options::f_alpha_divergence_coef,
       .help = "The alpha of that divergence; 1 gives reverse_kl.",
       .needs = {"f_divergence_type: alpha_divergence",
                 [](const Options& o) { return o.f_divergence_type == "alpha_divergence"; }}},
      {.name = "ld_alpha",
       .member = &Options::ld_alpha,
       .help = "The weight of an answer's tokens past the length of the shorter answer (LD-DPO).",
       .range = kFraction},
      {.name = "use_weighting",
       .member = &Options::use_weighting,
       .help = "Weight a pair by how likely the policy finds its answers (WPO)."},
      {.name = "discopop_tau",
       .member = &Options::discopop_tau,
       .help = "The temperature at which DiscoPOP blends its logistic and exponential parts.",
       .range = kPositive,
       .needs = {"loss_type: discopop", [](const Options& o) { return has_loss(o, {"discopop"}); }}},
  };
}

}  // namespace dpo
