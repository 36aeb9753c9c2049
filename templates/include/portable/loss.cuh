// Cross-entropy. A block takes one row of logits, and skips it if its target is negative.
//
// The gradient needs the row twice, and the rows of all multiprocessors together overflow the L2 cache. So
// the first pass keeps a row's beginning in shared memory, and the second reads the rest backwards: newest
// first, while it is still cached.
#pragma once

#include "common/reduce.cuh"
#include "common/vector.cuh"
#include "portable/settings.cuh"

namespace tc {

// softmax(x) = exp(x - largest) / sum.
struct Softmax {
  float largest = -3e38f;  // finite, so that logits of minus infinity count as nothing
  float sum = 0.0f;

  TC_DEVICE float numerator(float logit) const { return fast_exp(logit - largest); }

  TC_DEVICE void raise_to(float at_least) {
    const float before = largest;
    largest = fmaxf(largest, at_least);
    sum = __fmul_rn(sum, numerator(before));  // never contracted, so every kernel gets the same bits
  }

  template <int N>
  TC_DEVICE void include(const float (&logits)[N]) {
    float top = logits[0];
#pragma unroll
    for (int i = 1; i < N; ++i) top = fmaxf(top, logits[i]);
    raise_to(top);
#pragma unroll
    for (int i = 0; i < N; ++i) sum += numerator(logits[i]);
  }
};

// A row, as steps in which each thread takes `depth` vectors, and a tail of fewer elements than a vector.
template <class Config>
struct LogitRow {
  using Vector = Words<kVectorSize / 2>;
  static constexpr int threads = Config::threads, depth = Config::depth;
  static constexpr int vectors = Config::vocab_size / kVectorSize, steps = ceil_div(vectors, threads * depth);
  static constexpr int kept_steps = Config::shared_bytes / (threads * depth * kVectorBytes);
  static constexpr uint32_t kMinusInfinities = 0xff80ff80;

  const bf16* logits;

  static TC_DEVICE int index(int step, int slot) { return (step * depth + slot) * threads + threadIdx.x; }
  static TC_DEVICE int tail_column() { return vectors * kVectorSize + threadIdx.x; }

  // A thread reads back only what it kept itself, so no barrier is needed.
  static TC_DEVICE void* kept(int step, int slot) {
    return ptx::dynamic_shared() + index(step, slot) * kVectorBytes;
  }

  TC_DEVICE void fetch(Vector (&batch)[depth], int step, bool again) const {
#pragma unroll
    for (int slot = 0; slot < depth; ++slot) {
      batch[slot] = {{kMinusInfinities, kMinusInfinities, kMinusInfinities, kMinusInfinities}};
      if (step < 0 || index(step, slot) >= vectors) continue;
      const bf16* source = logits + index(step, slot) * kVectorSize;
      if (again && step < kept_steps) batch[slot].load(kept(step, slot));
      else if (Config::hints && (again || step < kept_steps)) { const uint4 v = __ldcs((const uint4*)source); batch[slot] = {{v.x, v.y, v.z, v.w}}; }
      else batch[slot].load(source);
    }
  }

  // The first pass. Every thread of the block gets the result.
  TC_DEVICE Softmax softmax() const {
    Softmax result;
    Vector batch[depth];
    fetch(batch, 0, false);
#pragma unroll 1
    for (int step = 0; step < steps; ++step) {
      Vector now[depth];
#pragma unroll
      for (int slot = 0; slot < depth; ++slot) now[slot] = batch[slot];
      fetch(batch, step + 1, false);
#pragma unroll
      for (int slot = 0; slot < depth; ++slot) {
        if (step < kept_steps) now[slot].store(kept(step, slot));
        float values[kVectorSize];
        unpack(values, now[slot]);
        result.include(values);
      }
    }
    if (tail_column() < Config::vocab_size) result.include({__bfloat162float(logits[tail_column()])});
    result.raise_to(block_max<threads>(result.largest));
    result.sum = block_sum<threads>(result.sum);
    return result;
  }

  // The second pass: out = factor * exp(logits - largest). `out` may be the logits themselves.
  TC_DEVICE void write_scaled(bf16* out, Softmax softmax, float factor) const {
    if (tail_column() < Config::vocab_size) {
      store(out + tail_column(), {factor * softmax.numerator(__bfloat162float(logits[tail_column()]))});
    }
    Vector batch[depth];
    fetch(batch, steps - 1, true);
#pragma unroll 1
    for (int step = steps - 1; step >= 0; --step) {
      Vector now[depth];
#pragma unroll
      for (int slot = 0; slot < depth; ++slot) now[slot] = batch[slot];
      fetch(batch, step - 1, true);
#pragma unroll
      for (int slot = 0; slot < depth; ++slot) {
        float values[kVectorSize];
        unpack(values, now[slot]);
#pragma unroll
        for (float& value : values) value = factor * softmax.numerator(value);
        if (index(step, slot) < vectors) {
          if (Config::hints > 1) { const Vector v = pack(values); __stcs((uint4*)(out + index(step, slot) * kVectorSize), make_uint4(v.at[0], v.at[1], v.at[2], v.at[3])); }
          else store(out + index(step, slot) * kVectorSize, values);
        }
      }
    }
  }

  static TC_DEVICE void write_zeros(bf16* out) {
    for (int vector = threadIdx.x; vector < vectors; vector += threads) {
      Vector{}.store(out + vector * kVectorSize);
    }
    if (tail_column() < Config::vocab_size) store(out + tail_column(), {0.0f});
  }
};

TC_DEVICE float token_loss(Softmax softmax, float target_logit) {
  return __fadd_rn(logf(softmax.sum), softmax.largest - target_logit);
}

// Writes this block's row of dlogits, and returns its loss.
template <class Config>
TC_DEVICE float differentiate_row(const float* dlosses, Matrix<bf16> logits, const int32_t* targets,
                                  Matrix<bf16> dlogits) {
  const LogitRow<Config> row{logits.row(blockIdx.x)};
  const int32_t target = targets[blockIdx.x];
  bf16* out = dlogits.row(blockIdx.x);
  if (target < 0) {
    row.write_zeros(out);
    return 0.0f;
  }
  const float dloss = dlosses[blockIdx.x], target_logit = __bfloat162float(row.logits[target]);
  const Softmax softmax = row.softmax();
  __syncthreads();  // everybody has the target's logit before it is overwritten
  row.write_scaled(out, softmax, dloss / softmax.sum);
  __syncthreads();  // and the target's element is written last
  if (threadIdx.x == 0) store(out + target, {dloss * (softmax.numerator(target_logit) / softmax.sum - 1.0f)});
  return token_loss(softmax, target_logit);
}

template <class Config>
TC_DEVICE void cross_entropy(Matrix<bf16> logits, const int32_t* targets, float* losses) {
  const LogitRow<Config> row{logits.row(blockIdx.x)};
  const int32_t target = targets[blockIdx.x];
  const float loss = target < 0 ? 0.0f : token_loss(row.softmax(), __bfloat162float(row.logits[target]));
  if (threadIdx.x == 0) losses[blockIdx.x] = loss;
}

template <class Config>
TC_DEVICE void cross_entropy_grad(const float* dlosses, Matrix<bf16> logits, const int32_t* targets,
                                  Matrix<bf16> dlogits) {
  differentiate_row<Config>(dlosses, logits, targets, dlogits);
}

template <class Config>
TC_DEVICE void cross_entropy_with_grad(const float* dlosses, Matrix<bf16> logits, const int32_t* targets,
                                       float* losses, Matrix<bf16> dlogits) {
  const float loss = differentiate_row<Config>(dlosses, logits, targets, dlogits);
  if (threadIdx.x == 0) losses[blockIdx.x] = loss;
}

template <class Config>
TC_DEVICE void loss_weights(const double* settings, float* weights, int64_t tokens) {
  const double count = reinterpret_cast<const Settings*>(settings)->num_targets;
  const int64_t token = int64_t{blockIdx.x} * Config::threads + threadIdx.x;
  if (token < tokens) weights[token] = count > 0.0 ? 1.0 / count : 0.0;
}

}  // namespace tc
