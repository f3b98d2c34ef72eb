// Run a grid on a team of C++ threads, one for each thread of a block. Compiled behind device.h.

// std::barrier yields before it sleeps. On a busy machine each yield gives away a whole time slice, which
// turns a launch from microseconds into milliseconds.
#include <sched.h>
#define sched_yield() 0

#include <algorithm>
#include <atomic>
#include <barrier>
#include <condition_variable>
#include <cstring>
#include <mutex>
#include <thread>
#include <vector>

__thread Dimension threadIdx, blockIdx;
Dimension blockDim, gridDim;

// A block finds shared memory dirty, and must leave what it did not ask for as it was.
constexpr unsigned char DIRT = 0xa5;
constexpr unsigned GUARD_BYTES = 4096;
alignas(16) unsigned char shared_memory[48 * 1024 + GUARD_BYTES];

unsigned atomicAdd(unsigned* total, unsigned amount) {
    return std::atomic_ref(*total).fetch_add(amount, std::memory_order_relaxed);
}

void atomicAdd(double* total, double amount) {
    std::atomic_ref(*total).fetch_add(amount, std::memory_order_relaxed);
}

namespace {

struct Grid {
    shim::Entry entry;
    const long long* args;
    unsigned shared_bytes;
    const char* problem;
} grid;

std::atomic<unsigned> returned;
bool block_ended;

// Runs on one thread each time the whole team has reached the barrier.
struct Checkpoint {
    void operator()() noexcept {
        const unsigned count = returned.exchange(0);
        block_ended = count == blockDim.x;
        if (block_ended) {
            const unsigned char* guard = shared_memory + grid.shared_bytes;
            if (std::count(guard, guard + GUARD_BYTES, DIRT) != GUARD_BYTES) {
                grid.problem = "wrote past its shared memory";
            }
            std::memset(shared_memory, DIRT, grid.shared_bytes);
        } else if (count) {
            grid.problem = "some threads returned while others waited in __syncthreads";
        }
    }
};

// The launching thread is thread 0. The others sleep between launches.
class Team {
  public:
    std::barrier<Checkpoint> barrier;

    explicit Team(unsigned size) : barrier(size) {
        for (unsigned index = 1; index < size; ++index) workers.emplace_back([this, index] { serve(index); });
    }

    ~Team() {
        announce(0);
        for (auto& worker : workers) worker.join();
    }

    unsigned size() const { return workers.size() + 1; }

    void launch(unsigned blocks) {
        announce(blocks);
        run(0, blocks);
    }

  private:
    std::vector<std::thread> workers;
    std::mutex mutex;
    std::condition_variable changed;
    unsigned long launches = 0;
    unsigned announced_blocks = 0;  // none means that the team is ending

    void announce(unsigned blocks) {
        {
            std::lock_guard lock(mutex);
            ++launches;
            announced_blocks = blocks;
        }
        changed.notify_all();
    }

    void serve(unsigned index) {
        for (unsigned long served = 0;; ++served) {
            std::unique_lock lock(mutex);
            changed.wait(lock, [&] { return launches > served; });
            const unsigned blocks = announced_blocks;
            lock.unlock();
            if (!blocks) return;
            run(index, blocks);
        }
    }

    void run(unsigned index, unsigned blocks) {
        threadIdx.x = index;
        // Last block first: a kernel must not depend on their order, and an overrun is not painted over.
        for (unsigned block = blocks; block--;) {
            blockIdx.x = block;
            grid.entry(grid.args);
            do {
                ++returned;
                barrier.arrive_and_wait();
            } while (!block_ended);
        }
    }
};

// Never destroyed at exit, when a daemon thread could still be launching.
Team* team;
std::mutex one_launch_at_a_time;

}  // namespace

void __syncthreads() { team->barrier.arrive_and_wait(); }

const char* shim::run_grid(Entry entry, unsigned blocks, unsigned threads, unsigned shared_bytes,
                           const long long* args) {
    std::lock_guard lock(one_launch_at_a_time);
    if (!team || team->size() != threads) {
        delete team;
        team = new Team(threads);
    }
    grid = {entry, args, shared_bytes, nullptr};
    blockDim.x = threads;
    gridDim.x = blocks;
    std::memset(shared_memory, DIRT, shared_bytes + GUARD_BYTES);
    team->launch(blocks);
    return grid.problem;
}
