#pragma once

#include "core/collectives/team.h"

namespace pdc {

// One replica's collectives with all others, on the host's memory.
class HostGroup {
 public:
  // Takes in replicas that do not make the same calls as the others.
  class JoinHook {
   public:
    virtual ~JoinHook() = default;
    // Called before each collective, which it may change.
    virtual void prepare(Call& call, const Buffer& buffer) = 0;
    // The first of the replicas that do.
    virtual int first() = 0;
  };

  HostGroup(std::shared_ptr<Team> team, int thread) : team_(std::move(team)), thread_(thread) {}

  Channel& channel() const { return team_->channel(); }
  int threads() const { return team_->threads(); }
  int thread() const { return thread_; }
  int replica() const { return first_of(channel().job().rank) + thread_; }
  int replicas() const { return first_of(channel().job().size()); }
  int first_of(int rank) const { return rank * team_->threads(); }
  Team& team() const { return *team_; }
  // How messages refer to a replica.
  std::string name(int replica) const;

  // The timeline shows a rank's first thread.
  Recorder* recorder() const { return thread_ == 0 ? channel().recorder() : nullptr; }
  void set_join_hook(JoinHook* hook) { join_hook_ = hook; }
  int first_active() const { return join_hook_ ? join_hook_->first() : 0; }

  Team::Ticket start(Call call, Buffer buffer, std::shared_ptr<void> owner, Team::Waiting waiting,
                     Team::Reducer reducer = {}) {
    if (join_hook_) join_hook_->prepare(call, buffer);
    return team_->start(thread_, call, std::move(buffer), std::move(owner), waiting,
                        std::move(reducer));
  }
  void wait(Team::Ticket ticket);
  void run(const Call& call, Buffer buffer) {
    wait(start(call, std::move(buffer), nullptr, Team::Waiting::kSoon));
  }
  // For work that can fail on this rank alone, as on its disk. The others then get the reason.
  void failing_all(const std::function<void()>& work) const;

 private:
  std::shared_ptr<Team> team_;
  int thread_;
  JoinHook* join_hook_ = nullptr;
};

}  // namespace pdc
