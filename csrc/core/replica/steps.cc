#include "core/replica/steps.h"

namespace pdc {

void Steps::fail_for_abandoned() {
  host_.channel().record_failure(text(
      "a transfer was abandoned: step ", count(), " ended in an exception on ",
      host_.name(host_.replica()),
      ", so the ranks are no longer in step. Restart the job, or run "
      "the startup program again on every rank and load a checkpoint. If there was no exception, "
      "several threads ran the program in one scope: train with MultiThread and Replicas."));
}

void Steps::report_abandoned() {
  if (is_open_) fail_for_abandoned();
}

void Steps::require_closed() {
  report_abandoned();
  host_.channel().check_usable();
  host_.channel().heed_interrupts();
}

void Steps::open() {
  before_each_();
  if (is_open_.exchange(true)) fail_for_abandoned();
  host_.channel().check_usable();
  host_.channel().heed_interrupts();
  if (host_.recorder()) began_ = Timeline::now();
  group_.connect();
}

void Steps::close() {
  is_open_ = false;
  join_.end_round();
  if (Recorder* const recorder = host_.recorder()) recorder->step(count_, began_);
}

}  // namespace pdc
