#pragma once

// What the cache needs to know of `convert`, which hub.h declares.

#include <filesystem>
#include <string_view>

#include "basalt/type.h"

namespace basalt::hub {

// Change it with the converter's output, so that cached conversions are made again.
inline constexpr std::string_view kConverterVersion = "1";

inline constexpr std::string_view kImportTypeNames = "Q8_0, F16, BF16 or F32";
bool is_import_type(Type type);

// Throws what `convert` would throw for the folder's JSON files. The weights need not be there.
void check_description(const std::filesystem::path& folder);

}  // namespace basalt::hub
