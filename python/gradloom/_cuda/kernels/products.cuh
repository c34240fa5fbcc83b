// Convolutions and small matrix products, as one implicit GEMM: `batches` products of (m, k) by (k, n), whose elements
// the job's a() and b() find. Each result goes through the job's epilogue, a map over (split, row(), column()).

struct Element {
  const float* address;
  bool inside;  // If not, it counts as zero.
};

// The image element under `tap`, which counts (kernel row, kernel column, channel), for output pixel `pixel`.
template <class J, class Index>
DEVICE Element patch_element(const float* images, Index group, Index pixel, Index tap) {
  const Index channel = group * J::group_channels + peel<J::group_channels>(tap);
  const Index w = peel<J::out_w>(pixel) * J::stride_w - J::before_w + peel<J::kernel_w>(tap) * J::dilation_w;
  const Index h = peel<J::out_h>(pixel) * J::stride_h - J::before_h + tap * J::dilation_h;
  return {images + (((pixel * J::in_h + h) * J::in_w + w) * J::channels + channel),
          h >= 0 && h < J::in_h && w >= 0 && w < J::in_w};
}

// The gradient of a convolution's input. With a stride, a pixel is read through only some taps, which depend on its
// phase: its position modulo the stride. Each phase of each group is then a product of its own, over taps_h by taps_w.
template <class J>
struct Phase {
  using Index = typename J::Index;
  Index group, h, w;

  DEVICE Phase(Index batch) {
    w = peel<J::phases_w>(batch);
    h = peel<J::phases_h>(batch);
    group = batch;
  }

  // Among all pixels.
  DEVICE Index pixel(Index i) const {
    const Index column = peel<J::in_w / J::phases_w>(i) * J::phases_w + w;
    return (i * J::phases_h + h) * J::in_w + column;
  }

  struct Tap {
    Index row, column, filter;
    DEVICE bool exists() const { return row < J::kernel_h && column < J::kernel_w; }
  };
  DEVICE Tap tap(Index k) const {
    const Index filter = group * J::group_filters + peel<J::group_filters>(k);
    const Index column = peel<J::taps_w>(k) * J::phases_w + (w + J::before_w) % J::phases_w;
    return {k * J::phases_h + (h + J::before_h) % J::phases_h, column, filter};
  }

  // The output element that reads pixel i through tap k.
  DEVICE Element reader(const float* outputs, Index i, Index k) const {
    const Tap at = tap(k);
    Index x = peel<J::in_w / J::phases_w>(i) * J::phases_w + w + J::before_w - at.column * J::dilation_w;
    Index y = peel<J::in_h / J::phases_h>(i) * J::phases_h + h + J::before_h - at.row * J::dilation_h;
    const bool is_after_start = y >= 0 && x >= 0;
    const Index off_y = peel<J::stride_h>(y), off_x = peel<J::stride_w>(x);
    return {outputs + (((i * J::out_h + y) * J::out_w + x) * J::filters + at.filter),
            at.exists() && is_after_start && off_y == 0 && off_x == 0 && y < J::out_h && x < J::out_w};
  }

  DEVICE Element weight(const float* weights, Index channel, Index k) const {
    const Tap at = tap(k);
    return {weights + (((at.row * J::kernel_w + at.column) * J::group_channels + channel) * J::filters + at.filter),
            at.exists()};
  }
};

// kSize rows of a, or columns of b, by kDepth values of k, in shared memory. It runs along the same axis as its source,
// so that copies can be kWidth wide. The padding spreads the threads' reads over the banks.
template <int kSize, int kDepth, bool kAlongK, int kWidth>
struct Panel {
  static constexpr int kInner = kAlongK ? kDepth : kSize, kOuter = kAlongK ? kSize : kDepth;
  static constexpr int kPitch = kInner + (kAlongK ? 4 : 8), kFloats = kOuter * kPitch;

  static DEVICE int offset(int row, int k) { return kAlongK ? row * kPitch + k : k * kPitch + row; }

  template <class Find>
  static DEVICE void start_loading(float* panel, Find find) {
    constexpr int kAcross = kInner / kWidth, kDown = kThreads / kAcross;
    const int inner = thread_id() % kAcross * kWidth;
#pragma unroll
    for (int first = 0; first < kOuter; first += kDown) {
      const int outer = first + thread_id() / kAcross;
      if (kDown > kOuter && outer >= kOuter) break;
      const Element element = kAlongK ? find(outer, inner) : find(inner, outer);
      start_copy<kWidth>(panel + outer * kPitch + inner, element.address, element.inside);
    }
  }

  // The i-th of the kCount rows that belong to `owner`.
  template <int kCount>
  static DEVICE int row_of(int owner, int i) {
    constexpr int kOwners = kSize / kCount;
    return kAlongK ? i * kOwners + owner : (i / 4 * kOwners + owner) * 4 + i % 4;
  }

  // Those rows at k, ..., k + 3.
  template <int kCount>
  static DEVICE void read(const float* panel, int owner, int k, float (&values)[kCount][4]) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const int row = kAlongK ? i : i / 4 * 4;
      const auto pack = load_pack<4>(panel + offset(row_of<kCount>(owner, row), kAlongK ? k : k + i % 4));
#pragma unroll
      for (int j = 0; j < 4; ++j) (kAlongK ? values[i][j] : values[row + j][i % 4]) = pack.at[j];
    }
  }
};

// Each thread sums (part_m, part_n) results in float32. A small tile needs fewer threads than the block has, so the
// block forms teams that take turns along k.
template <class J, class A, class B>
struct ThreadSums {
  static constexpr int kAcross = J::tile_n / J::part_n, kTeam = J::tile_m / J::part_m * kAcross;
  static constexpr int kTeams = kThreads / kTeam;
  const int team = thread_id() / kTeam, down = thread_id() % kTeam / kAcross, across = thread_id() % kAcross;
  float sums[J::part_m][J::part_n] = {};

  DEVICE void add(const float* a_panel, const float* b_panel) {
#pragma unroll
    for (int k = 0; k < J::tile_k; k += 4 * kTeams) {
      float a[J::part_m][4], b[J::part_n][4];
      A::read(a_panel, down, k + 4 * team, a);
      B::read(b_panel, across, k + 4 * team, b);
#pragma unroll
      for (int step = 0; step < 4; ++step) {
#pragma unroll
        for (int i = 0; i < J::part_m; ++i) {
#pragma unroll
          for (int j = 0; j < J::part_n; ++j) sums[i][j] += a[i][step] * b[j][step];
        }
      }
    }
  }

  template <class Put>
  DEVICE void hand_over(Put put) const {
#pragma unroll
    for (int i = 0; i < J::part_m; ++i) {
#pragma unroll
      for (int j = 0; j < J::part_n; ++j)
        put(team, A::template row_of<J::part_m>(down, i), B::template row_of<J::part_n>(across, j), sums[i][j]);
    }
  }
};

// The same on tensor cores, in TF32, where a part belongs to a warp.
template <class J, class A, class B>
struct WarpSums {
  static constexpr int kAcross = J::tile_n / J::part_n, kTeam = J::tile_m / J::part_m * kAcross;
  static constexpr int kTeams = kThreads / kWarp / kTeam, kDown = J::part_m / 16, kWide = J::part_n / 8;
  const int warp = thread_id() / kWarp, g = thread_id() % kWarp / 4, t = thread_id() % 4;
  const int team = warp / kTeam, top = warp % kTeam / kAcross * J::part_m, left = warp % kAcross * J::part_n;
  float sums[kDown][kWide][4] = {};

  DEVICE void add(const float* a_panel, const float* b_panel) {
#pragma unroll
    for (int first = 0; first < J::tile_k; first += 8 * kTeams) {
      const int k = first + 8 * team + t;
      unsigned b[kWide][2];
#pragma unroll
      for (int j = 0; j < 2 * kWide; ++j)
        b[j / 2][j % 2] = to_tf32(b_panel[B::offset(left + j / 2 * 8 + g, k + j % 2 * 4)]);
#pragma unroll
      for (int i = 0; i < kDown; ++i) {
        unsigned a[4];
#pragma unroll
        for (int j = 0; j < 4; ++j) a[j] = to_tf32(a_panel[A::offset(top + i * 16 + j % 2 * 8 + g, k + j / 2 * 4)]);
#pragma unroll
        for (int j = 0; j < kWide; ++j) multiply_tf32(sums[i][j], a, b[j]);
      }
    }
  }

  template <class Put>
  DEVICE void hand_over(Put put) const {
#pragma unroll
    for (int i = 0; i < kDown; ++i) {
#pragma unroll
      for (int j = 0; j < 4 * kWide; ++j)
        put(team, top + i * 16 + j % 4 / 2 * 8 + g, left + j / 4 * 8 + 2 * t + j % 2, sums[i][j / 4][j % 4]);
    }
  }
};

// A block computes one tile over one of the `splits` parts of k, in `rounds` panels, several of which load at once.
template <template <class, class, class> class Sums, class J>
DEVICE void tiled_product(const J& job, typename J::Index block) {
  using Index = typename J::Index;
  using A = Panel<J::tile_m, J::tile_k, J::a_along_k, J::a_width>;
  using B = Panel<J::tile_n, J::tile_k, J::b_along_k, J::b_width>;
  const Index left = peel<(J::n + J::tile_n - 1) / J::tile_n>(block) * J::tile_n;
  const Index top = peel<(J::m + J::tile_m - 1) / J::tile_m>(block) * J::tile_m;
  const Index split = peel<J::splits>(block), batch = J::batches > 1 ? block : 0;
  const auto has_row = [&](int row) { return J::m % J::tile_m == 0 || top + row < J::m; };
  const auto has_column = [&](int column) { return J::n % J::tile_n == 0 || left + column < J::n; };
  float* const shared = shared_memory<float>();
  const auto stage_of = [&](int round) { return shared + unsigned(round) % J::stages * (A::kFloats + B::kFloats); };

  const auto start_loading = [&](int round) {
    const Index first = (split * J::rounds + round) * J::tile_k;
    const auto has_depth = [&](int k) { return J::splits * J::rounds * J::tile_k == J::k || first + k < J::k; };
    A::start_loading(stage_of(round), [&](int row, int k) {
      const Element element = job.a(job, batch, top + row, first + k);
      return Element{element.address, element.inside && has_row(row) && has_depth(k)};
    });
    B::start_loading(stage_of(round) + A::kFloats, [&](int column, int k) {
      const Element element = job.b(job, batch, left + column, first + k);
      return Element{element.address, element.inside && has_column(column) && has_depth(k)};
    });
  };

  constexpr int kAcross = J::tile_n / J::width, kDown = kThreads / kAcross, kPitch = J::tile_n + 4;
  constexpr int kPacks = (J::tile_m + kDown - 1) / kDown, kBatch = kPacks < 4 ? kPacks : 4;
  const int column = thread_id() % kAcross * J::width;
  const auto row = [&](int pack) { return pack * kDown + thread_id() / kAcross; };
  const auto exists = [&](int pack) { return row(pack) < J::tile_m && has_row(row(pack)) && has_column(column); };
  const auto place = [&](int pack) {
    return typename J::Place{split, job.row(job, batch, top + row(pack)), job.column(job, batch, left + column)};
  };
  typename J::Loaded loaded[kBatch];
  if (kPacks == 1 && exists(0)) loaded[0] = job.fetch(place(0));

  Sums<J, A, B> sums;
  constexpr int kAhead = J::stages == J::rounds ? J::stages : J::stages - 1;
#pragma unroll 1
  for (int round = 0; round < kAhead; ++round) {
    start_loading(round);
    commit_copies();
  }
#pragma unroll 1
  for (int round = 0; round < J::rounds; ++round) {
    await_copies<kAhead - 1>();
    __syncthreads();
    if (round + kAhead < J::rounds) start_loading(round + kAhead);
    commit_copies();
    sums.add(stage_of(round), stage_of(round) + A::kFloats);
  }
  __syncthreads();
  sums.hand_over([&](int team, int i, int j, float sum) { shared[(team * J::tile_m + i) * kPitch + j] = sum; });
  __syncthreads();

#pragma unroll 1
  for (int first = 0; first < kPacks; first += kBatch) {
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (kPacks > 1 && exists(first + i)) loaded[i] = job.fetch(place(first + i));
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (!exists(first + i)) continue;
      const float* terms = shared + row(first + i) * kPitch + column;
      auto total = load_pack<J::width>(terms);
#pragma unroll
      for (int team = 1; team < Sums<J, A, B>::kTeams; ++team)
        add_to(total, load_pack<J::width>(terms + team * J::tile_m * kPitch));
      job.apply(place(first + i), loaded[i], total);
    }
  }
}

// Adds up the parts of a product that was split along k, and applies the epilogue.
template <class J>
DEVICE void sum_splits(const J& job, typename J::Index block) {
  using Index = typename J::Index;
  using Sum = Pack<float, J::width>;
  constexpr int kAcross = kThreads / J::split_threads;
  const Index first = (block * kAcross + thread_id() % kAcross) * J::width;
  const bool exists = first < J::rows * J::columns, leads = exists && thread_id() < kAcross;
  Index row = first;
  const Index column = peel<J::columns>(row);
  typename J::Loaded loaded;
  if (leads) loaded = job.fetch({0, row, column});
  Sum total = {};
#pragma unroll 8
  for (int done = 0; done < J::splits; done += J::split_threads) {
    const int split = done + thread_id() / kAcross;
    if (exists && split < J::splits)
      add_to(total, load_pack<J::width>(job.parts + (split * J::rows * J::columns + first)));
  }
  total = fold_threads<J::split_threads, kAcross>(total, [](Sum a, Sum b) { return add_to(a, b), a; });
  if (leads) job.apply({0, row, column}, loaded, total);
}

// One thread per result and split, for groups too narrow to fill a tile, as in a depthwise convolution.
template <class J>
DEVICE void direct_product(const J& job, typename J::Index block) {
  using Index = typename J::Index;
  Index split = block * kThreads + thread_id();
  const Index column = peel<J::n>(split), batch = peel<J::batches>(split), row = peel<J::m>(split);
  if (split >= J::splits) return;
  const typename J::Place place{split, job.row(job, batch, row), job.column(job, batch, column)};
  Pack<float, 1> total = {};
#pragma unroll 9
  for (Index done = 0; done < J::depth; ++done) {
    const Index k = (J::splits > 1 ? split * J::depth : 0) + done;
    const Element a = job.a(job, batch, row, k), b = job.b(job, batch, column, k);
    const bool counts = k < J::k && a.inside && b.inside;
    total.at[0] += (counts ? *a.address : 0) * (counts ? *b.address : 0);
  }
  job.apply(place, job.fetch(place), total);
}
