// Split-K attention. Threads draw pieces, and the pieces of a split item are then merged in order.
#include "scores.h"

namespace accel {
namespace {

// A larger query is shrunk, or its product with unscaled codes could overflow.
constexpr float kHuge = 0x1p64f;

bool is_huge(const float* x, Index count) {
  return std::any_of(x, x + count, [](float value) { return std::abs(value) > kHuge; });
}

// The softmax states and accumulators of some rows.
struct States {
  Buffer<Softmax> softmax;
  Buffer<float> acc;

  States(Index rows, Index width) : softmax(rows), acc(rows * width) {}
};

struct Plan {
  const AttentionCall& call;
  Cache k, v;
  Schedule schedule;
  States partials;

  Plan(const AttentionCall& c, Threads threads)
      : call(c),
        k(c.k, c.k_scales, c.head_dim, c.k_groups),
        v(c.v, c.v_scales, c.value_dim, c.v_groups),
        schedule(c, threads),
        partials(schedule.partial_rows, v.width) {}

  // An item's rows are numbered KV head by KV head.
  Row row(const Item& item, Index number) const {
    const Index own = item.first_row + number % item.rows, query = own / call.group;
    const Index head = (item.first_head + number / item.rows) * call.group + own % call.group;
    return {query, head, item.sequence.position(call, query), 0, k.unit};
  }

  char* address(const Tensor& x, const Item& item, const Row& row) const {
    return x.at(item.sequence.number, item.sequence.first_query + row.query, row.head);
  }

  // Adds the sink, normalises, and stores one row. `values` is scratch for a head.
  void finish(const Item& item, const Row& row, const Softmax& softmax, const float* acc,
              float* values) const {
    float max = softmax.max, sum = sum_of(softmax.sum), factor = v.unit;
    if (call.sinks) {
      const float sink = read_float(call.sinks.type, call.sinks.at(row.head));
      if (sink > max) {
        const float rescale = std::exp(max - sink);
        max = sink, sum = sum * rescale + 1, factor *= rescale;
      } else if (sink != -kInfinity) {
        sum += std::exp(sink - max);
      }
    }
    factor = sum == 0 ? 0 : factor / sum;
    for (Index i = 0; i < v.dim; i++) values[i] = acc[v.position[i]] * factor;
    // A scale that was rounded up must not carry fp16's largest value to infinity.
    if (call.out.type == Type::kFp16 && v.has_shift()) {
      for (Index i = 0; i < v.dim; i++) values[i] = saturate(values[i], -65504, 65504);
    }
    write_floats(call.out.type, address(call.out, item, row), call.out.stride[3], v.dim, values);
    if (call.lse) store(address(call.lse, item, row), max + std::log(sum));
  }
};

class Attend {
 public:
  explicit Attend(const Plan& plan)
      : plan_(plan),
        keys_(plan.k),
        values_(plan.v),
        own_(plan.schedule.most_rows, plan.v.width),
        rows_(plan.schedule.most_rows),
        q_(plan.schedule.most_rows * plan.k.width),
        head_(std::max(plan.k.dim, plan.v.dim)),
        rescale_(plan.schedule.most_rows),
        scores_(plan.schedule.most_rows * kTileVectors) {
    std::fill_n(q_.data(), plan.schedule.most_rows * plan.k.width, 0.f);
    std::fill_n(scores_.data(), plan.schedule.most_rows * kTileVectors, Floats{});
  }

  void operator()(Index task) {
    const auto [number, split] = plan_.schedule.pieces[task];
    const Item& item = plan_.schedule.items[number];
    const Index rows = item.heads * item.rows, width = plan_.v.width;
    const States& states = item.splits > 1 ? plan_.partials : own_;
    const Index first_state = item.first_partial + split * rows;
    Softmax* softmax = states.softmax.data() + first_state;
    float* acc = states.acc.data() + first_state * width;
    std::fill_n(softmax, rows, Softmax{});
    std::fill_n(acc, rows * width, 0.f);

    const Index tiles = cdiv(item.end_key - item.first_key, kTile);
    const Index first = item.first_key + tiles * split / item.splits * kTile;
    const Index end = item.first_key + tiles * (split + 1) / item.splits * kTile;
    if (tiles > 0) {
      load_queries(item);
      attend(item, first, std::min(end, item.end_key), softmax, acc);
    }
    if (item.splits > 1) return;
    for (Index r = 0; r < rows; r++) {
      plan_.finish(item, plan_.row(item, r), softmax[r], acc + r * width, head_.data());
    }
  }

 private:
  void load_queries(const Item& item) {
    const AttentionCall& c = plan_.call;
    const Cache& k = plan_.k;
    for (Index r = 0; r < item.heads * item.rows; r++) {
      Row& row = rows_[r] = plan_.row(item, r);
      if (const Tensor& slopes = c.alibi_slopes) {
        row.slope = read_float(slopes.type, slopes.at(item.sequence.number, row.head));
      }
      read_floats(c.q.type, plan_.address(c.q, item, row), c.q.stride[3], k.dim, head_.data());
      const float shrink = k.defers_scale && is_huge(head_.data(), k.dim) ? 1 / kHuge : 1;
      row.unit /= shrink;
      for (Index i = 0; i < k.dim; i++) q_[r * k.width + k.position[i]] = head_[i] * shrink;
    }
  }

  // The places of the tile from key `first`. The last key before `end` stands in for any beyond.
  void locate(const Sequence& s, Index first, Index end, Place* places) const {
    const AttentionCall& c = plan_.call;
    first = std::min(first, end - 1);
    const Index count = std::min<Index>(end - first, kTile);
    for (Index j = 0; j < count;) {
      Place place{s.number, s.first_slot + s.start + first + j};
      Index run = count - j;
      if (c.block_table) {
        const Index page = c.block_table.index(s.number, place.slot / c.page_size);
        place = {std::clamp<Index>(page, 0, c.pages - 1), place.slot % c.page_size};
        run = std::min(run, c.page_size - place.slot);
      }
      for (Index i = 0; i < run; i++) places[j++] = {place.outer, place.slot + i};
    }
    std::fill(places + count, places + kTile, places[count - 1]);
  }

  void attend(const Item& item, Index first, Index end, Softmax* softmax, float* acc) {
    const Cache &k = plan_.k, &v = plan_.v;
    float* scores = reinterpret_cast<float*>(scores_.data());
    Place buffers[2][kTile], *places = buffers[0], *next = buffers[1];
    locate(item.sequence, first, end, places);
    for (; first < end; first += kTile, std::swap(places, next)) {
      const Index count = std::min<Index>(end - first, kTile);
      locate(item.sequence, first + kTile, end, next);
      keys_.seek(places, count, next), values_.seek(places, count, next);
      for (Index h = 0, base = 0; h < item.heads; h++, base += item.rows) {
        const Tile &keys = keys_.tile(item.first_head + h),
                   &values = values_.tile(item.first_head + h);
        k.multiply_transposed(keys, item.rows, &q_[base * k.width], scores);
        for (Index r = 0; r < item.rows; r++) {
          Floats* own = &scores_[r * kTileVectors];
          keys_.apply_deferred_scales(own);
          score(plan_.call, item.sequence, rows_[base + r], first, count, own);
          rescale_[r] = softmax[base + r].step(own);
          values_.apply_deferred_scales(own);
        }
        v.accumulate(values, item.rows, scores, rescale_.data(), acc + base * v.width);
      }
    }
  }

  const Plan& plan_;
  Reader keys_, values_;
  States own_;
  Buffer<Row> rows_;
  Buffer<float> q_, head_, rescale_;
  Buffer<Floats> scores_;
};

class Merge {
 public:
  explicit Merge(const Plan& plan) : plan_(plan), acc_(plan.v.width), head_(plan.v.dim) {}

  void operator()(Index task) {
    const Item& item = plan_.schedule.items[plan_.schedule.split_items[task]];
    const States& partials = plan_.partials;
    const Index rows = item.heads * item.rows, width = plan_.v.width;
    for (Index r = 0; r < rows; r++) {
      const Index first = item.first_partial + r, end = first + item.splits * rows;
      Softmax whole;
      for (Index p = first; p < end; p += rows)
        whole.max = std::max(whole.max, partials.softmax[p].max);
      std::fill_n(acc_.data(), width, 0.f);
      for (Index p = first; p < end; p += rows) {
        const Softmax& part = partials.softmax[p];
        const float weight = part.max == whole.max ? 1 : std::exp(part.max - whole.max);
        whole.sum += part.sum * weight;
        for (Index i = 0; i < width; i++) acc_[i] += partials.acc[p * width + i] * weight;
      }
      plan_.finish(item, plan_.row(item, r), whole, acc_.data(), head_.data());
    }
  }

 private:
  const Plan& plan_;
  Buffer<float> acc_, head_;
};

void attention(const AttentionCall& call, Threads threads) {
  const Plan plan(call, threads);
  const Schedule& schedule = plan.schedule;
  schedule.threads.run<Attend>(schedule.pieces.size(), plan);
  schedule.threads.run<Merge>(schedule.split_items.size(), plan);
}

}  // namespace
}  // namespace accel

ACCEL_EXPORT(accel::attention)
