// Replicas as threads, on either device.
#pragma once

#include <dlfcn.h>

#include "../core/programs.h"
#include "cuda/device/device.h"
#include "memory.h"
#include "stand_ins.h"

using pdc::Tensor;
using Shapes = std::vector<pdc::Shape>;
using NamedCodec = std::pair<std::string, double>;

#if PDC_SIMULATED
inline const pdc::gpu::Lookup kCublas = find_in_cublas_stand_in;
#else
// `make gpu-test` names the libraries.
inline pdc::gpu::Lookup library_in(const char* variable) {
  return [variable](const char* name) {
    const char* const path = std::getenv(variable);
    void* const library = path ? dlopen(path, RTLD_NOW) : nullptr;
    return library ? dlsym(library, name) : nullptr;
  };
}
inline const pdc::gpu::Lookup kCublas = library_in("CUBLAS");
#endif

// Which GPU each replica has, and what they talk through.
struct Site {
  std::function<int(int replica)> device;
  pdc::gpu::Lookup nccl;
};
inline const Site kOnHost{[](int) { return Tensor::kHost; }, {}};
inline const Site kOnOneGpu{[](int) { return 0; }, find_in_nccl_stand_in};

// It must be there before the replica is.
struct HasMemory {
  Memory memory;
};

struct Trainee : HasMemory, Program {
  Trainee(const pdc::HostGroup& host, const Site& site, const Fields& spec)
      : HasMemory{Memory(site.device(host.replica()))},
        Program(host, spec,
                [&](pdc::HostGroup& own) {
                  if (memory.device == Tensor::kHost) return pdc::make_cpu_device(own);
                  return pdc::gpu::make_device(
                      own, {memory.device, [this] { return memory.stream(); }, site.nccl, kCublas});
                }),
        random(host.replica() + 1) {
    if (const pdc::Spec all(spec | Fields{{"packing", pdc::Spec()}}); !all["packing"].is_none()) {
      const size_t floats =
          pdc::codec_sizes(pdc::CodecSetup::all_in(all["packing"]["setup"])).first;
      codec_state = {memory.zeros(DType::kInt64, 1), memory.zeros(DType::kFloat32, 2 * floats)};
      run("keep_codec_state", codec_state);
    }
  }

  // What a test compares.
  void note(const Tensors& tensors) {
    for (const Tensor& tensor : tensors) notes.push_back(memory.values_of(tensor));
  }
  // The other copy is of no use after a spoiled step.
  void note_codec_state() {
    note({codec_state[0]});
    const size_t count = codec_state[1].count() / 2;
    note({codec_state[1].part(static_cast<int>(notes.back()[0]) % 2 * count, count)});
  }

  std::mt19937 random, shared_random{0};
  Tensors codec_state;
  std::vector<Values> notes;
};

inline Fields with_codec(const Layout& layout, const NamedCodec& codec,
                         const std::vector<Shapes>& buckets, int warmup_steps = 0) {
  const size_t hosts = layout.host_of.back() + 1;
  pdc::Spec::List all;
  std::vector<size_t> sizes;
  for (const Shapes& shapes : buckets) {
    pdc::Spec::List own;
    for (const auto& [rows, columns, momentum, kept] : shapes) {
      own.push_back(
          Fields{{"rows", rows}, {"columns", columns}, {"momentum", momentum}, {"kept", kept}});
    }
    all.push_back(own);
    sizes.push_back(shapes.size());
  }
  const Fields setup{{"name", codec.first},
                     {"setting", codec.second},
                     {"warmup_steps", warmup_steps},
                     {"members", hosts > 1 ? hosts : layout.host_of.size()},
                     {"shapes", all}};
  return Fields{{"packing", Fields{{"setup", setup}}}} | with_buckets(sizes);
}

// Runs body(trainee) on the CPU and on the GPU, which must note the same.
template <typename Body>
void compare_devices(const Layout& layout, const Site& site, const Fields& spec, double tolerance,
                     Body body) {
  const auto notes_at = [&](const Site& each) {
    std::vector<std::vector<Values>> notes(layout.host_of.size() * layout.threads);
    const auto errors = on_every_replica(layout, [&](pdc::HostGroup& host) {
      Trainee trainee(host, each, spec);
      body(trainee);
      notes[host.replica()] = std::move(trainee.notes);
    });
    for (const std::string& error : errors) {
      if (!error.empty()) throw std::logic_error(error);
    }
    return notes;
  };
  const auto expected = notes_at(kOnHost), found = notes_at(site);
  for (size_t replica = 0; replica < found.size(); ++replica) {
    CHECK(!found[replica].empty() && found[replica].size() == expected[replica].size());
    for (size_t i = 0; i < found[replica].size(); ++i) {
      if (are_alike(found[replica][i], expected[replica][i], tolerance)) continue;
      throw std::logic_error(
          pdc::text("note ", i, " of replica ", replica, " of ", found.size(), " differs"));
    }
  }
}
