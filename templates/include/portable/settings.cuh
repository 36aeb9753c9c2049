// What the host says about an update.
#pragma once

namespace tc {

// The elements of SETTINGS in the runtime's program.py, in their order.
struct Settings {
  double learning_rate, adam_beta1, adam_beta2, adam_epsilon, weight_decay, max_grad_norm, step, num_targets;
};

}  // namespace tc
