// ik_llama.cpp's calls with plain arguments, for ctypes. Its structs change often, so only its own header lays them out.
#include <cstdio>

#include "llama.h"

constexpr int kMaxTokens = 8192;

extern "C" {

llama_model* load_model(const char* path, bool flash_attention, bool repack) {
  llama_log_set(
      [](ggml_log_level level, const char* text, void*) {
        if (level == GGML_LOG_LEVEL_ERROR) std::fputs(text, stderr);
      },
      nullptr);
  llama_backend_init();
  llama_model_params settings = llama_model_default_params();
  settings.flash_attn = flash_attention;
  settings.repack_tensors = repack;
  return llama_model_load_from_file(path, settings);
}

llama_context* new_context(llama_model* model, int rows, int length, int threads, bool flash_attention) {
  llama_context_params settings = llama_context_default_params();
  settings.n_ctx = rows * length;
  settings.n_seq_max = rows;
  settings.n_batch = kMaxTokens;
  settings.n_threads = settings.n_threads_batch = threads;
  settings.flash_attn = flash_attention;
  return llama_init_from_model(model, settings);
}

// tokens is [rows, width]. Returns the logits after each row's last token, or null if it fails.
float* decode_rows(llama_context* context, const llama_token* tokens, int rows, int width, int position) {
  static llama_batch batch = llama_batch_init(kMaxTokens, 0, 1);
  if (rows * width > kMaxTokens) return nullptr;
  batch.n_tokens = rows * width;
  for (int at = 0; at < batch.n_tokens; ++at) {
    batch.token[at] = tokens[at];
    batch.pos[at] = position + at % width;
    batch.n_seq_id[at] = 1;
    batch.seq_id[at][0] = at / width;
    batch.logits[at] = at % width == width - 1;
  }
  return llama_decode(context, batch) ? nullptr : llama_get_logits(context);
}
}
