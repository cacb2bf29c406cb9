// Runs recorded calls again, for a sanitizer to watch, and checks that they give the same bits.
//
// Usage: replay [misaligned]. For each file named on standard input it prints the count of calls.
// One process serves many tests, because TSan takes half a second to create a block's fibers.
//
// XLA always aligns its buffers, so `misaligned`, which moves each by one element, is the only test
// of the kernels' paths for unaligned data.
#include <cstdlib>
#include <cstring>
#include <fstream>
#include <string>

#include "native/common/registry.h"
#include "tests/emulator/recording.h"

namespace {

bool Replay(const std::string& path, bool misaligned) {
  std::ifstream in(path, std::ios::binary);
  int calls = 0;
  for (te_praxis::Call call; emulator::ReadHeader(in, call); call = {}, ++calls) {
    std::vector<std::unique_ptr<void, decltype(&std::free)>> allocations;
    for (auto& [name, buffer] : call.buffers) {
      size_t shift = misaligned && name != "scratch" ? emulator::ElementBytes(buffer.dtype) : 0;
      void* memory;
      if (posix_memalign(&memory, 64, shift + buffer.bytes())) return false;
      allocations.emplace_back(memory, std::free);
      buffer.data = static_cast<char*>(memory) + shift;
      in.read(static_cast<char*>(buffer.data), buffer.bytes());
    }
    if (const char* error = te_praxis::FindKernel(call.op).cuda(call, nullptr)) {
      std::cerr << call.op << ": " << error << '\n';
      return false;
    }
    for (const auto& [name, buffer] : call.buffers) {
      std::vector<char> recorded(buffer.bytes());
      in.read(recorded.data(), recorded.size());
      if (name.rfind("initial_", 0) == 0) continue;  // in the recording it is also a result
      if (!in || std::memcmp(recorded.data(), buffer.data, recorded.size())) {
        std::cerr << call.op << ": " << name << " differs from the recording\n";
        return false;
      }
    }
  }
  std::cout << calls << std::endl;
  return true;
}

}  // namespace

int main(int argc, char**) {
  for (std::string path; std::getline(std::cin, path);) {
    if (!Replay(path, argc > 1)) return 1;
  }
}
