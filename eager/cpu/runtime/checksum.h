// A 64-bit checksum of each of some runs of memory, as fast as they can be read.
#pragma once

#include <span>

#include "launch.h"

namespace gs {

// `sums` has an entry for each run, and starts at zero. Both must outlive the launch.
Launch checksum_launch(const std::vector<std::span<const char>>& runs, std::vector<uint64_t>& sums);

}  // namespace gs
