// fuzz --parser=NAME CORPUS_FOLDER [libFuzzer's flags]. libFuzzer leaves flags with two dashes alone.

#include <algorithm>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <filesystem>
#include <fstream>

#include "tests/fuzz/parsers.hpp"
#include "tests/support/refusal.hpp"

namespace {
dpo::test::Parser chosen;
}

extern "C" std::size_t LLVMFuzzerMutate(std::uint8_t* data, std::size_t size, std::size_t capacity);

extern "C" int LLVMFuzzerInitialize(const int* count, char*** words) {
  for (const dpo::test::Parser& parser : dpo::test::parsers()) {
    if (*count > 2 && (*words)[1] == "--parser=" + std::string(parser.name)) chosen = parser;
  }
  if (chosen.seeds.empty()) {
    std::fputs("usage: fuzz --parser=safetensors|torch|template|tokenizer|tiktoken CORPUS_FOLDER|INPUT_FILE [FLAGS]\n",
               stderr);
    std::exit(2);
  }
  const std::filesystem::path corpus = (*words)[2];
  if (std::filesystem::is_regular_file(corpus)) return 0;
  std::filesystem::create_directories(corpus);
  for (std::size_t i = 0; i < chosen.seeds.size(); ++i) {
    std::ofstream(corpus / ("seed-" + std::to_string(i)), std::ios::binary) << chosen.seeds[i];
  }
  return 0;
}

extern "C" std::size_t LLVMFuzzerCustomMutator(std::uint8_t* data, std::size_t size, std::size_t capacity,
                                               unsigned int seed) {
  std::mt19937 random(seed);
  if (random() % 2 == 0) return LLVMFuzzerMutate(data, size, capacity);
  const std::string changed = dpo::test::mutate({data, data + size}, random);
  return std::copy_n(changed.begin(), std::min(changed.size(), capacity), data) - data;
}

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  dpo::test::refusal([&] { chosen.exercise({reinterpret_cast<const char*>(data), size}); });
  return 0;
}
