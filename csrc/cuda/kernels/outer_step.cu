#include "cuda/kernels/lanes.h"
#include "cuda/kernels/outer_step.h"

namespace pdc::gpu {
namespace {

struct OuterItem {
  DType dtype;
  bool has_float_deltas;
  char *parameter, *snapshot, *velocity, *delta;
  size_t count;

  // Calls visit with a value of the deltas' type.
  template <typename T, typename Visit>
  __device__ void with_delta_type(Visit visit) const {
    has_float_deltas ? visit(float{}) : visit(T{});
  }
};

template <typename T>
struct MeasureDeltas : ByLane {
  __device__ void operator()(const OuterItem& of, size_t first) const {
    const Lane lane(first, of.count);
    const Eight<T> parameter = lane.load<T>(of.parameter), snapshot = lane.load<T>(of.snapshot);
    of.with_delta_type<T>([&](auto type) {
      Eight<decltype(type)> delta;
      pdc::measure_deltas(parameter.at, snapshot.at, delta.at, kLaneValues);
      lane.store(of.delta, delta);
    });
  }
};

template <typename T>
struct ApplyDeltas : ByLane {
  OuterOptimizer outer;

  __device__ void operator()(const OuterItem& of, size_t first) const {
    const Lane lane(first, of.count);
    Eight<T> parameter, snapshot = lane.load<T>(of.snapshot), velocity{};
    const bool has_velocity = static_cast<Wide<T>>(outer.momentum) != 0;
    if (has_velocity) velocity = lane.load<T>(of.velocity);
    of.with_delta_type<T>([&](auto type) {
      const auto delta = lane.load<decltype(type)>(of.delta);
      pdc::apply_deltas(parameter.at, snapshot.at, velocity.at, delta.at, kLaneValues, outer);
    });
    lane.store(of.parameter, parameter);
    lane.store(of.snapshot, snapshot);
    if (has_velocity) lane.store(of.velocity, velocity);
  }
};

std::vector<OuterItem> items_of(const OuterOperands& state, const std::vector<Tensor>& deltas) {
  std::vector<OuterItem> items;
  for (size_t i = 0; i < deltas.size(); ++i) {
    const Tensor& parameter = state.parameters[i];
    items.push_back({parameter.dtype, deltas[i].dtype == DType::kFloat32, parameter.data,
                     state.snapshots[i].data,
                     state.velocities.empty() ? nullptr : state.velocities[i].data, deltas[i].data,
                     parameter.count()});
  }
  return items;
}

}  // namespace

void measure_deltas(cudaStream_t stream, const OuterOperands& state,
                    const std::vector<Tensor>& deltas) {
  launch_by_dtype<MeasureDeltas>(stream, items_of(state, deltas));
}

void apply_deltas(cudaStream_t stream, const OuterOperands& state,
                  const std::vector<Tensor>& deltas, OuterOptimizer outer) {
  launch_by_dtype<ApplyDeltas>(stream, items_of(state, deltas), outer);
}

}  // namespace pdc::gpu
