#pragma once

namespace pdc {

// Asks the kernel to run the calling thread, and threads that it starts, as soon as they wake.
// A thread that tends the network works for microseconds at a time, but on busy cores would wait
// milliseconds for its turn while the link idles. It gets no larger share of the processor.
// Needs no privilege, and has no effect before Linux 6.12.
void ask_for_prompt_wakeups();

}  // namespace pdc
