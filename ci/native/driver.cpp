// Runs one call of a C++ kernel in a process of its own, for an emulator or a sanitizer.
//
// Standard input holds the number of threads, and then blocks that each start with their size: the
// packed call, and each tensor's bytes. The tensors' bytes are written back to standard output.
#include <cstdint>
#include <cstdio>
#include <thread>
#include <vector>

using Parallel = void(void (*body)(void*), void* argument, unsigned threads, unsigned flags);
extern "C" bool accel_run(const void* layout, const char* addresses, Parallel* parallel,
                          int threads);

static void parallel(void (*body)(void*), void* argument, unsigned threads, unsigned) {
  std::vector<std::thread> team;
  for (unsigned i = 0; i < threads; i++) team.emplace_back(body, argument);
  for (std::thread& thread : team) thread.join();
}

static bool read_number(int64_t& number) { return std::fread(&number, sizeof number, 1, stdin); }

int main() {
  int64_t threads, size;
  if (!read_number(threads)) return 1;
  std::vector<std::vector<char>> blocks;  // Each has its exact size, so that a stray access shows.
  while (read_number(size)) {
    if (std::vector<char>& block = blocks.emplace_back(size); size > 0) {
      if (!std::fread(block.data(), size, 1, stdin)) return 1;
    }
  }
  std::vector<char*> addresses;
  for (std::vector<char>& block : blocks) addresses.push_back(block.data());
  if (!accel_run(addresses[0], reinterpret_cast<char*>(&addresses[1]), parallel, threads)) return 1;
  for (size_t i = 1; i < blocks.size(); i++) {
    if (!blocks[i].empty()) std::fwrite(blocks[i].data(), blocks[i].size(), 1, stdout);
  }
}
