#include "tests/support/program.hpp"

#include <fcntl.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <nlohmann/json.hpp>
#include <sstream>
#include <system_error>

#include "io/files.hpp"
#include "tests/support/files.hpp"

namespace dpo::test {

Words operator+(Words first, const Words& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

std::vector<Json> Outcome::json_lines() const {
  std::vector<Json> lines;
  std::istringstream text(out);
  for (std::string line; std::getline(text, line);) lines.push_back(Json::parse(line));
  return lines;
}

Words Outcome::errors() const {
  Words lines;
  std::istringstream text(err);
  for (std::string line; std::getline(text, line);) {
    if (line.starts_with("error:")) lines.push_back(line);
  }
  return lines;
}

Outcome run_program(const Words& arguments, int ranks, const std::filesystem::path& working_dir) {
  const Scratch scratch;
  // The settings skip the search for a network, which takes longer than most of these runs.
  Words command = {"env", "XDG_CACHE_HOME=" + scratch.path().string(), "TMPDIR=" + scratch.path().string(),
                   "OMPI_MCA_pml=ob1", "OMPI_MCA_odls_base_sigkill_timeout=0"};
  if (ranks > 1) {
    command = command + Words{"mpirun", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none",
                              "-np",    std::to_string(ranks)};
  }
  command = command + Words{binary_dir() / "dpo_hpc"} + arguments;
  std::vector<char*> pointers;
  for (std::string& word : command) pointers.push_back(word.data());
  pointers.push_back(nullptr);

  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_addopen(&actions, STDIN_FILENO, "/dev/null", O_RDONLY, 0);
  posix_spawn_file_actions_addopen(&actions, STDOUT_FILENO, (scratch / "out").c_str(), O_WRONLY | O_CREAT, 0600);
  posix_spawn_file_actions_addopen(&actions, STDERR_FILENO, (scratch / "err").c_str(), O_WRONLY | O_CREAT, 0600);
  posix_spawn_file_actions_addchdir_np(&actions, working_dir.c_str());
  pid_t child = 0;
  const int error = posix_spawnp(&child, pointers[0], &actions, nullptr, pointers.data(), environ);
  posix_spawn_file_actions_destroy(&actions);
  if (error != 0) throw std::system_error(error, std::generic_category(), "starting dpo_hpc");
  int status = 0;
  waitpid(child, &status, 0);
  return {WIFEXITED(status) ? WEXITSTATUS(status) : -WTERMSIG(status), read_text(scratch / "out"),
          read_text(scratch / "err")};
}

Outcome run_case(const std::string& name, const Words& more, int ranks, const std::string& command) {
  Words arguments = Words{command, "--config", "cases/" + name + "/config.yaml"} + more;
  const std::vector<Words> defaults = {
      {"--global_batch_size", "8"}, {"--token_boundary", "trl"}, {"--export_dtype", "float32"}, {"--device", "cpu"}};
  for (const Words& option : defaults) {
    if (std::ranges::find(more, option[0]) == more.end()) arguments = arguments + option;
  }
  return run_program(arguments, ranks, golden_dir());
}

}  // namespace dpo::test
