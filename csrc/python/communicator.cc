// Checks the arguments of each collective, and finds the shape of its result.
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/unique_ptr.h>
#include <nanobind/stl/vector.h>

#include <numeric>

#include "core/base/error.h"
#include "core/codecs/onebit_mean.h"
#include "core/process_group/process_group.h"
#include "python/module.h"
#include "python/session.h"

namespace pdc::python {
namespace {

using Kind = Call::Kind;
using Use = Array::Use;
using Counts = std::vector<size_t>;

Call call_on(Kind kind, const Array& part, int root = -1, int op = static_cast<int>(Op::kSum)) {
  const Call call{kind, part.dtype(), root, -1, static_cast<Op>(op), 0, part.count()};
  if (call.op != Op::kMean || is_float(call.dtype)) return call;
  throw std::invalid_argument(text("op=\"mean\" needs floats, not ", name_of(call.dtype),
                                   ". Convert the array, or use \"sum\" and divide."));
}

Shape stacked(const Session& session, const Array& part) {
  Shape shape = part.shape();
  shape.insert(shape.begin(), session.group()->size());
  return shape;
}

Shape splittable(const Array& whole, int parts) {
  const Shape shape = whole.shape();
  if (shape.empty()) throw std::invalid_argument("a is split along axis 0, so it needs an axis.");
  if (shape[0] % parts == 0) return shape;
  throw std::invalid_argument(text("a has ", shape[0], " rows, which cannot be split evenly among ",
                                   parts, " ranks. Pad it, or give all_to_all send_counts."));
}

nb::object in_place(Session& session, Kind kind, nb::handle a, int root, int op, bool later) {
  Array data(a, Use::kWrite, "a");
  const Call call = call_on(kind, data, root, op);
  return session.run({call}, {}, std::move(data), a, later);
}

nb::object into(Session& session, Operation operation, Array in, Array out, bool later) {
  const nb::object result = out.given() ? out.given() : nb::none();
  return session.run(std::move(operation), std::move(in), std::move(out), result, later);
}

nb::object all_reduce(Session& session, nb::handle a, int op, bool later) {
  return in_place(session, Kind::kAllReduce, a, -1, op, later);
}

nb::object reduce(Session& session, nb::handle a, int root, int op, bool later) {
  return in_place(session, Kind::kReduce, a, root, op, later);
}

nb::object broadcast(Session& session, nb::handle a, int root, bool later) {
  return in_place(session, Kind::kBroadcast, a, root, static_cast<int>(Op::kSum), later);
}

// With a root of -1, to all.
nb::object gather(Session& session, nb::handle a, int root, nb::handle out, bool later) {
  Array own(a, Use::kRead, "a"), all;
  if (root < 0 || root == session.group()->rank()) all = own.result(stacked(session, own), out);
  const Call call = call_on(root < 0 ? Kind::kAllGather : Kind::kGather, own, root);
  return into(session, {call}, std::move(own), std::move(all), later);
}

nb::object scatter(Session& session, nb::handle out, nb::handle parts, int root, bool later) {
  Array own(out, Use::kWrite, "out"), all;
  if (root == session.group()->rank()) {
    all = Array(parts, Use::kRead, "parts");
    all.require(own.dtype(), stacked(session, own), "parts");
  }
  const Call call = call_on(Kind::kScatter, own, root);
  return into(session, {call}, std::move(all), std::move(own), later);
}

nb::object reduce_scatter(Session& session, nb::handle a, int op, nb::handle out, bool later) {
  const int size = session.group()->size();
  Array all(a, Use::kRead, "a");
  Shape shape = splittable(all, size);
  shape[0] /= size;
  Array own = all.result(shape, out);
  const Call call = call_on(Kind::kReduceScatter, own, -1, op);
  return into(session, {call}, std::move(all), std::move(own), later);
}

nb::object all_to_all(Session& session, nb::handle a, nb::handle out, bool later) {
  const int size = session.group()->size();
  Array in(a, Use::kRead, "a");
  Array received = in.result(splittable(in, size), out);
  Call call = call_on(Kind::kAllToAll, in);
  call.count /= size;
  return into(session, {call}, std::move(in), std::move(received), later);
}

// The counts are of rows, and those to send add up to all of them.
nb::object uneven_all_to_all(Session& session, nb::handle a, Counts send, Counts receive,
                             nb::handle out, bool later) {
  Array in(a, Use::kRead, "a");
  Shape shape = in.shape();
  shape.at(0) = std::accumulate(receive.begin(), receive.end(), size_t{0});
  const size_t row = std::accumulate(shape.begin() + 1, shape.end(), size_t{1}, std::multiplies());
  for (size_t& count : send) count *= row;
  for (size_t& count : receive) count *= row;
  Array received = in.result(shape, out);
  Operation operation{{Kind::kUnevenAllToAll, in.dtype()}, {}, {}, send, receive};
  return into(session, std::move(operation), std::move(in), std::move(received), later);
}

nb::object compressed_all_reduce(Session& session, nb::handle a, nb::handle worker_error,
                                 nb::handle server_error, bool later) {
  Array data(a, Use::kWrite, "a");
  Array worker(worker_error, Use::kWrite, "worker_error");
  Array server(server_error, Use::kWrite, "server_error");
  const int size = session.group()->size();
  const Py_ssize_t chunk = onebit_chunk(data.count(), size);
  data.require(DType::kFloat32, data.shape(), "a");
  worker.require(DType::kFloat32, {chunk * size}, "worker_error");
  server.require(DType::kFloat32, {chunk}, "server_error");
  if (data.overlaps(worker) || data.overlaps(server) || worker.overlaps(server)) {
    throw std::invalid_argument(
        "a, worker_error and server_error must not overlap. Take the errors from onebit_errors().");
  }
  Operation operation{call_on(Kind::kCompressedAllReduce, data)};
  operation.server_error = server.span();
  return session.run(operation, std::move(worker), std::move(data), a, later, std::move(server));
}

nb::object barrier(Session& session, bool later) {
  return into(session, {{Kind::kBarrier}}, {}, {}, later);
}

nb::object send(Session& session, nb::handle a, int peer, int64_t tag, bool later) {
  Array data(a, Use::kRead, "a");
  const auto group = session.group();
  return session.post(group->messages(group->rank(), peer), tag, std::move(data), nb::none(),
                      later);
}

nb::object receive(Session& session, nb::handle out, int peer, int64_t tag, bool later) {
  Array data(out, Use::kWrite, "out");
  const auto group = session.group();
  return session.post(group->messages(peer, group->rank()), tag, std::move(data), out, later);
}

std::unique_ptr<Session> subgroup(Session& session, const std::vector<int>& ranks) {
  const auto parent = session.group();
  parent->collectives().channel().heed_interrupts();
  nb::gil_scoped_release released;
  auto group = parent->subgroup(ranks);
  return group ? std::make_unique<Session>(std::move(group)) : nullptr;
}

std::unique_ptr<Session> open(int rank, std::vector<std::string> endpoints, std::string job_id,
                              const std::vector<int>& host_of, const std::string& transport,
                              double timeout) {
  nb::gil_scoped_release released;
  const Job job{rank, std::move(endpoints), std::move(job_id)};
  return std::make_unique<Session>(
      open_group(job, host_of, transport, Seconds(timeout), Kind::kOpen));
}

}  // namespace

// The messages that follow each other, and a host's bytes. The size is the larger buffer's.
static std::pair<double, double> way_between_hosts(const std::string& collective, size_t bytes,
                                                   int hosts, size_t message_bytes) {
  Ways ways = ChunkSizes().ways(hosts);
  ways.message_bytes = message_bytes;
  const size_t part = divide_up(bytes, hosts);
  Way way = ways.all_to_all(part);
  if (collective == "all_reduce" || collective == "reduce") way = ways.all_reduce(bytes, true);
  if (collective == "broadcast") way = ways.broadcast(bytes);
  if (collective == "all_gather") way = ways.all_gather(part);
  if (collective == "reduce_scatter") way = ways.reduce_scatter(part, true);
  return {way.messages, way.bytes};
}

void define_communicator(nb::module_& module) {
  module.def("way_between_hosts", &way_between_hosts);
  module.attr("MESSAGE_BYTES") = ChunkSizes::kNetMessage;
  module.def("set_message_bytes", [](size_t bytes) { ChunkSizes::usual_net_message = bytes; });
  const nb::exception<CommunicationError> error(module, "CommunicationError", PyExc_RuntimeError);
  nb::class_<Handle>(module, "Handle",
                     "A transfer under way. Leave its arrays alone until it ends.")
      .def("done", &Handle::done, "Whether wait() would return, or raise, at once.")
      .def("wait", &Handle::wait, "Wait for the end, and return what the plain call returns.");

  module.def("onebit_chunk", &onebit_chunk);

  const auto number = nb::arg();
  const auto array = nb::arg().none();  // so that None reaches our own message
  nb::class_<Session>(module, "Session")
      .def_static("open", &open)
      .def("subgroup", &subgroup)
      .def("close", &Session::close)
      .def("abandon", &Session::abandon)
      .def("barrier", &barrier)
      .def("all_reduce", &all_reduce, array, number, number)
      .def("reduce", &reduce, array, number, number, number)
      .def("broadcast", &broadcast, array, number, number)
      .def("gather", &gather, array, number, array, number)
      .def("scatter", &scatter, array, array, number, number)
      .def("reduce_scatter", &reduce_scatter, array, number, array, number)
      .def("all_to_all", &all_to_all, array, array, number)
      .def("uneven_all_to_all", &uneven_all_to_all, array, number, number, array, number)
      .def("compressed_all_reduce", &compressed_all_reduce, array, array, array, number)
      .def("send", &send, array, number, number, number)
      .def("receive", &receive, array, number, number, number);
}

}  // namespace pdc::python
