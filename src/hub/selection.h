#pragma once

// Which of a repository's files make up the model that was asked for.

#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace basalt::hub {

inline constexpr std::string_view kPreferredQuant = "Q4_K_M";

// The first parts of the GGUF models among these paths. Vision towers, draft layers and importance matrices are not
// models.
std::vector<std::string> gguf_models(std::span<const std::string> paths);

// The model whose path has `quant` as a whole word, in either case; empty if there is none. Without `quant` the choice
// is llama.cpp's: Q4_K_M, else Q8_0, else the first.
std::string choose_model(std::span<const std::string> models, std::string_view quant);

// The paths of all the parts of a model.
std::vector<std::string> parts_of(const std::string& model);

// What to write after the colon for each of these models: "Q8_0, UD-IQ4_XS".
std::string list_quants(std::span<const std::string> models);

}  // namespace basalt::hub
