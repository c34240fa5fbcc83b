// Gather and scatter between a table (outer, size, inner) and its picks (outer, picks, inner).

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
