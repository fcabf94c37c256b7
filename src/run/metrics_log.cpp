#include "src/run/metrics_log.hpp"

#include <fmt/core.h>

#include <limits>
#include <stdexcept>

#include "io/hdf5/file.hpp"

namespace dpo {

MetricsLog::MetricsLog(std::filesystem::path file) : file_(std::move(file)) {}

void MetricsLog::append(std::string_view group, std::int64_t step,
                        const std::vector<std::pair<std::string, double>>& values) {
  Group& log = groups_[std::string(group)];
  log.steps.push_back(step);
  for (const auto& value : values) log.series.try_emplace(value.first);
  for (auto& series : log.series) series.second.resize(log.steps.size(), std::numeric_limits<double>::quiet_NaN());
  for (const auto& value : values) log.series[value.first].back() = value.second;
  if (std::chrono::steady_clock::now() >= next_write_) flush();
}

void MetricsLog::append_ranks(std::string_view name, std::span<const double> by_rank) {
  const auto table = rank_tables_.find(std::string(name));
  if (by_rank.empty() || (table != rank_tables_.end() && table->second.ranks != by_rank.size())) {
    throw std::invalid_argument(fmt::format("/ranks/{} cannot take a row of {} ranks", name, by_rank.size()));
  }
  RankTable& rows = rank_tables_.try_emplace(std::string(name), RankTable{by_rank.size()}).first->second;
  rows.values.insert(rows.values.end(), by_rank.begin(), by_rank.end());
}

void MetricsLog::flush() {
  constexpr int kRestPerWrite = 100;
  const auto start = std::chrono::steady_clock::now();
  Hdf5Writer writer(file_);
  writer.set_attribute("format_version", kFormatVersion);
  for (const auto& [group, log] : groups_) {
    writer.write(fmt::format("/{}/step", group), log.steps);
    for (const auto& [name, values] : log.series) writer.write(fmt::format("/{}/{}", group, name), values);
  }
  for (const auto& [name, table] : rank_tables_) writer.write("/ranks/" + name, table.values, table.ranks);
  writer.commit();
  next_write_ = start + kRestPerWrite * (std::chrono::steady_clock::now() - start);
}

}  // namespace dpo
