// A job ends, with a message, wherever one of its ranks stops. Most of these wait out a limit of 13 s.

#include <gmock/gmock.h>
#include <sys/stat.h>

#include <fstream>

#include "tests/support/expectations.hpp"
#include "tests/support/files.hpp"
#include "tests/support/program.hpp"

namespace dpo::test {
namespace {

using testing::AllOf;
using testing::Contains;
using testing::HasSubstr;

class Hangs : public testing::Test {
 protected:
  /// `setting` is for the preloaded library, on one of two ranks.
  [[nodiscard]] Words errors_with(const std::string& setting, int rank, const Words& more = {}) const {
    const std::string library = binary_dir() / "tests/libdpo_stall.so";
    const Words wrapper = {"sh", "-c",
                           "[ $OMPI_COMM_WORLD_RANK = " + std::to_string(rank) + " ] && export LD_PRELOAD='" + library +
                               "' " + setting + R"(; exec "$0" "$@")"};
    const Words options = {"--output_dir", scratch_ / "run", "--max_steps", "1", "--watchdog_seconds", "1"};
    const Outcome outcome = Running(case_arguments("full-llama", options + more), 2, golden_dir(), wrapper).wait();
    EXPECT_EQ(outcome.exit_code, 1) << outcome.err;
    return outcome.errors();
  }

  Scratch scratch_;
};

TEST_F(Hangs, ARankFreezesBeforeMpiIsUp) {
  EXPECT_THAT(errors_with("FREEZE_IN=MPI_Init_thread", 1), Contains(HasSubstr("for all ranks to start MPI")));
}

TEST_F(Hangs, ARankFreezesWhileMpiShutsDown) {
  EXPECT_THAT(errors_with("FREEZE_IN=MPI_Finalize", 1), Contains(HasSubstr("for all ranks to shut MPI down")));
  EXPECT_TRUE(std::filesystem::exists(scratch_ / "run/model.safetensors"));
}

TEST_F(Hangs, ARankThatSleepsWhileConnectingIsNamed) {
  EXPECT_THAT(errors_with("STALL_IN=MPI_Type_commit", 1),
              Contains(AllOf(HasSubstr("connecting the ranks has been stuck"), HasSubstr("wait for rank 1 on"))));
}

TEST_F(Hangs, ARankWhoseFileSystemHangsIsNamed) {
  namespace fs = std::filesystem;
  for (const char* folder : {"cases", "data"}) fs::create_directory_symlink(golden_dir() / folder, scratch_ / folder);
  fs::create_directory(scratch_ / "models");
  fs::copy(golden_dir() / "models/llama", scratch_ / "models/llama");
  const fs::path stuck = scratch_ / "models/llama/tokenizer.json";
  fs::remove(stuck);
  ASSERT_EQ(mkfifo(stuck.c_str(), 0600), 0);  // which nothing writes
  EXPECT_THAT(errors_with("&& cd " + scratch_.path().string(), 1),
              Contains(AllOf(HasSubstr("rank 1 on"), HasSubstr("has read nothing"))));
}

TEST_F(Hangs, ARankThatSleepsWhileShuttingDownIsNamed) {
  EXPECT_THAT(errors_with("STALL_IN=MPI_Type_free", 1),
              Contains(AllOf(HasSubstr("shutting down"), HasSubstr("wait for rank 1 on"))));
}

TEST_F(Hangs, TheFirstRankIsNamedWhenItSleepsWhileShuttingDown) {
  EXPECT_THAT(errors_with("STALL_IN=MPI_Type_free", 0),
              Contains(AllOf(HasSubstr("shutting down"), HasSubstr("wait for rank 0 on"))));
}

TEST_F(Hangs, AGpuRankThatSleepsBeforeNcclStartsIsNamed) {
  if (const std::string reason = why_not(Mode::gpu_float32); !reason.empty()) GTEST_SKIP() << reason;
  EXPECT_THAT(errors_with("STALL_IN=ncclGetVersion", 1, options_for(Mode::gpu_float32)),
              Contains(HasSubstr("the others wait for rank 1 on")));
}

TEST_F(Hangs, AGpuRankThatSleepsAsNcclStartsIsNamed) {
  if (const std::string reason = why_not(Mode::gpu_float32); !reason.empty()) GTEST_SKIP() << reason;
  EXPECT_THAT(errors_with("STALL_IN=ncclGetUniqueId", 0, options_for(Mode::gpu_float32)),
              Contains(AllOf(HasSubstr("connecting the ranks has been stuck"), HasSubstr("wait for rank 0 on"))));
}

TEST_F(Hangs, AGpuNetworksErrorEndsTheJobWithNcclsCause) {
  if (const std::string reason = why_not(Mode::gpu_float32); !reason.empty()) GTEST_SKIP() << reason;
  const Words endless = options_for(Mode::gpu_float32) + Words{"--max_steps", "1000000"};
  EXPECT_THAT(errors_with("FAIL_IN=ncclCommGetAsyncError", 1, endless),
              Contains(AllOf(HasSubstr("rank 1 on"), HasSubstr("NCCL: during a collective: remote process exited"))));
}

TEST(StopFile, AsksForASaveEachTimeThatItIsTouched) {
  const Scratch scratch;
  const Words options = case_arguments("full-llama", {"--output_dir", scratch / "run", "--max_steps", "1000000",
                                                      "--global_batch_size", "2", "--logging_steps", "1"});
  for (const char* start : {"grad_norm", "resumed after step"}) {
    Running job(options, 2, golden_dir());
    job.await(start);
    job.await("grad_norm");  // so the file that the first try left has not stopped the second
    std::ofstream(scratch / "run/STOP") << start;
    const Outcome outcome = job.wait();
    EXPECT_EQ(outcome.exit_code, 75);
    EXPECT_THAT(outcome.err, AllOf(HasSubstr("saved "), HasSubstr("stopped by the stop file")));
  }
}

}  // namespace
}  // namespace dpo::test
