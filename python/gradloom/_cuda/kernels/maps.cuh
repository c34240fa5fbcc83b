// The loops around a generated map. The job's locate() turns flat indices into a Place, fetch() loads a pack of each
// input there, and apply() computes and stores. Fetching several packs before applying any hides their latency.

template <class J>
DEVICE void map(const J& job, typename J::Index block) {
  const auto pack = block * kThreads + thread_id();
  if (pack >= J::kept) return;
  const auto place = job.locate(pack, 0);
  job.apply(place, job.fetch(place));
}

// A block has kept_threads * folded_threads threads, and neighbours lie along whichever is innermost in memory. The
// folded packs are cut into `splits` parts of `rounds` rounds, each with a total of its own.
template <class J>
DEVICE void reduce(const J& job, typename J::Index block) {
  using Index = typename J::Index;
  constexpr int kStride = J::folds_innermost ? 1 : J::kept_threads, kBatch = J::rounds < 4 ? J::rounds : 4;
  const int folded_thread = thread_id() / kStride % J::folded_threads;
  const int kept_thread = J::folds_innermost ? thread_id() / J::folded_threads : thread_id() % J::kept_threads;
  const Index split = peel<J::splits>(block), kept = block * J::kept_threads + kept_thread;
  auto totals = job.neutral();
  for (Index round = 0; kept < J::kept && round < J::rounds; round += kBatch) {
    const auto folded = [&](int i) { return (split * J::rounds + round + i) * J::folded_threads + folded_thread; };
    const auto exists = [&](int i) { return round + i < J::rounds && folded(i) < J::folded; };
    typename J::Loaded loaded[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (exists(i)) loaded[i] = job.fetch(job.locate(kept, folded(i)));
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (exists(i)) job.apply(job.locate(kept, folded(i)), loaded[i], totals);
    }
  }
  totals = fold_threads<J::folded_threads, kStride>(totals, [](auto a, auto b) { return J::merge(a, b); });
  if (kept < J::kept && folded_thread == 0) job.store_totals(job.locate(kept, 0), split, totals);
}
