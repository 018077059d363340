#include <numeric>

#include "core/codecs/onebit_mean.h"
#include "core/process_group/operations.h"
#include "core/process_group/process_group.h"
#include "ranks.h"

using namespace pdc;

namespace {

using Values = std::vector<int32_t>;
using Kind = Call::Kind;

const std::vector<std::vector<int>> kGroupLayouts = {
    {0}, {0, 0}, {0, 0, 0}, {0, 1}, {0, 1, 2}, {0, 0, 1, 1}, {0, 1, 1, 2, 1, 0, 1}};

Span span(Values& values) { return {reinterpret_cast<char*>(values.data()), 4 * values.size()}; }

// What one rank has for another.
Values part(int from, int to, size_t count) {
  Values values(count);
  std::iota(values.begin(), values.end(), 100'000 * from + 10'000 * to);
  return values;
}

template <typename Part>
Values joined(int ranks, Part part_of) {
  Values all;
  for (int rank = 0; rank < ranks; ++rank) {
    for (int32_t value : part_of(rank)) all.push_back(value);
  }
  return all;
}

template <typename Body>
void in_every_layout(Body body) {
  for (const auto& layout : kGroupLayouts) {
    Ranks ranks(layout);
    ranks.succeed<ProcessGroup>([&](int, ProcessGroup& group) { body(group); });
  }
}

Values result_of(ProcessGroup& group, Operation operation, Values in, Values out) {
  operation.in = span(in);
  operation.out = span(out);
  Communicator& collectives = group.collectives();
  collectives.wait(collectives.start(operation.call, operation, Communicator::Waiting::kLater));
  return out;
}

}  // namespace

TEST(parts_reach_their_ranks) {
  in_every_layout([](ProcessGroup& group) {
    const int me = group.rank(), size = group.size();
    for (const size_t count : {0, 1, 15, 16, 17, 97, 1025}) {
      const int root = count % size;
      const auto run = [&](Kind kind, int root, const Values& in, const Values& out) {
        return result_of(group, {{kind, DType::kInt32, root, -1, Op::kMax, 0, count}}, in, out);
      };
      const Values own = part(me, 0, count), one(count), all(count * size);
      const Values mine = joined(size, [&](int to) { return part(me, to, count); });
      const Values everyones = joined(size, [&](int from) { return part(from, 0, count); });

      CHECK(run(Kind::kAllGather, -1, own, all) == everyones);
      CHECK(run(Kind::kGather, root, own, all) == (me == root ? everyones : all));
      CHECK(run(Kind::kScatter, root, mine, one) == part(root, me, count));
      CHECK(run(Kind::kReduce, root, {}, own) == (me == root ? part(size - 1, 0, count) : own));
      CHECK(run(Kind::kReduceScatter, -1, mine, one) == part(size - 1, me, count));
      CHECK(run(Kind::kAllToAll, -1, mine, all) ==
            joined(size, [&](int from) { return part(from, me, count); }));
    }
  });
}

TEST(uneven_parts_reach_their_ranks) {
  in_every_layout([](ProcessGroup& group) {
    const int me = group.rank(), size = group.size();
    const auto count = [](int from, int to) -> size_t { return (from + 2 * to) % 3 * 301; };
    Operation operation{{Kind::kUnevenAllToAll, DType::kInt32}};
    for (int peer = 0; peer < size; ++peer) {
      operation.send_counts.push_back(count(me, peer));
      operation.receive_counts.push_back(count(peer, me));
    }
    const Values in = joined(size, [&](int to) { return part(me, to, count(me, to)); });
    const Values out = joined(size, [&](int from) { return part(from, me, count(from, me)); });
    CHECK(result_of(group, operation, in, Values(out.size())) == out);
  });
}

TEST(messages_and_a_subgroup_work_side_by_side) {
  in_every_layout([](ProcessGroup& group) {
    const int me = group.rank(), size = group.size();
    if (size == 1) return;
    const int next = (me + 1) % size, last = (me + size - 1) % size;
    Values first = part(me, 1, 500), second = part(me, 2, 3), got_first(500), got_second(3);
    const auto sent = {group.messages(me, next).post(1, DType::kInt32, span(first)),
                       group.messages(me, next).post(2, DType::kInt32, span(second))};
    const auto awaited = group.messages(last, me).post(2, DType::kInt32, span(got_second));

    if (const auto ends = group.subgroup({size - 1, 0})) {
      const Call call{Kind::kAllGather, DType::kInt32, -1, -1, Op::kSum, 0, 1};
      CHECK(result_of(*ends, {call}, {me}, {9, 9}) == Values({size - 1, 0}));
    }
    awaited.get();
    group.messages(last, me).post(1, DType::kInt32, span(got_first)).get();
    for (const auto& each : sent) each.get();
    CHECK(got_first == part(last, 1, 500) && got_second == part(last, 2, 3));
  });
}

TEST(abandoning_a_lane_ends_a_receive_that_nobody_answers) {
  Ranks({0, 1}).succeed<ProcessGroup>([](int rank, ProcessGroup& group) {
    Values never(1);
    const auto awaited = group.messages(1 - rank, rank).post(0, DType::kInt32, span(never));
    group.messages(1 - rank, rank).channel().abandon();
    try {
      awaited.get();
      CHECK(false);
    } catch (const CommunicationError& error) {
      CHECK(contains(error.what(), "abandoned"));
    }
  });
}

TEST(the_onebit_mean_and_its_errors_add_up_to_the_mean) {
  in_every_layout([](ProcessGroup& group) {
    const size_t size = group.size();
    for (const size_t count : {0, 1, 57, 4099}) {
      const size_t chunk = onebit_chunk(count, size);
      std::vector<float> values(count), worker(chunk * size), server(chunk);
      for (size_t at = 0; at < count; ++at) values[at] = at % 7 - 3.0f + group.rank();
      const Call call{Kind::kCompressedAllReduce, DType::kFloat32, -1, -1, Op::kSum, 0, count};
      const auto work = [&](Hierarchy& ranks) {
        onebit_mean(ranks, call, values.data(), worker.data(), server.data());
        for (size_t at = 0; at < chunk; ++at)
          worker[group.rank() * chunk + at] += size * server[at];
        ranks.run({Kind::kAllReduce, DType::kFloat32}, Buffer(worker.data(), 4 * worker.size()));
      };
      group.collectives().wait(group.collectives().start(call, work, Communicator::Waiting::kSoon));
      for (size_t at = 0; at < count; ++at) {
        CHECK(std::abs(values[at] + worker[at] - (at % 7 - 3.0 + (size - 1) / 2.0)) < 1e-5);
      }
    }
  });
}
