// Tensors made from nothing. The random numbers are those of the core's random.h, bit for bit.

template <class J>
DEVICE void iota(const J& job, typename J::Index block) {
  const auto at = block * kThreads + thread_id();
  if (at < J::count) job.out0[at] = at;
}

DEVICE uint64 mix64(uint64 x) {
  x += 0x9e3779b97f4a7c15ull;
  x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9ull;
  x = (x ^ (x >> 27)) * 0x94d049bb133111ebull;
  return x ^ (x >> 31);
}

DEVICE unsigned mix32(unsigned x) {
  x = (x ^ (x >> 16)) * 0x7feb352du;
  return (x ^ (x >> 15)) * 0x846ca68bu;
}

// The input holds the context's seed and counter.
template <class J>
DEVICE void random(const J& job, typename J::Index block) {
  const uint64 at = block * kThreads + thread_id();
  if (at >= J::count) return;
  const uint64 key = mix64(mix64(mix64(job.in0[0]) + job.in0[1]) + J::stream);
  const unsigned x = mix32(unsigned(at) + unsigned(key));
  job.out0[at] = float(mix32((x ^ (x >> 16)) + unsigned(key >> 32) + unsigned(at >> 32)) >> 8) * 0x1p-24f;
}
