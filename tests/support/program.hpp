#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "io/json.hpp"

namespace dpo::test {

using Words = std::vector<std::string>;
Words operator+(Words first, const Words& second);

struct Outcome {
  int exit_code = 0;
  std::string out;
  std::string err;

  /// Each line of `out`.
  [[nodiscard]] std::vector<Json> json_lines() const;
  /// The lines of `err` that start with "error:".
  [[nodiscard]] Words errors() const;
};

/// Runs the real program: alone, or under mpirun for more than one rank. It gets a cache of its own unless
/// `arguments` name one.
Outcome run_program(const Words& arguments, int ranks, const std::filesystem::path& working_dir);

/// Runs it in the golden folder, with a golden case's options and then `more`.
Outcome run_case(const std::string& name, const Words& more, int ranks = 1, const std::string& command = "train");

}  // namespace dpo::test
