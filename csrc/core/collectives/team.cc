#include "core/collectives/team.h"

#include <future>

#include "core/base/error.h"

namespace pdc {
namespace {

// Waiting threads take this much at a time, so one that comes late leaves its share to the others.
constexpr size_t kPieceBytes = 256 << 10;

Communicator::Options for_threads(Communicator::Options options, int threads) {
  options.records_waits = threads == 1;  // otherwise the first HostGroup does
  return options;
}

}  // namespace

Team::Team(std::shared_ptr<Control> control, const Communicator::Options& options, int threads)
    : options_(options),
      communicator_(std::move(control), for_threads(options, threads)),
      started_(threads) {}

void Team::expect_codecs() {
  const std::vector<int>& ranks = communicator_.hierarchy().own_host();
  if (ranks.size() == 1 || !communicator_.hierarchy().spans_hosts()) return;
  std::lock_guard lock(mutex_);
  if (host_) return;
  Communicator::Options options = options_;
  options.host_of.assign(ranks.size(), 0);
  options.records_waits = false;
  host_.emplace(channel().branch(0, ranks), options);
}

int Team::source(const Call& call) const { return std::max(call.root, 0) % threads(); }

Team::Ticket Team::start(int thread, Call call, Buffer buffer, std::shared_ptr<void> owner,
                         Waiting waiting, Reducer reducer) {
  if (threads() == 1) {
    if (!reducer) return communicator_.start(call, std::move(buffer), std::move(owner), waiting);
    return cross({call, {{0, {std::move(buffer), std::move(owner)}}}, std::move(reducer)}, waiting);
  }
  call.count = buffer.bytes() / size_of(call.dtype);
  std::unique_lock lock(mutex_);
  // After a failure, threads that offered their memory may have left.
  channel().check_usable();
  const Ticket ticket = ++started_.at(thread);
  Collective& collective = collectives_[ticket];
  if (!collective.offers.empty()) require_match(thread, call, buffer, collective);
  collective.call = call;
  if (thread == 0) collective.reducer = std::move(reducer);
  collective.offers[thread] = {std::move(buffer), std::move(owner)};
  if (static_cast<int>(collective.offers.size()) < threads()) return ticket;

  if (collective.offers[0].buffer.weight) weigh(collective);
  // The next collective needs this thread too, so crossings start in order.
  if (!is_local(collective)) {
    lock.unlock();
    try {
      collective.crossing = cross(collective, waiting);
    } catch (const std::exception& error) {
      lock.lock();
      collective.offers.erase(thread);  // so that the others look for a failure
      channel().fail(error.what());
    }
    lock.lock();
  }
  collective.is_ready = true;
  changed_.notify_all();
  return ticket;
}

void Team::require_match(int thread, const Call& call, const Buffer& buffer,
                         const Collective& others) {
  const auto& [other, offer] = *others.offers.begin();
  try {
    require_same_call(thread, call, other, others.call, "thread");
  } catch (const CommunicationError& error) {
    channel().fail(error.what());
  }
  if (!buffer.is_cut_like(offer.buffer)) {
    channel().fail(text("threads ", other, " and ", thread, " have tensors of different sizes in ",
                        call.label(), ". Give every scope the shapes that the program declares."));
  }
}

void Team::weigh(Collective& collective) {
  std::vector<double> weights;
  for (const auto& [thread, offer] : collective.offers) weights.push_back(*offer.buffer.weight);
  collective.weighing.settle(std::move(weights));
  collective.offers[0].buffer.weight = collective.weighing.weight;
  if (!collective.weighing.factors.empty()) has_unequal_weights_ = true;
}

Team::Ticket Team::cross(const Collective& collective, Waiting waiting) {
  Call call = collective.call;
  const Offer& offer = collective.offers.at(source(call));
  const bool keeps_apart = collective.reducer && !communicator_.hierarchy().spans_hosts();
  if (call.root >= 0) {
    call.root /= threads();
  } else if (threads() > 1 && !keeps_apart) {
    add_up(collective, {0, offer.buffer.bytes()}, Results::kToSource);
  }
  if (!collective.reducer) return communicator_.start(call, offer.buffer, offer.owner, waiting);

  std::vector<std::shared_ptr<void>> owners;
  for (const auto& [thread, each] : collective.offers) {
    if (thread == 0 || keeps_apart) owners.push_back(each.owner);
  }
  Stages stages = collective.reducer(offer.buffer, owners);
  if (host_) return communicator_.start(call, after_host_mean(call, offer, stages), waiting);
  stages.begin();
  return communicator_.start(call, std::move(stages.work), waiting);
}

Communicator::Work Team::after_host_mean(const Call& call, const Offer& offer, Stages stages) {
  // Only the task holds this, so it is broken when that has ended, however it ends.
  auto running = std::make_shared<std::promise<void>>();
  const std::shared_future<void> ended = running->get_future();
  auto take_mean = [call, offer, begin = stages.begin, held = std::move(running)](Hierarchy& host) {
    host.run(call, offer.buffer);
    if (host.rank() == 0) begin();
  };
  host_->channel().forget_interrupts();  // the main channel heeds them for both
  const Ticket mean = host_->start(call, std::move(take_mean), Waiting::kLater);
  return [this, ended, mean, work = stages.work](Hierarchy& ranks) {
    try {
      while (ended.wait_for(kTick) != std::future_status::ready) channel().check();
    } catch (const CommunicationError& error) {
      host_->channel().record_failure(error.what());
      ended.wait();
      throw;
    }
    host_->wait(mean);
    work(ranks);
  };
}

void Team::wait(Ticket ticket) {
  if (threads() == 1) return communicator_.wait(ticket);
  std::unique_lock lock(mutex_);
  await_offers(lock, ticket);
  Collective& collective = collectives_.at(ticket);
  if (!is_local(collective)) {
    lock.unlock();
    communicator_.wait(collective.crossing);
    lock.lock();
  }
  const size_t bytes = collective.offers.at(0).buffer.bytes();
  while (collective.claimed < bytes) {
    const Range piece{collective.claimed, std::min(kPieceBytes, bytes - collective.claimed)};
    collective.claimed += piece.bytes;
    lock.unlock();
    if (is_local(collective) && collective.call.root < 0) {
      add_up(collective, piece, Results::kToAll);
    } else {
      spread(collective, piece);
    }
    lock.lock();
    if ((collective.finished += piece.bytes) == bytes) changed_.notify_all();
  }
  changed_.wait(lock, [&] { return collective.finished == bytes; });
  // The offers are given up before any thread goes on, so that each can reuse its memory.
  for (auto& entry : collective.offers) entry.second.owner.reset();
  if (++collective.left == threads()) collectives_.erase(ticket);
}

std::string Team::gather_from_ranks(Call call, std::string own) {
  call.count = own.size();
  std::string all(own.size() * channel().job().size(), 0);
  const auto gather = [&](Hierarchy& ranks) {
    ranks.all_gather(call, {own.data(), own.size()}, {all.data(), all.size()});
  };
  communicator_.wait(communicator_.start(call, gather, Waiting::kSoon));
  return all;
}

void Team::await_offers(std::unique_lock<std::mutex>& lock, Ticket ticket) {
  const Collective& collective = collectives_.at(ticket);
  const auto began = Clock::now();
  while (!changed_.wait_for(lock, kTick, [&] { return collective.is_ready; })) {
    const auto missing = std::min_element(started_.begin(), started_.end());
    // Once all have offered, the last is reading this thread's memory, and will soon be done.
    if (static_cast<int>(collective.offers.size()) == threads()) continue;
    channel().check_usable();
    if (Clock::now() - began < channel().timeout()) continue;
    channel().fail(
        text("timeout: rank ", channel().job().rank, " has waited ", channel().timeout().count(),
             " s for its thread ", missing - started_.begin(), " in ", collective.call.label(),
             ". If that is to be expected, raise timeout= or PADDLE_COLLECTIVE_TIMEOUT."));
  }
}

void Team::add_up(const Collective& collective, Range range, Results results) const {
  Reduction reduction{collective.call.dtype, collective.call.share_of(threads()), {}, {}};
  reduction.factors = collective.weighing.factors;
  collective.offers.at(0).buffer.for_each(range, [&](char*, size_t at, size_t bytes) {
    reduction.inputs.clear();
    reduction.outputs.clear();
    for (const auto& [thread, offer] : collective.offers) {
      char* data = offer.buffer.contiguous({range.offset + at, bytes});
      reduction.inputs.push_back(data);
      if (results == Results::kToAll || thread == 0) reduction.outputs.push_back(data);
    }
    reduce(reduction, bytes / size_of(reduction.dtype));
  });
}

void Team::spread(const Collective& collective, Range range) const {
  const int from = source(collective.call);
  collective.offers.at(from).buffer.for_each(range, [&](char* data, size_t at, size_t bytes) {
    for (const auto& [thread, offer] : collective.offers) {
      if (thread != from) offer.buffer.write({range.offset + at, bytes}, data);
    }
  });
}

}  // namespace pdc
