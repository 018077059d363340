#include "core/base/error.h"
#include "cuda/libraries.h"

namespace pdc::gpu {
namespace {

class Binder {
 public:
  Binder(const Lookup& find, const char* remedy) : find_(find), remedy_(remedy) {}

  template <typename Function>
  void operator()(Function*& function, const char* name) const {
    function = reinterpret_cast<Function*>(find_(name));
    if (!function) throw CommunicationError(text("cannot find ", name, ". ", remedy_));
  }

 private:
  const Lookup& find_;
  const char* const remedy_;
};

}  // namespace

Nccl::Nccl(const Lookup& find) {
  const char* const remedy =
      "The nccl backend needs NCCL 2.19 or later. Install it, and add to LD_LIBRARY_PATH a folder "
      "that has it under the name libnccl.so.";
  const Binder bind(find, remedy);
  bind(get_version, "ncclGetVersion");
  if (int version = 0; get_version(&version) != kSuccess || version < kOldest) {
    throw CommunicationError(
        text("this NCCL is too old: its version code is ", version, ". ", remedy));
  }
  bind(get_unique_id, "ncclGetUniqueId");
  bind(comm_init_rank_config, "ncclCommInitRankConfig");
  bind(comm_get_async_error, "ncclCommGetAsyncError");
  bind(comm_count, "ncclCommCount");
  bind(comm_finalize, "ncclCommFinalize");
  bind(comm_abort, "ncclCommAbort");
  bind(get_error_string, "ncclGetErrorString");
  bind(get_last_error, "ncclGetLastError");
  bind(all_reduce, "ncclAllReduce");
  bind(reduce, "ncclReduce");
  bind(broadcast, "ncclBroadcast");
  bind(reduce_scatter, "ncclReduceScatter");
  bind(all_gather, "ncclAllGather");
  bind(send, "ncclSend");
  bind(recv, "ncclRecv");
  bind(group_start, "ncclGroupStart");
  bind(group_end, "ncclGroupEnd");
}

Cublas::Cublas(const Lookup& find) {
  const Binder bind(find, "PowerSGD needs cuBLAS on a GPU. Install the one that Paddle asks for.");
  bind(create, "cublasCreate_v2");
  bind(destroy, "cublasDestroy_v2");
  bind(set_stream, "cublasSetStream_v2");
  bind(sgemm, "cublasSgemm_v2");
}

}  // namespace pdc::gpu
