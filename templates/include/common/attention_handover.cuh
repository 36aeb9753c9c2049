// Hands a row's longest documents to cuDNN, packed end to end, and takes its results back.
#pragma once

#include "common/reduce.cuh"
#include "common/vector.cuh"

namespace tc::attention {

constexpr int kNoToken = -1;

// The documents of more than `limit` tokens. The one in a slot has the rows [row[slot], row[slot + 1]).
template <class Config>
struct Handover {
  static constexpr int slots = Config::slots, stride = Config::short_tokens;
  int limit, start[slots], row[slots + 1];

  // By one warp. The limit is the least, from `stride` on, that leaves no more documents than slots.
  TC_DEVICE void choose(Matrix<const int32_t> documents, int tokens) {
    // A document of more than `stride` tokens holds a multiple of it. Its length is seen at the first.
    const auto length_at = [&](int token) {
      if (token >= tokens || token - documents.row(0)[token] >= stride) return 0;
      return documents.row(1)[token] - documents.row(0)[token];
    };
    int low = stride, high = tokens / (slots + 1);
    while (low < high) {
      const int middle = (low + high) / 2;
      int longer = 0;
      for (int token = lane_index() * stride; token < tokens; token += kWarpSize * stride) {
        longer += length_at(token) > middle;
      }
      if (warp_sum(longer) <= slots) high = middle;
      else low = middle + 1;
    }
    int used_slots = 0, used_rows = 0;
    for (int first = 0; first < tokens; first += kWarpSize * stride) {
      const int token = first + lane_index() * stride, length = length_at(token), taken = length > low;
      const int slot_stop = used_slots + warp_running_sum(taken);
      const int row_stop = used_rows + warp_running_sum(taken * length);
      if (taken) start[slot_stop - 1] = documents.row(0)[token], row[slot_stop - 1] = row_stop - length;
      used_slots = __shfl_sync(kAllLanes, slot_stop, kWarpSize - 1);
      used_rows = __shfl_sync(kAllLanes, row_stop, kWarpSize - 1);
    }
    for (int spare = used_slots + lane_index(); spare <= slots; spare += kWarpSize) row[spare] = used_rows;
    if (lane_index() == 0) limit = low;
  }

  TC_DEVICE int token_in(int packed_row) const {
    for (int slot = 0; slot < slots; ++slot) {
      if (packed_row < row[slot + 1]) return start[slot] + packed_row - row[slot];
    }
    return kNoToken;
  }

  // cuDNN's documentation allows empty sequences but is silent on a batch of nothing else. If no document
  // is taken, it gets one of zeros.
  TC_DEVICE int64_t boundary(int slot) const { return slot == 0 ? 0 : max(row[slot], stride); }
};

// Writes cuDNN's lengths and offsets, and the token in each packed row. In `rest`, every token that is
// handed over becomes a document by itself, which costs the portable kernels next to nothing.
template <class Config>
TC_DEVICE void choose_documents(Matrix<const int32_t> documents, Matrix<int32_t> rest, int32_t* row_tokens,
                                int32_t* lengths, int64_t* query_offsets, int64_t* key_offsets,
                                int64_t* logsumexp_offsets, int tokens, int rows, int query_heads,
                                int key_heads) {
  __shared__ Handover<Config> handover;
  if (warp_index() == 0) handover.choose(documents, tokens);
  __syncthreads();
  const int index = blockIdx.x * Config::threads + threadIdx.x;
  if (index < tokens) {
    const int start = documents.row(0)[index], stop = documents.row(1)[index];
    const bool taken = stop - start > handover.limit;
    rest.row(0)[index] = taken ? index : start;
    rest.row(1)[index] = taken ? index + 1 : stop;
  }
  if (index < rows) row_tokens[index] = handover.token_in(index);
  if (index < Config::slots) lengths[index] = handover.boundary(index + 1) - handover.boundary(index);
  if (index <= Config::slots) {
    query_offsets[index] = handover.boundary(index) * query_heads * Config::head_dim;
    key_offsets[index] = handover.boundary(index) * key_heads * Config::head_dim;
    logsumexp_offsets[index] = handover.boundary(index) * query_heads;
  }
}

// A warp to a packed row. Spare rows are zeroed, because cuDNN may multiply what it has masked.
template <class Config>
TC_DEVICE void move_rows(Matrix<bf16> by_token, Matrix<bf16> packed, const int32_t* row_tokens, int columns) {
  const int row = blockIdx.x * (Config::threads / kWarpSize) + warp_index(), token = row_tokens[row];
  if (!Config::packs && token == kNoToken) return;
#pragma unroll 4
  for (int column = lane_index() * kVectorSize; column < columns; column += kWarpSize * kVectorSize) {
    Words<kVectorSize / 2> values{};
    if (token != kNoToken) values.load((Config::packs ? by_token.row(token) : packed.row(row)) + column);
    values.store((Config::packs ? packed.row(row) : by_token.row(token)) + column);
  }
}

// The same for the logsumexp, which is [head, token] here and [row, head] for cuDNN.
template <class Config>
TC_DEVICE void move_logsumexp(Matrix<float> by_token, Matrix<float> packed, const int32_t* row_tokens,
                              int heads) {
  const int row = blockIdx.x * (Config::threads / kWarpSize) + warp_index(), token = row_tokens[row];
  for (int head = lane_index(); head < heads; head += kWarpSize) {
    if (Config::packs) packed.row(row)[head] = token == kNoToken ? 0.0f : by_token.row(head)[token];
    else if (token != kNoToken) by_token.row(head)[token] = packed.row(row)[head];
  }
}

}  // namespace tc::attention
