// Byte movers. They see addresses and sizes, never tensors, and run without the GIL.
#include <fcntl.h>
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <sys/mman.h>

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <condition_variable>
#include <mutex>
#include <system_error>
#include <thread>
#include <vector>

#include "stream.h"

namespace nb = nanobind;

namespace flashckpt {
namespace {

constexpr size_t kChunk = size_t{1} << 20;
constexpr size_t kHugePage = size_t{2} << 20;
// With less to do than this, starting a thread costs more than it saves.
constexpr size_t kChunksPerThread = 2;
constexpr size_t kPagesPerThread = 8;
constexpr int kPopulateWrite = 23;  // MADV_POPULATE_WRITE, Linux 5.14
constexpr int kCollapse = 25;       // MADV_COLLAPSE, Linux 6.1

const Kernel kKernel = best_kernel();

// Runs `work` on this thread and on up to `threads - 1` others.
template <typename Work>
void in_parallel(size_t threads, Work work) {
  std::vector<std::thread> helpers;
  try {
    while (helpers.size() + 1 < threads) helpers.emplace_back(work);
  } catch (const std::system_error&) {
    // Out of threads: those that started share the work.
  }
  work();
  for (auto& helper : helpers) helper.join();
}

// Numbered chunks of work, which any number of callers of `run` take in turn.
class SharedWork {
 public:
  // Returns when every chunk is done, whoever took it.
  template <typename Work>
  void run(size_t chunks, size_t threads, size_t chunks_per_thread, Work work) {
    size_t left = chunks - std::min(chunks, next_.load());
    in_parallel(std::min(threads, left / chunks_per_thread), [&] {
      size_t taken = 0;
      for (size_t chunk; (chunk = next_++) < chunks; ++taken) work(chunk);
      drain_stores();
      std::lock_guard<std::mutex> lock(mutex_);
      if ((done_ += taken) == chunks) finished_.notify_all();
    });
    std::unique_lock<std::mutex> lock(mutex_);
    finished_.wait(lock, [&] { return done_ == chunks; });
  }

 private:
  std::atomic<size_t> next_{0};
  size_t done_ = 0;
  std::mutex mutex_;
  std::condition_variable finished_;
};

using Table = nb::ndarray<const int64_t, nb::shape<-1, 3>, nb::c_contig, nb::device::cpu>;

// A list of copies.
class Copy {
 public:
  explicit Copy(const Table& table) {
    size_t filled = 0;
    spans_.reserve(table.shape(0));
    for (const int64_t* row = table.data(); row != table.data() + table.size(); row += 3) {
      if (row[2] < 0) throw nb::value_error("a copy has a negative size");
      for (size_t at = 0, size = row[2]; at < size; at += kChunk) {
        size_t length = std::min(kChunk, size - at);
        spans_.push_back({reinterpret_cast<const char*>(row[0]) + at, reinterpret_cast<char*>(row[1]) + at, length});
        if ((filled += length) >= kChunk) {
          bounds_.push_back(spans_.size());
          filled = 0;
        }
      }
      bytes_ += row[2];
    }
    if (filled) bounds_.push_back(spans_.size());
  }

  void run(size_t threads) {
    work_.run(bounds_.size() - 1, threads, kChunksPerThread, [this](size_t chunk) {
      for (size_t i = bounds_[chunk]; i < bounds_[chunk + 1]; ++i) {
        const Span& span = spans_[i];
        if (bytes_ < kChunk / 2) {
          std::memcpy(span.to, span.from, span.size);
        } else {
          stream(kKernel.copy_lines, span.to, span.from, span.size);
        }
      }
    });
  }

 private:
  struct Span {
    const char* from;
    char* to;
    size_t size;
  };

  std::vector<Span> spans_;
  std::vector<size_t> bounds_{0};
  size_t bytes_ = 0;
  SharedWork work_;
};

// Backs a mapped file with memory, and maps its pages.
class Reservation {
 public:
  Reservation(int fd, uintptr_t address, size_t size)
      : fd_(fd), address_(address), size_(size), is_done_((size + kHugePage - 1) / kHugePage) {}

  // Returns an errno, or 0.
  int run(size_t threads) {
    work_.run(is_done_.size(), threads, kPagesPerThread, [this](size_t page) {
      if (!failure_) reserve(page * kHugePage);
      mark_done(page);
    });
    return failure_;
  }

  // Returns as `run` does, once some caller of `run` has dealt with the first `size` bytes.
  int wait_for(size_t size) {
    std::unique_lock<std::mutex> lock(mutex_);
    progressed_.wait(lock, [&] { return leading_done_ * kHugePage >= std::min(size, size_); });
    return failure_;
  }

  void cancel() { failure_ = ECANCELED; }

 private:
  void mark_done(size_t page) {
    std::lock_guard<std::mutex> lock(mutex_);
    is_done_[page] = true;
    while (leading_done_ < is_done_.size() && is_done_[leading_done_]) ++leading_done_;
    progressed_.notify_all();
  }

  int allocate(size_t offset, size_t size) {
    int error;
    while ((error = posix_fallocate(fd_, offset, size)) == EINTR) {
    }
    return error;
  }

  void reserve(size_t at) {
    size_t length = std::min(kHugePage, size_ - at);
    void* page = reinterpret_cast<void*>(address_ + at);
    // Collapsing gives a huge page even where tmpfs has them turned off, but needs one small page to start from.
    if (allocate(at, 1) == 0) madvise(page, length, kCollapse);
    if (int error = allocate(at, length)) {
      failure_ = error;
    } else {
      madvise(page, length, kPopulateWrite);
    }
  }

  const int fd_;
  const uintptr_t address_;
  const size_t size_;
  std::atomic<int> failure_{0};
  std::vector<bool> is_done_;
  size_t leading_done_ = 0;
  std::mutex mutex_;
  std::condition_variable progressed_;
  SharedWork work_;
};

}  // namespace
}  // namespace flashckpt

NB_MODULE(_native, module) {
  using namespace flashckpt;
  using WithoutGil = nb::call_guard<nb::gil_scoped_release>;
  nb::set_leak_warnings(false);  // background threads may still hold a Copy when the interpreter exits
  module.attr("KERNEL") = kKernel.name;
  nb::class_<Copy>(module, "Copy").def(nb::init<const Table&>()).def("run", &Copy::run, WithoutGil());
  nb::class_<Reservation>(module, "Reservation")
      .def(nb::init<int, uintptr_t, size_t>())
      .def("run", &Reservation::run, WithoutGil())
      .def("wait_for", &Reservation::wait_for, WithoutGil())
      .def("cancel", &Reservation::cancel);
}
