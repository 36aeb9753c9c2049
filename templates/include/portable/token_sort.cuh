// A stable sort of a row's positions by token. A position's place is the number of those that come before
// it: counted one by one within its tile, and by binary search in the other tiles once they are sorted.
#pragma once

#include "common/reduce.cuh"

namespace tc {

// Positions in order of token, and of position among equal tokens.
struct SortedTokens {
  Matrix<int32_t> rows;  // [2, count]

  TC_DEVICE int32_t& token(int place) const { return rows.row(0)[place]; }
  TC_DEVICE int32_t& position(int place) const { return rows.row(1)[place]; }

  // How many of the `Size` tokens from `first` on are below `bound`.
  template <int Size>
  TC_DEVICE int count_below(int first, int32_t bound) const {
    static_assert((Size & (Size - 1)) == 0);
    int count = 0;
#pragma unroll
    for (int step = Size / 2; step > 0; step /= 2) {
      if (token(first + count + step - 1) < bound) count += step;
    }
    return count + (token(first + count) < bound);
  }

  // One past the last place with the token of `first`. Most spans are short, so the search starts near.
  TC_DEVICE int end_of_span(int first, int count) const {
    const int32_t wanted = token(first);
    const auto inside = [&](int place) { return place < count && token(place) == wanted; };
    int last = first, step = 1;
    for (; inside(last + step); step *= 2) last += step;
    for (step /= 2; step > 0; step /= 2) last += inside(last + step) ? step : 0;
    return last + 1;
  }
};

// A block sorts its tile of `threads` positions. The last tile is filled up with a token above all others.
template <class Config>
TC_DEVICE void sort_token_tiles(const int32_t* tokens, Matrix<int32_t> tiles, int64_t count) {
  __shared__ int32_t tile[Config::threads];
  const int first = blockIdx.x * Config::threads, index = threadIdx.x;
  const int32_t mine = tile[index] = first + index < count ? tokens[first + index] : INT32_MAX;
  __syncthreads();
  int place = first;
#pragma unroll 16
  for (int i = 0; i < Config::threads; ++i) place += tile[i] < mine || (tile[i] == mine && i < index);
  SortedTokens{tiles}.token(place) = mine;
  SortedTokens{tiles}.position(place) = first + index;
}

// `searchers` neighbouring lanes find the place of one position, each in its share of the tiles.
template <class Config>
TC_DEVICE void merge_token_tiles(Matrix<int32_t> tiles, Matrix<int32_t> sorted, int64_t count) {
  constexpr int size = Config::tile, searchers = Config::searchers;
  const SortedTokens from{tiles}, to{sorted};
  const int index = (blockIdx.x * Config::threads + threadIdx.x) / searchers;
  const int searcher = threadIdx.x % searchers, own_tile = index / size;
  const int32_t mine = index < count ? from.token(index) : 0;
  int place = 0;
  for (int tile = searcher; tile * size < count; tile += searchers) {
    // An equal token comes before this one if it is in an earlier tile.
    place += tile == own_tile ? index % size : from.count_below<size>(tile * size, mine + (tile < own_tile));
  }
  place = warp_sum<searchers>(place);
  if (index < count && searcher == 0) to.token(place) = mine, to.position(place) = from.position(index);
}

}  // namespace tc
