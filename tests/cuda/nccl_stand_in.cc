#include <unistd.h>

#include <filesystem>
#include <fstream>
#include <map>
#include <thread>

#include "core/kernels/reduce.h"
#include "cuda/runtime.h"
#include "stand_ins.h"

namespace {

using pdc::gpu::Nccl;
using Work = std::function<void()>;

constexpr Nccl::Result kSystemError{2}, kInvalidUsage{5};

class Member {
 public:
  Member(std::string prefix, int rank, int size)
      : rank(rank), size(size), prefix_(std::move(prefix)), sent_(size), received_(size) {}

  // These three run in the stream's order.
  void send(int peer, const void* data, size_t bytes) {
    std::string message(bytes, 0);
    pdc::gpu::carry(stream, data, message.data(), bytes);
    pdc::gpu::synchronize(stream);
    const std::string path = path_of(rank, peer, sent_.at(peer)++);
    std::ofstream(path + ".unfinished", std::ios::binary) << message;
    std::filesystem::rename(path + ".unfinished", path);
  }
  std::string receive(int peer, size_t bytes) {
    const std::string path = path_of(peer, rank, received_.at(peer)++);
    std::string message(bytes, 0);
    for (; !std::filesystem::exists(path); usleep(100)) {
      if (is_aborted) return message;
    }
    if (std::filesystem::file_size(path) != bytes) std::abort();
    std::ifstream(path, std::ios::binary).read(message.data(), bytes);
    std::filesystem::remove(path);
    return message;
  }
  void write(const std::string& bytes, void* to) const {
    pdc::gpu::carry(stream, bytes.data(), to, bytes.size());
    pdc::gpu::synchronize(stream);
  }

  Nccl::Result defer(cudaStream_t on, Work work) {
    if (nccl_faults.calls_left >= 0 && nccl_faults.calls_left-- == 0) return kSystemError;
    if (nccl_faults.refuses_calls == rank || !std::exchange(is_settled_, false))
      return kInvalidUsage;
    deferred_ = [this, on, work] {
      const Work ordered = [this, on, work] {
        stream = on;
        work();
        --running;
      };
      ++running;
#if PDC_SIMULATED
      simulator::enqueue(on, ordered);
#else
      ordered();
#endif
    };
    polls_left_ = 2;
    return Nccl::kInProgress;
  }

  Nccl::Result settle() {
    is_settled_ = polls_left_ == 0;
    return is_settled_ ? Nccl::kSuccess : kInvalidUsage;
  }

  Nccl::Result poll() {
    if (nccl_faults.reports_an_error == rank) return kSystemError;
    if (nccl_faults.never_connects == rank) return Nccl::kInProgress;
    if (polls_left_ > 0 && --polls_left_ > 0) return Nccl::kInProgress;
    if (deferred_) std::exchange(deferred_, {})();
    return Nccl::kSuccess;
  }

  const int rank, size;
  cudaStream_t stream = nullptr;
  std::atomic<bool> is_aborted{false};
  std::atomic<int> running{0};

 private:
  std::string path_of(int from, int to, int number) const {
    return std::filesystem::temp_directory_path() /
           pdc::text(prefix_, ".", from, ".", to, ".", number);
  }

  const std::string prefix_;
  std::vector<int> sent_, received_;  // by peer
  Work deferred_;
  int polls_left_ = 2;
  bool is_settled_ = false;  // ncclCommCount has followed the last call
};

Member& member_of(Nccl::Comm comm) { return *reinterpret_cast<Member*>(comm); }

pdc::DType dtype_of(Nccl::Type type) {
  return std::map<int, pdc::DType>{{1, pdc::DType::kByte},
                                   {6, pdc::DType::kFloat16},
                                   {7, pdc::DType::kFloat32},
                                   {8, pdc::DType::kFloat64},
                                   {9, pdc::DType::kBFloat16}}
      .at(type);
}

// To the root, or with -1 to all. Each receiver's values lie `stride` after the one before's.
Nccl::Result merge(const void* given, void* made, size_t count, size_t stride, Nccl::Type type,
                   Nccl::Merge how, int root, Nccl::Comm comm, cudaStream_t stream) {
  Member& me = member_of(comm);
  return me.defer(stream, [=, &me] {
    const size_t width = size_of(dtype_of(type));
    for (int peer = 0; peer < me.size; ++peer) {
      const char* const part = static_cast<const char*>(given) + peer * stride * width;
      if (root < 0 || peer == root) me.send(peer, part, count * width);
    }
    if (root >= 0 && me.rank != root) return;
    std::vector<std::vector<double>> parts;  // of a type that any other is aligned in
    std::vector<double> result(count + 1);
    pdc::Reduction sum{dtype_of(type),
                       how == Nccl::kMean ? 1.0 / me.size : 1,
                       {},
                       {reinterpret_cast<char*>(result.data())}};
    for (int peer = 0; peer < me.size; ++peer) {
      char* const part = reinterpret_cast<char*>(parts.emplace_back(count + 1).data());
      me.receive(peer, count * width).copy(part, count * width);
      sum.inputs.push_back(part);
    }
    pdc::reduce(sum, count);
    me.write({sum.outputs[0], count * width}, made);
  });
}

// From the root, or with -1 from all.
Nccl::Result spread(const void* given, void* made, size_t bytes, int root, Nccl::Comm comm,
                    cudaStream_t stream) {
  Member& me = member_of(comm);
  return me.defer(stream, [=, &me] {
    for (int peer = 0; (root < 0 || me.rank == root) && peer < me.size; ++peer)
      me.send(peer, given, bytes);
    std::string all;
    for (int peer = 0; peer < me.size; ++peer) {
      if (root < 0 || peer == root) all += me.receive(peer, bytes);
    }
    me.write(all, made);
  });
}

struct OpenGroup {
  Member* member = nullptr;
  cudaStream_t stream = nullptr;
  std::vector<Work> sends, receives;
};
thread_local std::unique_ptr<OpenGroup> open_group;

Nccl::Result join_group(std::vector<Work> OpenGroup::* list, Nccl::Comm comm, cudaStream_t stream,
                        Work work) {
  if (!open_group) return kInvalidUsage;
  open_group->member = &member_of(comm);
  open_group->stream = stream;
  (*open_group.*list).push_back(std::move(work));
  return Nccl::kSuccess;
}

// The member pointer gives the lambda the type that we call it by.
template <typename Function, typename Lambda>
void* as(Function Nccl::*, Lambda lambda) {
  return reinterpret_cast<void*>(static_cast<Function>(lambda));
}

}  // namespace

void* find_in_nccl_stand_in(const char* name) {
  static const std::map<std::string, void*> functions{
      {"ncclGetVersion", as(&Nccl::get_version,
                            [](int* version) {
                              *version = nccl_faults.version;
                              return Nccl::kSuccess;
                            })},
      {"ncclCommCount", as(&Nccl::comm_count,
                           [](Nccl::Comm comm, int* count) {
                             *count = member_of(comm).size;
                             return member_of(comm).settle();
                           })},
      {"ncclGetUniqueId", as(&Nccl::get_unique_id,
                             [](Nccl::Id* id) {
                               static std::atomic<int> made{0};
                               std::snprintf(id->bytes, sizeof id->bytes, "nccl-stand-in-%d-%d",
                                             getpid(), ++made);
                               return Nccl::kSuccess;
                             })},
      {"ncclCommInitRankConfig",
       as(&Nccl::comm_init_rank_config,
          [](Nccl::Comm* comm, int size, Nccl::Id id, int rank, Nccl::Config* config) {
            if (config->blocking) return kInvalidUsage;
            *comm = reinterpret_cast<Nccl::Comm>(new Member(id.bytes, rank, size));
            ++nccl_faults.open_communicators;
            return Nccl::kInProgress;
          })},
      {"ncclCommGetAsyncError", as(&Nccl::comm_get_async_error,
                                   [](Nccl::Comm comm, Nccl::Result* state) {
                                     *state = member_of(comm).poll();
                                     return Nccl::kSuccess;
                                   })},
      {"ncclCommFinalize", as(&Nccl::comm_finalize, [](Nccl::Comm) { return Nccl::kInProgress; })},
      {"ncclCommAbort", as(&Nccl::comm_abort,
                           [](Nccl::Comm comm) {
                             for (member_of(comm).is_aborted = true; member_of(comm).running > 0;)
                               usleep(100);
                             delete &member_of(comm);
                             --nccl_faults.open_communicators;
                             return Nccl::kSuccess;
                           })},
      {"ncclGetErrorString", as(&Nccl::get_error_string,
                                [](Nccl::Result result) {
                                  return result == kSystemError ? "a system error"
                                                                : "invalid usage";
                                })},
      {"ncclGetLastError", as(&Nccl::get_last_error, [](Nccl::Comm) { return "the last error"; })},
      {"ncclAllReduce",
       as(&Nccl::all_reduce,
          [](auto given, auto made, auto count, auto type, auto how, auto... rest) {
            return merge(given, made, count, 0, type, how, -1, rest...);
          })},
      {"ncclReduce",
       as(&Nccl::reduce, [](auto given, auto made, auto count,
                            auto... rest) { return merge(given, made, count, 0, rest...); })},
      {"ncclReduceScatter",
       as(&Nccl::reduce_scatter,
          [](auto given, auto made, auto count, auto type, auto how, auto... rest) {
            return merge(given, made, count, count, type, how, -1, rest...);
          })},
      {"ncclBroadcast", as(&Nccl::broadcast,
                           [](auto given, auto made, auto count, auto type, auto... rest) {
                             return spread(given, made, count * size_of(dtype_of(type)), rest...);
                           })},
      {"ncclAllGather", as(&Nccl::all_gather,
                           [](auto given, auto made, auto count, auto type, auto... rest) {
                             return spread(given, made, count * size_of(dtype_of(type)), -1,
                                           rest...);
                           })},
      {"ncclSend", as(&Nccl::send,
                      [](auto data, auto count, auto type, int peer, auto comm, auto stream) {
                        return join_group(&OpenGroup::sends, comm, stream, [=] {
                          member_of(comm).send(peer, data, count * size_of(dtype_of(type)));
                        });
                      })},
      {"ncclRecv", as(&Nccl::recv,
                      [](auto data, auto count, auto type, int peer, auto comm, auto stream) {
                        return join_group(&OpenGroup::receives, comm, stream, [=] {
                          member_of(comm).write(
                              member_of(comm).receive(peer, count * size_of(dtype_of(type))), data);
                        });
                      })},
      {"ncclGroupStart", as(&Nccl::group_start,
                            [] {
                              open_group = std::make_unique<OpenGroup>();
                              return Nccl::kSuccess;
                            })},
      {"ncclGroupEnd", as(&Nccl::group_end,
                          [] {
                            const std::shared_ptr<OpenGroup> group = std::move(open_group);
                            if (!group->member) return Nccl::kSuccess;
                            return group->member->defer(group->stream, [group] {
                              for (const Work& send : group->sends) send();
                              for (const Work& receive : group->receives) receive();
                            });
                          })},
  };
  return functions.count(name) ? functions.at(name) : nullptr;
}
