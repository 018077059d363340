#include "core/training/meeting.h"

#include "core/base/error.h"

namespace pdc {
namespace {

// The deltas pass through a few slices, so they need no memory that grows with the model, and
// one is computed or applied while the next travels.
constexpr size_t kSliceBytes = 1 << 20;
constexpr size_t kSlicesUnderWay = 3;

void require_same_shapes(const LocalState& state) {
  for (size_t i = 0; i < state.parameters.size(); ++i) {
    const Tensor &parameter = state.parameters[i], &snapshot = state.snapshots.at(i);
    if (parameter.bytes == snapshot.bytes && parameter.dtype == snapshot.dtype) continue;
    throw CommunicationError(
        "a parameter has another size or dtype than the program declares. Load or set it with "
        "the declared ones.");
  }
}

template <typename T>
class Slices {
 public:
  Slices(const Buffer& parameters, const Buffer& snapshots, const Buffer& velocities)
      : parameters_(parameters), snapshots_(snapshots), velocities_(velocities) {}

  size_t size() const { return (parameters_.bytes() + kSliceBytes - 1) / kSliceBytes; }
  Range at(size_t slice) const {
    return {slice * kSliceBytes, std::min(kSliceBytes, parameters_.bytes() - slice * kSliceBytes)};
  }

  void measure(size_t slice, char* deltas) const {
    for_each(slice, deltas, [](T* parameter, T* snapshot, T*, T* delta, size_t count) {
      for (size_t i = 0; i < count; ++i) {
        delta[i] = static_cast<T>(wide(snapshot[i]) - wide(parameter[i]));
      }
    });
  }

  void apply(size_t slice, char* deltas, OuterOptimizer outer) const {
    const Wide<T> rate = outer.rate, momentum = outer.momentum;
    for_each(slice, deltas, [=](T* parameter, T* snapshot, T* velocity, T* delta, size_t count) {
      for (size_t i = 0; i < count; ++i) {
        Wide<T> change = wide(delta[i]);
        if (momentum != 0) {
          velocity[i] = static_cast<T>(momentum * wide(velocity[i]) + change);
          change += momentum * wide(velocity[i]);
        }
        parameter[i] = snapshot[i] = static_cast<T>(wide(snapshot[i]) - rate * change);
      }
    });
  }

 private:
  static Wide<T> wide(T value) { return static_cast<Wide<T>>(value); }
  static T* values(char* bytes) { return reinterpret_cast<T*>(bytes); }

  template <typename Visit>
  void for_each(size_t slice, char* deltas, Visit visit) const {
    parameters_.for_each(at(slice), [&](char* parameter, size_t within, size_t bytes) {
      const Range range{at(slice).offset + within, bytes};
      char* velocity = velocities_.bytes() > 0 ? velocities_.contiguous(range) : nullptr;
      visit(values(parameter), values(snapshots_.contiguous(range)), values(velocity),
            values(deltas + within), bytes / sizeof(T));
    });
  }

  const Buffer &parameters_, &snapshots_, &velocities_;
};

template <typename T>
void meet_in_slices(Seat& seat, const Call& call, const Slices<T>& slices, OuterOptimizer outer) {
  const Tensor ring = new_tensor(kSlicesUnderWay * kSliceBytes, call.dtype);
  const auto deltas = [&](size_t slice) {
    return ring.data + slice % kSlicesUnderWay * kSliceBytes;
  };
  std::vector<Team::Ticket> tickets;
  for (size_t done = 0; done < slices.size(); ++done) {
    for (size_t next = tickets.size(); next < std::min(done + kSlicesUnderWay, slices.size());
         ++next) {
      slices.measure(next, deltas(next));
      tickets.push_back(seat.start(call, Buffer(deltas(next), slices.at(next).bytes), ring.owner,
                                   Team::Waiting::kSoon));
    }
    seat.wait(tickets[done]);
    slices.apply(done, deltas(done), outer);
  }
}

}  // namespace

void take_snapshots(const LocalState& state) {
  require_same_shapes(state);
  for (size_t i = 0; i < state.parameters.size(); ++i) {
    std::copy_n(state.parameters[i].data, state.parameters[i].bytes, state.snapshots[i].data);
  }
}

void meet(Seat& seat, Call call, const LocalState& state, OuterOptimizer outer) {
  require_same_shapes(state);
  auto snapshots = buffers_by_dtype(state.snapshots);
  auto velocities = buffers_by_dtype(state.velocities);
  call.kind = Call::Kind::kMeeting;
  for (const auto& parameters : buffers_by_dtype(state.parameters)) {
    call.dtype = parameters.first;
    with_float_type(call.dtype, [&](auto type) {
      const Slices<decltype(type)> slices(parameters.second, snapshots[call.dtype],
                                          velocities[call.dtype]);
      meet_in_slices(seat, call, slices, outer);
    });
  }
}

}  // namespace pdc
