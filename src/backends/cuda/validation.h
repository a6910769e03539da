#pragma once

// What the public kernels ask of their arguments. Each function throws Error, naming what was needed. None reads device
// memory or calls CUDA, so that every build has them and any machine can test them.

#include <string_view>

#include "basalt/cuda.h"

namespace basalt::kernels {

void validate_pointer(std::string_view name, const void* pointer);
void validate_memory(std::string_view name, Memory memory, size_t needed_bytes);

void validate(std::string_view name, const Shape& shape);
void validate(std::string_view name, const Matrix& matrix);

void validate(const Product& product);
void validate(const Routing& routing);
void validate(const ExpertLayer& layer);

}  // namespace basalt::kernels
