// Cuts an attention call into pieces of about equal work, from the sequences' true lengths.
//
// An *item* is a run of one sequence's rows, for a few KV heads. A row is a (query, head of the
// group) pair. A *piece* is an item with all or a split of its keys.
#pragma once

#include <cmath>

#include "cache.h"

namespace accel {

struct AttentionCall {
  static constexpr Index kTensors = 16;
  // q, k, v, their scales and out are [outer, token, head, element], and lse lacks the last axis.
  Tensor q, k, v, kv_lens, kv_starts, block_table, cu_seqlens_q, cu_seqlens_k, bias, draft_mask;
  Tensor alibi_slopes, sinks, k_scales, v_scales, out, lse;
  Index slots, max_keys, batch, queries, max_queries, kv_heads, group, head_dim, value_dim;
  Index k_groups, v_groups, pages, page_size, left, right, is_top_left, num_splits, is_invariant;
  double scale, softcap;
};

struct Sequence {
  Index number;
  Index first_query, queries;     // On q's token axis.
  Index first_slot, start, keys;  // Key j is in slot first_slot + start + j.

  // The position of a query among the keys.
  Index position(const AttentionCall& call, Index query) const {
    return call.is_top_left ? query : query + keys - queries;
  }
};

struct Item {
  Sequence sequence;
  Index first_head, heads, first_row, rows, first_key, end_key;
  Index splits = 1, first_partial = 0;  // The second counts rows of partial results.

  // Reading a key costs about as much as multiplying it by four rows.
  double work() const { return double(end_key - first_key + kTile) * heads * (rows + 4); }
};

struct Piece {
  Index item, split;
};

class Schedule {
 public:
  std::vector<Item> items;
  std::vector<Piece> pieces;
  std::vector<Index> split_items;
  Index partial_rows = 0, most_rows = 1;  // The second is over all an item's heads.
  Threads threads;

  Schedule(const AttentionCall& call, Threads available) : call_(call) {
    add_sequences();
    double work = 0;
    for (const Item& item : items) work += item.work();
    threads = available.worth(work * (call.head_dim + call.value_dim));
    for (Index i = 0; i < Index(items.size()); i++) {
      Item& item = items[i];
      item.splits = count_splits(item, work);
      for (Index split = 0; split < item.splits; split++) pieces.push_back({i, split});
      if (item.splits == 1) continue;
      split_items.push_back(i);
      item.first_partial = partial_rows;
      partial_rows += item.splits * item.heads * item.rows;
    }
  }

 private:
  static constexpr Index kItemRows = 64;  // Their queries and sums stay in the nearest caches.
  static constexpr Index kPiecesPerThread = 4, kLeastTiles = 2;
  static constexpr Index kInvariantTiles = 16, kInvariantSplits = 64;

  // Python has checked the lengths, but another thread may since have changed them.
  void add_sequences() {
    const AttentionCall& c = call_;
    Index done = 0;  // Packed queries.
    for (Index b = 0; b < c.batch; b++) {
      Sequence s{b, 0, c.queries, 0, 0, c.slots};
      if (c.cu_seqlens_q) {
        s.first_query = std::clamp(c.cu_seqlens_q.index(b), done, c.queries);
        const Index end = std::clamp(c.cu_seqlens_q.index(b + 1), s.first_query, c.queries);
        s.queries = std::min(end - s.first_query, c.max_queries);
        add_items({0, done, s.first_query - done, 0, 0, 0});
        done = s.first_query + s.queries;
      }
      if (c.cu_seqlens_k) {
        s.first_slot = std::clamp<Index>(c.cu_seqlens_k.index(b), 0, c.slots);
        const Index end = std::clamp(c.cu_seqlens_k.index(b + 1), s.first_slot, c.slots);
        s.keys = std::min(end - s.first_slot, c.max_keys);
      }
      if (c.kv_starts) s.start = std::clamp<Index>(c.kv_starts.index(b), 0, s.keys);
      s.keys -= s.start;
      if (c.kv_lens) s.keys = std::clamp<Index>(c.kv_lens.index(b), 0, s.keys);
      add_items(s);
    }
    if (c.cu_seqlens_q) add_items({0, done, c.queries - done, 0, 0, 0});
  }

  // An item takes as many heads as fit, since a token's heads are often adjacent in memory.
  void add_items(const Sequence& s) {
    const AttentionCall& c = call_;
    const Index all_rows = s.queries * c.group;
    for (Index first_row = 0; first_row < all_rows; first_row += kItemRows) {
      const Index rows = std::min(all_rows - first_row, kItemRows);
      const Index low = s.position(c, first_row / c.group) - c.left;
      const Index high = s.position(c, (first_row + rows - 1) / c.group) + c.right + 1;
      const Index first_key = std::clamp<Index>(low, 0, s.keys);
      const Index end_key = std::clamp(high, first_key, s.keys);
      const Index each = std::min(kItemRows / rows, c.kv_heads);
      for (Index head = 0; head < c.kv_heads; head += each) {
        items.push_back(
            {s, head, std::min(each, c.kv_heads - head), first_row, rows, first_key, end_key});
      }
      most_rows = std::max(most_rows, each * rows);
    }
  }

  Index count_splits(const Item& item, double total_work) const {
    const Index tiles = cdiv(item.end_key - item.first_key, kTile);
    Index splits = 1;
    if (call_.num_splits) {
      splits = std::min(call_.num_splits, tiles);
    } else if (call_.is_invariant) {  // Many rows make many items, and so need fewer splits.
      const Index row_runs = cdiv(item.sequence.queries * call_.group, kItemRows);
      splits = std::min(tiles / kInvariantTiles, kInvariantSplits / row_runs);
    } else if (threads.count > 1) {
      const double shares = item.work() / total_work * threads.count * kPiecesPerThread;
      splits = std::min(Index(std::ceil(shares)), tiles / kLeastTiles);
    }
    return std::max<Index>(splits, 1);
  }

  const AttentionCall& call_;
};

}  // namespace accel
