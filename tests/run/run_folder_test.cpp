#include "src/run/run_folder.hpp"

#include <gtest/gtest.h>
#include <sys/wait.h>
#include <unistd.h>

#include <thread>

#include "io/files.hpp"
#include "src/config/run_yaml.hpp"
#include "src/run/folder_claim.hpp"
#include "tests/support/files.hpp"
#include "tests/support/refusal.hpp"

namespace dpo {
namespace {

namespace fs = std::filesystem;
using namespace std::chrono_literals;

class Folder : public testing::Test {
 protected:
  void SetUp() override {
    options_.output_dir = scratch_ / "out";
    options_.template_date = "2025-01-31";
  }

  void run(bool to_the_end = true) {
    RunFolder folder({options_, 1});
    ASSERT_FALSE(folder.finished());
    folder.begin();
    scratch_.write("out/model.safetensors", "weights");
    if (to_the_end) folder.finish();
  }

  void expect_refusal(const std::string& part, std::uint64_t fingerprint = 1) {
    const std::string message = test::refusal([&] { RunFolder({options_, fingerprint}).begin(); });
    EXPECT_NE(message.find(part), std::string::npos) << message;
  }

  [[nodiscard]] bool has(const std::string& name) const { return fs::exists(scratch_ / "out" / name); }

  test::Scratch scratch_;
  Options options_;
};

TEST_F(Folder, AFinishedRunIsLeftAloneWhateverTheLayout) {
  EXPECT_FALSE(RunFolder({options_, 1}).finished());
  EXPECT_FALSE(has(""));
  run();
  EXPECT_TRUE(read_options(scratch_ / "out/run.yaml") == options_);
  EXPECT_TRUE(options_of_run(scratch_ / "out") == options_);
  EXPECT_FALSE(options_of_run(scratch_.path()).has_value());
  options_.zero_stage = 3;
  options_.overwrite_output_dir = true;
  EXPECT_TRUE(RunFolder({options_, 1}).finished());
}

TEST_F(Folder, ARunThatIsUnfinishedOrLostItsWeightsStartsOver) {
  run(/*to_the_end=*/false);
  run();
  fs::remove(scratch_ / "out/model.safetensors");
  run();
  EXPECT_TRUE(RunFolder({options_, 1}).finished());
}

TEST_F(Folder, AnotherRunIsRefusedWithTheDifference) {
  run();
  expect_refusal("the data", 2);
  options_.beta = 0.05;
  scratch_.write("out/run.yaml", to_yaml(options_));
  expect_refusal("beta: 0.1 -> 0.05");
  scratch_.write("out/run_state.json", "{");
  expect_refusal("damaged");
  EXPECT_TRUE(has("model.safetensors"));
}

TEST_F(Folder, OverwritingRemovesOnlyARunsFiles) {
  run();
  const std::vector<std::string> ours = {"model-00001-of-00002.safetensors", "metrics.h5.77.partial",
                                         "adapter_model.safetensors.partial", "additional_chat_templates/rag.jinja"};
  const std::vector<std::string> theirs = {"README.md", "model-best.safetensors", "old/config.json", "a.partial"};
  for (const std::string& name : ours) scratch_.write("out/" + name, "x");
  for (const std::string& name : theirs) scratch_.write("out/" + name, "x");
  options_.beta = 1;
  options_.overwrite_output_dir = true;
  RunFolder({options_, 1}).begin();
  EXPECT_FALSE(has("model.safetensors"));
  for (const std::string& name : ours) EXPECT_FALSE(has(name)) << name;
  for (const std::string& name : theirs) EXPECT_TRUE(has(name)) << name;
}

TEST_F(Folder, OthersFilesAreNeverReplaced) {
  scratch_.write("out/slurm-7.out", "");
  EXPECT_FALSE(RunFolder({options_, 1}).finished());
  scratch_.write("out/thesis.tex", "");
  expect_refusal("thesis.tex");
  options_.overwrite_output_dir = true;
  EXPECT_FALSE(RunFolder({options_, 1}).finished());
  scratch_.write("out/model.safetensors", "");
  expect_refusal("not written by a run");
  EXPECT_TRUE(has("model.safetensors"));
}

TEST_F(Folder, AnInputIsNeverReplaced) {
  run();
  options_.overwrite_output_dir = true;
  options_.chat_template = scratch_.write("out/chat_template.jinja", "");
  expect_refusal("this run's chat_template");
  fs::create_directory_symlink(scratch_ / "out", scratch_ / "link");
  options_.model_name_or_path = scratch_ / "link";
  expect_refusal("this run's model_name_or_path");
}

TEST_F(Folder, AFileIsNoFolder) {
  options_.output_dir = scratch_.write("file", "") / "below";
  expect_refusal("is not a folder");
}

TEST_F(Folder, KeepsItsDateUnlessOneIsGiven) {
  run();
  options_.template_date = "2025-02-01";
  adopt_stored_date(options_, {"template_date"});
  EXPECT_EQ(options_.template_date, "2025-02-01");
  adopt_stored_date(options_, {});
  EXPECT_EQ(options_.template_date, "2025-01-31");
}

TEST_F(Folder, ASecondJobIsKeptOut) {
  RunFolder late({options_, 1});
  {
    RunFolder first({options_, 1});
    first.begin();
    expect_refusal("another job is writing");
    first.finish();
  }
  EXPECT_FALSE(has(FolderClaim::kFile));
  EXPECT_NE(test::refusal([&] { late.begin(); }).find("finished by another job"), std::string::npos);
}

TEST_F(Folder, TheClaimOfADeadProcessIsTakenAtOnce) {
  const pid_t child = fork();
  if (child == 0) {
    const FolderClaim claim(scratch_.path());
    _exit(0);
  }
  waitpid(child, nullptr, 0);
  ASSERT_TRUE(fs::exists(scratch_ / FolderClaim::kFile));
  EXPECT_NO_THROW(FolderClaim(scratch_.path(), 1h));
}

TEST_F(Folder, AClaimFromAnotherMachineHoldsWhileItBeats) {
  const auto beat = [this](int count) { scratch_.write(FolderClaim::kFile, "far in:x 7 1 " + std::to_string(count)); };
  beat(0);
  {
    const std::jthread heart([&](const std::stop_token& stop) {
      for (int count = 1; !stop.stop_requested(); ++count) {
        beat(count);
        std::this_thread::sleep_for(5ms);
      }
    });
    EXPECT_NE(test::refusal([&] { FolderClaim(scratch_.path(), 300ms); }).find("process 7 on far"), std::string::npos);
  }
  const FolderClaim claim(scratch_.path(), 2ms);
  const std::string first = read_text(scratch_ / FolderClaim::kFile);
  for (int tries = 0; tries < 2000 && read_text(scratch_ / FolderClaim::kFile) == first; ++tries) {
    std::this_thread::sleep_for(5ms);
  }
  EXPECT_NE(read_text(scratch_ / FolderClaim::kFile), first);
}

}  // namespace
}  // namespace dpo
