#pragma once

#include "kernels/backend.hpp"
#include "mpi/collectives.hpp"
#include "mpi/world.hpp"

namespace dpo {

/// What a rank computes and talks with.
struct RankContext {
  const World& world;
  Backend& backend;
  Backend& host;  ///< the portable back end, for what lives in host memory
  Collectives& collectives;
};

/// A group, with a size that a plan can assume for ranks that are not present.
struct Sharding {
  Group group = Group::self;
  int ranks = 1;

  /// For a unit of which each of so many consecutive ranks keeps another part: those that keep the same one. Within
  /// a node, a part is not cut further.
  [[nodiscard]] Sharding of_part(int parts) const {
    if (parts == 1) return *this;
    return group == Group::all && ranks > parts ? Sharding{Group::strided(parts), ranks / parts} : Sharding{};
  }
};

}  // namespace dpo
