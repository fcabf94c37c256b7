#pragma once

#include <optional>
#include <string>

#include "io/hub/repository.hpp"

namespace dpo {

/// The commit in the API's description of a revision. Throws HubFailure if there is none.
std::string parse_commit(const std::string& answer);

/// Adds the files on one page of the API's tree. Throws HubFailure for a path that could leave a snapshot's folder.
void parse_tree_page(const std::string& answer, Listing& listing);

/// The text of the cache's `trees/COMMIT.json`, and back. Empty for a damaged file or a later format.
std::string encode_listing(const Listing& listing);
std::optional<Listing> decode_listing(const std::string& text);

}  // namespace dpo
