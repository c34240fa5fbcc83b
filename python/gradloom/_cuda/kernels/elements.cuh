// The loop around a kernel that has a thread for each element of its result, and what such kernels call.

template <class J>
DEVICE void each_element(const J& job, typename J::Index block) {
  const auto at = block * kThreads + thread_id();
  if (at < J::elements) job.compute(at);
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

// The numbers of the core's random.h, bit for bit.
DEVICE float random_unit(uint64 seed, uint64 counter, uint64 stream, uint64 at) {
  const uint64 key = mix64(mix64(mix64(seed) + counter) + stream);
  const unsigned x = mix32(unsigned(at) + unsigned(key));
  return float(mix32((x ^ (x >> 16)) + unsigned(key >> 32) + unsigned(at >> 32)) >> 8) * 0x1p-24f;
}
