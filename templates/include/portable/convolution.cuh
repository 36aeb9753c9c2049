// The causal depthwise convolution with SiLU. A thread walks down a strip of tokens with a few channels,
// and keeps the last rows in registers, so each element is read once. It loads a batch of rows before it
// uses any, which keeps enough bytes in flight to saturate memory.
//
// Config: channels, taps, width (channels per thread), strip (tokens per block), batch.
#pragma once

#include "common/vector.cuh"

namespace tc::convolution {

// One thread's taps, and the rows under them. Both are indexed by how far they lag the current token.
template <class Config>
struct Window {
  static constexpr int taps = Config::taps, width = Config::width;
  float weights[taps][width], rows[taps][width];

  // Ready for `slide` to bring in the row `first`. `u` and `weight` start at the thread's channels.
  TC_DEVICE Window(Matrix<const bf16> u, Matrix<const bf16> weight, int first) {
#pragma unroll
    for (int lag = 0; lag < taps; ++lag) {
      load(rows[lag], u.row(max(first - 1 - lag, 0)));
#pragma unroll
      for (int c = 0; c < width; ++c) weights[lag][c] = __bfloat162float(weight.row(c)[taps - 1 - lag]);
    }
  }

  TC_DEVICE void slide(const Words<width / 2>& next) {
#pragma unroll
    for (int lag = taps - 1; lag > 0; --lag) {
#pragma unroll
      for (int c = 0; c < width; ++c) rows[lag][c] = rows[lag - 1][c];
    }
    unpack(rows[0], next);
  }

  // visit(lag, channel) for the taps that lie within the document, for a token `position` into it.
  template <class Visit>
  static TC_DEVICE void for_each_tap(int position, Visit visit) {
#pragma unroll
    for (int lag = 0; lag < taps; ++lag) {
      if (lag > 0 && lag > position) continue;
#pragma unroll
      for (int c = 0; c < width; ++c) visit(lag, c);
    }
  }

  TC_DEVICE void convolve(float (&x)[width], int position) const {
    for_each_tap(position, [&](int lag, int c) {
      x[c] = lag == 0 ? weights[0][c] * rows[0][c] : fmaf(weights[lag][c], rows[lag][c], x[c]);
    });
  }
};

// Blocks that run together cover whole rows, so that memory is read in order.
template <class Config>
struct Place {
  static constexpr int blocks_across = ceil_div(Config::channels, Config::threads * Config::width);
  const int strip = blockIdx.x / blocks_across;
  const int channel = (blockIdx.x % blocks_across * Config::threads + threadIdx.x) * Config::width;
  const int first = strip * Config::strip;
};

template <class Config>
TC_DEVICE void forward(Matrix<const bf16> u, Matrix<const bf16> weight, Matrix<const int32_t> documents,
                       Matrix<bf16> y, int tokens) {
  constexpr int width = Config::width, batch = Config::batch;
  const Place<Config> place;
  if (place.channel >= Config::channels) return;
  u = u.at(0, place.channel), y = y.at(0, place.channel);
  Window<Config> window(u, weight.at(place.channel, 0), place.first);
  const int end = min(place.first + Config::strip, tokens);

  for (int top = place.first; top < end; top += batch) {
    Words<width / 2> rows[batch];
    int starts[batch];
#pragma unroll
    for (int i = 0; i < batch; ++i) {
      const int token = min(top + i, tokens - 1);
      rows[i].load(u.row(token));
      starts[i] = documents.row(0)[token];
    }
#pragma unroll
    for (int i = 0; i < batch; ++i) {
      float x[width];
      window.slide(rows[i]);
      window.convolve(x, top + i - starts[i]);
#pragma unroll
      for (int c = 0; c < width; ++c) x[c] = silu(x[c]);
      if (top + i < end) store(y.row(top + i), x);
    }
  }
}

// A token's du is complete `taps - 1` tokens later, so the walk runs that far into the next strip.
// partial_sums[strip, lag * channels + channel] is the strip's share of dweight, unless Config::frozen.
template <class Config>
TC_DEVICE void backward(Matrix<const bf16> u, Matrix<const bf16> weight, Matrix<const int32_t> documents,
                        Matrix<const bf16> dy, Matrix<bf16> du, Matrix<float> partial_sums, int tokens) {
  constexpr int width = Config::width, batch = Config::batch, taps = Config::taps, delay = taps - 1;
  const Place<Config> place;
  if (place.channel >= Config::channels) return;
  u = u.at(0, place.channel), dy = dy.at(0, place.channel), du = du.at(0, place.channel);
  Window<Config> window(u, weight.at(place.channel, 0), place.first);
  const int end = min(place.first + Config::strip, tokens);
  float dweights[taps][width] = {}, drows[taps][width] = {};

  // `is_ours` says whether the token lies in this strip, and `finishes` whether the one `delay` before does.
  const auto take = [&](int token, const Words<width / 2>& row, const Words<width / 2>& dy_row, int position,
                        bool is_ours, bool finishes) {
    float x[width], dx[width];
    window.slide(row);
    window.convolve(x, position);
    unpack(dx, dy_row);
#pragma unroll
    for (int c = 0; c < width; ++c) dx[c] *= silu_derivative(x[c]);
    window.for_each_tap(position, [&](int lag, int c) {
      const float tap = window.weights[lag][c];
      drows[lag][c] = lag == 0 ? dx[c] * tap : fmaf(dx[c], tap, drows[lag][c]);
      if (is_ours && !Config::frozen) dweights[lag][c] = fmaf(dx[c], window.rows[lag][c], dweights[lag][c]);
    });
    if (finishes) store(du.row(token - delay), drows[delay]);
#pragma unroll
    for (int lag = delay; lag > 0; --lag) {
#pragma unroll
      for (int c = 0; c < width; ++c) drows[lag][c] = drows[lag - 1][c];
    }
  };

  for (int top = place.first; top < end + delay; top += batch) {
    const int last_start = documents.row(0)[min(top + batch, tokens) - 1];
    Words<width / 2> rows[batch], dy_rows[batch];
#pragma unroll
    for (int i = 0; i < batch; ++i) {
      const int token = min(top + i, tokens - 1);
      rows[i].load(u.row(token));
      dy_rows[i].load(dy.row(token));
    }
    // Tests for edges are a quarter of the instructions, enough to leave memory idle. Most batches meet none.
    if (top - delay >= max(last_start, place.first) && top + batch <= end) {
#pragma unroll
      for (int i = 0; i < batch; ++i) take(top + i, rows[i], dy_rows[i], delay, true, true);
      continue;
    }
#pragma unroll
    for (int i = 0; i < batch; ++i) {
      const int token = top + i, position = token < tokens ? token - documents.row(0)[token] : 0;
      const bool finishes = token - delay >= place.first && token - delay < end;
      take(token, rows[i], dy_rows[i], position, token < end, finishes);
    }
  }
  if (Config::frozen) return;
#pragma unroll
  for (int lag = 0; lag < taps; ++lag) {
    store(partial_sums.row(place.strip) + lag * Config::channels + place.channel, dweights[lag]);
  }
}

// A thread for each weight.
template <class Config>
TC_DEVICE void sum_strips(Matrix<const float> partial_sums, Matrix<float> dweight, int strips) {
  const int column = blockIdx.x * Config::threads + threadIdx.x;
  if (column >= Config::channels * Config::taps) return;
  float sum = 0.0f;
#pragma unroll 16
  for (int strip = 0; strip < strips; ++strip) sum += partial_sums.row(strip)[column];
  dweight.row(column % Config::channels)[Config::taps - 1 - column / Config::channels] = sum;
}

}  // namespace tc::convolution
