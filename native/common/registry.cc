#include "native/common/registry.h"

#include <stdexcept>

namespace te_praxis {

std::map<std::string, Kernel, std::less<>>& Kernels() {
  static auto* kernels = new std::map<std::string, Kernel, std::less<>>;
  return *kernels;
}

const Kernel& FindKernel(std::string_view name) {
  auto found = Kernels().find(name);
  if (found == Kernels().end()) throw std::invalid_argument("there is no such kernel");
  return found->second;
}

}  // namespace te_praxis
