// Every golden case, through the real program, against what TRL computed.

#include <gtest/gtest.h>

#include <cstdlib>
#include <set>

#include "io/files.hpp"
#include "tests/support/expectations.hpp"
#include "tests/support/files.hpp"

namespace dpo::test {
namespace {

struct Trial {
  std::string name;
  Mode mode;
  int ranks;
  std::string zero_stage = "auto";
  int expert_parallel = 1;
  std::string context_parallel = "auto";
};

std::string trial_label(const testing::TestParamInfo<Trial>& info) {
  return label_of(info.param.name + "_on_" + std::to_string(info.param.ranks) + "_zero_" + info.param.zero_stage +
                  (info.param.expert_parallel > 1 ? "_split" : "") +
                  (info.param.context_parallel == "auto" ? "" : "_context_" + info.param.context_parallel));
}

/// Each family's full tuning and a few other cases, taking turns in the layouts; or all in all, if that is asked for.
void add_shared_sequences(std::vector<Trial>& all, Mode mode) {
  const std::set<std::string> others = {"dora-all", "qlora-nf4", "ld-alpha", "loss-aot", "ref-separate"};
  const bool wants_all = std::getenv("DPO_HPC_ALL_RANK_COUNTS") != nullptr;
  std::size_t turn = 0;
  for (const std::string& name : golden_names("cases")) {
    if (has_experts(name) && mode == Mode::gpu_bf16) continue;
    const std::vector<Trial> own = {{name, mode, 2, "1", 1, "2"},
                                    {name, mode, 3, "3", 1, "3"},
                                    {name, mode, 2, "3", 1, "2"},
                                    {name, mode, 3, "1", 1, "3"}};
    if (wants_all) {
      all.insert(all.end(), own.begin(), own.end());
    } else if (name.find("full-") != std::string::npos || others.contains(name)) {
      all.push_back(own[turn++ % own.size()]);
    }
  }
}

std::vector<Trial> trials(Mode mode) {
  std::vector<Trial> all;
  std::size_t turn = 0;
  for (const std::string& name : golden_names("cases")) {
    if (has_experts(name) && mode == Mode::gpu_bf16) continue;  // a rounding may choose another expert
    const std::vector<Trial> own = {
        {name, mode, 1}, {name, mode, 2, "3"}, {name, mode, 3, name.starts_with("families/") ? "3" : "auto"}};
    const std::vector<Trial> split = {{name, mode, 2, "1", 2}, {name, mode, 3, "3", 3}};
    // Cases with experts take turns in the rank counts, unless all are asked for.
    const bool takes_turns = has_experts(name) && std::getenv("DPO_HPC_ALL_RANK_COUNTS") == nullptr;
    if (takes_turns) {
      all.insert(all.end(), {own[turn % own.size()], split[turn % split.size()]});
      ++turn;
      continue;
    }
    all.insert(all.end(), own.begin(), own.end());
    if (has_experts(name)) all.insert(all.end(), split.begin(), split.end());
  }
  for (const char* name : {"full-llama", "lora-all"}) {
    for (const char* stage : {"0", "1", "2", "3"}) all.push_back({name, mode, 3, stage});
  }
  add_shared_sequences(all, mode);
  return all;
}

class Golden : public testing::TestWithParam<Trial> {};

TEST_P(Golden, MatchesTrl) {
  const Trial& trial = GetParam();
  if (const std::string reason = why_not(trial.mode); !reason.empty()) GTEST_SKIP() << reason;
  const Scratch scratch;
  const Words where = options_for(trial.mode);
  const Words layout = {"--zero_stage",       trial.zero_stage,
                        "--expert_parallel",  std::to_string(trial.expert_parallel),
                        "--context_parallel", trial.context_parallel};
  const Outcome training = run_case(trial.name, where + layout + Words{"--output_dir", scratch / "run"}, trial.ranks);
  ASSERT_TRUE(ended(training, 0, trial.context_parallel == "auto" ? "" : "shared by " + trial.context_parallel));

  Expectations expectations(trial.name, trial.mode);
  expectations.take_side_of(scratch / "run");
  expectations.check_steps(scratch / "run");
  expectations.check_pairs(
      run_case(trial.name, where + Words{"--json", "--model_name_or_path", scratch / "run"}, 1, "eval"), "final_logps");
  if (trial.ranks == 1)
    expectations.check_pairs(run_case(trial.name, where + Words{"--json"}, 1, "eval"), "initial_logps");
}

INSTANTIATE_TEST_SUITE_P(Cpu, Golden, testing::ValuesIn(trials(Mode::cpu)), trial_label);
INSTANTIATE_TEST_SUITE_P(GpuFloat32, Golden, testing::ValuesIn(trials(Mode::gpu_float32)), trial_label);
INSTANTIATE_TEST_SUITE_P(GpuBf16, Golden, testing::ValuesIn(trials(Mode::gpu_bf16)), trial_label);

class BareLaunch : public testing::TestWithParam<std::string> {};

TEST_P(BareLaunch, SixteenRanksReadTheDefaultFile) {
  const Scratch scratch;
  for (const char* folder : {"cases", "data", "models"})
    std::filesystem::create_directory_symlink(golden_dir() / folder, scratch / folder);
  scratch.write("dpo_hpc.yaml",
                read_text(golden_dir() / "cases" / GetParam() / "config.yaml") +
                    "global_batch_size: 8\ntoken_boundary: trl\nexport_dtype: float32\ndevice: cpu\noutput_dir: run\n");
  const Outcome training = run_program({}, 16, scratch.path());
  ASSERT_EQ(training.exit_code, 0) << training.err;
  const Expectations expectations(GetParam(), Mode::cpu);
  expectations.check_steps(scratch / "run");
  expectations.check_pairs(
      run_program({"eval", "--json", "--config", "dpo_hpc.yaml", "--model_name_or_path", "run"}, 1, scratch.path()),
      "final_logps");
}

INSTANTIATE_TEST_SUITE_P(Cpu, BareLaunch, testing::Values("full-llama", "lora-all"));

}  // namespace
}  // namespace dpo::test
