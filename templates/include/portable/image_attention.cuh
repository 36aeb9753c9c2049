// Attention within images, as common/image_attention.cuh describes it.
#pragma once

#include "common/image_attention.cuh"
#include "portable/attention_forward.cuh"

namespace tc::attention::portable {

template <class Config, class... Arguments>
TC_DEVICE void image_forward(const Arguments&... arguments) {
  forward<Config, PatchTile<Config>>(arguments...);
}

}  // namespace tc::attention::portable
