#include <thread>

#include "io/hdf5/file.hpp"
#include "tests/report/runs.hpp"

namespace dpo::test {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;

Words kinds_of(const Json& report) {
  Words kinds;
  for (const Json& finding : report["findings"]) kinds.push_back(finding["kind"]);
  return kinds;
}

void expect_finding(const Json& report, const std::string& kind, const std::string& evidence,
                    const std::string& advice) {
  for (const Json& finding : report["findings"]) {
    if (finding["kind"] != kind) continue;
    EXPECT_THAT(finding["evidence"].get<std::string>(), HasSubstr(evidence));
    EXPECT_THAT(finding["advice"].get<std::string>(), HasSubstr(advice));
    return;
  }
  ADD_FAILURE() << "no " << kind << " in " << report.dump(1);
}

struct Fault {
  std::string kind;
  Answers answers;
  Words options;
  std::string evidence, advice;
};
void PrintTo(const Fault& fault, std::ostream* out) { *out << fault.kind; }

std::array<std::string, 2> nearly_equal(int /*row*/) {
  return {" Tell me if you want more detail. Yes", " Tell me if you want more detail. No"};
}

std::array<std::string, 2> padded(int row) {
  std::string longer = " Yes.";
  for (int i = 0; i <= row % 6; ++i) longer += " And more.";
  return {longer, " Yes."};
}

class Objective : public Runs {};

TEST_F(Objective, SftThatLearnsByHeartIsFoundAndASoundRunIsNot) {
  write_pairs("pairs.jsonl", 8, polite);
  scratch_.write("rude.jsonl", R"({"prompt": "Q9:", "completion": " Ugh, stop asking."})");
  scratch_.write("more.jsonl", R"({"prompt": "Q9:", "completion": " I am glad to help."})");
  const Words sft = {"--objective", "sft", "--eval_strategy", "steps", "--eval_steps",       "2",
                     "--max_steps", "6",   "--learning_rate", "1e-3",  "--eval_dataset_name"};
  train("run", sft + Words{"rude.jsonl"});
  expect_finding(report_json("run"), "overfitting", "The evaluation loss rose", "num_train_epochs");
  train("sound", sft + Words{"more.jsonl"});
  EXPECT_THAT(kinds_of(report_json("sound")), ::testing::IsEmpty());
  EXPECT_THAT(report({"sound"}).out, HasSubstr("token accuracy"));
}

TEST_F(Objective, KtoWithUnevenWeightsIsFoundAndEvenOnesAreNot) {
  write_pairs("pairs.jsonl", 16, polite);
  const Words kto = {"--objective", "kto", "--shuffle", "--global_batch_size", "16", "--max_steps", "4"};
  train("run", kto + Words{"--desirable_weight", "5"});
  expect_finding(report_json("run"), "labels_unbalanced", "16 are desirable", "desirable_weight: 1 ");
  train("sound", kto);
  EXPECT_THAT(kinds_of(report_json("sound")), ::testing::Not(::testing::Contains("labels_unbalanced")));
}

class Provoked : public Runs, public ::testing::WithParamInterface<Fault> {};

TEST_P(Provoked, InARealRun) {
  const Fault& fault = GetParam();
  write_pairs("pairs.jsonl", 48, fault.answers);
  write_pairs("rude.jsonl", 8, rude);
  train("run", fault.options);
  expect_finding(report_json("run"), fault.kind, fault.evidence, fault.advice);
}

INSTANTIATE_TEST_SUITE_P(
    Findings, Provoked,
    ::testing::Values(
        Fault{"likelihoods_falling", nearly_equal, {"--learning_rate", "2e-3", "--beta", "0.01"}, "nats", "now 0.002"},
        Fault{"length_bias", padded, {}, "the longer answer wins", "ld_alpha"},
        Fault{"overfitting", polite, {"--eval_dataset_name", "rude.jsonl"}, "to 0.000 at step 12", "num_train_epochs"},
        Fault{"evaluation_overlap",
              polite,
              {"--eval_dataset_name", "pairs.jsonl", "--max_steps", "1"},
              "48 of the 48",
              "inspect"},
        Fault{"nothing_learned",
              polite,
              {"--learning_rate", "1e-9", "--max_steps", "6"},
              "0.6931",
              "Raise learning_rate"},
        Fault{"loss_spike",
              [](int row) { return row == 41 || row == 42 ? rude(row) : polite(row); },
              {"--beta", "0.5"},
              "line 42 (loss",
              "max_grad_norm"},
        Fault{
            "reference_offset", polite, {"--ref_quantization", "nf4", "--max_steps", "1"}, "ln 2", "ref_quantization"},
        Fault{"text_cut", polite, {"--max_length", "16", "--max_steps", "1"}, "Of 48 pairs", "max_length (now 16)"},
        Fault{"mislabelled_pairs",
              [](int row) { return row == 37 ? rude(row) : polite(row); },
              {},
              "rows: line 38 (",
              "robust"}),
    ::testing::PrintToStringParamName());

/// A run whose numbers look like those of a fault that it does not have.
struct Decoy {
  std::string name;
  Answers answers;
  Words options;
  std::string never;  ///< in any finding
  std::string cause;  ///< in one of them, if there is one to find
};
void PrintTo(const Decoy& decoy, std::ostream* out) { *out << decoy.name; }

class Decoyed : public Runs, public ::testing::WithParamInterface<Decoy> {};

TEST_P(Decoyed, NamesTheCauseThatTheNumbersSupport) {
  const Decoy& decoy = GetParam();
  write_pairs("pairs.jsonl", 48, decoy.answers);
  write_pairs("rude.jsonl", 8, rude);
  train("run", Words{"--max_steps", "6"} + decoy.options);
  const std::string findings = report_json("run")["findings"].dump(1);
  EXPECT_THAT(findings, ::testing::Not(HasSubstr(decoy.never)));
  EXPECT_THAT(findings, HasSubstr(decoy.cause));
}

INSTANTIATE_TEST_SUITE_P(
    Findings, Decoyed,
    ::testing::Values(
        Decoy{"HugeRate", polite, {"--learning_rate", "0.1"}, "rows", "rate_too_high"},
        Decoy{"SmallBeta", polite, {"--beta", "1e-4"}, "nothing_learned", ""},
        Decoy{"FollowingReference",
              polite,
              {"--sync_ref_model", "--ref_model_sync_steps", "1", "--ref_model_mixup_alpha", "1"},
              "nothing_learned",
              ""},
        Decoy{"IdenticalAnswers",
              [](int row) {
                return std::array{polite(row)[0], polite(row)[0]};
              },
              {},
              "Raise learning_rate",
              "the same tokens"},
        Decoy{"LongWarmUp",
              polite,
              {"--warmup_steps", "1000000", "--lr_scheduler_type", "linear"},
              "Raise learning_rate",
              "Lower warmup_steps"},
        Decoy{"TinyClipping", polite, {"--max_grad_norm", "1e-12"}, "Raise learning_rate", "Raise max_grad_norm"},
        Decoy{"ReversedEvaluation",
              polite,
              {"--eval_dataset_name", "rude.jsonl"},
              "load_best_model_at_end",
              "mean the same in both sets"},
        Decoy{"OtherReference",
              polite,
              {"--ref_model_name_or_path", golden_dir() / "models/llama-ref", "--ref_quantization", "nf4",
               "--max_steps", "1"},
              "reference_offset",
              ""}),
    ::testing::PrintToStringParamName());

using Findings = Runs;

/// Such a run is chaotic, so its log is kept and not made again.
TEST_F(Findings, RowsThatAHighRateThrewAboutAreNotMislabelled) {
  std::filesystem::copy(source_dir() / "tests/report/high-rate", scratch_ / "run");
  const Json json = report_json("run");
  expect_finding(json, "rate_too_high", "nats a token", "Lower learning_rate (now 0.1)");
  EXPECT_THAT(kinds_of(json), ::testing::Not(::testing::Contains("mislabelled_pairs")));
}

TEST_F(Findings, AHealthyRunHasNone) {
  write_pairs("pairs.jsonl", 48, polite);
  write_pairs("held_out.jsonl", 8, polite, 48);
  // One rank: on a busy machine, two would rightly be told that they wait for each other.
  train("run", {"--eval_dataset_name", "held_out.jsonl", "--eval_on_start"});
  const Json json = report_json("run");
  EXPECT_THAT(kinds_of(json), ElementsAre()) << json.dump(1);
  EXPECT_EQ(json["summary"]["eval_rewards/accuracies"], 1);
  EXPECT_THAT(report({"run"}).out, HasSubstr("No findings."));
}

TEST_F(Findings, NameTheRankThatHasAllTheWork) {
  write_pairs("pairs.jsonl", 2, [](int row) { return std::array{polite(row)[0], std::string(300, '7')}; });
  const Running job({"--config", "base.yaml", "--output_dir", "run", "--max_steps", "1000000", "--global_batch_size",
                     "1", "--use_peft", "--logging_first_step", "--context_parallel", "1"},
                    2, scratch_.path());
  job.await("loss");
  // The finding waits for 2 s to be lost, which takes as many steps as this machine needs.
  Json json = report_json("run");
  while (std::ranges::count(kinds_of(json), "slow_rank") == 0 && json["summary"].value("seconds", 0.0) < 60) {
    ASSERT_TRUE(job.send(0, 0)) << "the job has ended";
    std::this_thread::sleep_for(std::chrono::milliseconds(500));
    json = report_json("run");
  }
  expect_finding(json, "slow_rank", "Rank 0 works", "global_batch_size");
  EXPECT_EQ(json["summary"]["ranks"], 2);
}

/// The shares of a real step depend on the machine, so these logs are written here.
TEST_F(Findings, NameWhereTheTimeWent) {
  constexpr std::size_t kSteps = 20, kRanks = 4;
  using Seconds = std::map<std::string, std::array<double, kRanks>>;
  struct Case {
    Seconds seconds;
    std::string kind, evidence, advice;
  };
  const std::vector<Case> cases = {
      {{{"compute", {1, 1, 1.05, 1}}, {"collective_wait", {0.1, 0.1, 0.05, 0.1}}}, "", "", ""},
      {{{"compute", {0.001, 0.001, 0.002, 0.001}}, {"collective_wait", {0.01, 0.01, 0.009, 0.01}}}, "", "", ""},
      {{{"compute", {1, 1, 2, 1}}, {"collective_wait", {1, 1, 0, 1}}}, "slow_rank", "Rank 2 works for 2 s", "doctor"},
      {{{"compute", {1, 1, 1, NAN}}, {"collective_wait", {1, 1, 1, NAN}}}, "collective_wait", "50%", "zero_stage"},
      {{{"compute", {1, 1, 1, 1}}, {"copy_wait", {3, 3, 3, 3}}}, "copy_wait", "75%", "offload_param"},
      {{{"compute", {3, 3, 3, 3}}, {"optimizer", {2, 2, 2, 2}}}, "host_optimizer", "40%", "offload_optimizer"},
  };
  for (const Case& c : cases) {
    Hdf5Writer log(scratch_ / "metrics.h5");
    log.set_attribute("format_version", 1);
    std::vector<double> steps, losses;
    for (std::size_t step = 1; step <= kSteps; ++step) steps.push_back(step), losses.push_back(0.7 - 0.02 * step);
    log.write("/train/step", steps);
    log.write("/train/loss", losses);
    for (const auto& part : c.seconds) {
      std::vector<double> table;
      for (std::size_t cell = 0; cell < kSteps * kRanks; ++cell) table.push_back(part.second[cell % kRanks]);
      log.write("/ranks/" + part.first, table, kRanks);
    }
    log.commit();
    const Json json = report_json("metrics.h5");
    EXPECT_EQ(kinds_of(json), c.kind.empty() ? Words() : Words{c.kind});
    if (!c.kind.empty()) expect_finding(json, c.kind, c.evidence, c.advice);
  }
}

}  // namespace
}  // namespace dpo::test
