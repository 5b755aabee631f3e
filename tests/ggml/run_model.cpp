// Runs a prompt through llama.cpp, and then single tokens. It knows nothing of gatefuse.
//
// Usage: run_model MODEL THREADS PROMPT_TOKENS STEPS [LOGITS_FILE]
// With a file it saves every token's logits. Without, it prints the seconds of the two phases.

#include <llama.h>

#include <chrono>
#include <cstdio>
#include <fstream>
#include <memory>
#include <stdexcept>
#include <string>

namespace {

template <class T>
auto own(T* pointer, void (*release)(T*), const char* what) {
  if (pointer == nullptr) throw std::runtime_error(std::string("could not make the ") + what);
  return std::unique_ptr<T, void (*)(T*)>(pointer, release);
}

// Feeds `batches` of `size` tokens from position `first` on, and returns the seconds that it took.
double feed(llama_context* context, llama_pos first, int batches, int size, std::ostream* logits) {
  const int words = llama_vocab_n_tokens(llama_model_get_vocab(llama_get_model(context)));
  const auto batch = own(llama_batch_ext_init(context), llama_batch_ext_free, "batch");
  const auto start = std::chrono::steady_clock::now();
  for (llama_pos position = first; position < first + batches * size;) {
    llama_batch_ext_clear(batch.get());
    for (int i = 0; i < size; ++i, ++position) {
      llama_batch_ext_add_token(batch.get(), 0, position * 37 % words);
      llama_batch_ext_set_pos(batch.get(), i, &position);
      llama_batch_ext_set_output_logits(batch.get(), i, logits != nullptr || i == size - 1);
    }
    if (llama_process(context, LLAMA_PROCESS_TYPE_DECODE, batch.get()) != 0) {
      throw std::runtime_error("llama_process failed");
    }
    llama_synchronize(context);
    for (int i = 0; logits != nullptr && i < size; ++i) {
      logits->write(reinterpret_cast<const char*>(llama_get_logits_ith(context, i)),
                    words * sizeof(float));
    }
  }
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

}  // namespace

int main(int argc, char** argv) try {
  if (argc < 5) throw std::runtime_error("give MODEL THREADS PROMPT_TOKENS STEPS [LOGITS_FILE]");
  const int prompt_tokens = std::stoi(argv[3]);
  const int steps = std::stoi(argv[4]);
  const bool saves_logits = argc > 5;

  ggml_backend_load_all();
  llama_backend_init();
  const auto model = own(llama_model_load_from_file(argv[1], llama_model_default_params()),
                         llama_model_free, "model");
  llama_context_params params = llama_context_default_params();
  params.n_ctx = prompt_tokens + steps;
  params.n_threads = params.n_threads_batch = std::stoi(argv[2]);
  if (saves_logits) {
    // Rounding to F16 would magnify the last bit of a GLU's result.
    params.type_k = params.type_v = GGML_TYPE_F32;
    params.flash_attn_type = LLAMA_FLASH_ATTN_TYPE_DISABLED;
  }
  const auto context = own(llama_init_from_model(model.get(), params), llama_free, "context");

  std::ofstream file;
  if (saves_logits) {
    file.exceptions(std::ios::failbit | std::ios::badbit);
    file.open(argv[5], std::ios::binary);
  } else {
    feed(context.get(), 0, 1, prompt_tokens, nullptr);  // warms up
    llama_memory_clear(llama_get_memory(context.get()), false);
  }
  std::ostream* const logits = saves_logits ? &file : nullptr;
  const double prompt_seconds = feed(context.get(), 0, 1, prompt_tokens, logits);
  const double step_seconds = feed(context.get(), prompt_tokens, steps, 1, logits);
  if (!saves_logits) std::printf("%g %g\n", prompt_seconds, step_seconds);
} catch (const std::exception& error) {
  std::fprintf(stderr, "run_model: %s\n", error.what());
  return 1;
}
