// Attention that never stores its scores, and the rotary embedding. The job names each operand's rows, such as
// query(batch, position, head), always by the query's head.

namespace attention {

using squares::kPitch, squares::kSide, squares::Sums;

DEVICE float as_float(float value) { return value; }
DEVICE float as_float(unsigned short bits) { return from_float16(bits); }

template <class Index>
struct Range {
  Index start, end;
  DEVICE bool has(Index key) const { return start <= key && key < end; }
};

// The keys that a query sees. None is the range that changes no union.
template <class J, class Index>
DEVICE Range<Index> keys_of(const J& job, Index batch, Index position) {
  if (position >= J::queries) return {J::keys, 0};
  const int64 given_start = *job.start(batch, position, 0), given_end = *job.end(batch, position, 0);
  const int64 start = given_start < 0 ? 0 : given_start, end = given_end > J::keys ? int64(J::keys) : given_end;
  if (start >= end) return {J::keys, 0};
  return {Index(start), Index(end)};
}

// From the first to the last key that any query of a tile sees.
template <class J, class Index>
DEVICE Range<Index> keys_of_tile(const J& job, Index batch, Index first) {
  const auto both = [](Range<Index> a, Range<Index> b) {
    return Range<Index>{a.start < b.start ? a.start : b.start, a.end > b.end ? a.end : b.end};
  };
  const Index position = first + thread_id() % kWarp;
  return fold_threads<kWarp>(both(keys_of(job, batch, position), keys_of(job, batch, position + kWarp)), both);
}

// A tile's rows of one operand, with zeros from `end` on and past their width.
template <int64 kWidth, class Index, class RowAt>
DEVICE auto tile_rows(Index first, Index end, RowAt row_at) {
  return [=](int line, Index column) {
    return first + line < end && column < kWidth ? as_float(row_at(first + line)[column]) : 0.f;
  };
}

// The dot product of each of the block's own rows with each of the others.
template <int64 kWidth, class Own, class Others>
DEVICE Sums dots(Own own, Others others) {
  constexpr int kDepth = kWidth < 1 ? 1 : kWidth < kSide ? kWidth : kSide;
  float *const a = shared_memory<float>(), *const b = a + kSide * kPitch;
  Sums sums = {};
  for (int64 first = 0; first < kWidth; first += kDepth) {
    squares::stage<kDepth, true>(a, [&](int line, int depth) { return own(line, first + depth); });
    squares::stage<kDepth, true>(b, [&](int line, int depth) { return others(line, first + depth); });
    squares::add_product<kDepth>(sums, a, b);
  }
  return sums;
}

// What a block computes: kSide positions of one head, in J::parts tiles of columns. Wider rows take several blocks.
template <class J>
struct Block {
  using Index = typename J::Index;
  Index first_column, first, head, batch;
  Sums totals[J::parts] = {};

  DEVICE Block(Index block) {
    first_column = peel<J::column_blocks>(block) * J::parts * kSide;
    first = peel<J::tiles>(block) * kSide;
    head = peel<J::heads>(block);
    batch = block;
  }

  // Adds to each of its rows the others' rows, weighted by `factors`.
  template <class Others>
  DEVICE void add(const Sums& factors, Others others) {
    float *const a = shared_memory<float>(), *const b = a + kSide * kPitch;
    squares::each([&](int i, int j) { a[squares::column(j) * kPitch + squares::row(i)] = factors.at[i][j]; });
#pragma unroll
    for (int part = 0; part < J::parts; ++part) {
      const Index from = first_column + part * kSide;
      squares::stage<kSide, false>(b, [&](int column, int line) { return others(line, from + column); });
      squares::add_product<kSide>(totals[part], a, b);
    }
  }

  template <class Visit>
  DEVICE void each(Visit visit) {
#pragma unroll
    for (int part = 0; part < J::parts; ++part)
      squares::each([&](int i, int j) { visit(totals[part].at[i][j], i, part * kSide + squares::column(j)); });
  }

  DEVICE void store(const J& job) {
    each([&](float total, int i, int column) {
      if (first + squares::row(i) < J::out_positions && first_column + column < J::out_width)
        job.out(batch, first + squares::row(i), head)[first_column + column] = total;
    });
  }
};

// A softmax that meets its scores a few at a time. Each thread keeps a share of the total.
struct RunningSoftmax {
  float peak = -infinity(), total = 0;

  // Takes the largest of the next scores, and returns what all earlier weights shrink by.
  template <int kSharing>
  DEVICE float raise(float score) {
    const float before = peak;
    peak = fold_threads<kSharing>(fmax(peak, score), [](float a, float b) { return fmax(a, b); });
    const float shrink = before == peak ? 1 : exp(before - peak);
    total *= shrink;
    return shrink;
  }

  DEVICE float weigh(float score) {
    const float weight = score == -infinity() ? 0 : exp(score - peak);
    total += weight;
    return weight;
  }

  // Makes `total` the divisor of the result, and returns the log of the sum of exponentials.
  template <int kSharing>
  DEVICE float finish(bool has_keys) {
    total = sum_threads<kSharing>(total);
    if (!has_keys) total = 1;
    return has_keys ? peak + log(total) : 0;
  }
};

}  // namespace attention

// For few queries, as in decoding. A block takes one query's head, and kThreads keys in each round.
template <class J>
DEVICE void attend_rows(const J& job, typename J::Index block) {
  using namespace attention;
  using Index = typename J::Index;
  constexpr int kKeyThreads = kThreads / J::column_threads;
  const Index column = peel<J::column_blocks>(block) * J::column_threads + thread_id() % J::column_threads;
  const Index head = peel<J::heads>(block), position = peel<J::queries>(block), batch = block;
  const auto seen = keys_of(job, batch, position);
  float* const weights = shared_memory<float>() + kThreads;  // After what the folds use.
  RunningSoftmax softmax;
  float result = 0;
  for (Index first = seen.start; first < seen.end; first += kThreads) {
    float score = -infinity();
    if (first + thread_id() < seen.end) {
      const float* const query = job.query(batch, position, head);
      const auto* const key = job.key(batch, first + thread_id(), head);
      float dot = 0;
#pragma unroll 4
      for (Index at = 0; at < J::key_width; at += J::key_pack) {
        const auto pack = load_pack<J::key_pack>(key + at);
#pragma unroll
        for (int j = 0; j < J::key_pack; ++j) dot += query[at + j] * as_float(pack.at[j]);
      }
      score = dot * J::scale();
    }
    result *= softmax.raise<kThreads>(score);  // Its barriers also end the last round's reads of the weights.
    weights[thread_id()] = softmax.weigh(score);
    __syncthreads();
    const int count = column >= J::out_width ? 0 : seen.end - first < kThreads ? seen.end - first : kThreads;
#pragma unroll 4
    for (int at = thread_id() / J::column_threads; at < count; at += kKeyThreads)
      result += weights[at] * as_float(job.value(batch, first + at, head)[column]);
  }
  const float log_sum = softmax.finish<kThreads>(seen.start < seen.end);
  result = fold_threads<kKeyThreads, J::column_threads>(result, [](float a, float b) { return a + b; });
  if (thread_id() >= J::column_threads) return;
  if (column < J::out_width) job.out(batch, position, head)[column] = result / softmax.total;
  if (column == 0) *job.log_sum(batch, position, head) = log_sum;
}

template <class J>
DEVICE void attend_tiles(const J& job, typename J::Index block) {
  using namespace attention;
  using Index = typename J::Index;
  Block<J> own(block);
  const Index batch = own.batch, head = own.head;
  const auto queries =
      tile_rows<J::key_width>(own.first, J::queries, [&](Index at) { return job.query(batch, at, head); });
  const auto all = keys_of_tile(job, batch, own.first);
  Range<Index> seen[4];
  RunningSoftmax softmax[4];
#pragma unroll
  for (int i = 0; i < 4; ++i) seen[i] = keys_of(job, batch, own.first + squares::row(i));
  for (Index first = all.start; first < all.end; first += kSide) {
    const auto keys = tile_rows<J::key_width>(first, all.end, [&](Index at) { return job.key(batch, at, head); });
    Sums scores = dots<J::key_width>(queries, keys);
    squares::each([&](int i, int j) {
      scores.at[i][j] = seen[i].has(first + squares::column(j)) ? scores.at[i][j] * J::scale() : -infinity();
    });
    float shrink[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float* const row = scores.at[i];
      shrink[i] = softmax[i].template raise<kSide / 4>(fmax(fmax(row[0], row[1]), fmax(row[2], row[3])));
    }
    own.each([&](float& total, int i, int) { total *= shrink[i]; });
    squares::each([&](int i, int j) { scores.at[i][j] = softmax[i].weigh(scores.at[i][j]); });
    own.add(scores, tile_rows<J::value_width>(first, all.end, [&](Index at) { return job.value(batch, at, head); }));
  }
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const float log_sum = softmax[i].template finish<kSide / 4>(seen[i].start < seen[i].end);
    const Index position = own.first + squares::row(i);
    if (position < J::queries && own.first_column + squares::column(0) == 0)
      *job.log_sum(batch, position, head) = log_sum;
  }
  own.each([&](float& total, int i, int) { total = seen[i].start < seen[i].end ? total / softmax[i].total : 0; });
  own.store(job);
}

// The gradient of the query, the key or the value. Each is a job that makes the scores again, so that every sum has
// one owner and a fixed order.
template <class J>
DEVICE void attention_grad(const J& job, typename J::Index block) {
  using namespace attention;
  using Index = typename J::Index;
  Block<J> own(block);
  const Index batch = own.batch, head = own.head;
  const auto visit = [&](Index first_query, Index first_key, Index key_end) {
    const auto queries =
        tile_rows<J::key_width>(first_query, J::queries, [&](Index at) { return job.query(batch, at, head); });
    const auto incoming =
        tile_rows<J::value_width>(first_query, J::queries, [&](Index at) { return job.incoming(batch, at, head); });
    const auto keys = tile_rows<J::key_width>(first_key, key_end, [&](Index at) { return job.key(batch, at, head); });
    const auto values =
        tile_rows<J::value_width>(first_key, key_end, [&](Index at) { return job.value(batch, at, head); });
    Sums factors, at_weights;
    if constexpr (J::of_query) {
      factors = dots<J::key_width>(queries, keys);
      at_weights = dots<J::value_width>(incoming, values);
    } else {
      factors = dots<J::key_width>(keys, queries);
      if constexpr (!J::of_value) at_weights = dots<J::value_width>(values, incoming);
    }
    squares::each([&](int i, int j) {
      const Index query = first_query + (J::of_query ? squares::row(i) : squares::column(j));
      const Index key = first_key + (J::of_query ? squares::column(j) : squares::row(i));
      float factor = 0;
      if (keys_of(job, batch, query).has(key)) {
        factor = exp(factors.at[i][j] * J::scale() - *job.log_sum(batch, query, head));
        if constexpr (!J::of_value) factor *= (at_weights.at[i][j] - *job.along(batch, query, head)) * J::scale();
      }
      factors.at[i][j] = factor;
    });
    if constexpr (J::of_query)
      own.add(factors, keys);
    else if constexpr (J::of_value)
      own.add(factors, incoming);
    else
      own.add(factors, queries);
  };
  if constexpr (J::of_query) {
    const auto all = keys_of_tile(job, batch, own.first);
    for (Index first = all.start; first < all.end; first += kSide) visit(own.first, first, all.end);
  } else {
    for (Index first = 0; first < J::queries; first += kSide) {
      const auto all = keys_of_tile(job, batch, first);
      if (all.start < own.first + kSide && own.first < all.end) visit(first, own.first, all.end);
    }
  }
  own.store(job);
}

// A thread for each pair.
template <class J>
DEVICE void rotary(const J& job, typename J::Index block) {
  auto batch = block * kThreads + thread_id();
  const auto pair = peel<J::pairs>(batch), head = peel<J::heads>(batch), position = peel<J::positions>(batch);
  if (batch >= J::batches) return;
  const auto first = J::interleaved ? 2 * pair : pair, second = first + (J::interleaved ? 1 : J::pairs);
  const float a = job.x(batch, position, head)[first], b = job.x(batch, position, head)[second];
  const float cosine = job.cosines(batch, position, head)[pair], sine = job.sines(batch, position, head)[pair];
  job.out(batch, position, head)[first] = a * cosine - b * sine;
  job.out(batch, position, head)[second] = a * sine + b * cosine;
}
