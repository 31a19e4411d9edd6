// Only reads memory. Several streams at once keep more of the processor's prefetchers busy.
using Line = int __attribute__((vector_size(64), aligned(1)));

extern "C" int read_all(const Line* lines, long count, int streams) {
  int result = 0;
#pragma omp parallel reduction(| : result)
  {
    Line seen{};
#pragma omp for schedule(static)
    for (long i = 0; i < count / streams; i++) {
      for (int stream = 0; stream < streams; stream++) seen |= lines[count / streams * stream + i];
    }
    for (int lane = 0; lane < 16; lane++) result |= seen[lane];
  }
  return result;
}
