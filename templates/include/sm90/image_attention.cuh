// Attention within images, as common/image_attention.cuh describes it.
#pragma once

#include "common/image_attention.cuh"
#include "sm90/attention_forward.cuh"

namespace tc::attention::hopper {

template <class Config, class... Arguments>
TC_DEVICE void image_forward(const Arguments&... arguments) {
  forward<Config, PatchTile<Config>>(arguments...);
}

}  // namespace tc::attention::hopper
