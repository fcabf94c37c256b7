// Run by the build: writes the manual page and bash completion, from the option table, into the folder that it is
// given.

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <filesystem>
#include <sstream>

#include "io/files.hpp"
#include "src/config/commands.hpp"
#include "src/config/help.hpp"
#include "src/config/option_value.hpp"

namespace dpo {
namespace {

constexpr std::string_view kPageStart = R"(.TH DPO_HPC 1 "" "dpo_hpc {}" "User Commands"
.nh
.ad l
.SH NAME
dpo_hpc \- train language models with Direct Preference Optimization
.SH SYNOPSIS
[\fBmpirun \-np\fR \fIRANKS\fR] \fBdpo_hpc\fR [\fICOMMAND\fR] [\fB\-\-config\fR \fIFILE\fR] [\fB\-\-\fIOPTION VALUE\fR ...]
.br
\fBdpo_hpc \-\-help\fR | \fB\-\-version\fR
.SH COMMANDS
)";

constexpr std::string_view kPageEnd = R"(.SH SEE ALSO
.BR mpirun (1),
.BR sbatch (1),
and the pages in
.IR share/doc/dpo_hpc .
)";

constexpr std::string_view kCompletion = R"(# shellcheck shell=bash
# Completion for dpo_hpc. Where it offers nothing, bash offers file names.
_dpo_hpc() {{
  local word=$2 before=$3 choices=
  if [[ $word == -* ]]; then
    choices='--config --help --version {flags}'
  elif ((COMP_CWORD == 1)); then
    choices='{commands}'
  else
    case $before in
      job) choices='slurm pbs' ;;
{cases}    esac
  fi
  mapfile -t COMPREPLY < <(compgen -W "$choices" -- "$word")
}}
complete -o default -F _dpo_hpc dpo_hpc
)";

/// One line of text, in which nothing is taken for a request.
std::string as_roff(std::string_view text) {
  std::string line = "\\&";
  for (const char letter : text) {
    line += letter == '\\' ? "\\e" : letter == '-' ? "\\-" : letter == '\'' ? "\\(aq" : std::string(1, letter);
  }
  return line + "\n";
}

std::string entry(std::string_view head, std::string_view text) { return ".TP\n.B " + as_roff(head) + as_roff(text); }

std::string manual_page() {
  std::string page = fmt::format(kPageStart, DPO_HPC_VERSION);
  for (const CommandSpec& command : commands())
    page += entry(fmt::format("{} {}", command.name, command.arguments), command.help);
  page += ".SH USAGE\n";
  std::istringstream usage{std::string(usage_text())};
  for (std::string line; std::getline(usage, line);) {
    if (line.starts_with(' ')) page += ".br\n";  // an example
    page += line.empty() ? ".PP\n" : as_roff(line);
  }
  page += ".SH OPTIONS\nEach is shown with its default.\n";
  for (const OptionGroup& group : option_groups()) {
    page += ".SS " + as_roff(group.title);
    for (const OptionSpec& spec : group.options) page += entry(flag_with_default(spec), flag_meaning(spec));
  }
  return page + std::string(kPageEnd);
}

std::string bash_completion() {
  std::vector<std::string_view> names;
  for (const CommandSpec& command : commands()) names.push_back(command.name);
  std::vector<std::string> flags;
  std::string cases;
  for (const OptionGroup& group : option_groups()) {
    for (const OptionSpec& spec : group.options) {
      flags.push_back(fmt::format("--{}", spec.name));
      const std::string values =
          is_switch(spec) && spec.choices.empty() ? "true false" : fmt::format("{}", fmt::join(spec.choices, " "));
      if (!values.empty()) cases += fmt::format("      {}) choices='{}' ;;\n", flags.back(), values);
    }
  }
  return fmt::format(kCompletion, fmt::arg("flags", fmt::format("{}", fmt::join(flags, " "))),
                     fmt::arg("commands", fmt::format("{}", fmt::join(names, " "))), fmt::arg("cases", cases));
}

}  // namespace
}  // namespace dpo

int main(int count, char** words) {
  const std::filesystem::path folder = count > 1 ? words[1] : ".";
  dpo::write_atomically(folder / "dpo_hpc.1", dpo::manual_page());
  dpo::write_atomically(folder / "dpo_hpc.bash", dpo::bash_completion());
}
