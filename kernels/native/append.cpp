// Rotates new tokens, quantises them, and writes them into a cache. Threads draw runs of tokens.
#include "encode.h"
#include "runtime.h"

namespace accel {
namespace {

struct AppendCall {
  static constexpr Index kTensors = 15;
  // The first seven and the last are [outer, token, head, element]. Packed tokens have one row.
  Tensor k_cache, k_scales, v_cache, v_scales, k, v, q;
  Tensor kv_lens, block_table, cu_seqlens, slot_mapping, positions, cos, sin, rotated_q;
  Index batch, rows, columns, kv_heads, q_heads, head_dim, value_dim;
  Index capacity, pages, page_size, rotary_len, pairs, is_interleaved;
  Encoding k_encoding, v_encoding;
  Index start;

  Index token_elements() const { return (kv_heads + q_heads) * head_dim + kv_heads * value_dim; }
  Index run_tokens() const { return 8192 / (token_elements() + 1) + 1; }
};

struct Token {
  Index row, column;  // In the new tensors.
  Index outer = 0, slot = 0, position = 0;
  bool fits = false;
};

// Python has checked the indices, but another thread may since have changed them.
Token locate(const AppendCall& c, Index number) {
  Token t{number / c.columns, number % c.columns};
  Index b = t.row, step = t.column;
  if (c.cu_seqlens) {
    for (Index end = c.batch; b < end;) {
      const Index middle = (b + end) / 2;
      c.cu_seqlens.index(middle + 1) <= number ? b = middle + 1 : end = middle;
    }
    step = number - std::max<Index>(c.cu_seqlens.index(b), 0);
  }
  if (c.slot_mapping) {
    const Index slot = c.slot_mapping.index(number);
    t.fits = slot >= 0 && slot < c.capacity;
    if (t.fits) t.outer = slot / c.page_size, t.slot = slot % c.page_size;
  } else if (b < c.batch && step >= 0) {
    const Index first = c.kv_lens ? c.kv_lens.index(b) : c.start;
    t.outer = b, t.position = t.slot = std::min(first, c.capacity) + step;
    t.fits = first >= 0 && t.slot < c.capacity;
  }
  if (c.positions) t.position = c.positions.index(t.row, t.column);
  if (c.cos) {
    t.fits &= t.position >= 0 && t.position < c.rotary_len;
    t.position = std::clamp<Index>(t.position, 0, c.rotary_len - 1);
  }
  if (t.fits && c.block_table) {
    t.outer = c.block_table.index(b, t.slot / c.page_size), t.slot %= c.page_size;
    t.fits = t.outer >= 0 && t.outer < c.pages;
  }
  return t;
}

class Append {
 public:
  explicit Append(const AppendCall& c)
      : c_(c),
        x_(std::max(c.head_dim, c.value_dim)),
        cos_(c.pairs),
        sin_(c.pairs),
        codes_(std::max(c.head_dim, c.value_dim)) {}

  void operator()(Index task) {
    const Index first = task * c_.run_tokens();
    const Index end = std::min(first + c_.run_tokens(), c_.rows * c_.columns);
    for (Index number = first; number < end; number++) append(locate(c_, number));
  }

 private:
  void append(const Token& t) {
    const AppendCall& c = c_;
    if (c.cos) {
      read_floats(c.cos.type, c.cos.at(t.position), c.cos.stride[1], c.pairs, cos_.data());
      read_floats(c.sin.type, c.sin.at(t.position), c.sin.stride[1], c.pairs, sin_.data());
    }
    for (Index head = 0; head < c.q_heads; head++) {
      read(c.q, t, head, c.head_dim), rotate();
      const Tensor& out = c.rotated_q;
      write_floats(out.type, out.at(t.row, t.column, head), out.stride[3], c.head_dim, x_.data());
    }
    for (Index head = 0; t.fits && head < c.kv_heads; head++) {
      read(c.k, t, head, c.head_dim), rotate();
      write(c.k_cache, c.k_scales, c.k_encoding, t, head, c.head_dim);
      if (!c.v) continue;
      read(c.v, t, head, c.value_dim);
      write(c.v_cache, c.v_scales, c.v_encoding, t, head, c.value_dim);
    }
  }

  void read(const Tensor& x, const Token& t, Index head, Index dim) {
    read_floats(x.type, x.at(t.row, t.column, head), x.stride[3], dim, x_.data());
  }

  void rotate() {
    const Index step = c_.is_interleaved ? 2 : 1, gap = c_.is_interleaved ? 1 : c_.pairs;
    for (Index i = 0; i < c_.pairs; i++) {
      const float first = x_[i * step], second = x_[i * step + gap];
      x_[i * step] = first * cos_[i] - second * sin_[i];
      x_[i * step + gap] = second * cos_[i] + first * sin_[i];
    }
  }

  void write(const Tensor& cache, const Tensor& scales, const Encoding& encoding, const Token& t,
             Index head, Index dim) {
    char* target = cache.at(t.outer, t.slot, head);
    if (!encoding.bits) return write_floats(cache.type, target, cache.stride[3], dim, x_.data());
    char* head_scales = scales ? scales.at(t.outer, t.slot, head) : nullptr;
    encode(encoding, scales, head_scales, x_.data(), dim, codes_.data(), target, cache.stride[3]);
  }

  const AppendCall& c_;
  Buffer<float> x_, cos_, sin_;
  Buffer<uint8_t> codes_;
};

void append(const AppendCall& call, Threads threads) {
  constexpr double kProductsPerElement = 32;  // That many take as long as writing one element.
  const Index tokens = call.rows * call.columns;
  threads.worth(kProductsPerElement * tokens * call.token_elements())
      .run<Append>(cdiv(tokens, call.run_tokens()), call);
}

}  // namespace
}  // namespace accel

ACCEL_EXPORT(accel::append)
