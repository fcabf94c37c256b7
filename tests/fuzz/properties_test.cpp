#include <gtest/gtest.h>

#include "tests/fuzz/parsers.hpp"
#include "tests/support/refusal.hpp"

namespace dpo::test {
namespace {

constexpr int kRounds = 1500;

TEST(Parsers, ReadOrRefuseChangedFiles) {
  for (const Parser& parser : parsers()) {
    SCOPED_TRACE(parser.name);
    for (const std::string& seed : parser.seeds) EXPECT_EQ(refusal([&] { parser.exercise(seed); }), "");
    std::mt19937 random(1);
    int refused = 0;
    for (int round = 0; round < kRounds; ++round) {
      std::string input = parser.seeds[round % parser.seeds.size()];
      for (int changes = 0; changes <= round % 3; ++changes) input = mutate(input, random);
      ASSERT_NO_THROW(refused += !refusal([&] { parser.exercise(input); }).empty()) << testing::PrintToString(input);
    }
    // Changes that always or never broke a file would test little.
    EXPECT_GT(refused, kRounds / 100);
    EXPECT_LT(refused, kRounds - kRounds / 100);
  }
}

}  // namespace
}  // namespace dpo::test
