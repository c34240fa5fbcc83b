// Gather, scatter and update, between a table (outer, size, inner) and its picks (outer, picks, inner).

// The row of the table that an index names, or -1 after reporting it.
template <class J, class Index>
DEVICE int64 checked_row(const J& job, Index outer, Index pick, Index inner) {
  const int64 given = job.in1[outer * J::outer_stride + pick * J::pick_stride + inner * J::inner_stride];
  const int64 row = given < 0 && J::wraps ? given + J::size : given;
  if (row >= 0 && row < J::size) return row;
  report_index(job.fault, J::fault_kind, given, J::size);
  return -1;
}

template <class J>
DEVICE void gather(const J& job, typename J::Index block) {
  const auto at = (block * kThreads + thread_id()) * J::width;
  auto outer = at;
  const auto inner = peel<J::inner>(outer), pick = peel<J::picks>(outer);
  if (outer >= J::outer) return;
  const int64 row = checked_row(job, outer, pick, inner);
  decltype(load_pack<J::width>(job.in0)) values = {};
  if (row >= 0) values = load_pack<J::width>(job.in0 + ((outer * J::size + row) * J::inner + inner));
  store_pack(job.out0 + at, values);
}

// A thread per element of the table looks through all the picks, so the order of the sum is fixed.
template <class J>
DEVICE void scatter_by_search(const J& job, typename J::Index block) {
  const auto at = block * kThreads + thread_id();
  auto outer = at;
  const auto inner = peel<J::inner>(outer), row = peel<J::size>(outer);
  if (outer >= J::outer) return;
  typename J::Value total = 0;
#pragma unroll 8
  for (typename J::Index pick = 0; pick < J::picks; ++pick) {
    if (checked_row(job, outer, pick, inner) == row) total += job.in0[(outer * J::picks + pick) * J::inner + inner];
  }
  job.out0[at] = total;
}

DEVICE void add_atomically(float* total, float term) { atomicAdd(total, term); }
DEVICE void add_atomically(int64* total, int64 term) { atomicAdd(reinterpret_cast<uint64*>(total), uint64(term)); }

// A thread per pick adds to a table of zeros.
template <class J>
DEVICE void scatter_by_atomics(const J& job, typename J::Index block) {
  const auto at = block * kThreads + thread_id();
  auto outer = at;
  const auto inner = peel<J::inner>(outer), pick = peel<J::picks>(outer);
  if (outer >= J::outer) return;
  const int64 row = checked_row(job, outer, pick, inner);
  if (row >= 0) add_atomically(job.out0 + ((outer * J::size + row) * J::inner + inner), job.in0[at]);
}

// Replaces `picks` rows of the table from in2[0] on. In place, there is a thread only for each new element, and as the
// table is then a leaf, it stays as it is after any fault.
template <class J>
DEVICE void update_slice(const J& job, typename J::Index block) {
  const int64 start = job.in2[0];
  const bool fits = start >= 0 && start <= J::size - J::picks;
  const auto at = block * kThreads + thread_id();
  if (!fits && at == 0) report_index(job.fault, J::fault_kind, start, J::size - J::picks);
  if constexpr (J::in_place && J::picks > 0) {
    auto outer = at;
    const auto inner = peel<J::inner>(outer), pick = peel<J::picks>(outer);
    if (!fits || outer >= J::outer || *job.fault != 0) return;
    job.out0[(outer * J::size + start + pick) * J::inner + inner] = job.in1[at];
  } else if constexpr (!J::in_place) {
    auto outer = at;
    const auto inner = peel<J::inner>(outer), row = peel<J::size>(outer);
    if (outer >= J::outer) return;
    const bool is_new = fits && row >= start && row < start + J::picks;
    job.out0[at] = is_new ? job.in1[(outer * J::picks + row - start) * J::inner + inner] : job.in0[at];
  }
}
