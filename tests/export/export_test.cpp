// The export command, through the real program.

#include <gmock/gmock.h>

#include "tests/support/runs.hpp"

namespace dpo::test {
namespace {

using Export = Runs;
using testing::HasSubstr;

TEST_F(Export, AnAdapterIsNotMergedIntoAnotherShape) {
  ASSERT_TRUE(ended(train("lora-all", {"--max_steps", "1"}), 0));
  const Outcome merging = export_from(run_, {"--merge", "--model_name_or_path", golden_dir() / "models/gemma3"});
  EXPECT_TRUE(ended(merging, 2, "does not fit"));
  EXPECT_FALSE(fs::exists(exported_));
}

TEST_F(Export, AShardedModelExportsOnOneProcess) {
  ASSERT_TRUE(ended(train("full-qwen2", {"--zero_stage", "2"}, 3), 0));
  ASSERT_TRUE(ended(export_from(run_ / "checkpoint-6"), 0));
  Expectations("full-qwen2", Mode::cpu).check_pairs(score_export("data/chat.jsonl"), "final_logps");

  EXPECT_TRUE(ended(export_from(scratch_.path()), 2, "neither a finished run nor a whole checkpoint"));
  EXPECT_TRUE(ended(run_program({"export", run_}, 1, scratch_.path()), 2, "--to DIR"));
  EXPECT_TRUE(ended(run_program({"export", run_, "--to", run_}, 1, scratch_.path()), 2, "not written by an export"));
}

TEST_F(Export, AnAdapterMergesIntoTheBaseThatItWasTrainedOn) {
  for (const auto& [name, data] :
       std::vector<std::pair<std::string, std::string>>{{"lora-qv", "data/standard.jsonl"},
                                                        {"qlora-prequantized", "data/standard.jsonl"},
                                                        {"qlora-nf4-nested", "data/chat.jsonl"}}) {
    SCOPED_TRACE(name);
    fs::remove_all(run_);
    ASSERT_TRUE(ended(train(name, {}), 0));
    ASSERT_TRUE(ended(export_from(run_, {"--merge"}), 0));
    EXPECT_FALSE(read_json_object(exported_ / "config.json").contains("quantization_config"));
    EXPECT_FALSE(fs::exists(exported_ / "adapter_config.json"));
    Expectations(name, Mode::cpu).check_pairs(score_export(data), "final_logps");
  }
  ASSERT_TRUE(ended(export_from(run_, {"--merge", "--original_base"}), 0));
  const Outcome unquantized =
      run_case("qlora-nf4-nested", {"--json", "--load_in_4bit", "false", "--adapter_name_or_path", run_}, 1, "eval");
  EXPECT_NEAR(score_export("data/chat.jsonl").json_lines().at(0).at("logp_chosen").get<double>(),
              unquantized.json_lines().at(0).at("logp_chosen").get<double>(), 1e-3);
}

TEST_F(Export, NeverReplacesTheBaseOfItsAdapter) {
  ASSERT_TRUE(ended(train_other("full-qwen3", {"--max_steps", "1"}), 0));
  ASSERT_TRUE(ended(export_from(other_), 0));
  ASSERT_TRUE(ended(train("full-qwen3", {"--max_steps", "1", "--use_peft", "--model_name_or_path", exported_}), 0));
  const auto base = snapshot_of(exported_);
  EXPECT_TRUE(ended(export_from(run_), 2, "the adapter's base"));
  EXPECT_TRUE(ended(export_from(run_ / "checkpoint-1", {"--merge"}), 2, "the adapter's base"));
  EXPECT_EQ(snapshot_of(exported_), base);
}

TEST_F(Export, ReplacesOnlyWhatItWroteAndOnlyWhenItIsWhole) {
  ASSERT_TRUE(ended(train("lora-qv", {"--max_steps", "1"}), 0));
  ASSERT_TRUE(ended(export_from(run_), 0));
  const auto earlier = snapshot_of(exported_);
  const Words merging = {"export", run_, "--to", exported_, "--merge"};
  EXPECT_TRUE(ended(Running(merging, 1, scratch_.path(), {"prlimit", "--fsize=100000"}).wait(), 1, "too large"));
  EXPECT_EQ(snapshot_of(exported_), earlier);

  write_atomically(exported_ / "README.md", read_text(exported_ / "README.md") + "My own words.");
  ASSERT_TRUE(ended(export_from(run_, {"--merge"}), 0, "no model card"));
  EXPECT_FALSE(fs::exists(exported_ / "adapter_model.safetensors"));
  EXPECT_THAT(read_text(exported_ / "README.md"), HasSubstr("My own words."));
  flip_a_bit(exported_ / "model.safetensors", 100'000);  // as when it is trained further in place
  const auto changed = snapshot_of(exported_);
  EXPECT_TRUE(ended(export_from(run_), 2, "has changed since"));
  EXPECT_EQ(snapshot_of(exported_), changed);
}

TEST_F(Export, AFloat16OverflowFailsAndLosesNothing) {
  const Words options = {"--learning_rate", "1e6",     "--max_steps",     "1",
                         "--export_dtype",  "float16", "--save_strategy", "no"};
  const Outcome training = train("full-qwen2", options, 2);
  EXPECT_TRUE(ended(training, 1, "overflows float16"));
  EXPECT_EQ(training.errors().size(), 1U);
  EXPECT_FALSE(fs::exists(run_ / "model.safetensors"));
  EXPECT_TRUE(ended(export_from(run_), 1, "overflows float16"));
  EXPECT_TRUE(ended(export_from(run_, {"--export_dtype", "float32"}), 0));
}

TEST_F(Export, ARunThatStartedFromAnAdapterMergesWithoutIt) {
  const Words lora = {"--use_peft", "--max_steps", "2", "--learning_rate", "1e-3"};
  ASSERT_TRUE(ended(train_other("full-qwen3", lora), 0));
  ASSERT_TRUE(ended(train("full-qwen3", lora + Words{"--model_name_or_path", other_}), 0));
  const Words evaluate = {"eval", "--json", "--device", "cpu", "--model_name_or_path", run_};
  const double trained = run_program(evaluate, 1, golden_dir()).json_lines().at(0).at("logp_chosen");
  ASSERT_TRUE(ended(train_other("full-qwen3", lora + Words{"--beta", "0.3", "--overwrite_output_dir"}), 0));
  EXPECT_TRUE(ended(run_program(evaluate, 1, golden_dir()), 2, "error: " + other_.string() + ": has changed"));
  ASSERT_TRUE(ended(export_from(run_, {"--merge"}), 0, "The run's own copy"));
  const Outcome scores = score_export("data/implicit.jsonl");
  EXPECT_NEAR(scores.json_lines().at(0).at("logp_chosen"), trained, 3e-3);
  EXPECT_TRUE(ended(scores, 0, "its own reference here"));
  const std::uint64_t merged = checksum_of(exported_ / "model.safetensors");
  ASSERT_TRUE(ended(export_from(run_, {"--merge", "--model_name_or_path", scratch_.copy_model("qwen3")}), 0));
  EXPECT_EQ(checksum_of(exported_ / "model.safetensors"), merged);
}

TEST_F(Export, AGgufFileIsLlamaCppsToMake) {
  ASSERT_TRUE(ended(train("lora-qv", {"--max_steps", "1"}), 0));
  const auto convert = [&](const Words& more) {
    const Words path = {"env", "PATH=" + (scratch_ / "bin").string() + ":/usr/bin:/bin"};
    return Running(Words{"export", "run", "--to", "my.gguf"} + more, 1, scratch_.path(), path).wait();
  };
  const auto install = [&](const std::string& script) {
    fs::permissions(scratch_.write("bin/convert_hf_to_gguf.py", "#!/bin/sh\n" + script), fs::perms::owner_all);
  };
  EXPECT_TRUE(ended(convert({}), 2, "To get it: git clone"));
  install(R"(echo half > "$3"; exit 1)");
  EXPECT_TRUE(ended(convert({}), 2, "Add --merge"));
  EXPECT_TRUE(ended(convert({"--merge"}), 1, "could not make it"));
  install(R"(cd "$1" && echo *.safetensors "$2" "$4" "$5" > "$3")");
  ASSERT_TRUE(ended(convert({"--merge"}), 0));
  EXPECT_EQ(read_text(scratch_ / "my.gguf"), "model.safetensors --outfile --outtype f32\n");
  EXPECT_TRUE(ended(convert({"--merge"}), 2, "is not replaced"));
  EXPECT_EQ(entries_of(scratch_.path()),
            (std::vector{scratch_ / "bin", scratch_ / "my.Modelfile", scratch_ / "my.gguf", run_}));
  EXPECT_THAT(read_text(scratch_ / "my.Modelfile"), testing::StartsWith("FROM \"./my.gguf\"\nTEMPLATE"));
}

// tests/serving/check.sh has Ollama itself render these.
TEST_F(Export, TheModelfileHasTheTrainedTemplateAndItsStopTokens) {
  const auto modelfile = [&](const std::string& turn) {
    fs::remove_all(run_);
    const std::string jinja =
        "{% for m in messages %}" + turn +
        "{{ m.content }}<|im_end|>{% endfor %}{% if add_generation_prompt %}[assistant]{% endif %}";
    EXPECT_TRUE(ended(train("full-qwen2", {"--max_steps", "1", "--chat_template", jinja}), 0));
    const Outcome exporting = export_from(run_);
    EXPECT_TRUE(ended(exporting, 0));
    return fs::exists(exported_ / "Modelfile") ? read_text(exported_ / "Modelfile") : exporting.err;
  };
  EXPECT_THAT(modelfile("[{{ m.role }}]"), AllOf(HasSubstr(R"({{ "[system]" }}{{ .System }}{{ "<|im_end|>[user]" }})"),
                                                 HasSubstr(R"({{- if $last }}{{ "<|im_end|>[assistant]" }})"),
                                                 HasSubstr("\nPARAMETER stop \"<|im_end|>\"\n")));
  EXPECT_THAT(modelfile("{% if m.role == 'user' %}{{ loop.index }}{% endif %}[{{ m.role }}]"),
              HasSubstr("no Modelfile for Ollama: the chat template does not write every turn alike"));
}

TEST_F(Export, WithoutPythonARunPrintsTheCommandsThatTrackAndUploadIt) {
  const Words options = {"--config",       "cases/lora-qv/config.yaml",
                         "--max_steps",    "1",
                         "--output_dir",   run_,
                         "--device",       "cpu",
                         "--report_to",    "wandb",
                         "mlflow",         "--push_to_hub",
                         "--hub_model_id", "team/it's"};
  const Outcome run = Running(options, 1, golden_dir(), {"env", "PATH="}).wait();
  EXPECT_TRUE(ended(run, 0, "dpo_hpc_follow " + run_.string() + " --report_to wandb mlflow"));
  EXPECT_TRUE(ended(run, 0, "dpo_hpc_push " + run_.string() + R"( '--hub_model_id=team/it'\''s')"));
}

TEST_F(Export, TheCardSaysWhichWeightsTheseAre) {
  const auto done = [&](const Words& words, const char* folder = ".") {
    return ended(run_program(words, 1, scratch_ / folder), 0);
  };
  scratch_.write("pairs.jsonl", read_text(golden_dir() / "data/standard.jsonl"));
  const Words lora = {"--dataset_name", "pairs.jsonl", "--use_peft", "--max_steps", "2", "--save_steps", "1"};
  ASSERT_TRUE(done(lora + Words{"--model_name_or_path", golden_dir() / "models/llama", "--output_dir", "runs/first"}));
  ASSERT_TRUE(done(lora + Words{"--model_name_or_path", "runs/first", "--output_dir", "runs/second"} +
                   Words{"--lora_modules_to_save", "lm_head"}));
  ASSERT_TRUE(done({"export", "second/checkpoint-1", "--to", "adapter"}, "runs"));
  ASSERT_TRUE(done({"export", "second", "--merge", "--to", "merged"}, "runs"));
  const auto names_the_first = testing::AllOf(HasSubstr("models/llama"), HasSubstr("includes the adapter `runs/first`"),
                                              HasSubstr("\nmodel_name_or_path: runs/first\n"));
  EXPECT_THAT(read_text(scratch_ / "runs/second/README.md"), names_the_first);
  EXPECT_THAT(read_text(scratch_ / "runs/adapter/README.md"),
              testing::AllOf(names_the_first, HasSubstr("of step 1."), HasSubstr("/runs/second/checkpoint-1 --merge")));
  EXPECT_THAT(read_text(scratch_ / "runs/merged/README.md"),
              testing::Not(testing::AnyOf(HasSubstr("\nbase_model:"), HasSubstr("\ndatasets:"), HasSubstr("of step"))));
}

TEST_F(Export, NamesStayTextInTheCard) {
  const fs::path run = scratch_ / "<script>";
  const fs::path data = scratch_.write("`<img src=x>`.jsonl", read_text(golden_dir() / "data/standard.jsonl"));
  ASSERT_TRUE(ended(run_case("lora-qv", {"--output_dir", run, "--max_steps", "1", "--dataset_name", data}), 0));
  const std::string card = read_text(run / "README.md");
  EXPECT_THAT(card, HasSubstr("\n# &#60;script&#62;\n"));
  EXPECT_THAT(card, HasSubstr("/&#96;&#60;img src=x&#62;&#96;.jsonl</code>"));
}

}  // namespace
}  // namespace dpo::test
