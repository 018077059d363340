#pragma once

#include <map>

#include "core/collectives/communicator.h"

namespace pdc {

// The threads of one rank, each a replica. They reduce directly from each other's memory, and
// cross to the other ranks once. Replica r is thread r % threads of rank r / threads.
class Team {
 public:
  using Ticket = Communicator::Ticket;
  using Waiting = Communicator::Waiting;

  // What takes a reduction's place where bytes are packed. `begin` is called on the members, once
  // the buffers hold their workers' values, and must not wait. `work` leaves the result in the
  // first thread's buffer.
  struct Stages {
    std::function<void()> begin;
    Communicator::Work work;
  };
  // Gets that buffer, and the owner of each worker's. If the job has several hosts there is one
  // worker, with the mean of this host's replicas.
  using Reducer = std::function<Stages(const Buffer&, const std::vector<std::shared_ptr<void>>&)>;

  // Returns when all ranks have arrived. The threads need not exist yet.
  Team(std::shared_ptr<Control> control, const Communicator::Options& options, int threads);

  Channel& channel() const { return communicator_.channel(); }
  int threads() const { return static_cast<int>(started_.size()); }
  const std::vector<int>& host_of() const { return options_.host_of; }

  // As Hierarchy's.
  bool take_unequal_weights() {
    const bool has_any = communicator_.hierarchy().take_unequal_weights();
    return has_unequal_weights_.exchange(false) || has_any;
  }

  // Every rank calls this before the first collective with a Reducer.
  void expect_codecs();

  // Like Communicator's, with `call.root` a replica. Each thread waits once for each ticket.
  Ticket start(int thread, Call call, Buffer buffer, std::shared_ptr<void> owner, Waiting waiting,
               Reducer reducer = {});
  // Only for a team of one thread.
  Ticket start(const Call& call, Communicator::Work work, Waiting waiting) {
    return communicator_.start(call, std::move(work), waiting);
  }
  void wait(Ticket ticket);
  // Every rank's bytes, which are equally many. One thread calls it while the others rest.
  std::string gather_from_ranks(Call call, std::string own);

 private:
  struct Offer {
    Buffer buffer;
    std::shared_ptr<void> owner;
  };
  struct Collective {
    Call call;
    std::map<int, Offer> offers;  // by thread
    Reducer reducer;              // the first thread's
    bool is_ready = false;        // all have offered, and the crossing, if any, has started
    Ticket crossing = 0;
    size_t claimed = 0, finished = 0;  // bytes of the result that threads have begun and written
    int left = 0;
    Weighing weighing{1};  // if the buffers have weights
  };

  // Whether it needs nothing but the threads' own memory.
  bool is_local(const Collective& collective) const {
    return channel().job().size() == 1 && !collective.reducer;
  }
  // The thread whose buffer crosses to other ranks, and holds a result before the others do.
  int source(const Call& call) const;
  void require_match(int thread, const Call& call, const Buffer& buffer, const Collective& others);
  void weigh(Collective& collective);
  Ticket cross(const Collective& collective, Waiting waiting);
  Communicator::Work after_host_mean(const Call& call, const Offer& offer, Stages stages);
  void await_offers(std::unique_lock<std::mutex>& lock, Ticket ticket);
  enum class Results { kToSource, kToAll };
  void add_up(const Collective& collective, Range range, Results results) const;
  void spread(const Collective& collective, Range range) const;

  const Communicator::Options options_;
  // Among the ranks of this host, so that they sum and encode one bucket while another is sent.
  std::optional<Communicator> host_;
  Communicator communicator_;
  std::atomic<bool> has_unequal_weights_{false};
  std::mutex mutex_;
  std::condition_variable changed_;
  std::vector<Ticket> started_;  // by thread
  std::map<Ticket, Collective> collectives_;
};

}  // namespace pdc
