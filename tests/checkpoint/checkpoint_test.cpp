// Saving and resuming, through the real program.

#include <csignal>
#include <nlohmann/json.hpp>

#include "io/files.hpp"
#include "io/hdf5/file.hpp"
#include "tests/support/runs.hpp"

namespace dpo::test {
namespace {

using Steps = std::vector<int>;
using Values = std::vector<double>;
using Checkpoints = Runs;

TEST_F(Checkpoints, TheSameLayoutGivesTheSameBits) {
  struct Row {
    const char* name;
    Words options;
    int ranks;
  };
  const std::vector<Row> rows = {
      {"optimizer", {"--zero_stage", "3", "--offload_optimizer", "--shuffle"}, 2},
      {"sync-ref", {"--save_only_model"}, 1},
      {"lora-continue", {"--save_strategy", "no", "--overwrite_output_dir", "--resume_from_checkpoint", "false"}, 1},
      {"full-qwen3", {"--use_peft", "--lora_dropout", "0.2", "--disable_dropout", "false"}, 1}};
  for (const Row& row : rows) {
    SCOPED_TRACE(row.name);
    fs::remove_all(run_);
    fs::remove_all(other_);
    ASSERT_TRUE(ended(train_other(row.name, row.options, row.ranks), 0));
    ASSERT_TRUE(ended(train(row.name, row.options + stop_after(3), row.ranks), 75, "stopped by stop_after_steps"));
    ASSERT_TRUE(ended(train(row.name, row.options + stop_after(3), row.ranks), 0, "resumed after step 3"));
    expect_same_bits(run_, other_);
  }
}

TEST_F(Checkpoints, AnyLayoutGoesOnToTrlsNumbers) {
  const Words batch_of_eight_on_two = {"--global_batch_size", "auto", "--gradient_accumulation_steps", "1"};
  const Words leg = batch_of_eight_on_two + stop_after(2);
  ASSERT_TRUE(ended(train("sync-ref", leg + Words{"--zero_stage", "0"}, 2), 75));
  ASSERT_TRUE(ended(train("sync-ref", leg + Words{"--zero_stage", "3", "--offload_param"}, 3), 75, "8 pairs a step"));
  ASSERT_TRUE(ended(train("sync-ref", leg + Words{"--offload_optimizer"}), 0));
  const Expectations expectations("sync-ref", Mode::cpu);
  expectations.check_steps(run_);
  expectations.check_pairs(run_case("sync-ref", {"--json", "--model_name_or_path", run_}, 1, "eval"), "final_logps");
  EXPECT_EQ(series(run_, "step"), (Values{1, 2, 3, 4, 5, 6}));
  EXPECT_EQ(read_series(run_ / "metrics.h5", "/pairs/step").size(), 48U);
}

TEST_F(Checkpoints, AGpuRunResumesOnTheCpuAndBack) {
  if (const std::string reason = why_not(Mode::gpu_float32); !reason.empty()) GTEST_SKIP() << reason;
  const Words gpu = options_for(Mode::gpu_float32);
  ASSERT_TRUE(ended(train("sync-ref", gpu + stop_after(2) + Words{"--zero_stage", "3"}, 2), 75));
  ASSERT_TRUE(ended(train("sync-ref", stop_after(1)), 75, "resumed after step 2"));
  ASSERT_TRUE(ended(train("sync-ref", gpu + stop_after(1) + Words{"--offload_optimizer"}), 75, "resumed after step 3"));
  ASSERT_TRUE(ended(train("sync-ref", gpu), 0, "resumed after step 4"));
  Expectations("sync-ref", Mode::gpu_float32).check_steps(run_);
}

TEST_F(Checkpoints, WhatChangedIsRefusedByName) {
  const fs::path model = scratch_.copy_model("qwen3");
  const std::string rows = read_text(golden_dir() / "data/standard.jsonl");
  const Words copies = {"--model_name_or_path", model, "--dataset_name", scratch_.write("pairs.jsonl", rows)};
  ASSERT_TRUE(ended(train("full-qwen3", copies + stop_after(1)), 75));

  EXPECT_TRUE(ended(train("full-qwen3", copies + Words{"--beta", "0.2"}), 2, "beta: 0.1 -> 0.2"));
  EXPECT_TRUE(ended(train_other("full-qwen3", copies + Words{"--seed", "1", "--resume_from_checkpoint", run_}), 2,
                    "seed: 42 -> 1"));
  EXPECT_TRUE(ended(train_other("full-qwen3", {"--resume_from_checkpoint", model}), 2, "not a whole checkpoint"));
  EXPECT_FALSE(fs::exists(other_));
  scratch_.write("pairs.jsonl", rows.substr(rows.find('\n') + 1));
  EXPECT_TRUE(ended(train("full-qwen3", copies), 2, "the data or its tokens have changed"));
  scratch_.write("pairs.jsonl", rows);
  flip_a_bit(model / "model.safetensors", static_cast<std::int64_t>(fs::file_size(model / "model.safetensors")) - 4);
  EXPECT_TRUE(ended(train("full-qwen3", copies), 2, "model_name_or_path has changed"));

  EXPECT_EQ(checkpoints_in(run_), Steps{1});
  ASSERT_TRUE(ended(train("full-qwen3", copies + stop_after(2) + Words{"--overwrite_output_dir"}), 75));
  EXPECT_EQ(checkpoints_in(run_), Steps{2});
}

TEST_F(Checkpoints, OutliveTheRunsStateAndAreReplacedAloud) {
  const Words overwrite = {"--overwrite_output_dir"};
  ASSERT_TRUE(ended(train("full-llama", stop_after(2)), 75));
  fs::resize_file(run_ / "run_state.json", 100);
  ASSERT_TRUE(ended(train("full-llama", overwrite + stop_after(1)), 75, "resumed after step 2"));

  fs::create_directory(other_);
  fs::copy(run_ / "checkpoint-3", other_ / "checkpoint-3", fs::copy_options::recursive);
  ASSERT_TRUE(ended(train_other("full-llama", {}), 0, "resumed after step 3"));
  Expectations("full-llama", Mode::cpu).check_steps(other_);
  fs::resize_file(other_ / "run_state.json", 100);
  EXPECT_TRUE(ended(train_other("full-llama", {}), 0, "already finished"));
  fs::resize_file(other_ / "run_state.json", 100);
  fs::remove(other_ / "result_manifest.json");
  EXPECT_TRUE(ended(train_other("full-llama", {}), 2, "is damaged"));
  EXPECT_TRUE(ended(export_from(other_), 2, "name a checkpoint-N"));
  EXPECT_TRUE(fs::exists(other_ / "model.safetensors"));

  EXPECT_TRUE(ended(train("full-llama", overwrite + stop_after(1) + Words{"--beta", "0.2"}), 75,
                    "with its checkpoints (beta: 0.1 -> 0.2)"));
}

TEST_F(Checkpoints, DamagedOnesArePassedOver) {
  ASSERT_TRUE(ended(train_other("lora-qv", {}), 0));
  ASSERT_TRUE(ended(train("lora-qv", Words{"--save_steps", "1"} + stop_after(5)), 75));
  const fs::path shard = run_ / "checkpoint-5/shard-00000.h5";
  flip_a_bit(shard, static_cast<std::int64_t>(fs::file_size(shard)) / 2);
  fs::resize_file(run_ / "checkpoint-4/shard-00000.h5", 100);
  const fs::path manifest = run_ / "checkpoint-3/manifest.json";
  flip_a_bit(manifest, static_cast<std::int64_t>(read_text(manifest).find("\"step\": 3")) + 8);
  fs::remove(run_ / "checkpoint-2/manifest.json");
  scratch_.write("run/checkpoint-6.partial/shard-00000.h5", "half");

  const Outcome resumed = train("lora-qv", {"--save_steps", "2", "--save_total_limit", "2"});
  for (const char* part : {"checkpoint-5, which is not whole: shard-00000.h5 does not match", "has 100 bytes",
                           "manifest.json does not match", "manifest.json is missing", "resumed after step 1"}) {
    EXPECT_TRUE(ended(resumed, 0, part));
  }
  expect_same_bits(run_, other_);
  EXPECT_EQ(checkpoints_in(run_), (Steps{4, 6}));
}

TEST_F(Checkpoints, OnlyTheNewestKeepsItsMomentsIfAsked) {
  const Words options = {"--save_only_model", "--save_strategy", "no", "--save_minutes", "1e-9"};
  ASSERT_TRUE(ended(train("lora-qv", options + stop_after(2)), 75));
  EXPECT_FALSE(fs::exists(run_ / "checkpoint-1/moments-00000.h5"));
  EXPECT_TRUE(fs::exists(run_ / "checkpoint-2/moments-00000.h5"));
  ASSERT_TRUE(ended(train("lora-qv", options), 0, "resumed after step 2"));
  EXPECT_FALSE(fs::exists(run_ / "checkpoint-6/moments-00000.h5"));
  EXPECT_TRUE(ended(export_from(run_ / "checkpoint-1"), 0));
}

TEST_F(Checkpoints, TheBestEvaluationsWeightsAreTheResult) {
  // The loss falls, so the greatest is an early one.
  const Words options = {"--load_best_model_at_end",
                         "--greater_is_better",
                         "--eval_dataset_name",
                         "data/standard.jsonl",
                         "--eval_strategy",
                         "steps",
                         "--eval_steps",
                         "2",
                         "--save_total_limit",
                         "1"};
  EXPECT_TRUE(ended(train("lora-qv", options + Words{"--metric_for_best_model", "bleu"}), 2, "no 'bleu'"));
  ASSERT_TRUE(ended(train("lora-qv", options + stop_after(4)), 75));
  ASSERT_TRUE(ended(train("lora-qv", options), 0, "after step 2"));
  EXPECT_EQ(read_series(run_ / "metrics.h5", "/eval/step"), (Values{2, 4, 6}));
  EXPECT_EQ(checkpoints_in(run_), (Steps{2, 6}));

  ASSERT_TRUE(ended(export_from(run_ / "checkpoint-2"), 0));
  const std::string best = read_text(exported_ / "adapter_model.safetensors");
  ASSERT_TRUE(ended(export_from(run_), 0));
  EXPECT_TRUE(read_text(exported_ / "adapter_model.safetensors") == best);
  ASSERT_TRUE(ended(export_from(run_ / "checkpoint-6"), 0));
  EXPECT_FALSE(read_text(exported_ / "adapter_model.safetensors") == best);
}

TEST_F(Checkpoints, ARunThatStopsImprovingFinishesEarly) {
  // The loss falls, so the greatest is the first.
  const Words unevaluated = {"--early_stopping_patience=3", "--greater_is_better", "--load_best_model_at_end",
                             "--eval_dataset_name=data/standard.jsonl", "--save_only_model"};
  const Words options = unevaluated + Words{"--eval_strategy=steps", "--eval_steps=1"};
  EXPECT_TRUE(ended(train("lora-qv", unevaluated), 2, "Set eval_strategy: steps"));
  ASSERT_TRUE(ended(train("lora-qv", options + stop_after(3)), 75));
  ASSERT_TRUE(ended(train("lora-qv", options), 0, "finished early, after step 4 of 6"));
  EXPECT_EQ(checkpoints_in(run_), (Steps{1, 3, 4}));
  const std::string result = read_text(run_ / "adapter_model.safetensors");
  ASSERT_TRUE(ended(export_from(run_ / "checkpoint-1"), 0));
  expect_same_weights(run_, exported_);

  const auto finished = snapshot_of(run_);
  EXPECT_TRUE(ended(train("lora-qv", options), 0, "already finished"));
  EXPECT_EQ(snapshot_of(run_), finished);
  flip_a_bit(run_ / "adapter_model.safetensors", 5000);  // it is made again with no further step, so with no moments
  ASSERT_TRUE(ended(train("lora-qv", options), 0, "finished early, after step 4 of 6"));
  EXPECT_TRUE(read_text(run_ / "adapter_model.safetensors") == result);
}

TEST_F(Checkpoints, AGainBelowTheThresholdIsNoImprovement) {
  const Words options = {"--early_stopping_patience=2", "--eval_dataset_name=data/standard.jsonl",
                         "--eval_strategy=steps", "--eval_steps=1", "--save_strategy=no"};
  ASSERT_TRUE(ended(train("lora-qv", options + Words{"--early_stopping_threshold=0.5"}, 2), 0, "after step 3 of 6"));
  EXPECT_EQ(checkpoints_in(run_), Steps{});
  ASSERT_TRUE(ended(train_other("lora-qv", options), 0));
  EXPECT_EQ(series(other_, "step").size(), 6);
}

TEST_F(Checkpoints, AModelIsKnownByAllOfItsBytes) {
  const fs::path shape = scratch_.copy_model("qwen2");
  Json config = read_json_object(shape / "config.json");
  config["vocab_size"] = 8192;
  write_atomically(shape / "config.json", config.dump());
  ASSERT_TRUE(
      ended(train_other("full-qwen2", {"--model_name_or_path", shape, "--random_weights", "--max_steps", "1"}), 0));
  ASSERT_TRUE(ended(export_from(other_), 0));
  const Words options = {"--model_name_or_path", exported_, "--use_peft", "--cache_dir", scratch_ / "cache"};
  ASSERT_TRUE(ended(train("full-qwen2", options + stop_after(1)), 75));
  flip_a_bit(exported_ / "model.safetensors", 200'000);  // in the embedding, between the samples of a fingerprint
  EXPECT_TRUE(ended(train("full-qwen2", options), 2, "model_name_or_path has changed"));
}

TEST_F(Checkpoints, BlownUpWeightsAreNotSaved) {
  const Words options = {"--learning_rate", "1e31", "--lr_scheduler_type", "linear", "--warmup_steps", "3",
                         "--save_steps",    "1",    "--save_total_limit",  "1"};
  EXPECT_TRUE(ended(train("full-qwen2", options, 2), 1, "blown up"));
  EXPECT_EQ(checkpoints_in(run_), Steps{1});  // whose rate was 0
  EXPECT_EQ(series(run_, "step"), (Values{1, 2}));
  EXPECT_TRUE(ended(train_other("full-qwen2", {"--learning_rate", "1e30", "--max_steps", "1", "--save_strategy", "no"}),
                    1, "blown up"));
  EXPECT_FALSE(fs::exists(other_ / "model.safetensors"));
}

TEST_F(Checkpoints, ASaveNeedsNoModelFolder) {
  const fs::path model = scratch_.copy_model("qwen3"), adapter = scratch_ / "adapter";
  fs::copy(golden_dir() / "cases/lora-qv/adapter", adapter);
  Json config = read_json_object(adapter / "adapter_config.json");
  config["base_model_name_or_path"] = model;
  write_atomically(adapter / "adapter_config.json", config.dump());
  Running job(
      case_arguments("full-qwen3", {"--model_name_or_path", adapter, "--use_peft", "--output_dir", run_, "--max_steps",
                                    "12", "--global_batch_size", "2", "--export_dtype", "bfloat16"}),
      1, golden_dir());
  job.await("grad_norm");
  job.send(SIGSTOP);
  fs::rename(model, scratch_ / "moved");
  fs::remove_all(adapter);
  job.send(SIGCONT);
  EXPECT_TRUE(ended(job.wait(), 0, "checkpoint-12"));
  for (const fs::path& folder : {run_, run_ / "checkpoint-12"}) EXPECT_TRUE(fs::exists(folder / "tokenizer.json"));
}

TEST_F(Checkpoints, DiskGrowsWithTheStepsAsThePlanSaysAndOldOnesStillResume) {
  std::string rows;
  for (int id = 1; id <= 64; ++id)
    rows += R"({"chosen_ids":[2],"rejected_ids":[3],"prompt_ids":[)" + std::to_string(id) + "]}\n";
  const fs::path model = scratch_.copy_model("qwen2");
  Json config = read_json_object(model / "config.json");
  config.update(
      {{"hidden_size", 16}, {"intermediate_size", 16}, {"num_attention_heads", 1}, {"num_key_value_heads", 1}});
  write_atomically(model / "config.json", config.dump());
  const Words options = {"--model_name_or_path",
                         model,
                         "--random_weights",
                         "--dataset_name",
                         scratch_.write("ids.jsonl", rows),
                         "--use_peft",
                         "--lora_r",
                         "2",
                         "--global_batch_size",
                         "64",
                         "--max_steps",
                         "100",
                         "--save_steps",
                         "10"};
  ASSERT_TRUE(ended(train("full-qwen2", options), 0));
  double used = 0;
  for (const std::string& name : files_below(run_)) used += static_cast<double>(fs::file_size(run_ / name));
  const double planned =
      run_case("full-qwen2", options + Words{"--json"}, 1, "plan").json_lines().at(0).at("disk_bytes");
  EXPECT_NEAR(used / planned, 1, 0.25);
  EXPECT_FALSE(fs::exists(run_ / "checkpoint-90/metrics.h5"));

  ASSERT_TRUE(ended(train_other("full-qwen2", options + Words{"--resume_from_checkpoint", run_ / "checkpoint-90"}), 0));
  expect_same_bits(other_, run_);
  fs::remove_all(other_);
  fs::copy(run_ / "checkpoint-90", scratch_ / "alone");
  ASSERT_TRUE(ended(train_other("full-qwen2", options + Words{"--resume_from_checkpoint", scratch_ / "alone"}), 0,
                    "parted from"));
  EXPECT_EQ(series(other_, "num_tokens").back(), series(run_, "num_tokens").back());
  EXPECT_EQ(checksum_of(other_ / "adapter_model.safetensors"), checksum_of(run_ / "adapter_model.safetensors"));
}

TEST_F(Checkpoints, EveryFormatStillResumes) {
  // Each was written after three steps of its case: the first by two ranks, and the last by two with three slices of
  // the vocabulary. Never write them again.
  for (const auto& [sample, name] : {std::pair("tests/formats/checkpoint-3", "lora-qv"),
                                     {"tests/formats/version-2/checkpoint-3", "lora-qv"},
                                     {"tests/formats/version-3/checkpoint-3", "lora-copies-head"}}) {
    fs::remove_all(run_);
    const fs::path stored = source_dir() / sample;
    EXPECT_EQ(read_attribute(stored / "metrics.h5", "format_version"), 1);
    ASSERT_TRUE(ended(train(name, {"--resume_from_checkpoint", stored}), 0, "resumed after step 3"));
    Expectations(name, Mode::cpu).check_steps(run_);
  }
}

}  // namespace
}  // namespace dpo::test
