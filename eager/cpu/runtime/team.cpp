// The calling thread leads. It offers each other thread a share of a launch, does its own, and then does any that
// nobody has begun. So it waits only for work under way, never for a thread that is asleep or has no core.
#include "team.h"

#include <exception>
#include <thread>

#include "openmp.h"
#include "team_size.h"

namespace gs {
namespace {

constexpr int64_t kPage = 4096;
constexpr int64_t kSpinning = 30000, kYielding = 400000;  // nanoseconds of a wait, after which a thread sleeps

thread_local TeamSize team_size;
thread_local Successors successors;

// Working memory belongs to the calling thread, and is kept between calls.
char* arena(int64_t bytes) {
  thread_local Memory memory;
  thread_local int64_t capacity = 0;
  if (bytes > capacity) {
    memory = allocate(bytes);
    capacity = bytes;
  }
  return memory.get();
}

void run_named(const Launch& launch, const Worker& worker, int64_t scratch_bytes) {
  fence(worker.memory, scratch_bytes);
  try {
    launch.body(worker);
  } catch (const std::out_of_range& error) {
    throw std::out_of_range(std::string(launch.op) + ": " + error.what());
  }
}

void note_wait(int threads, int64_t since) {
  if (int64_t now = nanoseconds(); now - since > TeamSize::kStall) team_size.stalled(threads, now - since, now);
}

class Team {
 public:
  Team(int threads, bool has_gaps) : threads(threads), has_gaps_(has_gaps), seats_(threads), taken_(threads) {}

  void run(const Launch& launch, char* memory, int64_t scratch_bytes) {
    for (Taken& taken : taken_) taken.counts.store(0, std::memory_order_relaxed);
    Reads next = launch.reads ? successors.after(launch.reads) : Reads{};
    for (int i = 0; i < threads; ++i) {
      Seat& seat = seats_[i];
      seat.launch = &launch;
      seat.memory = memory;
      seat.scratch_bytes = scratch_bytes;
      seat.next = &next;
      if (i > 0) set(seat, offered);
    }
    work(0, 0);
    for (int i = 1; i < threads; ++i)
      if (take(seats_[i], idle)) work(i, 0);
    for (int i = 1; i < threads; ++i)
      if (int64_t since = wait_while(seats_[i], begun)) note_wait(threads, since);
    if (error_) failed_ = false, std::rethrow_exception(std::exchange(error_, nullptr));
  }

  void serve(int thread) {
    ReadAhead ahead;
    for (Seat& seat = seats_[thread]; seat.state.load(std::memory_order_relaxed) != dismissed;)
      if (take(seat, begun)) {
        if (seat.launch->reads) ahead = {*seat.next, thread, threads};
        work(thread, thread);
        set(seat, idle);
      } else if (!ahead.advance()) {
        wait_while(seat, idle);
      }
  }

  void dismiss() {
    for (Seat& seat : seats_) set(seat, dismissed);
  }

  const int threads;

 private:
  enum State : int { idle, offered, begun, dismissed };

  // One thread's mailbox, through which the leader offers it a share of a launch.
  struct alignas(kCacheLine) Seat {
    std::atomic<int> state{idle}, sleepers{0};
    const Launch* launch;
    const Reads* next;
    char* memory;
    int64_t scratch_bytes;
  };

  // The leader takes a share back by making its seat idle, so that the seat's own thread goes on waiting.
  static bool take(Seat& seat, State next) {
    int state = offered;
    return seat.state.load(std::memory_order_relaxed) == offered && seat.state.compare_exchange_strong(state, next);
  }

  static void set(Seat& seat, State state) {
    seat.state = state;
    if (seat.sleepers) seat.state.notify_all();
  }

  // Returns when the wait began, or 0 if it was too short to time.
  static int64_t wait_while(Seat& seat, State state) {
    int64_t since = 0;
    for (int spins = 1; seat.state.load(std::memory_order_acquire) == state; ++spins) {
      if (spins % 2048) continue;
      int64_t now = nanoseconds(), waited = now - (since = since ? since : now);
      if (waited > kYielding) ++seat.sleepers, seat.state.wait(state), --seat.sleepers;
      else if (waited > kSpinning) std::this_thread::yield();
    }
    return since;
  }

  void work(int share, int thread) {
    const Seat& seat = seats_[share];
    try {
      run_named(*seat.launch,
                {share, threads, seat.memory + thread * seat.scratch_bytes, taken_.data(), share == 0 && has_gaps_},
                seat.scratch_bytes);
    } catch (...) {
      if (!failed_.exchange(true)) error_ = std::current_exception();
    }
  }

  const bool has_gaps_;  // between launches, in which the leader runs Python
  std::vector<Seat> seats_;
  std::vector<Taken> taken_;
  std::atomic<bool> failed_{false};
  std::exception_ptr error_;
};

thread_local Team* current_team = nullptr;

void lead_team(int threads, bool has_gaps, const std::function<void()>& body) {
  if (current_team) return body();
  Team team(threads, has_gaps);
  std::exception_ptr error;
  auto lead = [&] {
    current_team = &team;
    try {
      body();
    } catch (...) {
      error = std::current_exception();
    }
    current_team = nullptr;
  };
  if (threads > 1) {
    int64_t since = nanoseconds();
    auto join = [&] {
      if (int thread = openmp.thread_num()) return team.serve(thread);
      note_wait(threads, since);
      lead();
      team.dismiss();
      since = nanoseconds();
    };
    openmp.parallel([](void* data) { (*static_cast<decltype(join)*>(data))(); }, &join, threads, 0);
    note_wait(threads, since);
  } else {
    lead();
  }
  if (error) std::rethrow_exception(error);
}

}  // namespace

void run_launches(std::span<const Launch> launches, int64_t scratch_bytes, int threads) {
  Team* team = current_team;
  if (!team && threads > 1) return lead_team(threads, false, [&] { run_launches(launches, scratch_bytes, 1); });
  scratch_bytes = round_up(scratch_bytes, kPage);
  char* memory = arena(scratch_bytes * (team ? team->threads : 1));
  for (const Launch& launch : launches) {
    Taken taken;
    if (launch.parallel && team && team->threads > 1) team->run(launch, memory, scratch_bytes);
    else run_named(launch, {0, 1, memory, &taken}, scratch_bytes);
  }
}

void with_team(int threads, const std::function<void()>& body) { lead_team(threads, true, body); }

bool has_team() { return current_team; }

int threads_that_pay(int wanted) { return wanted > 1 ? team_size.allowed(wanted, nanoseconds()) : 1; }

int usable_cpus() { return openmp.num_procs(); }

void set_pool_size(int threads) { openmp.set_num_threads(threads); }

void release_threads() { openmp.pause_resources(OpenMp::kSoftPause); }

}  // namespace gs
