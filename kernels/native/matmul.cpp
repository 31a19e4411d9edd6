// out = x @ w.T + bias, for MXFP weights that are decoded in registers. Threads draw tiles of w.
// With offsets, each expert's run of x's rows has its own n rows of w and of the bias.
#include "products.h"
#include "runtime.h"

namespace accel {
namespace {

constexpr Index kMxBlock = 32;
constexpr Index kRunRows = 16;  // The rows of x that pass over a tile while it is in the cache.

struct MatmulCall {
  static constexpr Index kTensors = 6;
  Tensor x, w, w_scales, bias, offsets, out;  // All are contiguous.
  Index m, n, k, experts;
};

// The rows of x from `start` to `end`, whose weights begin at row `w_start`.
struct Group {
  Index start, end, w_start;
};

// The experts that have rows, in order. A dense matmul is one expert that has them all.
std::vector<Group> groups_of(const MatmulCall& c) {
  std::vector<Group> groups;
  for (Index expert = 0, start = 0; expert < c.experts; expert++) {
    const Index end = c.offsets ? std::clamp(c.offsets.index(expert), start, c.m) : c.m;
    if (end > start) groups.push_back({start, end, expert * c.n});
    start = end;
  }
  return groups;
}

template <class D>
struct Plan {
  const MatmulCall& call;
  const std::vector<Group> groups;
  const Index rows, tiles;  // The rows that have an expert, and the tiles in one expert's weights.
  Buffer<float> x;          // In fp32, and in the order of decoded weights.

  explicit Plan(const MatmulCall& c)
      : call(c),
        groups(groups_of(c)),
        rows(groups.empty() ? 0 : groups.back().end),
        tiles(cdiv(c.n, kTile)),
        x(rows * c.k) {
    float step[kStep];
    for (Index r = 0; r < rows; r++) {
      for (Index first = 0; first < c.k; first += kStep) {
        read_floats(c.x.type, c.x.at(r, first), c.x.stride[1], kStep, step);
        float* target = &x[r * c.k + first];
        for (Index i = 0; i < kStep; i++) target[decoded_position(i, D::kInterleaved)] = step[i];
      }
    }
  }
};

template <class D>
class Multiply {
 public:
  explicit Multiply(const Plan<D>& plan) : plan_(plan), scales_(kTile * plan.call.k / kMxBlock) {}

  void operator()(Index task) {
    const MatmulCall& c = plan_.call;
    const auto [start, end, w_start] = plan_.groups[task / plan_.tiles];
    const Index first = task % plan_.tiles * kTile, count = std::min<Index>(c.n - first, kTile);
    const Index blocks = c.k / kMxBlock, last_row = w_start + c.n - 1;
    Tile tile{{}, {}, scales_.data(), nullptr, count, blocks, kMxBlock / kStep};
    for (Index j = 0; j < kTile; j++) {
      const Index row = std::min(w_start + first + j, last_row);
      tile.rows[j] = c.w.at(row), tile.ahead[j] = c.w.at(std::min(row + kAhead, last_row));
      const char* exponents = c.w_scales.at(row);
      float* __restrict scales = &scales_[j * blocks];
      for (Index i = 0; i < blocks; i++) scales[i] = float(load<E8m0>(exponents + i));
    }

    float bias[kTile] = {}, products[kRunRows][kTile];
    if (c.bias) read_floats(c.bias.type, c.bias.at(w_start + first), c.bias.stride[0], count, bias);
    for (Index base = start; base < end; base += kRunRows) {
      const Index rows = std::min(end - base, kRunRows);
      multiply_transposed<D>(tile, rows, &plan_.x[base * c.k], products[0]);
      for (Index r = 0; r < rows; r++) {
        for (Index j = 0; j < count; j++) products[r][j] = products[r][j] * D::kUnit + bias[j];
        write_floats(c.out.type, c.out.at(base + r, first), c.out.stride[1], count, products[r]);
      }
    }
  }

 private:
  static constexpr Index kAhead = 8;  // Rows. The next tile may go to another thread.

  const Plan<D>& plan_;
  Buffer<float> scales_;
};

template <class D>
void multiply(const MatmulCall& call, Threads threads) {
  const Plan<D> plan(call);
  const Index groups = plan.groups.size();
  const double products = double(plan.rows + 4 * groups) * call.n * call.k;
  threads.worth(products).run<Multiply<D>>(groups * plan.tiles, plan);
  const std::vector<float> zeros(plan.rows < call.m ? call.n : 0);
  for (Index r = plan.rows; r < call.m; r++) {
    write_floats(call.out.type, call.out.at(r), call.out.stride[1], call.n, zeros.data());
  }
}

void matmul(const MatmulCall& call, Threads threads) {
  if (call.w.type == Type::kE2m1) return multiply<Scaled<DecodeE2m1>>(call, threads);
  multiply<Scaled<DecodeE4m3>>(call, threads);
}

}  // namespace
}  // namespace accel

ACCEL_EXPORT(accel::matmul)
