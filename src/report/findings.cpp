#include "src/report/findings.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "src/report/sample_findings.hpp"
#include "src/report/statistics.hpp"
#include "src/report/time_findings.hpp"

// docs/report.md lists the thresholds.

namespace dpo {
namespace {

using Verdict = std::optional<Finding>;

constexpr std::size_t kLinesShown = 8;

double late(const RunLog& run, std::string_view name) { return mean(last_quarter(run.train[name])); }
double early(const RunLog& run, std::string_view name) { return mean(first_quarter(run.train[name])); }

/// Such as "learning_rate (now 1e-06)".
template <typename Value, typename Part>
std::string option(const RunLog& run, std::string_view name, Value Part::*member) {
  return run.options ? fmt::format("{} (now {})", name, *run.options.*member) : std::string(name);
}
std::string learning_rate(const RunLog& run) { return option(run, "learning_rate", &TrainingOptions::learning_rate); }
std::string beta(const RunLog& run) { return option(run, "beta", &ObjectiveOptions::beta); }

std::string some_of(std::vector<std::string> items) {
  if (items.size() > kLinesShown) {
    items.resize(kLinesShown);
    items.emplace_back("...");
  }
  return fmt::format("{}", fmt::join(items, ", "));
}

/// Each step has other pairs. A reference that stays put, and that the policy starts as, takes that noise out.
bool measures_from_start(const RunLog& run) {
  const ObjectiveOptions objective = run.objective();
  return uses_reference(objective) && !objective.sync_ref_model &&
         std::abs(first_of(run.train["rewards/chosen"])) < objective.beta;
}

/// The data moves one answer against the other. When both drop at once, it was the update that damaged the model.
Verdict rate_too_high(const RunLog& run) {
  constexpr double kNatsPerToken = 1;
  if (!measures_from_start(run)) return {};
  const double scale = run.objective().beta;
  const auto per_token = [&](const std::string& side) {
    const auto rewards = run.train["rewards/" + side], lengths = run.train["lengths/" + side];
    std::vector<double> nats(std::min(rewards.size(), lengths.size()));
    for (std::size_t i = 0; i < nats.size(); ++i) nats[i] = rewards[i] / scale / lengths[i];
    return nats;
  };
  const auto fall = [](std::span<const double> nats, std::size_t i) {
    return std::fmin(median(nats.first(i).last(std::min(i, kFewestSteps))), 0) - nats[i];
  };
  const std::vector<double> chosen = per_token("chosen"), rejected = per_token("rejected");
  for (std::size_t i = 1; i < std::min(chosen.size(), rejected.size()); ++i) {
    if (!(fall(chosen, i) > kNatsPerToken && fall(rejected, i) > kNatsPerToken)) continue;
    return Finding{"rate_too_high", "The learning rate is too high",
                   fmt::format("At step {} both answers had suddenly become far less likely than in the steps before: "
                               "the chosen ones by {:.2g} nats a token, and the rejected ones by {:.2g}.",
                               run.train["step"][i], fall(chosen, i), fall(rejected, i)),
                   fmt::format("Lower {} to a third or a tenth, or raise warmup_steps.", learning_rate(run))};
  }
  return {};
}

Verdict likelihoods_falling(const RunLog& run) {
  const ObjectiveOptions objective = run.objective();
  const bool has_fixed_reference = uses_reference(objective) && !objective.sync_ref_model;
  if (!measures_from_start(run) && run.train.size() < 4 * kFewestSteps) return {};
  const auto change = [&](const std::string& side) {
    if (!has_fixed_reference) return late(run, "logps/" + side) - early(run, "logps/" + side);
    const std::string name = "rewards/" + side;
    return (late(run, name) - (measures_from_start(run) ? first_of(run.train[name]) : early(run, name))) /
           objective.beta;
  };
  const double chosen = change("chosen"), rejected = change("rejected");
  const double start = late(run, "logps/chosen") - chosen;
  if (!(chosen < -1 && chosen < 0.05 * start && rejected < 0)) return {};
  return Finding{
      "likelihoods_falling", "Both answers are becoming less likely",
      fmt::format("In the last quarter of the steps, chosen answers have lost {:.3g} nats (from {:.4g}) and "
                  "rejected ones {:.3g}. The probability goes to text that is in neither.",
                  -chosen, start, -rejected),
      fmt::format("Lower {}, raise {}, or hold the chosen answers up with {}.", learning_rate(run), beta(run),
                  is_kto(objective) ? "a higher desirable_weight"
                  : has_loss(objective, {"sft"})
                      ? "more weight for sft in loss_weights"
                      : fmt::format("loss_type: [{}, sft]", fmt::join(objective.loss_type, ", ")))};
}

Verdict overfitting(const RunLog& run) {
  const auto steps = run.eval["step"], accuracies = run.eval[run.accuracy_name()], losses = run.eval["loss"];
  if (accuracies.empty() || losses.empty() || steps.back() == 0) return {};
  // Before any training every margin is 0, which is as good as chance.
  double best = 0.5, best_step = 0, lowest_loss = first_of(run.train["loss"]);
  for (std::size_t i = 0; i + 1 < steps.size(); ++i) {
    if (accuracies[i] > best) best = accuracies[i], best_step = steps[i];
    lowest_loss = std::fmin(lowest_loss, losses[i]);
  }
  const double noise = std::fmax(0.03, 0.5 / std::sqrt(run.facts.last("eval_pairs")));
  const auto training = run.train[run.accuracy_name()];
  const std::size_t until_best = std::ranges::upper_bound(run.train["step"], best_step) - run.train["step"].begin();
  const double before = best_step == 0 ? 0.5 : mean(training.first(std::min(until_best, training.size())));
  const double now = late(run, run.accuracy_name());
  if (!(accuracies.back() < best - noise && losses.back() > lowest_loss && now > before && now > 0.6)) return {};
  // Learning pairs by heart takes a second visit, and leaves the others at chance.
  const bool is_reversed = accuracies.back() < 0.5 - 2 * noise, has_repeated = !(run.train.last("epoch") <= 1);
  const char* advice =
      is_reversed    ? "That is worse than chance: check that chosen and rejected mean the same in both sets. Lowering "
                       "num_train_epochs will not mend it."
      : has_repeated ? "Lower num_train_epochs or max_steps, or set load_best_model_at_end: true."
                     : "No pair was seen twice, so the sets differ: check that both come from one source and are "
                       "labelled by one rule.";
  return Finding{
      "overfitting",
      is_reversed ? "The evaluation pairs prefer the opposite of the training pairs"
                  : "Training accuracy rises while evaluation accuracy falls",
      fmt::format("Evaluation accuracy fell from {:.3f} {} to {:.3f} at step {}, and its loss rose from {:.4f} to "
                  "{:.4f}. Training accuracy went from {:.3f} to {:.3f}.",
                  best, best_step == 0 ? "(chance)" : fmt::format("at step {}", best_step), accuracies.back(),
                  steps.back(), lowest_loss, losses.back(), before, now),
      advice};
}

Verdict evaluation_overlap(const RunLog& run) {
  const double shared = run.facts.last("eval_pairs_trained_on"), all = run.facts.last("eval_pairs");
  if (!(shared > 0 && shared >= 0.01 * all)) return {};
  return Finding{"evaluation_overlap", "Evaluation prompts are also in the training set",
                 fmt::format("{} of the {} evaluation rows ({:.0f}%) have a prompt that was trained on. Their scores "
                             "show what the model remembers, and not what it does with new prompts.",
                             shared, all, 100 * shared / all),
                 "Remove those prompts from one of the two sets; dpo_hpc inspect names the first rows. Then score the "
                 "run again with dpo_hpc eval."};
}

/// For the objectives that have no accuracy.
Verdict evaluation_loss_rising(const RunLog& run) {
  const auto steps = run.eval["step"], losses = run.eval["loss"];
  if (trains_on_pairs(run.objective()) || losses.size() < 2) return {};
  const auto lowest = std::ranges::min_element(losses);
  const double before = early(run, "loss"), now = late(run, "loss");
  const double noise = 0.2 / std::sqrt(run.facts.last("eval_pairs"));
  if (!(losses.back() > *lowest + std::fmax(0.05 * *lowest, noise) && now < 0.95 * before)) return {};
  return Finding{"overfitting", "The training loss falls while the evaluation loss rises",
                 fmt::format("The evaluation loss rose from {:.4f} at step {} to {:.4f} at step {}. The training loss "
                             "went from {:.4f} to {:.4f}.",
                             *lowest, steps[lowest - losses.begin()], losses.back(), steps.back(), before, now),
                 run.train.last("epoch") <= 1
                     ? fmt::format("No row was seen twice. Check that both sets come from one source, or lower {}.",
                                   learning_rate(run))
                     : "Lower num_train_epochs or max_steps, or set load_best_model_at_end: true."};
}

/// KTO's authors advise that the desirable rows weigh 1 to 1.33 times the others. This is twice as far out.
Verdict labels_unbalanced(const RunLog& run) {
  constexpr std::size_t kFewestRows = 32;
  const auto labels = run.late_pairs["label"];
  if (labels.size() < kFewestRows || !run.options) return {};
  const double up = total(labels), down = static_cast<double>(labels.size()) - up;
  const double for_up = run.options->desirable_weight * up, for_down = run.options->undesirable_weight * down;
  if (for_up >= 0.5 * for_down && for_up <= 2.67 * for_down) return {};
  return Finding{
      "labels_unbalanced", "One label outweighs the other",
      fmt::format("Of the last {} rows, {} are desirable. With their weights, they make {:.0f}% of the loss's scale.",
                  labels.size(), up, 100 * for_up / (for_up + for_down)),
      up == 0 || down == 0 ? "KTO learns from both kinds of row. Check the labels with dpo_hpc inspect."
                           : fmt::format("Set desirable_weight: {:.3g} with undesirable_weight: 1.", down / up)};
}

/// The first reason that the numbers show for a loss that did not fall.
std::string why_nothing_was_learned(const RunLog& run, bool has_moved) {
  const TrainingOptions training = run.options.value_or(Options());
  // The same tokens in other rows of a matmul may round in another way.
  const auto is_same = [](double one, double other) { return std::abs(one - other) <= 1e-6 * std::abs(one); };
  if (std::ranges::equal(run.train["logps/chosen"], run.train["logps/rejected"], is_same) &&
      !run.train["logps/chosen"].empty()) {
    return "The two answers of every pair score the same, so they are the same tokens. dpo_hpc inspect shows whether "
           "the rows or a length limit made them so.";
  }
  if (mean(run.train["skipped"]) > 0.5) return "Most steps were skipped, and made no update. Mend that first.";
  if (has_moved && is_sft(run.objective())) return fmt::format("The loss has risen. Lower {}.", learning_rate(run));
  if (has_moved) {
    return fmt::format(
        "The model moves, but not towards the labels. Check with dpo_hpc inspect that they follow one "
        "rule; if they do, lower {}.",
        learning_rate(run));
  }
  if (const double reached = highest(run.train["learning_rate"]);
      run.options && reached < 0.1 * training.learning_rate) {
    return fmt::format("The warm-up has reached a rate of only {:.2g}. Lower warmup_steps or warmup_ratio.", reached);
  }
  if (training.max_grad_norm > 0 && training.max_grad_norm < 100 * training.adam_epsilon) {
    return fmt::format("Clipping leaves a gradient that Adam's epsilon drowns. Raise max_grad_norm (now {}).",
                       training.max_grad_norm);
  }
  return fmt::format(
      "Raise {} or num_train_epochs.{}", learning_rate(run),
      run.options && uses_lora(*run.options) ? " LoRA needs about ten times the rate of full tuning." : "");
}

Verdict nothing_learned(const RunLog& run) {
  const ObjectiveOptions objective = run.objective();
  if (run.train.size() < kFewestSteps || run.train.last("step") < 0.2 * run.facts.last("total_steps")) return {};
  // Where the policy starts as the reference, the first loss does not depend on the pairs, unless it has their
  // likelihood.
  const bool starts_equal = std::abs(first_of(run.train["rewards/margins"])) < 1e-4 && !has_loss(objective, {"sft"}) &&
                            objective.pref_ftx == 0;
  const double before = starts_equal ? first_of(run.train["loss"]) : early(run, "loss");
  const double now = late(run, "loss"), accuracy = late(run, run.accuracy_name());
  const double margin = late(run, run.margin_name());
  // A small beta, or a reference that follows the policy, hides progress from the loss.
  const auto lead = [&](auto part) { return part(run, "logps/chosen") - part(run, "logps/rejected"); };
  const bool has_learned = (accuracy > 0.65 && margin > std::min(0.05, objective.beta / 2)) ||
                           (objective.sync_ref_model && lead(late) > lead(early) + 1);
  if (!(now > before - 0.01 * std::abs(before)) || has_learned) return {};
  const bool has_moved = measures_from_start(run) && (std::abs(late(run, "rewards/chosen")) > objective.beta ||
                                                      (starts_equal && now > before + 0.05 * std::abs(before)));
  std::string evidence = fmt::format("The loss went from {:.4f} to {:.4f} in {} steps.", before, now, run.train.size());
  if (trains_on_pairs(objective)) {
    evidence += fmt::format(" In the last quarter of them the mean margin is {:.3g} and the accuracy {:.3f}.", margin,
                            accuracy);
  }
  return Finding{"nothing_learned", "Nothing was learned", evidence,
                 why_nothing_was_learned(run, has_moved || now > before + 0.5 * std::abs(before))};
}

Verdict loss_spike(const RunLog& run, bool was_thrown) {
  if (run.spikes.empty()) return {};
  const Spike& spike = run.spikes.front();
  std::string evidence = fmt::format("Step {} has a loss of {:.4g}, where the steps before it have {:.4g}.", spike.step,
                                     spike.loss, spike.usual_loss);
  const auto files = run.spike_pairs["file"], lines = run.spike_pairs["line"], losses = run.spike_pairs["loss"];
  std::vector<std::pair<double, std::string>> rows;
  for (std::size_t i = 0; i < std::min(lines.size(), losses.size()); ++i) {
    if (losses[i] >= 0.99 * spike.loss) rows.emplace_back(losses[i], run.place(files.empty() ? 0 : files[i], lines[i]));
  }
  std::ranges::sort(rows, std::greater());
  std::vector<std::string> worst, others;
  for (const auto& row : rows) worst.push_back(fmt::format("{} (loss {:.3g})", row.second, row.first));
  // Rows stand out only under a model that was ranking the others well.
  const auto steps = run.train["step"], accuracies = run.train[run.accuracy_name()];
  const std::size_t at =
      std::min<std::size_t>(std::ranges::lower_bound(steps, spike.step) - steps.begin(), accuracies.size());
  const bool blames_rows =
      !was_thrown && !worst.empty() &&
      (!trains_on_pairs(run.objective()) || mean(accuracies.first(at).last(std::min(at, kFewestSteps))) >= 0.75);
  if (blames_rows) evidence += fmt::format(" Its worst rows: {}.", some_of(worst));
  for (const Spike& other : std::span(run.spikes).subspan(1)) others.push_back(fmt::format("{}", other.step));
  if (!others.empty()) evidence += fmt::format(" Lower spikes, by step: {}.", some_of(others));
  const std::string gentler = fmt::format("{} or {}, or raise warmup_steps.", learning_rate(run),
                                          option(run, "max_grad_norm", &TrainingOptions::max_grad_norm));
  return Finding{"loss_spike", "The loss spiked", evidence,
                 (blames_rows ? "Read those rows. If they are sound, lower " : "No row stands out. Lower ") + gentler};
}

/// If every token chose the same experts, those would take all of the load.
Verdict router_collapsed(const RunLog& run) {
  constexpr double kWayThere = 0.9;
  const double busiest = late(run, "experts/share_busiest"), even = run.train.last("experts/share_even");
  if (!(even < 1 && busiest - even > kWayThere * (1 - even))) return {};
  const double first = first_of(run.train["experts/share_busiest"]);
  const bool was_so = first - even > kWayThere * (1 - even);
  return Finding{
      "router_collapsed", "A router has collapsed",
      fmt::format("In layer {}, nearly all tokens go to the same experts. Those take {:.0f}% of the load, where "
                  "an even share is {:.0f}%. In the first step the busiest took {:.0f}%.",
                  run.train.last("experts/busiest_layer"), 100 * busiest, 100 * even, 100 * first),
      was_so ? "It was so before any update. Check the model's weights, and that the rows are not all alike."
             : fmt::format("Lower {}, leave the routers out of LoRA's targets, or raise router_aux_loss_coef "
                           "if the family has that loss.",
                           learning_rate(run))};
}

Verdict skipped_steps(const RunLog& run) {
  std::vector<std::string> steps;
  const auto skipped = run.train["skipped"];
  for (std::size_t i = 0; i < skipped.size(); ++i) {
    if (skipped[i] > 0) steps.push_back(fmt::format("{}", run.train["step"][i]));
  }
  if (steps.empty()) return {};
  return Finding{"skipped_steps", "Steps were skipped",
                 fmt::format("{} of {} steps had a gradient that was not finite: {}.", steps.size(), skipped.size(),
                             some_of(steps)),
                 skipped.front() > 0
                     ? "The first came before any update, so the rate is not the cause. Check the rows that the job's "
                       "log names, and the model with dpo_hpc eval."
                     : fmt::format("Lower {}{}. The job's log names the rows.", learning_rate(run),
                                   is_dpo(run.objective()) ? " or " + beta(run) : "")};
}

Verdict reference_offset(const RunLog& run) {
  const double chosen = first_of(run.train["rewards/chosen"]), margin = first_of(run.train["rewards/margins"]);
  // Another model starts apart in any format.
  const bool is_other_model = run.options && !run.options->ref_model_name_or_path.empty() &&
                              run.options->ref_model_name_or_path != run.options->model_name_or_path;
  if (is_other_model || run.facts.last("formats_differ") != 1 || !(std::abs(chosen) + std::abs(margin) > 1e-4))
    return {};
  return Finding{
      "reference_offset", "The policy and its quantized reference start apart",
      fmt::format("The first loss is {:.4f}, where equal models give {} loss. "
                  "Before any update the chosen reward is {:.3g} and the margin {:.3g}.",
                  first_of(run.train["loss"]),
                  is_kto(run.objective()) ? "0.5 under the kto" : "ln 2 = 0.6931 under the sigmoid", chosen, margin),
      "Every margin carries this noise. ref_quantization: same removes it, and with "
      "precompute_ref_log_probs: true the reference takes no memory during training."};
}

Verdict length_bias(const RunLog& run) {
  constexpr std::size_t kFewestPairs = 16;
  const Records& pairs = run.late_pairs;
  const auto all = pairs["margin"], chosen = pairs["lengths/chosen"], rejected = pairs["lengths/rejected"];
  std::vector<double> margins, gaps;
  for (std::size_t i = 0; i < std::min({all.size(), chosen.size(), rejected.size()}); ++i) {
    if (!std::isfinite(all[i]) || chosen[i] == rejected[i]) continue;
    margins.push_back(all[i]);
    gaps.push_back(chosen[i] - rejected[i]);
  }
  const double mean_margin = mean(margins), mean_gap = mean(gaps);
  double products = 0, margin_squares = 0, gap_squares = 0, longer_wins = 0;
  for (std::size_t i = 0; i < margins.size(); ++i) {
    products += (margins[i] - mean_margin) * (gaps[i] - mean_gap);
    margin_squares += std::pow(margins[i] - mean_margin, 2);
    gap_squares += std::pow(gaps[i] - mean_gap, 2);
    if (margins[i] * gaps[i] > 0) ++longer_wins;
  }
  const double correlation = products / std::sqrt(margin_squares * gap_squares);
  const double longer_share = longer_wins / static_cast<double>(margins.size());
  const double share = correlation > 0 ? longer_share : 1 - longer_share;
  if (margins.size() < kFewestPairs || !(std::abs(correlation) >= 0.6 && share >= 0.85)) return {};
  // Only the pairs that are labelled against length can tell whether the model has learned anything else.
  std::size_t against = 0, as_labelled = 0;
  for (std::size_t i = 0; i < margins.size(); ++i) {
    if (gaps[i] * correlation < 0) ++against, as_labelled += margins[i] > 0 ? 1 : 0;
  }
  if (against >= 4 && 2 * as_labelled > against) return {};
  const ObjectiveOptions objective = run.objective();
  const bool is_discounted =
      is_reward(objective) || objective.ld_alpha || has_loss(objective, {"ipo", "sigmoid_norm", "simpo", "orpo"});
  return Finding{
      "length_bias", against >= 4 ? "Margins follow length" : "Length alone predicts the labels",
      fmt::format("In {:.0f}% of the last {} pairs the {} answer wins, and the margin correlates at {:.2f} "
                  "with the chosen answer's tokens less the rejected one's. {} are labelled the other way, "
                  "and the model follows the label in {} of those.",
                  100 * share, margins.size(), correlation > 0 ? "longer" : "shorter", correlation, against,
                  as_labelled),
      fmt::format(
          "Balance the lengths in the data{}.",
          is_discounted ? "" : ", or set ld_alpha: 0.5, which discounts the tokens past the shorter answer's end")};
}

Verdict text_cut(const RunLog& run) {
  const double cut = run.facts.last("cut_pairs"), dropped = run.facts.last("dropped_pairs");
  const double pairs = run.facts.last("pairs") + dropped;
  if (!(cut + dropped >= 0.1 * pairs)) return {};
  const std::int64_t limit = run.options ? run.options->max_length.value_or(0) : 0;
  // With no pair near the limit, it is not what dropped the others.
  const bool is_by_length = cut > 0 || (limit > 0 && run.options->truncation_mode == "drop");
  return Finding{
      "text_cut", is_by_length ? "Much text is cut by max_length" : "Many rows were dropped",
      fmt::format("Of {} {}s, {} reach max_length and lose what is past it, and {} were dropped: {:.0f}% in all.",
                  pairs, example_noun(run.objective()), cut, dropped, 100 * (cut + dropped) / pairs),
      is_by_length ? fmt::format("Raise max_length{}. dpo_hpc inspect shows the lengths.",
                                 limit > 0 ? fmt::format(" (now {})", limit) : "")
                   : "dpo_hpc inspect names the rows, and says why each has no token to score."};
}

Verdict mislabelled_pairs(const RunLog& run) {
  // Only a model that gets most pairs right is a witness against the others.
  const double accuracy = late(run, run.accuracy_name());
  if (!(accuracy >= 0.75) || run.median_margin < 0.05) return {};
  // A margin that the models' difference gives before any update says nothing of a label.
  const double offset = std::fmax(-first_of(run.train["margins/p0"]), first_of(run.train["margins/p100"]));
  std::vector<std::string> lines;
  for (const WorstPair& pair : run.worst_pairs) {
    // Each visit teaches the model the label, right or wrong, so only the first counts against it.
    const double clearly =
        std::fmax(0.25 * std::max(1.0, run.median_margin) / static_cast<double>(pair.visits), 2 * offset);
    if (pair.margin < -clearly)
      lines.push_back(fmt::format("{} (margin {:.3g})", run.place(pair.file, pair.line), pair.margin));
  }
  if (lines.empty()) return {};
  return Finding{
      "mislabelled_pairs", "Some pairs may be mislabelled",
      fmt::format("The model ranks {:.0f}% of pairs as labelled, with a median margin of {:.3g}, yet favours "
                  "the rejected answer in these rows: {}.",
                  100 * accuracy, run.median_margin, some_of(lines)),
      fmt::format(
          "Read them on the page, and swap or remove the wrong ones.{}",
          is_dpo(run.objective()) ? " If there are many, use loss_type: robust with label_smoothing: 0.1." : "")};
}

}  // namespace

std::vector<Finding> findings_of(const RunLog& run) {
  // A model that the rate has thrown about is no witness against the data, and explains its own loss.
  const Verdict thrown = rate_too_high(run), none;
  std::vector<Finding> findings = sample_findings_of(run);
  for (const Verdict& verdict :
       {thrown, likelihoods_falling(run), overfitting(run), evaluation_loss_rising(run), evaluation_overlap(run),
        labels_unbalanced(run), thrown ? none : nothing_learned(run), loss_spike(run, thrown.has_value()),
        skipped_steps(run), router_collapsed(run), reference_offset(run), thrown ? none : length_bias(run),
        text_cut(run), thrown ? none : mislabelled_pairs(run)}) {
    if (verdict) findings.push_back(*verdict);
  }
  std::ranges::move(time_findings_of(run), std::back_inserter(findings));
  return findings;
}

}  // namespace dpo
