#include <fmt/core.h>

#include <cstdio>

#include "kernels/errors.hpp"
#include "src/cli/commands.hpp"

namespace dpo::cli {

void Call::say(std::string_view line) const {
  if (world.leads()) fmt::print(stderr, "{}\n", line);
}

void Call::note(std::span<const std::string> notes) const {
  for (const std::string& text : notes) say("note: " + text);
}

void Call::print(std::string_view line) const {
  if (world.leads()) fmt::print("{}\n", line);
}

namespace {

enum ExitCode : std::uint8_t { kDone = 0, kFault = 1, kRefused = 2 };

void run(const World& world, std::span<const char* const> arguments) {
  Call call{world, arguments};
  world.together([&] { call.invocation = parse_command_line(arguments); });
  call.note(call.invocation.notes);
  switch (call.invocation.command) {
    case Command::train: return train(call);
    case Command::plan: return plan(call);
    case Command::inspect: return inspect(call);
    case Command::reference:
    case Command::eval: return eval(call);
    case Command::bench: return bench(call);
    case Command::help: return call.print(call.invocation.help);
    case Command::version: return call.print("dpo_hpc " DPO_HPC_VERSION);
  }
}

}  // namespace
}  // namespace dpo::cli

int main(int count, char** words) {
  using namespace dpo::cli;
  const dpo::World world;
  try {
    run(world, std::span<const char* const>(words + 1, count - 1));
    return kDone;
  } catch (const dpo::InputError& error) {
    world.fail(error.what(), kRefused);
    return kRefused;
  } catch (const std::exception& error) {
    world.fail(error.what(), kFault);
    return kFault;
  }
}
