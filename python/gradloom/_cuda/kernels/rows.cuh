// Kernels along the last axis of a dense (rows, columns) operand.

// The row that this thread shares with row_threads - 1 others. Threads past the last row see no columns, but still
// take part in the folds.
template <class J>
struct Row {
  using Index = typename J::Index;
  const int lane = thread_id() % J::row_threads;
  const Index index, start;
  const bool exists;

  DEVICE Row(Index block)
      : index(block * (kThreads / J::row_threads) + thread_id() / J::row_threads),
        start(index * J::columns),
        exists(index < J::rows) {}

  // Visits the offsets of this thread's elements.
  template <class Visit>
  DEVICE void each(Visit visit) const {
#pragma unroll 4
    for (Index first = 0; first < J::columns; first += J::row_threads) {
      if (exists && first + lane < J::columns) visit(start + first + lane);
    }
  }

  template <class Term>
  DEVICE float sum(Term term) const {
    float total = 0;
    each([&](Index at) { total += term(at); });
    return sum_threads<J::row_threads>(total);
  }
};

// A row's largest value, and the sum of exp(x - peak).
struct Exponentials {
  float peak, total;

  template <class J>
  DEVICE Exponentials(const Row<J>& row, const float* x) : peak(-infinity()) {
    row.each([&](auto at) { peak = fmax(peak, x[at]); });
    peak = fold_threads<J::row_threads>(peak, [](float a, float b) { return fmax(a, b); });
    total = row.sum([&](auto at) { return exp(x[at] - peak); });
  }
  DEVICE float log_softmax(float x) const { return x - peak - log(total); }
};

template <class J>
DEVICE void softmax(const J& job, typename J::Index block) {
  const Row<J> row(block);
  const Exponentials sums(row, job.in0);
  row.each([&](auto at) { job.out0[at] = exp(job.in0[at] - sums.peak) / sums.total; });
}

template <class J>
DEVICE void log_softmax(const J& job, typename J::Index block) {
  const Row<J> row(block);
  const Exponentials sums(row, job.in0);
  row.each([&](auto at) { job.out0[at] = sums.log_softmax(job.in0[at]); });
}

template <class J>
DEVICE void label_loss(const J& job, typename J::Index block) {
  const Row<J> row(block);
  const int64 label = row.exists ? job.in1[row.index] : 0;
  const Exponentials sums(row, job.in0);
  if (!row.exists || row.lane > 0) return;
  const bool is_class = label >= 0 && label < J::columns, counts = label != J::ignore;
  if (counts && !is_class) report_index(job.fault, J::fault_kind, label, J::columns);
  job.out0[row.index] = counts && is_class ? -sums.log_softmax(job.in0[row.start + label]) : 0;
}

// A power of two, so that scaling by it is exact, that keeps the squares of a row in range.
template <class J>
DEVICE float shrink_for(const Row<J>& row, const float* x) {
  float peak = fmax(sqrt(fabs(J::epsilon())), 0x1p-125f);
  row.each([&](auto at) { peak = fmax(peak, fabs(x[at])); });
  peak = fold_threads<J::row_threads>(peak, [](float a, float b) { return fmax(a, b); });
  return 1 / __uint_as_float(__float_as_uint(peak < 0x1p125f ? peak : 0x1p125f) & 0x7f800000u);
}

template <class J>
DEVICE void rms_norm(const J& job, typename J::Index block) {
  const Row<J> row(block);
  const float shrink = shrink_for(row, job.in0);
  const float squares = row.sum([&](auto at) { return (job.in0[at] * shrink) * (job.in0[at] * shrink); });
  const float scale = 1 / sqrt(squares / J::columns + shrink * J::epsilon() * shrink);
  row.each([&](auto at) {
    float y = job.in0[at] * shrink * scale;
    if constexpr (J::inputs > 1) y *= job.in1[at - row.start];
    job.out0[at] = y;
  });
  if (row.exists && row.lane == 0) job.out1[row.index] = scale * shrink;
}

template <class J>
DEVICE void standardize(const J& job, typename J::Index block) {
  const Row<J> row(block);
  const float shrink = shrink_for(row, job.in0);
  // The second sum recovers what rounding took from a mean that is large beside the spread.
  const float rough = row.sum([&](auto at) { return job.in0[at] * shrink; }) / J::columns;
  const float rest = row.sum([&](auto at) { return job.in0[at] * shrink - rough; }) / J::columns;
  const auto centred = [&](auto at) { return job.in0[at] * shrink - rough - rest; };
  const float variance = row.sum([&](auto at) { return centred(at) * centred(at); }) / J::columns;
  // A positive epsilon must not underflow, or a row of equal values would give NaN.
  const float epsilon =
      J::epsilon() > 0 ? fmax(shrink * J::epsilon() * shrink, 0x1p-125f) : shrink * J::epsilon() * shrink;
  const float scale = 1 / sqrt(variance + epsilon);
  row.each([&](auto at) { job.out0[at] = centred(at) * scale; });
}

DEVICE double widened(float value) { return value; }
DEVICE uint64 widened(int64 value) { return value; }

// Each thread sums a chunk of the row, then starts again from the total of the chunks before it.
template <class J>
DEVICE void cumulative_sum(const J& job, typename J::Index block) {
  using Index = typename J::Index;
  using Total = decltype(widened(job.in0[0]));
  constexpr Index kChunk = (J::columns + J::row_threads - 1) / J::row_threads;
  const Row<J> row(block);
  const Index first = row.lane * kChunk, end = !row.exists                   ? 0
                                               : first + kChunk < J::columns ? first + kChunk
                                                                             : J::columns;
  Total* const totals = shared_memory<Total>();
  Total total = 0;
  for (Index i = first; i < end; ++i) total += job.in0[row.start + i];
  totals[thread_id()] = total;
  __syncthreads();
  total = 0;
  for (int before = row.lane; before > 0; --before) total += totals[thread_id() - before];
  for (Index i = first; i < end; ++i) job.out0[row.start + i] = total += job.in0[row.start + i];
}

// Whether element i, of value a, sorts before element j, of value b. Equal values keep their order.
template <class J, bool kNanFirst = J::largest, class T>
DEVICE bool precedes(T a, int64 i, T b, int64 j) {
  if ((a != a) != (b != b)) return (a != a) == kNanFirst;
  return a != a || a == b ? i < j : (a > b) == J::largest;
}

template <class T>
struct Candidate {
  T value;
  int64 column;  // -1 for none.
};

template <class J>
DEVICE void arg_extreme(const J& job, typename J::Index block) {
  using Best = Candidate<typename J::Value>;
  const auto better = [](Best a, Best b) {
    return b.column < 0 || (a.column >= 0 && precedes<J, true>(a.value, a.column, b.value, b.column)) ? a : b;
  };
  const Row<J> row(block);
  Best best{0, -1};
  row.each([&](auto at) { best = better(best, Best{job.in0[at], at - row.start}); });
  best = fold_threads<J::row_threads>(best, better);
  if (row.exists && row.lane == 0) job.out0[row.index] = best.column;
}

// A merge sort of indices with a thread per element, which finds its own place. The first pass orders runs of `length`
// columns by counting. Each pass keeps the first `kept` places of a row.
template <class J>
DEVICE void sort_runs(const J& job, typename J::Index block) {
  using Index = typename J::Index;
  Index row = block * kThreads + thread_id();
  const Index column = peel<J::columns>(row), first = column / J::length * J::length;
  if (row >= J::rows) return;
  const auto* values = job.in0 + row * J::columns;
  Index place = first;
  for (Index other = first; other < first + J::length && other < J::columns; ++other)
    place += precedes<J>(values[other], other, values[column], column);
  if (place < J::kept) job.out0[row * J::kept + place] = column;
}

// The later passes merge pairs of runs, by binary search in the other run.
template <class J>
DEVICE void merge_runs(const J& job, typename J::Index block) {
  using Index = typename J::Index;
  Index row = block * kThreads + thread_id();
  const Index position = peel<J::columns>(row), run = position / J::length, other = (run ^ 1) * J::length;
  if (row >= J::rows) return;
  const auto* values = job.in0 + row * J::columns;
  const int64 *order = job.in1 + row * J::columns, column = order[position];
  Index low = other, high = other + J::length < J::columns ? other + J::length : J::columns;
  while (low < high) {
    const Index middle = low + (high - low) / 2;
    if (precedes<J>(values[order[middle]], order[middle], values[column], column))
      low = middle + 1;
    else
      high = middle;
  }
  const Index place = position - run % 2 * J::length + (low - other);
  if (place < J::kept) job.out0[row * J::kept + place] = column;
}
