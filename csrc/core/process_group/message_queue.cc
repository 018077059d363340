#include "core/process_group/message_queue.h"

#include "core/base/error.h"

namespace pdc {
namespace {

void transfer(Communicator& pair, void* data, size_t bytes) {
  pair.run({Call::Kind::kMessage, DType::kByte, 0}, Buffer(data, bytes));
}

template <typename Messages>
auto first_with_tag(Messages& messages, int64_t tag) {
  return std::find_if(messages.begin(), messages.end(),
                      [&](const auto& each) { return each.envelope.tag == tag; });
}

}  // namespace

MessageQueue::MessageQueue(std::shared_ptr<Channel> channel, Communicator::Options options)
    : channel_(std::move(channel)), options_(std::move(options)), worker_([this] { work(); }) {}

MessageQueue::~MessageQueue() {
  std::unique_lock lock(mutex_);
  stopping_ = true;
  if (!posted_.empty()) channel_->abandon();
  lock.unlock();
  has_work_.notify_one();
  worker_.join();
}

std::shared_future<void> MessageQueue::post(int64_t tag, DType dtype, Span data) {
  channel_->forget_interrupts();
  std::lock_guard lock(mutex_);
  channel_->check_usable();
  posted_.push_back({{tag, static_cast<int64_t>(dtype), data.bytes}, data.data, {}});
  has_work_.notify_one();
  return posted_.back().ended.get_future();
}

void MessageQueue::work() {
  std::optional<Communicator> pair;
  try {
    for (;;) {
      std::unique_lock lock(mutex_);
      has_work_.wait(lock, [this] { return stopping_ || !posted_.empty(); });
      if (posted_.empty()) return;
      lock.unlock();
      if (!pair) pair.emplace(channel_, options_);
      channel_->job().rank == 0 ? send_next(*pair) : receive_next(*pair);
    }
  } catch (const std::exception& error) {
    channel_->record_failure(error.what());
    const auto failure = std::make_exception_ptr(CommunicationError(error.what()));
    std::lock_guard lock(mutex_);
    for (Posted& posted : posted_) posted.ended.set_exception(failure);
    posted_.clear();
  }
}

void MessageQueue::send_next(Communicator& pair) {
  std::unique_lock lock(mutex_);
  const auto next = posted_.begin();
  lock.unlock();
  transfer(pair, &next->envelope, sizeof(Envelope));
  transfer(pair, next->data, next->envelope.bytes);
  lock.lock();
  end(next);
}

void MessageQueue::receive_next(Communicator& pair) {
  std::unique_lock lock(mutex_);
  hand_over_early_messages();
  if (posted_.empty()) return;
  lock.unlock();
  Envelope sent{};
  transfer(pair, &sent, sizeof sent);
  lock.lock();
  // A receive that was posted meanwhile may be owed an older message with this tag.
  hand_over_early_messages();
  const auto posted = first_with_tag(posted_, sent.tag);
  const bool is_expected = posted != posted_.end();
  lock.unlock();
  if (is_expected) {
    require_fit(sent, posted->envelope);
    transfer(pair, posted->data, sent.bytes);
    lock.lock();
    end(posted);
  } else {
    std::vector<char> data(sent.bytes);
    transfer(pair, data.data(), sent.bytes);
    lock.lock();
    early_.push_back({sent, std::move(data)});
  }
}

void MessageQueue::require_fit(const Envelope& sent, const Envelope& expected) {
  if (sent.dtype == expected.dtype && sent.bytes == expected.bytes) return;
  const auto describe = [](const Envelope& envelope) {
    const auto dtype = static_cast<DType>(envelope.dtype);
    return text(envelope.bytes / size_of(dtype), " x ", name_of(dtype));
  };
  throw CommunicationError(text("rank ", channel_->job_rank(0), " sends ", describe(sent),
                                " with tag ", sent.tag, ", but rank ", channel_->job_rank(1),
                                " expects ", describe(expected), ". Give both the same array."));
}

void MessageQueue::hand_over_early_messages() {
  for (auto early = early_.begin(); early != early_.end();) {
    const auto posted = first_with_tag(posted_, early->envelope.tag);
    if (posted == posted_.end()) {
      ++early;
      continue;
    }
    require_fit(early->envelope, posted->envelope);
    std::copy(early->data.begin(), early->data.end(), posted->data);
    end(posted);
    early = early_.erase(early);
  }
}

void MessageQueue::end(std::list<Posted>::iterator posted) {
  posted->ended.set_value();
  posted_.erase(posted);
}

}  // namespace pdc
