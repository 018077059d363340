// oneCCL has no Python binding of its own, so engines.py calls it through these.
#include <mpi.h>

#include <oneapi/ccl.hpp>

namespace {

const ccl::communicator* world;
constexpr auto kFloat = ccl::datatype::float32;
constexpr auto kSum = ccl::reduction::sum;

}  // namespace

extern "C" {

void join(int* rank, int* size) {
  ccl::init();
  int threading;
  MPI_Init_thread(nullptr, nullptr, MPI_THREAD_MULTIPLE, &threading);
  MPI_Comm_rank(MPI_COMM_WORLD, rank);
  MPI_Comm_size(MPI_COMM_WORLD, size);
  auto store = *rank == 0 ? ccl::create_main_kvs() : nullptr;
  auto address = store ? store->get_address() : ccl::kvs::address_type{};
  MPI_Bcast(address.data(), address.size(), MPI_BYTE, 0, MPI_COMM_WORLD);
  if (!store) store = ccl::create_kvs(address);
  world = new auto(ccl::create_communicator(*size, *rank, store));
}

void leave() { MPI_Finalize(); }
void barrier() { ccl::barrier(*world).wait(); }
void broadcast(void* data, size_t count) { ccl::broadcast(data, count, kFloat, 0, *world).wait(); }

void allreduce(void* data, size_t count) {
  ccl::allreduce(data, data, count, kFloat, kSum, *world).wait();
}

void allgather(void* in, void* out, size_t part) {
  ccl::allgather(in, out, part, kFloat, *world).wait();
}

void reduce_scatter(void* in, void* out, size_t part) {
  ccl::reduce_scatter(in, out, part, kFloat, kSum, *world).wait();
}

void alltoall(void* in, void* out, size_t part) {
  ccl::alltoall(in, out, part, kFloat, *world).wait();
}
}
