#!/bin/sh
# Leaves ik_llama.cpp, whose source is in $1, with flash attention only for Llama's heads of 64 and 128.
# Each other size would take minutes to compile. Its kernel aborts, so that no slower path is timed in its place.
set -eu
for file in "$1"/ggml/src/iqk/fa/iqk_fa_[0-9]*.cpp; do
  kernel=$(basename "$file" .cpp)
  case $kernel in iqk_fa_64_64 | iqk_fa_128_128) continue ;; esac
  cat >"$file" <<END
#include "iqk/iqk_config.h"
#if defined IQK_IMPLEMENT && defined GGML_IQK_FLASH_ATTENTION
#include "iqk/fa/iqk_fa_templates.h"
IQK_FA_CASE($kernel) { GGML_ABORT("this head size was left out by benchmarks/ik_llama_heads.sh"); }
#endif
END
done
