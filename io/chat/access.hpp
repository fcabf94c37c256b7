#pragma once

#include <string_view>

#include "io/chat/value.hpp"

namespace dpo::jinja {

/// `owner.name`: a method if there is one, else a key. So `schema.items` is never the key "items".
Value get_attribute(Workspace& space, const Value& owner, std::string_view name);

/// `owner[key]`: a key or an index if there is one, else a method.
Value get_item(Workspace& space, const Value& owner, const Value& key);

/// `owner[start:stop:step]`; a bound that is left out is none.
Value get_slice(Workspace& space, const Value& owner, const Value& start, const Value& stop, const Value& step);

}  // namespace dpo::jinja
