// out = x @ w.T + bias, for MXFP weights that are decoded in registers. Threads draw tiles of w.
#include "products.h"
#include "runtime.h"

namespace accel {
namespace {

constexpr Index kMxBlock = 32;
constexpr Index kRunRows = 16;  // The rows of x that pass over a tile while it is in the cache.

struct MatmulCall {
  static constexpr Index kTensors = 5;
  Tensor x, w, w_scales, bias, out;  // All are contiguous.
  Index m, n, k;
};

template <class D>
struct Plan {
  const MatmulCall& call;
  Buffer<float> x;  // In fp32, and in the order of decoded weights.

  explicit Plan(const MatmulCall& c) : call(c), x(c.m * c.k) {
    float step[kStep];
    for (Index r = 0; r < c.m; r++) {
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
    const Index first = task * kTile, count = std::min<Index>(c.n - first, kTile);
    const Index groups = c.k / kMxBlock;
    Tile tile{{}, {}, scales_.data(), nullptr, count, groups, kMxBlock / kStep};
    for (Index j = 0; j < kTile; j++) {
      const Index row = std::min(first + j, c.n - 1);
      tile.rows[j] = c.w.at(row), tile.ahead[j] = c.w.at(std::min(row + kAhead, c.n - 1));
      const char* exponents = c.w_scales.at(row);
      float* __restrict scales = &scales_[j * groups];
      for (Index i = 0; i < groups; i++) scales[i] = float(load<E8m0>(exponents + i));
    }

    float bias[kTile] = {}, products[kRunRows][kTile];
    if (c.bias) read_floats(c.bias.type, c.bias.at(first), c.bias.stride[0], count, bias);
    for (Index base = 0; base < c.m; base += kRunRows) {
      const Index rows = std::min(c.m - base, kRunRows);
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
  const double products = double(call.m + 4) * call.n * call.k;
  threads.worth(products).run<Multiply<D>>(call.m ? cdiv(call.n, kTile) : 0, Plan<D>(call));
}

void matmul(const MatmulCall& call, Threads threads) {
  if (call.w.type == Type::kE2m1) return multiply<Scaled<DecodeE2m1>>(call, threads);
  multiply<Scaled<DecodeE4m3>>(call, threads);
}

}  // namespace
}  // namespace accel

ACCEL_EXPORT(accel::matmul)
