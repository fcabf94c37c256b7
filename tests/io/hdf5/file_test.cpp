#include "io/hdf5/file.hpp"

#include <gtest/gtest.h>

#include "io/files.hpp"
#include "tests/support/files.hpp"
#include "tests/support/refusal.hpp"

namespace dpo {
namespace {

using Values = std::vector<double>;

void write_loss(const std::filesystem::path& file, const Values& loss) {
  Hdf5Writer writer(file);
  writer.write("/loss", loss);
  writer.commit();
}

TEST(Hdf5, ReadsWhatWasWritten) {
  const test::Scratch scratch;
  const std::filesystem::path file = scratch / "a.h5";
  Hdf5Writer writer(file);
  writer.set_attribute("version", 3);
  writer.write("/train/step", std::vector<std::int64_t>{1, 2});
  writer.write("/train/rewards/chosen", Values{0.1, -1e300});
  writer.write("/table", Values{1, 2, 3, 4, 5, 6}, 3);
  writer.write("/empty", Values{});
  EXPECT_THROW(writer.write("/ragged", Values{1, 2, 3}, 2), std::invalid_argument);
  EXPECT_THROW(writer.write("/empty", Values{}), std::runtime_error);
  writer.commit();

  EXPECT_EQ(read_attribute(file, "version"), 3);
  EXPECT_EQ(read_series(file, "/train/step"), (Values{1, 2}));
  EXPECT_EQ(read_series(file, "/train/rewards/chosen"), (Values{0.1, -1e300}));
  EXPECT_EQ(read_series(file, "/table"), (Values{1, 2, 3, 4, 5, 6}));
  EXPECT_EQ(read_series(file, "/empty"), Values{});
}

TEST(Hdf5, OnlyACommitReplacesTheFile) {
  const test::Scratch scratch;
  write_loss(scratch / "a.h5", {1});
  Hdf5Writer(scratch / "a.h5").write("/loss", Values{2});
  EXPECT_EQ(read_series(scratch / "a.h5", "/loss"), Values{1});
  write_loss(scratch / "a.h5", {3});
  EXPECT_EQ(read_series(scratch / "a.h5", "/loss"), Values{3});
  EXPECT_EQ(std::distance(std::filesystem::directory_iterator(scratch.path()), {}), 1);
  EXPECT_THROW(write_loss(scratch / "absent/a.h5", {1}), std::runtime_error);
}

TEST(Hdf5, RefusesWhatItCannotReadAndPrintsNothing) {
  const test::Scratch scratch;
  write_loss(scratch / "a.h5", Values(1000, 1));
  scratch.write("cut.h5", read_text(scratch / "a.h5").substr(0, 4000));
  scratch.write("text.h5", "loss\n1\n");
  testing::internal::CaptureStderr();
  for (const char* name : {"cut.h5", "text.h5", "absent.h5"}) {
    EXPECT_NE(test::refusal([&] { read_series(scratch / name, "/loss"); }).find(name), std::string::npos);
  }
  EXPECT_NE(test::refusal([&] { read_series(scratch / "a.h5", "/a/b"); }).find("'/a/b'"), std::string::npos);
  EXPECT_NE(test::refusal([&] { read_attribute(scratch / "a.h5", "v"); }).find("'v'"), std::string::npos);
  EXPECT_EQ(testing::internal::GetCapturedStderr(), "");
}

}  // namespace
}  // namespace dpo
