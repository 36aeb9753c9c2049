// What happens to a rank's shards: casting for the gather, clipping and AdamW.
#pragma once

#include "common/vector.cuh"
#include "portable/settings.cuh"

namespace tc {

// OUTCOME in the runtime's program.py, and Coefficients in the compiler's ops/optimizer.py.
struct Outcome {
  float loss, grad_norm, applied;
};

struct Coefficients {
  float applied, gradient_scale, one_minus_beta1, beta2, one_minus_beta2, second_moment_correction, epsilon,
      step_size, decay_factor;
};

// The first of this thread's `Config::elements` consecutive elements. A shard's size is a multiple of that.
template <class Config>
TC_DEVICE int64_t first_element() {
  return (int64_t{blockIdx.x} * Config::threads + threadIdx.x) * Config::elements;
}

template <class Config, class Stored, class T>
TC_DEVICE void cast_shard(const Stored* master, const int32_t* rank, T* slots, int64_t size) {
  const int64_t first = first_element<Config>();
  if (first >= size) return;
  if constexpr (sizeof(T) == 1) {  // a frozen E4M3 shard is only copied
    Words<Config::elements / 4> bytes;
    bytes.load(master + first);
    bytes.store(slots + *rank * size + first);
  } else {
    float values[Config::elements];
    load(values, master + first);
    store(slots + *rank * size + first, values);
  }
}

TC_DEVICE Coefficients adam_coefficients(const Settings& settings, double norm, double scale,
                                         double clip_epsilon) {
  const double beta1 = settings.adam_beta1, beta2 = settings.adam_beta2, limit = settings.max_grad_norm;
  Coefficients c;
  c.applied = 1.0f;
  c.gradient_scale = scale * (limit > 0.0 ? fmin(1.0, limit / (norm + clip_epsilon)) : 1.0);
  c.one_minus_beta1 = 1.0 - beta1;
  c.beta2 = beta2;
  c.one_minus_beta2 = 1.0 - beta2;
  c.second_moment_correction = 1.0 / sqrt(1.0 - pow(beta2, settings.step));
  c.epsilon = settings.adam_epsilon;
  c.step_size = settings.learning_rate / (1.0 - pow(beta1, settings.step));
  c.decay_factor = 1.0 - settings.learning_rate * settings.weight_decay;
  return c;
}

// The totals are the losses of `count` targets, and the squares of a gradient that `scale` is to multiply.
template <class Config>
TC_DEVICE void decide(const float* totals, const Settings& settings, double count, double scale, bool allowed,
                      float* outcome, float* coefficients) {
  const float loss = count > 0.0 ? totals[0] / count : 0.0;
  const double norm = scale * sqrt(double{totals[1]});
  const bool is_finite = fabsf(loss) < kInfinity && norm < kInfinity;  // false for NaN too
  const bool applied = allowed && count > 0.0 && is_finite;
  *reinterpret_cast<Outcome*>(outcome) = {loss, static_cast<float>(norm), applied ? 1.0f : 0.0f};
  *reinterpret_cast<Coefficients*>(coefficients) =
      applied ? adam_coefficients(settings, norm, scale, Config::clip_epsilon) : Coefficients{};
}

// One thread.
template <class Config>
TC_DEVICE void commit(const float* totals, const double* values, float* outcome, float* coefficients) {
  if (threadIdx.x != 0) return;
  const Settings settings = *reinterpret_cast<const Settings*>(values);
  decide<Config>(totals, settings, settings.num_targets, 1.0, true, outcome, coefficients);
}

// One thread. The third total counts the targets, and the gradient is that of their losses' sum.
template <class Config>
TC_DEVICE void commit_apart(const float* totals, const double* values, const float* model_coefficients,
                            float* outcome, float* coefficients) {
  if (threadIdx.x != 0) return;
  const Settings settings = *reinterpret_cast<const Settings*>(values);
  const bool allowed = reinterpret_cast<const Coefficients*>(model_coefficients)->applied != 0.0f;
  const double count = totals[2];
  decide<Config>(totals, settings, count, 1.0 / fmax(count, 1.0), allowed, outcome, coefficients);
}

// The first `decayed` elements of the whole group, over all ranks, take weight decay.
template <class Config>
TC_DEVICE void adamw(float* master, float* first_moment, float* second_moment, const float* gradient,
                     const float* coefficients, const int32_t* rank, int64_t size, int64_t decayed) {
  constexpr int count = Config::elements;
  const Coefficients c = *reinterpret_cast<const Coefficients*>(coefficients);
  const int64_t first = first_element<Config>(), first_in_group = *rank * size + first;
  if (first >= size || c.applied == 0.0f) return;
  float w[count], m[count], v[count], g[count];
  load(w, master + first);
  load(m, first_moment + first);
  load(v, second_moment + first);
  load(g, gradient + first);
#pragma unroll
  for (int i = 0; i < count; ++i) {
    const float clipped = g[i] * c.gradient_scale;
    m[i] += (clipped - m[i]) * c.one_minus_beta1;
    v[i] = v[i] * c.beta2 + clipped * clipped * c.one_minus_beta2;
    const float denominator = sqrtf(v[i]) * c.second_moment_correction + c.epsilon;
    // Rounded before the step is taken, as torch rounds it.
    if (first_in_group + i < decayed) w[i] = __fmul_rn(w[i], c.decay_factor);
    // With an epsilon of 0, padding would become 0 / 0.
    if (denominator != 0.0f) w[i] -= m[i] / denominator * c.step_size;
  }
  store(master + first, w);
  store(first_moment + first, m);
  store(second_moment + first, v);
}

}  // namespace tc
