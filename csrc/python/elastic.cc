#include <nanobind/ndarray.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "core/control/process.h"
#include "core/elastic/member.h"
#include "core/replica/plans.h"
#include "core/trace/change_log.h"
#include "python/module.h"

namespace pdc::python {
namespace {

// A Member as Python holds it.
class HeldMember {
 public:
  HeldMember(int place, std::vector<std::string> endpoints, std::string job_id, int min_ranks,
             int root, std::vector<std::string> terms, double silence)
      : endpoint_(endpoints.at(place)) {
    Job job{place, std::move(endpoints), std::move(job_id), load_job_key()};
    member_ = std::make_shared<Member>(
        std::move(job), Member::Options{min_ranks, root, std::move(terms), Seconds(silence)});
  }
  HeldMember(const HeldMember&) = delete;
  ~HeldMember() {
    if (!is_forked_child()) return;
    // Never destroyed: their thread is not here to be joined.
    new auto(member_);
    new auto(control_);
  }

  Member& get() const {
    refuse_in_forked_child();
    return *member_;
  }

  void connect(int64_t handle, double timeout) {
    control_ = get().open_control();
    keep_for_elastic_job(endpoint_, control_);
    changes_.begin(control_->timeline());
    reopen_replica(handle, control_, Seconds(timeout));
  }

  bool is_cut_short() const { return control_ && control_->is_cut_short(); }
  std::string why_view_ended() const { return control_ ? control_->why_view_ended() : ""; }
  void note_change(const std::string& words) { changes_.add(control_->timeline(), words); }

 private:
  const std::string endpoint_;
  std::shared_ptr<Member> member_;
  std::shared_ptr<Control> control_;
  ChangeLog changes_;
};

template <auto kMethod, typename... Arguments>
auto of_member(const HeldMember& held, Arguments... arguments) {
  return (held.get().*kMethod)(arguments...);
}

// Each one's id, its place, and whether it has the model.
auto members_of(const HeldMember& held) {
  std::vector<std::tuple<ProcessId, int, bool>> all;
  for (const View::Member& each : held.get().view().members) {
    all.emplace_back(each.id, place_of(each.id), each.has_state);
  }
  return all;
}

template <typename Value>
using Values = nanobind::ndarray<Value, nanobind::c_contig, nanobind::device::cpu>;

void run_between_steps(int64_t handle, const Call& call, void* data, size_t bytes) {
  nanobind::gil_scoped_release released;
  find_replica(handle)->host().run(call, Buffer(data, bytes));
}

}  // namespace

void define_elastic(nanobind::module_& module) {
  namespace nb = nanobind;
  using Released = nb::call_guard<nb::gil_scoped_release>;
  nb::enum_<Member::Outcome>(module, "Regrouping")
      .value("WAITING", Member::Outcome::kWaiting)
      .value("INSTALLED", Member::Outcome::kInstalled)
      .value("FINISHED", Member::Outcome::kFinished)
      .value("TOO_LATE", Member::Outcome::kTooLate);
  nb::class_<HeldMember>(module, "Member")
      .def(nb::init<int, std::vector<std::string>, std::string, int, int, std::vector<std::string>,
                    double>())
      .def("get_ready", &of_member<&Member::get_ready>)
      .def("await_view", &of_member<&Member::await_view>, Released())
      .def("explain_wait", &of_member<&Member::explain_wait>)
      .def("members", &members_of)
      .def("connect", &HeldMember::connect, Released())
      .def("is_cut_short", &HeldMember::is_cut_short, Released())
      .def("why_view_ended", &HeldMember::why_view_ended, Released())
      .def("note_change", &HeldMember::note_change, Released())
      .def("is_broken", &of_member<&Member::is_broken>)
      .def("has_applicant", &of_member<&Member::has_applicant>)
      .def("note_state", &of_member<&Member::note_state>)
      .def("finish", &of_member<&Member::finish>)
      .def("has_died", &of_member<&Member::has_died, ProcessId>)
      .def("leave", &of_member<&Member::leave>, Released());
  module.attr("MAX_PLACES") = kMostPlaces;
  module.def("keep_for_elastic_job",
             [](const std::string& endpoint) { keep_for_elastic_job(endpoint, {}); });

  nb::enum_<Rounds::Mode>(module, "RunMode")
      .value("USUAL", Rounds::Mode::kUsual)
      .value("VOID", Rounds::Mode::kVoid)
      .value("APART", Rounds::Mode::kApart)
      .value("OVERDUE", Rounds::Mode::kOverdue);
  nb::enum_<Rounds::Outcome>(module, "RunOutcome")
      .value("VOID", Rounds::Outcome::kVoid)
      .value("NO_ROUND", Rounds::Outcome::kNoRound)
      .value("ROUND", Rounds::Outcome::kRound)
      .value("ROUND_BEFORE_CHANGE", Rounds::Outcome::kRoundBeforeChange);
  module.def("prepare_run", [](int64_t handle, Rounds::Mode mode, bool wants_change) {
    find_replica(handle)->rounds().prepare(mode, wants_change);
  });
  module.def("take_outcome",
             [](int64_t handle) { return find_replica(handle)->rounds().take_outcome(); });
  module.def("broadcast_between_steps", [](int64_t handle, int root, Values<uint8_t> bytes) {
    const Call call{Call::Kind::kElastic, DType::kByte, root};
    run_between_steps(handle, call, bytes.data(), bytes.nbytes());
  });
  module.def("add_between_steps", [](int64_t handle, Values<float> values) {
    const Call call{Call::Kind::kElastic, DType::kFloat32, -1, -1, Op::kSum};
    run_between_steps(handle, call, values.data(), values.nbytes());
  });
}

}  // namespace pdc::python
