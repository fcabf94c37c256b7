#include <gmock/gmock.h>

#include <cmath>
#include <iostream>
#include <nlohmann/json.hpp>

#include "src/cluster/rehearsal.hpp"
#include "tests/support/expectations.hpp"
#include "tests/support/files.hpp"
#include "tests/support/program.hpp"

namespace dpo::test {
namespace {

namespace fs = std::filesystem;
using testing::AllOf;
using testing::HasSubstr;

void expect_rehearsed(const Json& report) {
  const Json& rehearsal = report.at("rehearsal");
  EXPECT_EQ(rehearsal.at("agrees"), true);
  EXPECT_THAT(rehearsal.at("plan").get<std::string>(), HasSubstr("ZeRO-3"));
  EXPECT_NEAR(rehearsal.at("steps").front().at("loss"), std::log(2), 0.01);
  EXPECT_LT(rehearsal.at("steps").back().at("loss"), 0.5);  // far enough to show an update that did not happen
}

TEST(Doctor, MeasuresAndRehearsesAndLeavesNothingBehind) {
  const Scratch scratch;
  const Outcome doctor =
      run_program({"doctor", "--json", "--device", "cpu", "--output_dir", "runs/new"}, 2, scratch.path());
  ASSERT_EQ(doctor.exit_code, 0) << doctor.err;
  const Json report = doctor.json_lines().at(0);
  EXPECT_EQ(report["ranks"].size(), 2);
  EXPECT_EQ(report["nodes"], 1);
  EXPECT_EQ(report["output_dir"]["usable"], true);
  for (const char* link : {"copy_to_device", "copy_to_host", "all_gather", "reduce_scatter"})
    EXPECT_GT(report["bytes_per_s"][link].get<double>(), 0) << link;
  EXPECT_THAT(report["build"].get<std::string>(),
              AllOf(HasSubstr("commit: "), HasSubstr("MPI: "), HasSubstr("HDF5 1.")));
  expect_rehearsed(report);
  EXPECT_TRUE(fs::is_empty(scratch.path()));

  const Outcome plan = run_case(
      "full-llama", {"--device", "cpu", "--measured_speeds", scratch.write("doctor.json", doctor.out)}, 1, "plan");
  EXPECT_THAT(plan.out, HasSubstr("with what doctor measured")) << plan.err;
}

TEST(Doctor, RehearsesInBf16OnTheGpu) {
  if (const std::string reason = why_not(Mode::gpu_bf16); !reason.empty()) GTEST_SKIP() << reason;
  const Scratch scratch;
  const Outcome doctor = run_program({"doctor", "--json", "--device", "cuda", "--share_gpus"}, 2, scratch.path());
  std::cout << doctor.out;
  ASSERT_EQ(doctor.exit_code, 0) << doctor.err;
  const Json report = doctor.json_lines().at(0);
  expect_rehearsed(report);
  EXPECT_THAT(report["rehearsal"]["plan"].get<std::string>(), HasSubstr("bf16"));
  if (report.contains("cudnn_rehearsal")) {  // on the cards where long pairs get it
    EXPECT_THAT(report["cudnn_rehearsal"]["plan"].get<std::string>(), HasSubstr("attention: cudnn"));
    EXPECT_EQ(report["cudnn_rehearsal"]["agrees"], true);
  }
  EXPECT_GT(report["nccl"]["bytes"], 0);
  EXPECT_LE(report["nccl"]["bytes"], report["nccl"]["planned_bytes"]);
}

TEST(Doctor, OneWrongPairOrGradientSpoilsTheRehearsal) {
  const std::vector<RehearsedStep> expected = {{{0.69, 0.69}, 10}, {{0.4, 0.5}, 8}};
  const auto fault_with = [&](const RehearsedStep& second) {
    return disagreement(std::vector{expected.front(), second}, expected).value_or("");
  };
  EXPECT_EQ(fault_with({{0.41, 0.49}, 8.1}), "");
  EXPECT_THAT(fault_with({{0.4, 0.69}, 8}), HasSubstr("in step 2, pair 2"));
  EXPECT_THAT(fault_with({{std::nan(""), 0.5}, 8}), HasSubstr("pair 1"));
  EXPECT_THAT(fault_with({{0.4, 0.5}, 4}), HasSubstr("norm"));
}

TEST(Doctor, NamesEachProblem) {
  const Scratch scratch;
  scratch.write("file", "");
  const Outcome alone = Running({"doctor", "--device", "cuda", "--output_dir", "file/run"}, 1, scratch.path(),
                                {"env", "CUDA_VISIBLE_DEVICES="})
                            .wait();
  EXPECT_EQ(alone.exit_code, 2);
  EXPECT_THAT(alone.err, AllOf(HasSubstr("sees no GPU"), HasSubstr("cannot write in")));
  EXPECT_THAT(alone.out, HasSubstr("copy_to_host"));

  for (const char* rank : {"0", "1"}) fs::create_directory(scratch / rank);
  const Outcome apart = Running({"doctor", "--device", "cpu"}, 2, scratch.path(),
                                {"sh", "-c", R"(cd "$OMPI_COMM_WORLD_RANK" && exec "$0" "$@")"})
                            .wait();
  EXPECT_EQ(apart.exit_code, 2);
  EXPECT_THAT(apart.err, AllOf(HasSubstr("rank 1 does not see"), HasSubstr("shared by all nodes")));
}

TEST(MeasuredSpeeds, ReplaceTheTablesForTheirOwnCard) {
  const Scratch scratch;
  const auto plan = [&](const std::string& gpu, const std::string& fields) {
    const std::string text =
        R"({"measured": {"gpu": "a10", "memory": 0, "host_link": 0, "node_link": 0, "network": 0, )";
    const fs::path file = scratch.write("doctor.json", text + fields + "}}");
    return run_case("full-llama",
                    {"--json", "--device", "cuda", "--gpu", gpu, "--gpus_per_node", "2", "--measured_speeds", file}, 1,
                    "plan");
  };
  const Json usual = plan("a10", R"("matmul": 0, "communicator_bytes": 0)").json_lines().at(0);
  const Json worse = plan("a10", R"("matmul": 1e9, "communicator_bytes": 2e9)").json_lines().at(0);
  EXPECT_LT(worse["tokens_per_s"], usual["tokens_per_s"].get<double>() / 10);
  EXPECT_GT(worse["gpu_bytes"], usual["gpu_bytes"].get<double>() + 1e9);
  EXPECT_THAT(plan("h100", R"("matmul": 1e9, "communicator_bytes": 0)").err, HasSubstr("Set gpu: \"a10\""));
  EXPECT_THAT(plan("a10", R"("matmul": "fast")").err, HasSubstr("measured.matmul"));
}

}  // namespace
}  // namespace dpo::test
