// Stands in for a collective: each block keeps a multiprocessor to itself, by taking its shared memory.
#pragma once

#include "common/types.cuh"

namespace tc {

// Until the host sets `stop`, or for a minute or two if it never does.
template <class Config>
TC_DEVICE void occupy(const volatile int* stop) {
  for (int polls = 0; polls < 100'000 && !*stop; ++polls) __nanosleep(1'000'000);
}

}  // namespace tc
