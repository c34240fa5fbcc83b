// Pooling of channels-last images. A thread computes `width` channels of one pixel of the result. The gradients gather
// from the windows over their pixel, so they need no atomics.

template <class J>
struct Pixel {
  using Index = typename J::Index;
  Index image, h, w, channel;

  template <int64 kHeight, int64 kWidth>
  static DEVICE Pixel of(Index block) {
    Index rest = block * kThreads + thread_id();
    const Index channel = peel<J::channels / J::width>(rest) * J::width, w = peel<kWidth>(rest);
    const Index h = peel<kHeight>(rest);
    return {rest, h, w, channel};
  }
  DEVICE Index in_images() const { return ((image * J::in_h + h) * J::in_w + w) * J::channels + channel; }
  DEVICE Index in_pooled() const { return ((image * J::out_h + h) * J::out_w + w) * J::channels + channel; }
};

// Visits the offset of each image pixel in the window of a pooled pixel.
template <class J, class Visit>
DEVICE void for_each_tap(const Pixel<J>& pooled, Visit visit) {
  for (typename J::Index i = 0; i < J::kernel_h; ++i) {
    for (typename J::Index j = 0; j < J::kernel_w; ++j) {
      const auto h = pooled.h * J::stride_h - J::before_h + i * J::dilation_h;
      const auto w = pooled.w * J::stride_w - J::before_w + j * J::dilation_w;
      if (h >= 0 && h < J::in_h && w >= 0 && w < J::in_w)
        visit(Pixel<J>{pooled.image, h, w, pooled.channel}.in_images());
    }
  }
}

// Visits each pooled pixel whose window holds an image pixel.
template <class J, class Visit>
DEVICE void for_each_window(const Pixel<J>& pixel, Visit visit) {
  using Index = typename J::Index;
  Index last_h = pixel.h + J::before_h, last_w = pixel.w + J::before_w;
  const Index into_h = peel<J::stride_h>(last_h), into_w = peel<J::stride_w>(last_w);
  for (Index i = 0; i * J::stride_h <= (J::kernel_h - 1) * J::dilation_h; ++i) {
    for (Index j = 0; j * J::stride_w <= (J::kernel_w - 1) * J::dilation_w; ++j) {
      const Index h = last_h - i, w = last_w - j;
      Index tap_h = into_h + i * J::stride_h, tap_w = into_w + j * J::stride_w;
      const Index off_h = peel<J::dilation_h>(tap_h), off_w = peel<J::dilation_w>(tap_w);
      if (off_h == 0 && off_w == 0 && tap_h < J::kernel_h && tap_w < J::kernel_w && h >= 0 && h < J::out_h && w >= 0 &&
          w < J::out_w)
        visit(Pixel<J>{pixel.image, h, w, pixel.channel});
    }
  }
}

// For each channel, the first largest element of a window or its last NaN. The offset is -1 if it holds only padding.
template <class J>
struct Winners {
  Pack<float, J::width> values;
  typename J::Index offsets[J::width];

  DEVICE Winners(const float* images, const Pixel<J>& pooled) {
#pragma unroll
    for (int i = 0; i < J::width; ++i) values.at[i] = -infinity(), offsets[i] = -1;
    for_each_tap(pooled, [&](auto offset) {
      const auto pack = load_pack<J::width>(images + offset);
#pragma unroll
      for (int i = 0; i < J::width; ++i) {
        if (offsets[i] < 0 || pack.at[i] > values.at[i] || pack.at[i] != pack.at[i])
          values.at[i] = pack.at[i], offsets[i] = offset;
      }
    });
  }
};

template <class J>
DEVICE void max_pool(const J& job, typename J::Index block) {
  const auto pooled = Pixel<J>::template of<J::out_h, J::out_w>(block);
  if (pooled.image < J::images) store_pack(job.out0 + pooled.in_pooled(), Winners<J>(job.in0, pooled).values);
}

template <class J>
DEVICE void max_pool_pick(const J& job, typename J::Index block) {
  const auto pooled = Pixel<J>::template of<J::out_h, J::out_w>(block);
  if (pooled.image >= J::images) return;
  const Winners<J> winners(job.in1, pooled);
#pragma unroll
  for (int i = 0; i < J::width; ++i)
    job.out0[pooled.in_pooled() + i] = winners.offsets[i] < 0 ? 0 : job.in0[winners.offsets[i] + i];
}

template <class J>
DEVICE void max_pool_grad(const J& job, typename J::Index block) {
  const auto pixel = Pixel<J>::template of<J::in_h, J::in_w>(block);
  if (pixel.image >= J::images) return;
  Pack<float, J::width> total = {};
  for_each_window(pixel, [&](const Pixel<J>& pooled) {
    const auto gradient = load_pack<J::width>(job.in0 + pooled.in_pooled());
    const Winners<J> winners(job.in1, pooled);
#pragma unroll
    for (int i = 0; i < J::width; ++i) total.at[i] += winners.offsets[i] == pixel.in_images() ? gradient.at[i] : 0;
  });
  store_pack(job.out0 + pixel.in_images(), total);
}

template <class J>
DEVICE void sum_pool(const J& job, typename J::Index block) {
  const auto pooled = Pixel<J>::template of<J::out_h, J::out_w>(block);
  if (pooled.image >= J::images) return;
  Pack<float, J::width> total = {};
  for_each_tap(pooled, [&](auto offset) { add_to(total, load_pack<J::width>(job.in0 + offset)); });
#pragma unroll
  for (int i = 0; i < J::width; ++i) {
    total.at[i] *= J::scale();
    if (fabs(total.at[i]) < infinity()) continue;
    // The sum may have overflowed where the average does not.
    total.at[i] = 0;
    for_each_tap(pooled, [&](auto offset) { total.at[i] += job.in0[offset + i] * J::scale(); });
  }
  store_pack(job.out0 + pooled.in_pooled(), total);
}

template <class J>
DEVICE void sum_pool_grad(const J& job, typename J::Index block) {
  const auto pixel = Pixel<J>::template of<J::in_h, J::in_w>(block);
  if (pixel.image >= J::images) return;
  Pack<float, J::width> total = {};
  for_each_window(pixel, [&](const Pixel<J>& at) { add_to(total, load_pack<J::width>(job.in0 + at.in_pooled())); });
#pragma unroll
  for (int i = 0; i < J::width; ++i) total.at[i] *= J::scale();
  store_pack(job.out0 + pixel.in_images(), total);
}
