// Each page is summed by NH, the hash inside UMAC: the sum of (a + key) * (b + another key) over its pairs of 32-bit
// words. A change that is made with no regard to the keys goes unseen with a chance of at most 2^-32.
#include "checksum.h"

#include <array>

namespace gs {
namespace {

constexpr int64_t kPage = 4096, kStreams = 4, kPiece = 64 * kPage;

// The finaliser of SplitMix64.
constexpr uint64_t mixed(uint64_t x) {
  x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
  x = (x ^ x >> 27) * 0x94d049bb133111eb;
  return x ^ x >> 31;
}

constexpr auto kKeys = [] {
  std::array<uint64_t, kPage / 8> keys{};
  for (size_t i = 0; i < keys.size(); ++i) keys[i] = mixed(0x9e3779b97f4a7c15 * (i + 1));
  return keys;
}();

// Pages that lie `apart` are read side by side. Each one's sum is mixed with its offset in the run.
template <int Count>
uint64_t sum_of_pages(const char* first, int64_t apart, int64_t offset) {
  Words sums[Count] = {};
  for (int64_t at = 0; at < kPage; at += sizeof(Bits)) UNROLL for (int i = 0; i < Count; ++i) {
      __builtin_prefetch(first + i * apart + at + 1024);
      sums[i] += products_of_halves(read<Bits>(first + i * apart + at) + read<Bits>(&kKeys[at / 8]));
    }
  uint64_t total = 0;
  for (int i = 0; i < Count; ++i) {
    uint64_t sum = 0;
    for (size_t lane = 0; lane < sizeof(Words) / 8; ++lane) sum += sums[i][lane];
    total += mixed(sum + mixed(offset + i * apart + 1));
  }
  return total;
}

uint64_t sum_of_piece(std::span<const char> run, int64_t begin) {
  int64_t end = std::min<int64_t>(begin + kPiece, run.size()), apart = (end - begin) / kPage / kStreams * kPage;
  uint64_t total = 0;
  for (int64_t at = begin; at < begin + apart; at += kPage) total += sum_of_pages<kStreams>(&run[at], apart, at);
  for (int64_t at = begin + kStreams * apart; at < end; at += kPage) {
    char page[kPage] = {};
    std::memcpy(page, &run[at], std::min(kPage, end - at));
    total += sum_of_pages<1>(page, 0, at);
  }
  return total;
}

}  // namespace

Launch checksum_launch(const std::vector<std::span<const char>>& runs, std::vector<uint64_t>& sums) {
  std::vector<std::pair<size_t, int64_t>> pieces;
  int64_t bytes = 0;
  for (size_t i = 0; i < runs.size(); bytes += runs[i++].size())
    for (size_t begin = 0; begin < runs[i].size(); begin += kPiece) pieces.emplace_back(i, begin);
  auto body = [&runs, &sums, pieces](const Worker& worker) {
    for (Range some; some = worker.claim(pieces.size(), 1), some.begin < some.end;)
      for (auto [run, begin] : std::span(pieces).subspan(some.begin, some.end - some.begin))
        __atomic_fetch_add(&sums[run], sum_of_piece(runs[run], begin), __ATOMIC_RELAXED);
  };
  return {"checksum", body, bytes > 4 * kPiece};
}

}  // namespace gs
