#pragma once

#include <filesystem>

#include "src/export/trained_weights.hpp"

namespace dpo {

/// The `export` command: writes a run or a checkpoint as the `flags` say. The context is one rank on the CPU.
void export_run(const RankContext& context, const std::filesystem::path& source, const ExportFlags& flags,
                const OpenBase& open_base, const Say& say);

}  // namespace dpo
